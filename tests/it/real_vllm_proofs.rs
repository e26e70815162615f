//! The proofs, and what must not pass for a hang, on the real vLLM's CPU backend with a real small model.

use std::time::Instant;

use serde_json::json;

use crate::real_vllm::{SMALL_CACHE, assert_completes, is_old, real, serve};

/// The default ladder would only shorten the context.
const LOSSY_FIRST: &str = "steps: [fp8_cache, cap_context]";

#[test]
#[ignore = "needs a real vLLM: run scripts/test-real-vllm.sh"]
fn a_spoiled_cache_is_caught_and_its_step_undone() {
    let mut rig = real();
    rig.set("SPOIL_FP8_CACHE", "1");
    rig.set("VLLM_LADDER_CONFIG", rig.write("ladder.yaml", LOSSY_FIRST));
    let running = rig.serve(&serve(&format!("{SMALL_CACHE} --ladder-min-context 1K --ladder-min-concurrency 2")));
    assert_completes(&rig);
    assert_eq!((running.stop(), rig.steps()), (0, vec!["cap_context".into()]), "{}", rig.told());
    rig.assert_told("with fp8_cache the answers are nonsense");
    rig.assert_told("the answers are sound");
    println!("{}", rig.told());
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-real-vllm.sh"]
fn the_load_is_proved_and_a_quiet_servers_cache_is_read_from_its_metrics() {
    let mut rig = real();
    rig.set("VLLM_LOGGING_LEVEL", "WARNING");
    let flags = format!("{SMALL_CACHE} --max-model-len 256 --api-key hush --ladder-target 3x128 --ladder-prove load");
    assert_eq!(rig.serve(&serve(&flags)).stop(), 0);
    let ready = &rig.events("ready")[0];
    let (load, told) = (&ready["load"], rig.told());
    assert_eq!(json!([ready["kv_tokens"], load["context"], load["requests"]]), json!([4480, 256, 3]), "{told}");
    assert!(load["first_token_seconds"].as_f64() > Some(0.0) && load["tokens_per_second"].as_f64() > Some(0.0));
    assert!(told.contains("the answers are sound") && !told.contains("warning"), "{told}");
    println!("{told}");
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-real-vllm.sh"]
fn a_long_prefill_is_no_hang() {
    let rig = real();
    let flags = "--enforce-eager --max-model-len 4096 --max-num-batched-tokens 4096 --ladder-hang-timeout 2s";
    let running = rig.serve(&serve(&format!("{flags} {}", cache())));
    let (began, prompt): (_, Vec<_>) = (Instant::now(), (100..4000).collect());
    let answer = rig.post("/v1/completions", &json!({ "prompt": prompt, "max_tokens": 1 }).to_string());
    println!("The prefill took {:.0?}.\n{}", began.elapsed(), rig.told());
    assert_eq!(answer.map(|(status, _)| status), Some(200));
    assert!(!rig.events("unresponsive").is_empty(), "the prefill was too short to show anything");
    assert_eq!((running.stop(), rig.causes().len()), (0, 0));
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-real-vllm.sh"]
fn sleep_is_no_hang() {
    let mut rig = real();
    rig.set("VLLM_SERVER_DEV_MODE", "1");
    let running =
        rig.serve(&serve(&format!("--enforce-eager --max-model-len 256 --ladder-hang-timeout 10s {}", cache())));
    assert_eq!(rig.post("/sleep?level=1", "").unwrap().0, 200);
    let checks = || rig.read("stdout").matches("GET /metrics").count();
    let before = checks();
    testkit::wait_until("it has been checked for longer than the limit", || checks() >= before + 14);
    assert!(rig.get("/is_sleeping").unwrap().1.contains("true"));
    assert_eq!(rig.post("/wake_up", "").unwrap().0, 200);
    assert_completes(&rig);
    assert_eq!((running.stop(), rig.events("unresponsive").len()), (0, 0), "{}", rig.told());
}

/// The oldest release takes its cache's size from a variable.
fn cache() -> &'static str {
    if is_old() { "" } else { SMALL_CACHE }
}
