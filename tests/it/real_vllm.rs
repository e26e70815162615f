//! The real vLLM on a CPU. `LADDER_TEST_VLLM` names an install that `scripts/install-cpu-vllm.sh` made.
//!
//! These tests need real weights or real answers. Failures of GPU memory are in `sim_card`.

use std::path::PathBuf;
use std::time::Duration;

use libc::SIGKILL;
use serde_json::{Value, json};
use testkit::Rig;
use testkit::rig::{children, holds_within, send_signal};

use crate::{LADDER, value_of};

const SMOL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// Holds 4,480 tokens, and the model's context is 8,192.
pub const SMALL_CACHE: &str = "--kv-cache-memory-bytes 104857600";
const AMPLE_CACHE: &str = "--kv-cache-memory-bytes 268435456";

fn install() -> PathBuf {
    std::env::var_os("LADDER_TEST_VLLM").expect("LADDER_TEST_VLLM names the install").into()
}

pub fn is_old() -> bool {
    install().ends_with("vllm-0.10.2")
}

pub fn real() -> Rig {
    let mut rig = Rig::bare(LADDER);
    rig.patience = Duration::from_secs(600);
    rig.set("PATH", format!("{}/bin:/usr/bin:/bin", install().display()));
    rig.set("HF_HOME", install().with_file_name("huggingface"));
    // vLLM spends 20 s on each model class that is not in this cache.
    rig.set("VLLM_CACHE_ROOT", install().join("cache"));
    for line in include_str!("../real_vllm/quiet.env").lines().filter(|line| !line.starts_with('#')) {
        let (name, value) = line.split_once('=').unwrap();
        rig.set(name, value);
    }
    if is_old() {
        rig.unset("VLLM_ENABLE_V1_MULTIPROCESSING");
        rig.set("VLLM_CPU_KVCACHE_SPACE", "1");
    }
    rig
}

pub fn serve(flags: &str) -> String {
    format!("serve {SMOL} --host 127.0.0.1 --port PORT {flags}")
}

fn serve_plainly() -> String {
    serve(if is_old() { "--enforce-eager" } else { AMPLE_CACHE })
}

#[track_caller]
pub fn assert_completes(rig: &Rig) {
    let request = json!({ "model": SMOL, "prompt": "The capital of France is", "max_tokens": 4, "temperature": 0 });
    assert!(holds_within(rig.patience, || rig.post("/health", "").is_some()), "{}", rig.read("stdout"));
    let (status, answer) = rig.post("/v1/completions", &request.to_string()).unwrap();
    assert!(status == 200 && answer.contains("Paris"), "{answer}");
}

/// Climbs from `flags`, and expects one failure of this cause, this step, and then a completion.
#[track_caller]
fn assert_cured(rig: &Rig, flags: &str, cause: &str, step: &str) {
    let running = rig.serve(&serve(flags));
    assert_completes(rig);
    assert_eq!(running.stop(), 0);
    assert_eq!((rig.causes(), rig.steps()), (vec![cause.into()], vec![step.into()]), "{}", rig.told());
}

/// The first process below `root` whose command line has this text.
fn descendant(root: u32, text: &str) -> Option<u32> {
    let has_text = |pid: &u32| {
        std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| String::from_utf8_lossy(&line).contains(text))
    };
    children(root).into_iter().find_map(|child| Some(child).filter(has_text).or_else(|| descendant(child, text)))
}

fn api_server(ladder: u32) -> u32 {
    children(children(ladder)[0])[0]
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-real-vllm.sh"]
fn cap_context_cures_a_small_cache_and_the_second_boot_takes_one_launch() {
    let rig = real();
    assert_cured(&rig, SMALL_CACHE, "kv_capacity", "cap_context");
    assert_eq!(rig.events("ready")[0]["context"], 4352);
    let running = rig.serve(&serve(SMALL_CACHE));
    assert_completes(&rig);
    assert_eq!((running.stop(), rig.events("launch").len(), rig.events("replay").len()), (0, 1, 1));
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-real-vllm.sh"]
fn fp8_cache_cures_a_small_cache_above_the_floor_and_its_answers_are_sound() {
    let rig = real();
    assert_cured(&rig, &format!("{SMALL_CACHE} --ladder-min-context 8K"), "kv_capacity", "fp8_cache");
    rig.assert_told("the answers are sound");
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-real-vllm.sh"]
fn the_shell_and_config_exports_run_without_us() {
    let rig = real();
    let mut find = rig.command(&serve(SMALL_CACHE).replacen("serve", "find", 1));
    let template = "{{ messages[0]['content'] }} costs $5 or 100%,\n\"quoted\"";
    find.args(["--max-model-len", "auto", "--no-enable-prefix-caching", "--chat-template", template]);
    assert_eq!(rig.spawn(&mut find).wait(), 0, "{}", rig.told());
    let command = rig.read("stdout");
    assert!((4096.0..=4352.0).contains(&value_of(&command, "--max-model-len")));
    rig.write("vllm.yaml", rig.output("show --format vllm-config"));
    for line in [command.as_str(), "vllm serve --config vllm.yaml"] {
        let running = rig.spawn(rig.program("sh").args(["-c", &format!("exec {line}")]));
        assert_completes(&rig);
        assert!(
            ["costs $5 or 100%,\\n\"quoted\"", "'enable_prefix_caching': False"]
                .iter()
                .all(|it| rig.read("stdout").contains(it))
        );
        running.signal(libc::SIGTERM);
        testkit::wait_until("vLLM has stopped", || rig.processes().is_empty());
    }
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-real-vllm.sh"]
fn plan_agrees_with_vllm_on_two_models() {
    for (model, bytes) in [(SMOL, 400_000_000), ("HuggingFaceTB/SmolLM2-360M-Instruct", 700_000_000)] {
        let rig = real();
        let flags = format!("{model} --host 127.0.0.1 --port PORT --kv-cache-memory-bytes {bytes}");
        let predicted =
            |rig: &Rig, flags: &str, name: &str| rig.json(&format!("plan {flags}"))["figures"][name].as_f64().unwrap();
        let tokens = predicted(&rig, &flags, "kv_tokens");
        let hub = install().with_file_name("huggingface").join(format!("hub/models--{}", model.replace('/', "--")));
        let snapshot = std::fs::read_dir(hub.join("snapshots")).unwrap().next().unwrap().unwrap().path();
        let stored = snapshot.join("model.safetensors").metadata().unwrap().len() as f64 / testkit::world::GIB;
        rig.write("config-only/config.json", std::fs::read(snapshot.join("config.json")).unwrap());
        for source in [model, "config-only"] {
            assert!((predicted(&rig, source, "weights_gib") / stored - 1.0).abs() < 0.05, "{source}");
        }
        let reported: Value = rig.json(&format!("find {flags}"))["served"]["kv_tokens"].take();
        // The CPU backend's blocks hold 128 tokens.
        assert!((tokens - reported.as_f64().unwrap()).abs() <= 128.0, "{tokens} against {reported}");
        println!("{model}: {tokens} tokens predicted, {reported} reported; {stored:.3} GiB stored");
    }
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-real-vllm.sh"]
fn supervision_a_signal_while_the_engine_starts_ends_everything() {
    let rig = real();
    let running = rig.start(&serve_plainly());
    assert!(holds_within(rig.patience, || descendant(running.child.id(), "EngineCore").is_some()));
    assert_eq!((running.stop(), rig.events("launch").len(), rig.events("ready").len()), (0, 1, 0));
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-real-vllm.sh"]
fn supervision_a_signal_while_serving_drains() {
    let rig = real();
    assert_eq!(rig.serve(&serve_plainly()).stop(), 0);
    assert!(rig.read("stderr").contains("Application shutdown complete") && !rig.told().contains("killing"));
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-real-vllm.sh"]
fn supervision_a_dead_engine_is_exit_70() {
    let rig = real();
    let running = rig.serve(&serve_plainly());
    send_signal(descendant(running.child.id(), "EngineCore").unwrap(), SIGKILL);
    assert_eq!(running.wait(), 70);
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-real-vllm.sh"]
fn supervision_an_orphaned_engine_is_ended() {
    let rig = real();
    let running = rig.serve(&serve_plainly());
    send_signal(api_server(running.child.id()), SIGKILL);
    assert_eq!(running.wait(), 70);
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-real-vllm.sh"]
fn supervision_our_own_death_ends_everything() {
    let rig = real();
    let mut running = rig.serve(&serve_plainly());
    running.signal(SIGKILL);
    running.await_all_gone();
}
