//! Waiting for a neighbour to leave, and noticing that one has.

use testkit::{Fault, World, wait_until};

use crate::systemd::Manager;
use crate::{informed, rig, sharing_state};

const WAITS: &str = "serve MODEL --ladder-wait-for-card 10m";

fn beside(gib: f64) -> World {
    World::roomy().with(|world| world.gpu.neighbour_gib = gib)
}

#[test]
fn it_waits_without_its_turn_until_the_neighbour_has_left() {
    let mut rig = informed(&beside(30.0));
    let manager = Manager::listen(&mut rig, false);
    let mut waiter = rig.start(WAITS);
    assert!(waiter.await_event("waiting_for_card", 1)["holder"].as_str().unwrap().contains("30.0 GiB"));
    let notices = manager.heard_so_far();
    assert!(notices.contains("EXTEND_TIMEOUT_USEC=90000000") && notices.contains("STATUS=waiting for the card"));
    drop(manager);

    sharing_state(&rig, informed(&World::roomy())).output("find MODEL");
    assert!(rig.launches().is_empty());
    rig.change_world(&World::roomy());
    waiter.await_event("ready", 1);
    assert_eq!(rig.launches(), [""]);
}

#[test]
fn a_signal_ends_the_wait_and_so_does_its_limit() {
    let rig = informed(&beside(30.0));
    let mut waiter = rig.start(WAITS);
    waiter.await_event("waiting_for_card", 1);
    assert_eq!((waiter.stop(), rig.launches().len()), (0, 0));
    rig.output("find MODEL --ladder-wait-for-card 300ms");
    rig.assert_told("still in use after 300ms");
    assert_eq!(rig.steps(), ["lower_share"]);
}

#[test]
fn a_neighbour_that_costs_nothing_is_not_waited_for() {
    for (gib, flags) in [(3.0, ""), (30.0, "--ladder-budget 20GiB")] {
        let rig = informed(&beside(gib));
        let _server = rig.serve(&format!("{WAITS} {flags}"));
        assert!(rig.events("waiting_for_card").is_empty(), "{}", rig.told());
    }
}

#[test]
fn it_also_waits_after_a_launch_that_a_neighbour_made_fail() {
    // Without the model's config, nothing tells beforehand that the extensible cache will be too small.
    let world = |gib| beside(gib).with(|world| world.version = "0.35.0".into());
    let rig = informed(&world(55.0));
    std::fs::remove_dir_all(rig.path(".cache/huggingface")).unwrap();
    let mut waiter = rig.start(&format!("{WAITS} --max-model-len 131072"));
    waiter.await_event("waiting_for_card", 1);
    assert_eq!(rig.causes(), ["kv_capacity"]);
    rig.change_world(&world(0.0));
    waiter.await_event("ready", 1);
    assert_eq!(rig.launches(), ["--max-model-len 131072"; 2]);
}

#[test]
fn without_nvml_it_waits_the_whole_time_and_tries_again() {
    let rig = rig(&World::roomy().fault(Fault::PassingNeighbour(30.0)));
    rig.output("find MODEL --ladder-wait-for-card 300ms");
    assert_eq!(rig.launches(), [""; 2]);
}

#[test]
fn a_degraded_server_says_once_that_its_neighbour_has_left_and_stays_up() {
    let world = |gib| beside(gib).fault(Fault::NvmlShowsServer(0.0));
    let rig = informed(&world(30.0));
    let mut server = rig.serve("serve MODEL --ladder-metrics metrics");
    let gauge = |value: u8| rig.metric("metrics", "recoverable") == Some(value.into());
    wait_until("the gauge is written", || gauge(0));
    for (count, (gib, value)) in (1..).zip([(0.0, 1), (30.0, 0), (0.0, 1)]) {
        rig.change_world(&world(gib));
        server.await_event("recoverable", count);
        assert!(gauge(value), "{}", rig.read("metrics"));
    }
    assert_eq!((server.stop(), rig.launches().len()), (0, 1));
    assert_eq!(rig.told().matches("a restart would give up less").count(), 1, "{}", rig.told());
}

#[test]
fn a_limit_that_nvml_never_shows_is_remembered_and_is_no_neighbour() {
    let rig = informed(&World::roomy().fault(Fault::HiddenLimit(30.0)));
    for most_launches in [3, 1] {
        let server = rig.serve("serve MODEL --ladder-metrics metrics");
        assert!(rig.launches().len() <= most_launches && !rig.steps().is_empty(), "{}", rig.told());
        assert_eq!((server.stop(), rig.events("recoverable").len()), (0, 0));
    }
}

#[test]
fn a_cut_after_an_oom_while_serving_lapses_with_the_neighbour_that_caused_it() {
    let world = |gib| beside(gib).with(|world| world.habits.request_gib = 14.0);
    let rig = informed(&world(0.0));
    let mut server = rig.serve("serve MODEL --ladder-runtime-backoff 10ms");
    rig.change_world(&world(20.0));
    rig.post("/test/demanding", "");
    server.await_event("ready", 2);
    assert_eq!(server.stop(), 0);
    for (gib, is_cut) in [(20.0, true), (0.0, false)] {
        rig.change_world(&world(gib));
        assert_eq!((rig.serve("serve MODEL").stop(), rig.events("replay").len()), (0, 1));
        assert_eq!(!rig.steps().is_empty(), is_cut, "{}", rig.told());
    }
}
