//! `--ladder-listen`.

use std::io::Write;
use std::net::{TcpListener, TcpStream};

use serde_json::Value;
use testkit::world::Pastime;
use testkit::{Fault, Rig, World, wait_until};

use crate::hangs::signal_engine;
use crate::{LADDER, rig, strings};

/// A rig whose port is the one on which this rig's launcher listens.
fn listen(rig: &mut Rig) -> Rig {
    let port = Rig::bare(LADDER);
    rig.set("VLLM_LADDER_LISTEN", format!("127.0.0.1:{}", port.port));
    port
}

#[track_caller]
fn await_answer(port: &Rig, path: &str, status: u16, phase: &str) {
    wait_until(&format!("{path} says {phase}"), || port.get(path) == Some((status, format!("{phase}\n"))));
}

#[test]
fn it_is_live_throughout_and_ready_only_while_it_serves() {
    let mut rig = rig(&World::roomy().fault(Fault::Gate(Pastime::Sleep)));
    let port = listen(&mut rig);
    let running = rig.start("serve MODEL --api-key sesame-123 --ladder-hang-timeout 3s --ladder-runtime-backoff 1h");
    await_answer(&port, "/ready", 503, "weights");
    await_answer(&port, "/live", 200, "weights");
    rig.write("gate", "");
    await_answer(&port, "/ready", 200, "serving");

    let [status, metrics] = ["/status", "/metrics"].map(|path| port.get(path).unwrap().1);
    assert_eq!(status.parse::<Value>().unwrap()["instances"][0]["pid"], running.child.id());
    assert!(metrics.lines().any(|line| line.starts_with("vllm_ladder_up{") && line.ends_with(" 1")), "{metrics}");
    assert!(!(status + &metrics).contains("sesame"));
    assert_eq!((port.post("/ready", "").unwrap().0, port.get("/v1/models").unwrap().0), (405, 404));

    signal_engine(&rig, libc::SIGSTOP);
    for phase in ["hung", "relaunching"] {
        await_answer(&port, "/ready", 503, phase);
        assert_eq!(port.get("/live").unwrap().0, 200);
    }
    assert_eq!(running.stop(), 0);
}

#[test]
fn it_is_not_ready_during_a_proof() {
    let mut rig = rig(&World::roomy().fault(Fault::HoldsPrompts(1)));
    let port = listen(&mut rig);
    let _running = rig.start("serve MODEL --ladder-prove answer");
    rig.await_journal("prompt", 1);
    assert_eq!((rig.get("/health").unwrap().0, port.get("/ready").unwrap().0), (200, 503));
    rig.write("gate", "");
    await_answer(&port, "/ready", 200, "serving");
}

#[test]
fn clients_that_hold_their_connections_or_send_rubbish_hold_up_nothing() {
    let mut rig = rig(&World::roomy());
    let port = listen(&mut rig);
    let running = rig.serve("serve MODEL");
    let connect = |bytes: &[u8]| {
        let mut stream = TcpStream::connect(("127.0.0.1", port.port)).unwrap();
        let _ = stream.write_all(bytes);
        stream
    };
    let _slow: Vec<_> = (0..200).map(|_| connect(b"GET /ready HT")).collect();
    let _rude = [connect(&[0xff; 4096]), connect(&vec![b'a'; 100_000])];
    assert_eq!(port.get("/ready").unwrap().0, 200);
    assert_eq!(running.stop(), 0);
}

#[test]
fn a_port_that_cannot_be_had_is_refused_before_any_launch() {
    let (rig, taken) = (rig(&World::roomy()), TcpListener::bind("127.0.0.1:0").unwrap());
    for (address, code, text) in [
        (taken.local_addr().unwrap().to_string(), 75, "free that port"),
        ("127.0.0.1:PORT".into(), 2, "vLLM's own port"),
        ("8100".into(), 2, "such as 0.0.0.0:8100"),
        ("127.0.0.1:0".into(), 2, "names no port"),
    ] {
        assert_eq!((rig.run(&format!("serve MODEL --ladder-listen {address}")), rig.launches().len()), (code, 0));
        rig.assert_told(text);
    }
}

#[test]
fn the_export_of_a_server_that_listened_probes_that_port() {
    let mut rig = rig(&World::roomy());
    let port = listen(&mut rig).port;
    let export: Value = serde_yaml::from_str(&rig.output("find MODEL --ladder-format kubernetes")).unwrap();
    let container = &export["spec"]["template"]["spec"]["containers"][0];
    assert_eq!(strings(&container["command"]), ["vllm-ladder", "serve"]);
    assert!(strings(&container["args"]).contains(&format!("--ladder-listen=0.0.0.0:{port}")));
    assert_eq!(container["readinessProbe"]["httpGet"], serde_json::json!({ "path": "/ready", "port": port }));
    let compose: Value = serde_yaml::from_str(&rig.output("show --format compose")).unwrap();
    assert!(compose["services"]["vllm"]["healthcheck"]["test"].to_string().contains(&format!(":{port}/ready")));
}
