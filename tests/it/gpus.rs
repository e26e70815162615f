//! What NVML adds, through the real crate and a stand-in library.

use testkit::world::{Gpu, Model};
use testkit::{Fault, World};

use crate::{informed, value_of};

#[test]
fn the_share_is_fitted_to_a_busy_card_before_launching_and_the_holder_is_named() {
    let busy = |pid| {
        World::roomy().with(|world| {
            world.gpu = Gpu { total_gib: 142.5, neighbour_gib: 67.6, neighbour_pid: pid, ..Gpu::named("H200") };
        })
    };
    let rig = informed(&busy(std::process::id()));
    rig.output("find MODEL --gpu-memory-utilization 0.9");
    assert_eq!(rig.launches().len(), 1);
    assert!((0.50..=0.52).contains(&value_of(&rig.launches()[0], "--gpu-memory-utilization")));
    rig.assert_told("asks for 128.25 GiB");
    rig.assert_told(&format!("pid {}", std::process::id()));

    // In a container NVML gives the host's pids, which mean nothing here.
    let rig = informed(&busy(4_194_000));
    rig.output("find MODEL");
    rig.assert_told("pid 4194000");
}

#[test]
fn visible_devices_choose_the_card() {
    let mut rig = informed(&World::roomy().with(|world| (world.gpu.count, world.gpu.neighbour_gib) = (2, 30.0)));
    for (devices, flags, free) in [("0", "", 49), ("1", "", 79), ("GPU-0002", "", 79), ("1,0", "--device-ids 1", 49)] {
        rig.set("CUDA_VISIBLE_DEVICES", devices);
        assert_eq!(rig.json(&format!("plan MODEL {flags}"))["gpus"][0]["free_gib"].as_f64().unwrap() as u32, free);
    }
    rig.change_world(&World::roomy().fault(Fault::NvmlMig));
    rig.set("CUDA_VISIBLE_DEVICES", "MIG-0101-feed");
    assert_eq!(rig.json("plan MODEL")["gpus"][0]["total_gib"].as_f64().unwrap() as u32, 39);
}

#[test]
fn a_driver_that_fails_or_hangs_leaves_the_logs() {
    for fault in [Fault::NvmlFails, Fault::NvmlHangs] {
        let rig = informed(&World::default().fault(fault));
        rig.output("find MODEL");
        assert_eq!(rig.causes(), ["kv_capacity"]);
    }
}

#[test]
fn the_next_launch_waits_until_the_memory_is_back() {
    let rig = informed(&World::default().fault(Fault::MemoryLingers));
    rig.write("ladder.yaml", "steps: [cap_context]");
    rig.output("find MODEL --max-model-len 42000 --ladder-config ladder.yaml");
    assert_eq!(rig.causes(), ["kv_capacity"], "{}", rig.told());
}

#[test]
fn an_offload_is_computed_but_never_on_unified_memory() {
    let world = World::default().with(|world| world.model = Model::billions(32));
    let rig = informed(&world);
    rig.output("find MODEL");
    assert!(rig.causes().is_empty(), "{}", rig.told());
    assert!((41.0..49.0).contains(&value_of(&rig.launches()[0], "--cpu-offload-gb")));

    let rig = informed(&world.fault(Fault::NvmlUnified));
    assert_ne!(rig.run("find MODEL"), 0);
    assert!(!rig.launches().concat().contains("offload"));
}

#[test]
fn fp8_is_passed_over_on_a_card_without_it() {
    let rig =
        informed(&World::default().with(|world| (world.gpu, world.model) = (Gpu::named("T4"), Model::billions(3))));
    rig.output("find MODEL --ladder-min-context 100K");
    assert!(!rig.launches().concat().contains("fp8"));
}

#[test]
fn what_cannot_fit_is_refused_without_a_launch() {
    let rig = informed(&World::default().with(|world| (world.model, world.host_gib) = (Model::billions(70), 32.0)));
    assert_eq!((rig.run("serve MODEL"), rig.launches().len()), (69, 0));
    rig.assert_told("8 such GPUs");

    let rig = informed(&World::roomy().with(|world| world.gpu.neighbour_gib = 72.0));
    assert_eq!((rig.run("serve MODEL --ladder-config keep-speed"), rig.launches().len()), (75, 0));
    rig.assert_told("is held by");
}

#[test]
fn a_fitted_length_below_the_floor_ends_the_launch_early() {
    let world = World::default().with(|world| (world.version, world.habits.buffers_gib) = ("0.35.0".into(), 4.0));
    let rig = informed(&world.with(|world| world.port_delay_ms = 300));
    rig.output("find MODEL --ladder-min-context 16K");
    assert_eq!(rig.launches()[0], "--max-model-len auto");
    rig.assert_told("below the floor of 16,384");
    assert!(rig.events("ready")[0]["context"].as_u64().unwrap() >= 16_384);
}

#[test]
fn a_start_closes_with_a_bar_of_vllms_own_figures() {
    let rig = informed(&World::roomy());
    rig.output("find MODEL");
    rig.assert_told("# weights 15.0");
}
