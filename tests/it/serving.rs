//! After the server is up.

use libc::SIGKILL;
use testkit::rig::send_signal;
use testkit::{Fault, Rig, World};

use crate::{pid, rig};

const QUICK: &str = "serve MODEL --ladder-runtime-backoff 10ms";

fn with_demanding_requests(gib: f64) -> World {
    World::roomy().with(|world| world.habits.request_gib = gib)
}

fn demand(rig: &Rig) -> Option<u16> {
    rig.post("/test/demanding", "").map(|(status, _)| status)
}

#[test]
fn an_engine_that_dies_is_exit_70_although_vllm_exits_0() {
    for world in [World::roomy(), World::roomy().fault(Fault::KeepsAlive)] {
        let rig = rig(&world);
        let running = rig.serve("serve MODEL");
        send_signal(pid(&rig.journal("engine")[0]), SIGKILL);
        assert_eq!(running.wait(), 70);
        assert_eq!(rig.launches().len(), 1);
    }
}

#[test]
fn an_oom_while_serving_takes_a_step_that_is_remembered() {
    let rig = rig(&with_demanding_requests(14.0));
    let mut running = rig.serve(QUICK);
    assert_ne!(demand(&rig), Some(200));
    running.await_event("ready", 2);
    assert_eq!((rig.causes(), demand(&rig)), (vec!["runtime_oom".into()], Some(200)));
    assert_eq!(running.stop(), 0);
    let cured = rig.launches().pop().unwrap();
    assert_eq!(rig.serve(QUICK).stop(), 0);
    assert_eq!(rig.launches(), std::slice::from_ref(&cured));

    let path = rig.files("state/records").pop().unwrap();
    let mut record: serde_json::Value = std::fs::read_to_string(&path).unwrap().parse().unwrap();
    let yesterday = std::time::SystemTime::now() - std::time::Duration::from_secs(25 * 3600);
    record["ooms_while_serving"][0] = humantime::format_rfc3339(yesterday).to_string().into();
    std::fs::write(path, record.to_string()).unwrap();
    assert_eq!(rig.serve(QUICK).stop(), 0);
    assert_eq!(rig.launches(), [""]);
}

#[test]
fn the_bound_on_such_relaunches_holds_across_restarts() {
    let rig = rig(&with_demanding_requests(500.0));
    let mut running = rig.serve(QUICK);
    demand(&rig);
    running.await_event("ready", 2);
    assert_eq!(running.stop(), 0);

    let mut running = rig.serve(QUICK);
    demand(&rig);
    running.await_event("ready", 2);
    demand(&rig);
    assert_eq!(running.wait(), 70);
    assert_eq!(rig.launches().len(), 2, "{}", rig.told());
}

#[test]
fn such_relaunches_can_be_turned_off_and_a_signal_ends_the_back_off() {
    let rig = rig(&with_demanding_requests(14.0));
    let running = rig.serve("serve MODEL --ladder-runtime-relaunches 0");
    demand(&rig);
    assert_eq!(running.wait(), 70);

    let mut running = rig.serve("serve MODEL --ladder-runtime-backoff 1h");
    demand(&rig);
    running.await_event("failed", 1);
    assert_eq!(running.stop(), 0);
    assert_eq!(rig.launches().len(), 1);
}

#[test]
fn an_oom_quoted_in_the_log_moves_nothing() {
    let rig = rig(&World::roomy());
    let running = rig.serve(QUICK);
    let requests = rig.journal("request").len();
    rig.post("/test/quote", "").unwrap();
    assert_eq!(rig.await_journal("request", requests + 3)["path"], "/health");
    assert_eq!(running.stop(), 0);
    assert_eq!((rig.launches().len(), rig.causes().len()), (1, 0));
}

#[test]
fn a_tight_cache_is_warned_of_and_preemption_once() {
    let rig = rig(&World::default());
    rig.output("find MODEL");
    assert!(rig.events("warning").is_empty(), "our own cut fills the cache: {}", rig.told());
    let mut running = rig.serve(&format!("serve MODEL {}", rig.launches()[1]));
    assert!(running.await_event("warning", 1)["message"].as_str().unwrap().contains("will preempt"));
    (0..3).for_each(|_| drop(rig.post("/test/preempt", "")));
    running.await_event("warning", 2);
    assert_eq!(running.stop(), 0);
    assert_eq!(rig.told().matches("are being preempted").count(), 1);
    rig.assert_told("tokens, concurrency 1.0");
}
