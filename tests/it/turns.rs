//! Launchers that share a state folder start one at a time on each card.

mod spreading;

use testkit::rig::Running;
use testkit::world::Pastime;
use testkit::{Fault, Rig, World, wait_until};

use crate::systemd::Manager;
use crate::{informed, rig, sharing_state};

const OOM: &str = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 96.00 MiB.";

fn two_cards() -> World {
    World::roomy().with(|world| world.gpu.count = 2)
}

fn gated() -> World {
    two_cards().fault(Fault::Gate(Pastime::Sleep))
}

/// Starts a server that stays in its loading phase until the file `gate` exists.
fn hold<'a>(rig: &'a Rig, flags: &str) -> Running<'a> {
    let running = rig.start(&format!("serve MODEL {flags}"));
    rig.await_journal("gate", 1);
    running
}

#[track_caller]
fn starts_at_once(rig: &Rig, flags: &str) {
    let running = rig.start(&format!("serve MODEL {flags}"));
    wait_until("it launches or waits", || rig.events("launch").len() + rig.events("waiting").len() > 0);
    assert!(rig.events("waiting").is_empty(), "{}", rig.told());
    assert_eq!(running.stop(), 0);
}

#[test]
fn the_second_waits_until_the_first_serves_and_then_reads_the_card() {
    let first = informed(&gated());
    let mut second = sharing_state(&first, informed(&two_cards()));
    let manager = Manager::listen(&mut second, false);
    let holder = hold(&first, "");
    let mut waiter = second.start("serve MODEL");
    let waiting = waiter.await_event("waiting", 1);
    assert!(waiting["holder"].as_str().unwrap().starts_with(&format!("org/model (pid {} ", holder.child.id())));
    assert_eq!((&waiting["card"], second.launches().len()), (&"GPU-0001-feed".into(), 0));
    let notices = manager.heard_so_far();
    assert!(notices.contains("EXTEND_TIMEOUT_USEC=90000000") && notices.contains("STATUS=waiting"), "{notices}");
    drop(manager);

    second.change_world(&two_cards().with(|world| world.gpu.neighbour_gib = 30.0));
    first.write("gate", "");
    waiter.await_event("ready", 1);
    assert_eq!((second.launches().len(), second.steps()), (1, vec!["lower_share".to_owned()]));
}

#[test]
fn a_waiter_obeys_a_signal_and_a_killed_holder_gives_way() {
    for make in [informed, rig] {
        let first = make(&gated());
        let second = sharing_state(&first, make(&two_cards()));
        let holder = hold(&first, "");
        let mut waiter = second.start("serve MODEL");
        waiter.await_event("waiting", 1);
        assert_eq!((waiter.stop(), second.launches().len()), (0, 0));

        let mut waiter = second.start("serve MODEL");
        waiter.await_event("waiting", 1);
        let is_lock = |fd: std::fs::DirEntry| fd.path().read_link().is_ok_and(|to| to.starts_with(first.path("state")));
        let has_lock = |pid: &u32| std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().any(is_lock);
        assert_eq!(first.processes().into_iter().filter(has_lock).collect::<Vec<_>>(), [holder.child.id()]);
        holder.signal(libc::SIGKILL);
        waiter.await_event("ready", 1);
        assert!(!second.told().contains("without taking turns"), "{}", second.told());
    }
}

#[test]
fn servers_on_other_cards_and_nodes_of_a_group_do_not_wait() {
    for make in [informed, rig] {
        let first = make(&gated());
        let mut second = sharing_state(&first, make(&two_cards()));
        let _holder = hold(&first, "");
        starts_at_once(&second, "--data-parallel-size 2 --data-parallel-rank 1");
        starts_at_once(&second, "--nnodes 2 --node-rank 1 --headless");
        second.set("VLLM_LADDER_VLLM", "env CUDA_VISIBLE_DEVICES=1 vllm");
        starts_at_once(&second, "");
        second.unset("VLLM_LADDER_VLLM");
        second.set("CUDA_VISIBLE_DEVICES", "1");
        starts_at_once(&second, "");
        second.set("CUDA_VISIBLE_DEVICES", "1,0");
        second.start("serve MODEL -tp 2").await_event("waiting", 1);
    }
}

#[test]
fn a_holder_that_is_suspended_or_never_done_is_passed() {
    let first = rig(&gated());
    let second = sharing_state(&first, rig(&two_cards()));
    let holder = hold(&first, "");
    let mut waiter = second.start("serve MODEL --ladder-stall-timeout 3s --ladder-spin-timeout 3s");
    waiter.await_event("launch", 1);
    wait_until("it says why", || second.told().contains("has kept its turn for 3s"));
    assert_eq!((waiter.stop(), holder.stop()), (0, 0));
    let holder = hold(&first, "");
    holder.signal(libc::SIGSTOP);
    second.start("serve MODEL --ladder-stall-timeout 2s").await_event("launch", 1);
    assert!(second.read("events").contains("has shown no life for 2s"), "{}", second.told());
}

#[test]
fn a_lock_that_cannot_be_had_stops_nothing() {
    let rig = rig(&World::roomy());
    rig.write("state/turns", "a file where the folder should be");
    rig.output("find MODEL");
    rig.assert_told("starting without taking turns");
}

#[test]
fn a_relaunch_after_an_oom_while_serving_waits_its_turn() {
    let first = rig(&World::roomy().with(|world| world.habits.request_gib = 14.0));
    let second = sharing_state(&first, rig(&gated()));
    let mut server = first.serve("serve MODEL --ladder-runtime-backoff 10ms");
    let _holder = hold(&second, "");
    first.post("/test/demanding", "");
    server.await_event("waiting", 1);
    assert_eq!(first.launches().len(), 1);
    second.write("gate", "");
    server.await_event("ready", 2);
}

#[test]
fn servers_on_other_makers_cards_do_not_wait() {
    for variable in ["ZE_AFFINITY_MASK", "HABANA_VISIBLE_MODULES", "TPU_VISIBLE_CHIPS"] {
        let mut first = rig(&gated());
        let mut second = sharing_state(&first, rig(&two_cards()));
        first.set(variable, "0");
        second.set(variable, "1");
        let _holder = hold(&first, "");
        starts_at_once(&second, "");
    }
}

#[test]
fn those_that_pass_a_holder_start_one_at_a_time() {
    let first = rig(&gated());
    let others = [(); 2].map(|()| sharing_state(&first, rig(&gated())));
    let holder = hold(&first, "");
    holder.signal(libc::SIGSTOP);
    let _waiters = others.each_ref().map(|rig| rig.start("serve MODEL --ladder-stall-timeout 6s"));
    let waits_anew = |rig: &&Rig| rig.events("waiting").len() == 2;
    wait_until("one waits for the other", || others.iter().any(|rig| waits_anew(&rig)));
    assert!(others.iter().find(waits_anew).unwrap().events("launch").is_empty());
}

#[test]
fn nobody_waits_for_a_download_and_the_launch_that_was_overtaken_cuts_nothing() {
    let downloading = two_cards().fault(Fault::Gate(Pastime::Download));
    let first = rig(&downloading.fault(Fault::RaisesWith("port".into(), OOM.into())));
    let second = sharing_state(&first, rig(&two_cards()));
    let mut downloader = hold(&first, "--ladder-stall-timeout 8s");
    let _server = second.serve("serve MODEL");
    first.change_world(&two_cards());
    first.write("gate", "");
    downloader.await_event("ready", 1);
    assert_eq!(first.launches(), [""; 2], "{}", first.told());
}

#[test]
fn nobody_waits_for_a_node_that_is_left_running() {
    let first = rig(&gated().with(|world| world.is_quiet = true));
    let second = sharing_state(&first, rig(&two_cards()));
    let _node = hold(&first, "--headless --ladder-stall-timeout 1s");
    assert_eq!(second.serve("serve MODEL").stop(), 0);
}
