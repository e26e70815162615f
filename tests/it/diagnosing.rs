//! `diagnose`. The detector's own tests cover every labelled log.

use std::fs::{self, File};

use testkit::Rig;

use crate::{LADDER, repository};

fn real_log() -> String {
    fs::read_to_string(repository("tests/fixtures/real-logs/0.35.0/kv-too-small.stdout")).unwrap()
}

#[test]
fn it_names_the_cause_the_line_and_the_next_flags() {
    let rig = Rig::bare(LADDER);
    let log = File::open(rig.write("vllm.log", real_log())).unwrap();
    assert_eq!(rig.spawn(rig.command("diagnose").stdin(log)).wait(), 0);
    let line = 1 + real_log().lines().position(|line| line.contains("ValueError: To serve")).unwrap();
    for text in ["kv_capacity", "sizing the KV cache", &format!("line {line}: ValueError"), "--max-model-len 4352"] {
        assert!(rig.read("stdout").contains(text), "{}", rig.read("stdout"));
    }
    let report: serde_json::Value = rig.output("diagnose vllm.log --format json").parse().unwrap();
    assert_eq!((&report["schema"], &report["figures"]["estimated_max_len"]), (&1.into(), &4352.into()));
}

#[test]
fn it_reads_logs_as_windows_saves_them() {
    let rig = Rig::bare(LADDER);
    let text = real_log().replace("\r\n", "\n").replace('\n', "\r\n");
    let marked = format!("\u{feff}{text}");
    let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    let (little, big) = (u16::to_le_bytes, u16::to_be_bytes);
    for bytes in [marked.clone().into_bytes(), utf16(&marked, little), utf16(&marked, big), utf16(&text, little)] {
        rig.write("vllm.log", bytes);
        assert_eq!(rig.json("diagnose vllm.log")["figures"]["estimated_max_len"], 4352);
    }
}

#[test]
fn what_is_not_a_log_gets_a_clear_message() {
    let rig = Rig::bare(LADDER);
    let binary: Vec<u8> = (0..=255).cycle().take(9000).collect();
    for (bytes, message) in [(&b" \n"[..], "is empty"), (&binary, "binary data"), (b"\x1f\x8b\x08", "compressed")] {
        rig.write("vllm.log", bytes);
        assert_eq!(rig.run("diagnose vllm.log"), 2);
        rig.assert_told(message);
    }
    assert_eq!(rig.run("diagnose absent.log"), 2);
}

fn diagnosed(name: &str) -> (String, serde_json::Value) {
    let rig = Rig::bare(LADDER);
    fs::copy(repository(&format!("tests/fixtures/logs/{name}.log")), rig.path("vllm.log")).unwrap();
    (rig.output("diagnose vllm.log"), rig.json("diagnose vllm.log"))
}

#[test]
fn frames_alone_show_the_extensible_cache_where_a_lower_share_cures_no_warm_up() {
    let (text, report) = diagnosed("warmup--v2-sizing-warmup");
    assert_eq!(report["regime"], "extensible");
    assert!(text.contains("try next") && !text.contains("lower_share"), "{text}");
}

#[test]
fn the_bar_claims_only_what_the_log_states() {
    let (text, report) = diagnosed("kv_capacity--word-wrapped");
    assert!(
        text.contains("27.3 GiB, of a total that the log does not state") && report["memory"]["total_gib"].is_null()
    );
    let (text, report) = diagnosed("unknown_oom--message-alone");
    assert!(text.contains("+ vLLM, not itemised 23.3") && report["memory"]["weights_gib"].is_null());
    assert!(diagnosed("other--disk-full").1["memory"].is_null());
}

#[test]
fn advice_names_the_users_own_ceiling_and_what_is_only_an_estimate() {
    assert!(
        diagnosed("kv_capacity--extensible-capped-no-blocks").0.contains("you set `--gpu-memory-utilization 0.33`")
    );
    assert!(diagnosed("activations--v0-profile-sampler").0.contains("by estimate: "));
}

#[test]
fn advice_starts_from_the_flags_that_an_old_release_echoes() {
    let rig = Rig::bare(LADDER);
    let log = "INFO 05-02 09:14:01 [api_server.py:1] vLLM API server version 0.8.5
INFO 05-02 09:14:01 [api_server.py:2] args: Namespace(model_tag='m', host=None, max_model_len=4096, gpu_memory_utilization=0.6, kv_cache_dtype='fp8', enforce_eager=False)
ValueError: To serve at least one request with the models's max seq len (4096), (0.25 GiB KV cache is needed, which is larger than the available KV cache memory (0.20 GiB).";
    rig.write("vllm.log", log);
    let text = rig.output("diagnose vllm.log");
    assert!(text.contains("you set `--gpu-memory-utilization 0.6`"), "{text}");
    assert!(["fp8_cache", "raise_share", "cap_context"].iter().all(|step| !text.contains(step)), "{text}");
}
