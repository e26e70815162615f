//! systemd, events, metrics, the termination log and the logs of failed launches.

use std::os::unix::fs::MetadataExt;

use serde_json::Value;
use testkit::world::Model;
use testkit::{Fault, World, wait_until};

use crate::systemd::Manager;
use crate::{informed, onlooker, rig, strings};

#[test]
fn systemd_hears_of_progress_readiness_and_the_stop() {
    for is_abstract in [false, true] {
        let mut rig = rig(&World::default());
        let manager = Manager::listen(&mut rig, is_abstract);
        let running = rig.start("serve MODEL");
        let heard = manager.hear_until("READY=1");
        assert_eq!(rig.launches().len(), 2);
        for text in ["EXTEND_TIMEOUT_USEC=", "STATUS=launch 2: ", "serving from launch 2; gave up long prompts"] {
            assert!(heard.contains(text), "{heard}");
        }
        assert_eq!(running.stop(), 0);
        assert!(!manager.hear_until("STOPPING=1").contains("WATCHDOG"));
    }
}

#[test]
fn the_watchdog_is_fed_only_while_the_server_is_healthy() {
    let mut rig = rig(&World::roomy());
    let manager = Manager::listen(&mut rig, false);
    rig.set("WATCHDOG_USEC", "150000");
    let running = rig.start("serve MODEL");
    (0..3).for_each(|_| drop(manager.hear_until("WATCHDOG=1")));
    rig.post("/test/sicken", "").unwrap();
    let await_probes = |more| rig.await_journal("request", rig.journal("request").len() + more);
    await_probes(2);
    manager.heard_so_far();
    assert_eq!(await_probes(3)["status"], 503);
    assert_eq!(running.stop(), 0);
    assert!(!manager.hear_until("STOPPING=1").contains("WATCHDOG"));
}

#[test]
fn the_state_folder_is_systemds_else_xdgs() {
    let mut rig = rig(&World::roomy());
    rig.unset("VLLM_LADDER_STATE_DIR");
    rig.output("find MODEL");
    assert_eq!(rig.files(".local/state/vllm-ladder/records").len(), 1);
    rig.set("STATE_DIRECTORY", rig.path("unit"));
    rig.output("find MODEL");
    assert_eq!(rig.files("unit/records").len(), 1);
}

#[test]
fn events_are_versioned_json_lines_in_order() {
    let rig = rig(&World::default());
    assert_eq!(rig.serve("serve MODEL --gpu-memory-utilization 0.9").stop(), 0);
    let events: Vec<Value> = rig.read("events").lines().map(|line| line.parse().unwrap()).collect();
    assert!(events.iter().all(|event| event["schema"] == 1 && event["time"].is_string()));
    let kinds: Vec<_> = events.iter().filter_map(|event| event["event"].as_str()).filter(|it| *it != "phase").collect();
    assert_eq!(kinds, ["launch", "failed", "change", "launch", "ready", "stopping", "stopped"]);
}

#[test]
fn metrics_show_a_degraded_start() {
    let rig = rig(&World::default());
    let running = rig.serve("serve MODEL --ladder-metrics ladder.prom");
    let values = ["up", "degraded", "launches_total", "context_tokens"].map(|name| rig.metric("ladder.prom", name));
    assert_eq!(values, [Some(1.0), Some(1.0), Some(2.0), rig.events("ready")[0]["context"].as_f64()]);
    // The address and the file's name keep two replicas apart.
    let labels = format!(r#"model="org/model",address="127.0.0.1:{}",replica="ladder""#, rig.port);
    let metrics = rig.read("ladder.prom");
    assert!(metrics.lines().all(|line| line.starts_with('#') || line.contains(&labels)), "{metrics}");
    assert!(metrics.contains(&format!(r#"_change{{{labels},step="cap_context",cause="kv_capacity""#)), "{metrics}");
    assert_eq!((running.stop(), rig.metric("ladder.prom", "up")), (0, Some(0.0)));
}

#[test]
fn a_slow_answer_feeds_the_watchdog() {
    let mut rig = rig(&World::roomy().fault(Fault::SlowHealth(5.5)));
    let manager = Manager::listen(&mut rig, false);
    rig.set("WATCHDOG_USEC", "12000000");
    let _running = rig.serve("serve MODEL");
    // One is sent at once, and one for the first answer.
    (0..2).for_each(|_| drop(manager.hear_until("WATCHDOG=1")));
    rig.write("busy", "");
    manager.heard_so_far();
    manager.hear_until("WATCHDOG=1");
}

#[test]
fn files_that_cannot_be_written_never_stop_the_server() {
    let rig = rig(&World::default());
    rig.write("file", "");
    rig.output("find MODEL --ladder-metrics file/m --ladder-events /dev/full --ladder-state-dir file/state");
    for text in ["cannot write file/m", "cannot write /dev/full", "cannot remember", "cannot save the log"] {
        assert_eq!(rig.told().matches(text).count(), 1, "{}", rig.told());
    }
}

#[test]
fn the_verdict_goes_to_the_termination_log_where_that_exists() {
    let rig = rig(&World::default());
    assert_eq!(rig.run("serve MODEL --ladder-max-launches 1"), 69);
    assert!(!rig.path("termination-log").exists());
    rig.write("termination-log", "");
    assert_eq!(rig.run("serve MODEL --ladder-max-launches 1"), 69);
    assert!(rig.read("termination-log").contains("exit code 69"));
}

#[test]
fn a_bounded_number_of_failed_logs_is_kept_and_each_can_be_diagnosed() {
    let rig = rig(&World::default());
    (0..30).for_each(|n| drop(rig.write(&format!("state/logs/launch-2020{n:02}.log"), "")));
    rig.output("find MODEL");
    let log = strings(&rig.events("ready")[0]["logs"]).remove(0);
    rig.assert_told(&log);
    assert_eq!(rig.files("state/logs").len(), 20);
    assert_eq!(rig.json(&format!("diagnose {log}"))["cause"], "kv_capacity");
}

#[test]
fn a_new_metrics_file_is_readable_and_has_the_cause_of_a_refusal() {
    let rig = informed(&World::default().with(|world| world.model = Model::billions(70)));
    assert_eq!(rig.run("serve MODEL --ladder-config keep-speed --ladder-metrics new/ladder.prom"), 69);
    let metrics = rig.read("new/ladder.prom");
    assert!(rig.launches().is_empty() && metrics.contains("cause=\"weights\"} 1"), "{metrics}");
    assert_eq!(rig.metric("new/ladder.prom", "exit_code"), Some(69.0));
    assert_eq!(rig.path("new/ladder.prom").metadata().unwrap().mode() & 0o777, 0o644);
}

#[test]
fn every_view_tells_a_slow_server_from_one_that_lost_context() {
    for (billions, is_slow) in [(8, false), (14, true)] {
        let mut rig = informed(&World::default().with(|world| world.model = Model::billions(billions)));
        let manager = Manager::listen(&mut rig, false);
        let _running = rig.start("serve MODEL --ladder-config keep-accuracy --ladder-metrics metrics");
        let heard = manager.hear_until("READY=1");
        wait_until("the summary is told", || rig.told().contains("cost: ") && !rig.events("ready").is_empty());
        for view in [heard, rig.told(), onlooker(&rig).output("status")] {
            assert_eq!(view.contains("many times slower"), is_slow, "{view}");
        }
        let gauges = ["degraded", "much_slower"].map(|name| rig.metric("metrics", name));
        assert_eq!(gauges, [Some(1.0), Some(is_slow.into())]);
        assert_eq!(rig.metric("metrics", "max_tokens_per_second").is_some(), is_slow);
    }
}

#[test]
fn the_debug_log_traces_readings_and_probes_without_secrets() {
    let mut rig = informed(&World::default());
    rig.set("HF_TOKEN", "token-456");
    rig.output("find MODEL --api-key sesame-123");
    assert!(!rig.told().contains("debug: "));
    rig.output("find MODEL --api-key sesame-123 --ladder-fresh --ladder-log debug");
    for text in ["debug: GPU 0: ", "debug: turn on ", "debug: deployment ", "debug: health of "] {
        rig.assert_told(text);
    }
    assert!(!rig.told().contains("sesame") && !rig.told().contains("token-456"), "{}", rig.told());
}
