use serde_json::json;
use testkit::World;
use testkit::world::Model;

use super::assert_doubts;
use crate::informed;

#[test]
fn an_ordinary_checkpoint_on_an_ordinary_card_is_certain() {
    let mut rig = informed(&World::default());
    for (name, value) in [("NVIDIA_VISIBLE_DEVICES", "all"), ("CUDA_VISIBLE_DEVICES", "0"), ("LD_PRELOAD", "libm.so.6")]
    {
        rig.set(name, value);
    }
    let plan = rig.json("plan MODEL");
    assert_eq!((&plan["doubts"], &plan["changes"][0]["step"]), (&json!([]), &json!("cap_context")));
}

#[test]
fn nothing_is_cut_for_a_card_that_other_software_limits() {
    for (name, value, reason) in [
        ("CUDA_MPS_PIPE_DIRECTORY", "/mps/pipe", "MPS"),
        ("CUDA_DEVICE_MEMORY_LIMIT_0", "8192m", "HAMi"),
        ("LD_PRELOAD", "libm.so.6:/absent/libvgpu.so", "libvgpu.so"),
    ] {
        let mut rig = informed(&World::default());
        rig.set(name, value);
        assert_doubts(&rig.json("plan MODEL"), reason);
        assert_eq!(rig.json("plan MODEL --ladder-gpu L4")["doubts"], json!([]));
    }
}

#[test]
fn plan_counts_only_what_an_mps_limit_leaves() {
    let mut rig = informed(&World::roomy());
    rig.set("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "0=7680M");
    let plan = rig.json("plan MODEL");
    assert_eq!((&plan["gpus"][0]["free_gib"], &plan["verdict"]), (&json!(7.5), &json!("needs_changes")));
}

#[test]
fn ray_is_not_held_to_the_first_card() {
    let rig = informed(&World::roomy().with(|world| (world.gpu.count, world.gpu.neighbour_gib) = (2, 75.0)));
    let plan = rig.json("plan MODEL --distributed-executor-backend ray");
    assert_doubts(&plan, "Ray");
    assert_eq!(plan["verdict"], "fits");
}

#[test]
fn a_command_under_ray_or_on_a_limited_card_is_not_spread() {
    let mut rig = informed(&World::default().with(|world| (world.model, world.gpu.count) = (Model::billions(14), 2)));
    rig.write("ladder.yaml", "steps: [cap_context, tensor_parallel, cpu_offload]");
    let is_spread = |rig: &testkit::Rig, flags: &str| {
        rig.output(&format!("find MODEL --ladder-config ladder.yaml --ladder-fresh {flags}"));
        rig.steps().contains(&"tensor_parallel".into())
    };
    assert!(is_spread(&rig, "") && !is_spread(&rig, "--distributed-executor-backend ray"));
    rig.set("CUDA_DEVICE_MEMORY_LIMIT", "24g");
    assert!(!is_spread(&rig, ""));
}
