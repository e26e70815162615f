//! When a launch counts as serving, and when as stalled.

use std::net::TcpListener;
use std::os::unix::net::UnixListener;

use testkit::world::Pastime;
use testkit::{Fault, World};

use crate::{rig, side_by_side};

#[test]
fn readiness_is_seen_on_every_kind_of_address_and_never_through_a_proxy() {
    let mut rig = rig(&World::roomy().with(|world| world.version = "0.35.0".into()));
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    proxy.set_nonblocking(true).unwrap();
    for name in ["http_proxy", "HTTP_PROXY", "https_proxy", "ALL_PROXY"] {
        rig.set(name, format!("http://{}", proxy.local_addr().unwrap()));
    }
    for flags in [
        "--api-key sesame-123",
        "--ssl-certfile cert.pem --ssl-keyfile key.pem",
        "--uds vllm.sock",
        "--host ::1",
        "--host 0.0.0.0",
        "--api-server-count 2",
    ] {
        rig.output(&format!("find MODEL {flags}"));
        assert_eq!(rig.journal("request").pop().unwrap()["path"], "/v1/completions", "{flags}");
    }
    for flags in ["--grpc", "--headless"] {
        assert_eq!(rig.serve(&format!("serve MODEL {flags}")).stop(), 0);
    }
    assert!(proxy.accept().is_err());
}

#[test]
fn probing_stops_once_it_is_ready() {
    let rig = rig(&World::roomy());
    let running = rig.serve("serve MODEL");
    let probes = rig.journal("request").len();
    (0..50).for_each(|_| drop(rig.post("/test/nothing", "")));
    assert_eq!(running.stop(), 0);
    assert_eq!(rig.journal("request").len(), probes + 50);
}

#[test]
fn a_taken_port_names_its_holder_before_any_launch() {
    let (first, second) = (rig(&World::roomy()), rig(&World::roomy()));
    let _running = first.serve("serve MODEL");
    assert_eq!(second.run(&format!("serve MODEL --port {}", first.port)), 75);
    second.assert_told(&format!("pid {}", first.journal("launch")[0]["pid"]));
    assert!(second.launches().is_empty());
}

#[test]
fn another_server_that_answers_on_our_port_is_not_our_readiness() {
    let ours = rig(&World::roomy().fault(Fault::Gate(Pastime::Sleep)));
    let running = ours.start("serve MODEL");
    ours.await_journal("gate", 1);
    let other = rig(&World::roomy());
    let _other = other.spawn(other.program(other.path("venv/bin/vllm")).args(ours.words("serve MODEL")));
    assert_eq!(running.wait(), 75);
    assert!(ours.events("ready").is_empty());
}

#[test]
fn only_our_own_dead_childs_socket_is_removed() {
    let rig = rig(&World::default());
    rig.output("find MODEL --uds ours.sock");
    assert_eq!(rig.launches().len(), 2);
    assert!(!rig.path("ours.sock").exists());

    drop(UnixListener::bind(rig.path("theirs.sock")).unwrap());
    assert_eq!(rig.run("serve MODEL --uds theirs.sock"), 75);
    assert!(rig.path("theirs.sock").exists());
}

#[test]
fn a_launch_that_does_nothing_or_only_spins_is_ended() {
    side_by_side([(Pastime::Sleep, ""), (Pastime::Spin, "--ladder-spin-timeout 1s")], |(pastime, options)| {
        let rig = rig(&World::roomy().fault(Fault::Gate(pastime)));
        assert_eq!(rig.run(&format!("serve MODEL --ladder-stall-timeout 500ms {options}")), 70);
        assert_eq!(rig.launches().len(), 1);
    });
}

#[test]
fn silent_work_outlasts_the_stall_timeout_and_shows_a_heartbeat() {
    side_by_side(
        [
            (Pastime::Download, "--ladder-spin-timeout 1s"),
            (Pastime::Receive, "--ladder-spin-timeout 1s"),
            (Pastime::Spin, ""),
        ],
        |(pastime, options)| {
            let rig = rig(&World::roomy().fault(Fault::Gate(pastime)));
            let mut running = rig.start(&format!("serve MODEL --ladder-stall-timeout 1s {options}"));
            assert_eq!(running.await_event("heartbeat", 4)["phase"], "weights");
            rig.write("gate", "");
            running.await_event("ready", 1);
            assert_eq!(running.stop(), 0);
        },
    );
}

#[test]
fn a_headless_launch_that_hangs_is_not_serving() {
    let rig = rig(&World::roomy().fault(Fault::Gate(Pastime::Sleep)));
    assert_eq!(rig.run("serve MODEL --headless --ladder-stall-timeout 500ms"), 70);
    assert!(rig.events("ready").is_empty());
}

#[test]
fn an_oom_that_ends_only_a_thread_does_not_end_the_launch() {
    let traceback = "Exception in thread Thread-1:\nTraceback (most recent call last):
  File \"threading.py\", line 1, in _bootstrap_inner\n  File \"a.py\", line 1, in prefetch
torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.";
    let rig = rig(&World::roomy().fault(Fault::Says(traceback.into())).fault(Fault::Gate(Pastime::Download)));
    let mut running = rig.start("serve MODEL --ladder-stall-timeout 1s");
    running.await_event("heartbeat", 2);
    rig.write("gate", "");
    running.await_event("ready", 1);
    assert_eq!((running.stop(), rig.launches()), (0, vec![String::new()]));
}

#[test]
fn a_launch_that_only_repeats_a_line_has_stalled() {
    let mut rig = rig(&World::roomy());
    // Builtins only, since starting a program is I/O.
    let repeat = r#"while :; do printf "INFO %(%T)T Waiting for a worker\n"; read -t 0.02 <>idle; done"#;
    rig.script("stuck", &format!("mkfifo idle; exec bash -c '{repeat}'"));
    rig.set("VLLM_LADDER_VLLM", rig.path("stuck"));
    assert_eq!(rig.run("serve MODEL --ladder-stall-timeout 1s --ladder-spin-timeout 2s"), 70);
    rig.assert_told("the launch stalled");
}

#[test]
fn one_node_of_several_is_never_launched_twice() {
    let refuses = Fault::RaisesWith("gpu-memory-utilization".into(), "ValueError: no".into());
    for world in [World::roomy(), World::roomy().fault(refuses)] {
        let rig = rig(&world.with(|world| world.port_delay_ms = 300));
        rig.run("find MODEL --nnodes 2 --max-model-len 4096 --ladder-budget 30GiB");
        assert!(rig.launches().len() <= 1, "{}", rig.told());
    }
}
