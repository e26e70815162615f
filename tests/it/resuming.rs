//! A climb that is interrupted goes on at the next boot.

use testkit::rig::SNAPSHOT;
use testkit::world::{Model, Pastime};
use testkit::{Fault, Rig, World};

use crate::{informed, rig, value_of};

const TYPED: &str = "MODEL --max-model-len 42000";

/// Ends a boot after its first failure, while nothing of the second launch can have been seen.
fn interrupt(rig: &Rig, world: &World, signal: i32) {
    rig.change_world(&world.clone().with(|world| world.port_delay_ms = 60_000));
    let mut running = rig.start(&format!("serve {TYPED} --ladder-stop-timeout 100ms"));
    running.await_event("failed", 1);
    running.signal(signal);
    running.await_all_gone();
    rig.change_world(world);
}

#[test]
fn the_next_boot_goes_on_from_the_last_failure() {
    for signal in [libc::SIGTERM, libc::SIGKILL] {
        let rig = rig(&World::default());
        interrupt(&rig, &World::default(), signal);
        rig.output(&format!("find {TYPED}"));
        rig.assert_told("resuming a climb");
        assert_eq!((rig.launches().len(), rig.steps()[0].as_str()), (1, "cap_context"), "{}", rig.told());
        // A writer that is killed may leave its temporary file.
        assert!(rig.files("state/climbs").iter().all(|file| file.extension().is_none_or(|ending| ending != "json")));
    }
}

#[test]
fn a_saved_climb_lapses_as_a_record_does() {
    let alone = World::default().with(|world| world.version = "0.35.0".into());
    let changes: [fn(&Rig); 3] = [
        |rig| rig.install_version("0.35.1"),
        |rig| drop(rig.write(&format!("{SNAPSHOT}/model.gguf"), "new")),
        |rig| drop(rig.output("forget org/model")),
    ];
    for change in changes {
        let (rig, tight) = (informed(&alone), alone.clone().with(|world| world.habits.buffers_gib = 2.5));
        interrupt(&rig, &tight, libc::SIGTERM);
        change(&rig);
        rig.output(&format!("find {TYPED}"));
        assert_eq!(rig.launches()[0], "--max-model-len 42000");
    }

    let rig = informed(&alone);
    let crowded = alone.clone().with(|world| (world.gpu.neighbour_gib, world.habits.buffers_gib) = (1.2, 1.5));
    interrupt(&rig, &crowded, libc::SIGTERM);
    rig.change_world(&alone);
    rig.output(&format!("find {TYPED}"));
    rig.assert_told("more memory is free");
    assert_eq!(rig.launches()[0], "--max-model-len 42000");
}

#[test]
fn a_launch_in_which_boots_keep_being_killed_is_not_made_for_ever() {
    let world = World::default().with(|world| world.model = Model::billions(14)).fault(Fault::Gate(Pastime::Sleep));
    let rig = informed(&world);
    rig.write("offload.yaml", "steps: [cpu_offload]");
    let line = "serve MODEL --max-model-len 4096 --ladder-config offload.yaml";
    let mut offload = 0.0;
    // A stop that was asked for leaves no trace.
    for (signal, is_told) in [(libc::SIGTERM, false), (libc::SIGKILL, false), (libc::SIGKILL, true)] {
        let mut running = rig.start(line);
        rig.await_journal("gate", 1);
        running.signal(signal);
        running.await_all_gone();
        assert_eq!(rig.told().contains("was killed during this launch"), is_told, "{}", rig.told());
        offload = value_of(&rig.launches()[0], "--cpu-offload-gb");
    }
    rig.write("gate", "");
    rig.run(&line.replace("serve", "find"));
    rig.assert_told("2 earlier boots were killed");
    assert!(rig.launches().iter().all(|launch| value_of(launch, "--cpu-offload-gb") < offload), "{}", rig.told());
}

#[test]
fn a_find_that_is_stopped_prints_nothing_and_does_not_exit_with_0() {
    for (signal, code) in [(libc::SIGTERM, 143), (libc::SIGINT, 130)] {
        let rig = rig(&World::roomy().fault(Fault::Gate(Pastime::Sleep)));
        let running = rig.start("find MODEL");
        rig.await_journal("gate", 1);
        running.signal(signal);
        assert_eq!((running.wait(), rig.read("stdout")), (code, String::new()));
    }
}
