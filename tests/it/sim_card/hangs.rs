//! The real vLLM is frozen, and is replaced. With a full queue it is left alone.

use std::time::Instant;

use libc::SIGSTOP;
use serde_json::json;
use testkit::rig::send_signal;
use testkit::{Rig, wait_until};

use super::card::{Card, NEW, OLD};
use super::{LLAMA, SHORT};

const LIMIT_SECONDS: u64 = 15;

fn watched(flags: &str) -> String {
    format!("{SHORT} --ladder-hang-timeout {LIMIT_SECONDS}s {flags}")
}

fn complete(rig: &Rig, tokens: u32) -> Option<u16> {
    let request = json!({ "prompt": "Hello", "max_tokens": tokens, "ignore_eos": true });
    rig.post("/v1/completions", &request.to_string()).map(|(status, _)| status)
}

fn freeze(rig: &Rig, title: &str) {
    assert!(send_signal(rig.process_named(&format!("VLLM::{title}")), SIGSTOP));
}

fn await_running_request(rig: &Rig) {
    let is_running = |line: &str| line.starts_with("vllm:num_requests_running{") && line.ends_with(" 1.0");
    wait_until("a request runs", || rig.get("/metrics").is_some_and(|(_, text)| text.lines().any(is_running)));
}

fn a_full_queue_is_left_alone_and_a_frozen_engine_is_not(release: &str) {
    let card = Card::new(release, "--gib 12", LLAMA, 1);
    let rig = &card.rig;
    let mut running = card.serve(&watched("--max-num-seqs 1 --ladder-runtime-relaunches 1"));
    let began = Instant::now();
    std::thread::scope(|scope| {
        for _client in 0..4 {
            scope.spawn(|| {
                while began.elapsed().as_secs() < 2 * LIMIT_SECONDS {
                    assert_eq!(complete(rig, 200), Some(200));
                }
            });
        }
    });
    assert!(rig.causes().is_empty(), "{}", rig.told());

    freeze(rig, "EngineCore");
    let frozen = Instant::now();
    assert_eq!(rig.get("/health").unwrap().0, 200);
    running.await_event("ready", 2);
    assert_eq!(complete(rig, 5), Some(200));
    println!("It answered again {:.0?} after its idle engine was frozen.", frozen.elapsed());

    std::thread::scope(|scope| {
        scope.spawn(|| complete(rig, 4000));
        await_running_request(rig);
        freeze(rig, "EngineCore");
        assert_eq!(running.wait(), 70);
    });
    assert_eq!(rig.causes(), ["hang"; 2]);
    print!("{}", rig.told());
}

fn a_frozen_worker_of_two_is_a_hang(release: &str) {
    let card = Card::new(release, "--gib 12 --count 2", LLAMA, 1);
    let running = card.serve(&watched("-tp 2 --ladder-runtime-relaunches 0"));
    freeze(&card.rig, "Worker_TP1");
    assert_eq!((running.wait(), card.rig.causes()), (70, vec!["hang".to_owned()]), "{}", card.rig.told());
    print!("{}", card.rig.told());
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn an_engine_of_the_newest_release() {
    a_full_queue_is_left_alone_and_a_frozen_engine_is_not(NEW);
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn an_engine_of_the_oldest_release() {
    a_full_queue_is_left_alone_and_a_frozen_engine_is_not(OLD);
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn a_worker_of_the_newest_release() {
    a_frozen_worker_of_two_is_a_hang(NEW);
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn a_worker_of_the_oldest_release() {
    a_frozen_worker_of_two_is_a_hang(OLD);
}
