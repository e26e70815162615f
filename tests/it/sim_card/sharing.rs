//! Three real servers that start in the same second on one simulated card, with budgets and without us.

use std::os::unix::fs::symlink;

use testkit::Rig;
use testkit::rig::{Running, holds_within};

use super::card::{Card, NEW};
use super::{SHORT, number};
use crate::{sharing_state, strings};

const CARD_GIB: f64 = 16.0;
/// Each budget, and the share that a user of plain vLLM would give in its place.
const BUDGETS: [(&str, f64); 3] = [("6GiB", 0.375), ("30%", 0.3), ("needed", 0.25)];

fn card_and_rigs() -> (Card, [Rig; 3]) {
    let card = Card::new(NEW, &format!("--gib {CARD_GIB}"), "llama-3.2-3b", 4);
    let rigs = BUDGETS.map(|_| {
        let mut rig = sharing_state(&card.rig, card.another_rig());
        rig.patience = card.rig.patience;
        symlink(card.rig.path("model"), rig.path("model")).unwrap();
        rig
    });
    (card, rigs)
}

fn command(flags: &str) -> String {
    super::card::command(&format!("{SHORT} {flags}"))
}

fn answers(rig: &Rig) -> bool {
    rig.post("/v1/completions", r#"{"prompt": "Hello", "max_tokens": 5}"#).is_some_and(|(status, _)| status == 200)
}

/// What NVML says that the rig's processes hold.
fn held_gib(card: &Card, rig: &Rig) -> f64 {
    let pids: Vec<_> = rig.processes().iter().map(u32::to_string).collect();
    let is_ours = |holder: &&String| holder.split([' ', '(', ')']).any(|word| pids.iter().any(|pid| pid == word));
    let gib = |holder: &String| holder.rsplit(' ').nth(1).unwrap().parse::<f64>().unwrap();
    strings(&card.by_nvml(0)["holders"]).iter().filter(is_ours).map(gib).sum()
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn three_servers_with_budgets_each_come_up_in_one_launch() {
    let (card, rigs) = card_and_rigs();
    let mut servers: Vec<_> = rigs
        .iter()
        .zip(BUDGETS)
        .map(|(rig, (budget, _))| rig.start(&command(&format!("--ladder-budget {budget}"))))
        .collect();
    let ready: Vec<_> = servers.iter_mut().map(|server| server.await_event("ready", 1)).collect();
    for (rig, (budget, _)) in rigs.iter().zip(BUDGETS) {
        assert!(answers(rig));
        println!("{}With a budget of {budget} it holds {} GiB", rig.told(), held_gib(&card, rig));
    }
    for (rig, ready) in rigs.iter().zip(&ready) {
        assert_eq!((&ready["launches"], &ready["context"]), (&1.into(), &4096.into()));
        assert_eq!(rig.steps(), ["budget"]);
    }
    assert!((4.5..=6.0).contains(&held_gib(&card, &rigs[0])));
    assert!((3.5..=0.3 * CARD_GIB).contains(&held_gib(&card, &rigs[1])));
    assert!((1.0..=1.25).contains(&number(&ready[2]["concurrency"])));
}

/// Starts the three commands together, and says what became of each. That is a race, so the only check is that
/// each one serves or runs out of memory.
fn plain_servers(flags: impl Fn(f64) -> String) {
    let (card, rigs) = card_and_rigs();
    let start = |(rig, (_, share))| -> Running {
        let rig: &Rig = rig;
        rig.spawn(rig.program("vllm").args(rig.words(&command(&flags(share)))))
    };
    let mut servers: Vec<_> = rigs.iter().zip(BUDGETS).map(start).collect();
    for (server, rig) in servers.iter_mut().zip(&rigs) {
        assert!(holds_within(rig.patience, || !server.is_alive() || rig.post("/health", "").is_some()));
    }
    for (rig, (_, share)) in rigs.iter().zip(BUDGETS) {
        let reader = card.another_rig();
        reader.write("vllm.log", rig.read("stdout"));
        let log = reader.json("diagnose vllm.log");
        let (flags, held) = (flags(share), held_gib(&card, rig));
        println!("`{flags}`: serves {}, holds {held} GiB, {} {}", answers(rig), log["cause"], log["figures"]);
        assert!(answers(rig) || ["kv_capacity", "gpu_busy", "weights"].iter().any(|cause| log["cause"] == *cause));
    }
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn three_plain_servers_as_typed() {
    plain_servers(|_| String::new());
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn three_plain_servers_with_shares() {
    plain_servers(|share| format!("--gpu-memory-utilization {share}"));
}
