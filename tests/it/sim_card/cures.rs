//! Failures that are not about memory, on the real vLLM.

use std::fs;
use std::path::Path;

use super::card::{Card, NEW, command};
use super::{LLAMA, SHORT};
use crate::hub::mock::Hub;

fn card() -> Card {
    Card::new(NEW, "--gib 8", LLAMA, 1)
}

/// The launch as typed fails for this cause, and the next serves with this step.
#[track_caller]
fn assert_cured(card: &Card, line: &str, cause: &str, step: &str) {
    let mut running = card.rig.start(line);
    testkit::rig::holds_within(card.rig.patience, || !card.rig.events("ready").is_empty() || !running.is_alive());
    let answer = card.rig.post("/v1/completions", r#"{"prompt": "Hello", "max_tokens": 2}"#);
    println!("{}{}", card.rig.read("stdout"), card.rig.read("stderr"));
    assert_eq!((card.rig.causes(), card.rig.steps()), (vec![cause.into()], vec![step.into()]));
    assert_eq!((answer.unwrap().0, running.stop()), (200, 0));
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn offline_cures_a_hub_that_answers_503() {
    let (mut card, commit) = (card(), "c".repeat(40));
    let repository = ".cache/huggingface/hub/models--org--model";
    card.rig.write(&format!("{repository}/refs/main"), &commit);
    fs::create_dir(card.rig.path(&format!("{repository}/snapshots"))).unwrap();
    fs::rename(card.rig.path("model"), card.rig.path(&format!("{repository}/snapshots/{commit}"))).unwrap();
    card.rig.unset("HF_HUB_OFFLINE");
    card.rig.set("HF_ENDPOINT", Hub::down().address);
    assert_cured(&card, &command(SHORT).replacen("model", "org/model", 1), "other", "offline");
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn drop_port_cures_a_port_that_is_a_uri() {
    let mut card = card();
    card.rig.set("VLLM_PORT", "tcp://127.0.0.1:8000");
    assert_cured(&card, &command(SHORT), "other", "drop_port");
}

fn cut_files_short(folder: &Path) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            cut_files_short(&path);
        } else {
            let file = fs::File::options().write(true).open(path).unwrap();
            file.set_len(file.metadata().unwrap().len() / 2).unwrap();
        }
    }
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn fresh_cache_cures_a_damaged_compile_cache() {
    let mut card = Card::new(NEW, "--gib 10", "qwen3-8b", 1);
    card.rig.unset("VLLM_CACHE_ROOT");
    let flags = "--max-model-len 4096 --max-num-seqs 8 -cc.cudagraph_mode NONE";
    assert_eq!(card.serve(flags).stop(), 0);
    cut_files_short(&card.rig.path(".cache/vllm/torch_compile_cache"));
    assert_cured(&card, &command(flags), "other", "fresh_cache");
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn writable_cache_cures_a_read_only_home() {
    let mut card = card();
    // Not even root can write there.
    card.rig.set("HOME", "/sys");
    for name in [
        "VLLM_CACHE_ROOT",
        "TRITON_CACHE_DIR",
        "TORCHINDUCTOR_CACHE_DIR",
        "FLASHINFER_WORKSPACE_BASE",
        "XDG_CACHE_HOME",
    ] {
        card.rig.unset(name);
    }
    assert_cured(&card, &command(SHORT), "other", "writable_cache");
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn no_peer_to_peer_cures_a_simulated_nccl_that_blocks() {
    let mut card = Card::new(NEW, "--gib 8 --count 2", LLAMA, 1);
    card.rig.set("SIMCARD_BROKEN_P2P", "1");
    assert_cured(&card, &command(&format!("{SHORT} --tensor-parallel-size 2")), "hang", "no_peer_to_peer");
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn one_launch_clears_our_steps_of_a_broken_config() {
    let card = Card::new(NEW, "--gib 3", LLAMA, 2);
    let mut config: serde_json::Value = card.rig.read("model/config.json").parse().unwrap();
    config["hidden_act"] = "no_such_function".into();
    card.rig.write("model/config.json", config.to_string());
    let code = card.rig.run(&command("--enforce-eager"));
    println!("{}{}", card.rig.read("stdout"), card.rig.read("stderr"));
    assert_eq!((code, card.rig.causes()), (1, vec!["other".into(); 2]));
    card.rig.assert_told("the same error came without");
}
