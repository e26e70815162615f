//! Signals, and the end of every process. `Running::wait` checks that none is left.

use std::os::unix::process::CommandExt;

use libc::{SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGUSR1};
use testkit::rig::send_signal;
use testkit::world::Pastime;
use testkit::{Fault, Rig, World, wait_until};

use crate::{LADDER, pid, rig};

fn signals(rig: &Rig) -> Vec<i32> {
    rig.journal("signal").iter().map(|entry| entry["number"].as_i64().unwrap() as i32).collect()
}

#[test]
fn a_signal_is_forwarded_once_and_the_server_drains() {
    let rig = rig(&World::roomy());
    for (sent, forwarded) in [(SIGTERM, SIGTERM), (SIGINT, SIGINT), (SIGHUP, SIGTERM)] {
        let running = rig.serve("serve MODEL");
        running.signal(sent);
        assert_eq!(running.wait(), 0);
        assert_eq!((signals(&rig), rig.journal("drained").len()), (vec![forwarded], 1));
    }
}

#[test]
fn vllms_shutdown_timeout_is_honoured() {
    let rig = rig(&World::roomy().with(|world| world.version = "0.35.0".into()));
    let running = rig.serve("serve MODEL --shutdown-timeout 2 --ladder-stop-timeout 1500ms");
    assert_eq!(running.stop(), 0);
    assert_eq!(rig.journal("drained").len(), 1);
}

#[test]
fn a_signal_while_starting_ends_it_even_if_vllm_swallows_it() {
    let gated = World::default().fault(Fault::Gate(Pastime::Sleep));
    for world in [gated.clone(), gated.fault(Fault::SwallowsSigtermWhileStarting)] {
        let rig = rig(&world);
        let running = rig.start("serve MODEL --ladder-stop-timeout 300ms");
        rig.await_journal("gate", 1);
        assert_eq!(running.stop(), 0);
        assert_eq!((rig.launches().len(), rig.causes().len()), (1, 0));
    }
}

#[test]
fn a_server_that_ignores_the_signal_is_killed_in_time_or_on_the_second() {
    let rig = rig(&World::roomy().fault(Fault::IgnoresSigterm).fault(Fault::EngineLeavesGroup));
    assert_eq!(rig.serve("serve MODEL --ladder-stop-timeout 100ms").stop(), 0);
    rig.assert_told("killing it");

    let running = rig.serve("serve MODEL --ladder-stop-timeout 1h");
    running.signal(SIGTERM);
    rig.await_journal("signal", 1);
    assert_eq!(running.stop(), 0);
    assert_eq!(signals(&rig), [SIGTERM]);
}

#[test]
fn a_hangup_that_nohup_ignores_stays_ignored() {
    let rig = rig(&World::roomy());
    let mut running = rig.spawn(rig.program("nohup").arg(LADDER).args(rig.words("serve MODEL")));
    running.await_event("ready", 1);
    running.signal(SIGHUP);
    running.signal(SIGUSR1);
    rig.await_journal("signal", 1);
    assert_eq!(signals(&rig), [SIGUSR1]);
    assert_eq!(running.stop(), 0);
    assert_eq!(rig.events("stopping")[0]["reason"], "got SIGTERM");
}

#[test]
fn a_launch_that_hangs_after_its_oom_is_gone_before_the_next() {
    let faults = [Fault::HangsAfterOom, Fault::EngineLeavesGroup, Fault::IgnoresSigterm];
    let rig = rig(&World::default().with(|world| world.faults = faults.into()));
    let mut running = rig.start("serve MODEL --ladder-stop-timeout 100ms");
    rig.await_journal("launch", 2);
    let first = [pid(&rig.journal("launch")[0]), pid(&rig.journal("engine")[0])];
    assert!(!rig.processes().iter().any(|pid| first.contains(pid)));
    running.await_event("ready", 1);
    assert_eq!(running.stop(), 0);
}

#[test]
fn an_engine_that_outlives_its_parent_and_holds_the_pipes_is_ended() {
    let rig = rig(&World::roomy().fault(Fault::EngineLeavesGroup));
    let running = rig.serve("serve MODEL");
    send_signal(pid(&rig.journal("launch")[0]), SIGKILL);
    assert_eq!(running.wait(), 70);
}

#[test]
fn when_we_are_killed_no_vllm_process_stays() {
    let stubborn = World::roomy().fault(Fault::EngineLeavesGroup).fault(Fault::IgnoresSigterm);
    for (world, moment) in [(stubborn.clone(), "serving"), (stubborn.fault(Fault::Gate(Pastime::Sleep)), "gate")] {
        let rig = rig(&world);
        let mut running = rig.spawn(rig.command("serve MODEL").process_group(0));
        rig.await_journal(moment, 1);
        let group = rustix::process::Pid::from_child(&running.child);
        rustix::process::kill_process_group(group, rustix::process::Signal::KILL).unwrap();
        running.await_all_gone();
    }
}

#[test]
fn a_process_that_is_not_ours_is_left_alone() {
    let rig = rig(&World::default());
    let script = "sleep 600 & echo $! > bystander; exec \"$@\"";
    let mut running = rig.spawn(rig.program("sh").args(["-c", script, "sh", LADDER]).args(rig.words("find MODEL")));
    wait_until("it exits", || !running.is_alive());
    assert_eq!(rig.processes(), [rig.read("bystander").trim().parse::<u32>().unwrap()]);
}

#[test]
#[ignore = "needs the right to make a PID namespace"]
fn as_pid_1_it_reaps_orphans_and_honours_signals() {
    let rig = rig(&World::default().fault(Fault::EngineLeavesGroup));
    let script = "(while [ ! -e release ]; do sleep 0.01; done) & exec \"$@\"";
    let mut unshare = rig.program("unshare");
    unshare.args(["-pf", "--mount-proc", "sh", "-c", script, "sh", LADDER]).args(rig.words("serve MODEL"));
    let mut running = rig.spawn(&mut unshare);
    running.await_event("ready", 1);
    let [init] = testkit::rig::children(running.child.id())[..] else { panic!("unshare has one child") };
    assert_eq!(testkit::rig::children(init).len(), 2);
    rig.write("release", "");
    wait_until("the orphan is reaped", || testkit::rig::children(init).len() == 1);
    send_signal(init, SIGTERM);
    assert_eq!(running.wait(), 0);
    assert_eq!(signals(&rig), [SIGTERM]);
}

#[test]
fn a_second_hangup_is_the_same_request() {
    let rig = rig(&World::roomy().with(|world| world.version = "0.35.0".into()));
    let running = rig.serve("serve MODEL --shutdown-timeout 1");
    running.signal(SIGHUP);
    rig.await_journal("signal", 1);
    running.signal(SIGHUP);
    assert_eq!((running.wait(), rig.journal("drained").len()), (0, 1));
}

#[test]
fn the_slurm_recipe_passes_on_a_stop_and_the_exit_code_and_outlives_its_filter() {
    let rig = rig(&World::default());
    std::os::unix::fs::symlink(crate::LADDER, rig.path("venv/bin/vllm-ladder")).unwrap();
    let script = crate::repository("configs/deploy/slurm.sbatch");
    let job = |line: &str| rig.spawn(rig.program("bash").arg(&script).args(rig.words(line)));
    assert_eq!(job("MODEL --ladder-max-launches 1").wait(), 69);
    assert!(rig.read("stderr").starts_with("error: vllm-ladder: giving up"));
    let mut running = job("MODEL");
    running.await_event("ready", 1);
    assert_eq!((running.stop(), rig.journal("drained").len()), (0, 1));
}
