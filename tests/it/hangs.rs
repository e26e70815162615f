//! A server that can serve nobody is replaced, and one that is only busy or asleep is left alone.

use libc::{SIGCONT, SIGSTOP};
use testkit::rig::send_signal;
use testkit::{Fault, Rig, World, wait_until};

use crate::{onlooker, rig, side_by_side};

const SERVE: &str = "serve MODEL --ladder-hang-timeout 2s --ladder-runtime-backoff 10ms";
/// One with `/health_generate`, and one without.
const RELEASES: [&str; 2] = ["0.35.0", "0.11.2"];

fn on(release: &str) -> World {
    World::roomy().with(|world| world.version = release.into())
}

pub fn signal_engine(rig: &Rig, signal: i32) {
    assert!(send_signal(rig.process_named("STAND_IN_IS_ENGINE"), signal));
}

fn requests_to(rig: &Rig, path: &str) -> usize {
    rig.journal("request").iter().filter(|request| request["path"].as_str().unwrap().starts_with(path)).count()
}

/// Each check reads the counters once or twice, and five checks make up the limit.
fn outlast_the_limit(rig: &Rig) {
    let before = requests_to(rig, "/metrics");
    wait_until("it has been checked for longer than the limit", || requests_to(rig, "/metrics") >= before + 14);
}

#[test]
fn a_frozen_engine_is_relaunched_unchanged_within_the_days_limit() {
    side_by_side(RELEASES, |release| {
        let rig = rig(&on(release));
        let line = format!("{SERVE} --ladder-runtime-relaunches 1 --ladder-metrics metrics");
        let mut running = rig.serve(&line);
        signal_engine(&rig, SIGSTOP);
        running.await_event("ready", 2);
        assert_eq!((rig.causes(), rig.launches()), (vec!["hang".to_owned()], vec![String::new(); 2]));
        assert!(rig.read("metrics").contains("cause=\"hang\"} 1"), "{}", rig.read("metrics"));
        rig.assert_told("launch 1 failed while serving: hang (");
        assert_eq!(running.stop(), 0);

        let running = rig.serve(&line);
        signal_engine(&rig, SIGSTOP);
        assert_eq!((running.wait(), rig.launches().len()), (70, 1), "the limit holds across boots");
        let last = onlooker(&rig).json("status")["last"][0].take();
        assert_eq!((&last["exit_code"], &last["cause"]), (&70.into(), &"hang".into()));
        assert!(std::fs::read_to_string(last["log"].as_str().unwrap()).unwrap().contains("startup complete"));
    });
}

#[test]
fn a_server_that_thaws_in_time_is_ready_again() {
    let rig = rig(&on(RELEASES[0]));
    let mut running = rig.serve("serve MODEL --ladder-hang-timeout 10s --ladder-metrics metrics");
    let gauges = || ["up", "hung"].map(|name| rig.metric("metrics", name));
    signal_engine(&rig, SIGSTOP);
    running.await_event("unresponsive", 1);
    let (during, phase) = (gauges(), onlooker(&rig).json("status")["instances"][0]["phase"].take());
    signal_engine(&rig, SIGCONT);
    assert_eq!((during, phase), ([Some(0.0), Some(1.0)], "hung".into()));
    assert_eq!(running.await_event("unresponsive", 2)["unresponsive"], false);
    assert_eq!((gauges(), rig.launches().len()), ([Some(1.0), Some(0.0)], 1));
}

#[test]
fn a_sleeping_engine_gets_no_request_and_no_restart() {
    side_by_side(RELEASES, |release| {
        let rig = rig(&on(release));
        rig.write("asleep", "");
        let running = rig.serve(&format!("{SERVE} --enable-sleep-mode"));
        outlast_the_limit(&rig);
        assert_eq!((running.stop(), rig.causes().len(), rig.journal("prompt").len()), (0, 0, 0));
    });
}

#[test]
fn a_paused_engine_gets_no_request_and_no_restart() {
    let rig = rig(&on(RELEASES[1]));
    rig.write("paused", "");
    let running = rig.serve(SERVE);
    outlast_the_limit(&rig);
    assert_eq!((running.stop(), rig.causes().len(), rig.journal("prompt").len()), (0, 0, 0));
}

#[test]
fn moving_counters_outweigh_a_probe_that_waits_in_the_queue() {
    let rig = rig(&on(RELEASES[1]).fault(Fault::HoldsPrompts(1)));
    let running = rig.serve(SERVE);
    rig.await_journal("prompt", 1);
    wait_until("it has been checked for longer than the limit", || {
        rig.post("/test/demanding", "").is_some() && requests_to(&rig, "/metrics") >= 9
    });
    assert_eq!((running.stop(), rig.causes().len()), (0, 0));
}

#[test]
fn a_server_that_takes_only_its_proxys_requests_gets_none() {
    let rig = rig(&on(RELEASES[1]));
    let running = rig.serve(&format!("{SERVE} --kv-transfer-config {{\"kv_role\":\"kv_consumer\"}}"));
    outlast_the_limit(&rig);
    assert_eq!((running.stop(), rig.causes().len(), rig.journal("prompt").len()), (0, 0, 0));
}

#[test]
fn one_node_of_several_is_not_relaunched_alone() {
    let rig = rig(&on(RELEASES[0]).with(|world| world.gpu.count = 2));
    let running = rig.serve(&format!("{SERVE} --nnodes 2 --node-rank 0 -tp 2"));
    signal_engine(&rig, SIGSTOP);
    assert_eq!((running.wait(), rig.causes(), rig.launches().len()), (70, vec!["hang".to_owned()], 1));
}

#[test]
fn a_limit_of_zero_turns_it_off() {
    let [unwatched, watched] = [(), ()].map(|()| rig(&on(RELEASES[0])));
    let mut running = unwatched.serve("serve MODEL --ladder-hang-timeout 0");
    let requests = unwatched.journal("request").len();
    // The other server's checks are the clock.
    let _clock = watched.serve(SERVE);
    outlast_the_limit(&watched);
    assert!(running.is_alive() && unwatched.journal("request").len() <= requests + 1);
}
