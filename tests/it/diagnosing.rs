//! `diagnose`. The detector's own tests cover every labelled log.

use std::fs::{self, File};

use testkit::Rig;
use testkit::rig::steps_of;

use crate::{LADDER, repository, repository_text};

fn real_log() -> String {
    repository_text("tests/fixtures/real-logs/0.35.0/kv-too-small.stdout")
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
    for bytes in [marked.clone().into_bytes(), utf16(&marked, little), utf16(&marked, big)] {
        rig.write("vllm.log", bytes);
        assert_eq!(rig.json("diagnose vllm.log")["figures"]["estimated_max_len"], 4352);
    }
    rig.write("vllm.log", utf16(&text, little));
    assert_eq!(rig.run("diagnose vllm.log"), 2);
    rig.assert_told("save it as UTF-8");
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
    let words = rig.output("diagnose vllm.log --ladder-explain");
    (words.split_whitespace().collect::<Vec<_>>().join(" "), rig.json("diagnose vllm.log"))
}

#[test]
fn frames_alone_show_the_extensible_cache_where_a_lower_share_cures_no_warm_up() {
    let report = diagnosed("warmup--v2-sizing-warmup").1;
    assert_eq!(report["regime"], "extensible");
    let next = report["next"].as_array().unwrap();
    assert!(!next.is_empty() && next.iter().all(|change| change["step"] != "lower_share"), "{report}");
}

#[test]
fn the_bar_claims_only_what_the_log_states() {
    let (text, report) = diagnosed("kv_capacity--word-wrapped");
    assert!(text.contains("] 27.3 GiB") && report["memory"]["total_gib"].is_null());
    let (text, report) = diagnosed("unknown_oom--message-alone");
    assert!(text.contains("+ vLLM, not itemised 23.3") && report["memory"]["weights_gib"].is_null());
    assert!(diagnosed("other--disk-full").1["memory"].is_null());
}

#[test]
fn advice_names_the_users_own_ceiling_and_what_is_only_an_estimate() {
    assert!(
        diagnosed("kv_capacity--extensible-capped-no-blocks").0.contains("you set `--gpu-memory-utilization 0.33`")
    );
    assert!(diagnosed("activations--v0-profile-sampler").0.contains("the sampler for 256 sequences needs about"));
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

#[test]
fn each_kind_of_log_from_the_field_gets_its_cause_and_its_advice() {
    let folder = repository("tests/fixtures/field-logs");
    for row in fs::read_to_string(folder.join("expected.tsv")).unwrap().lines().skip(1) {
        let [name, cause, figures, advice] = row.split('\t').collect::<Vec<_>>()[..] else { panic!("{row}") };
        let rig = Rig::bare(LADDER);
        fs::copy(folder.join(name), rig.path("vllm.log")).unwrap();
        let (report, advice) = (rig.json("diagnose vllm.log"), advice.parse::<serde_json::Value>().unwrap());
        assert_eq!(report["cause"], cause, "{name}");
        for (figure, value) in figures.parse::<serde_json::Value>().unwrap().as_object().unwrap() {
            let rounded = |value: &serde_json::Value| value.as_f64().map(|number| (number * 100.0).round());
            assert_eq!(rounded(&report["figures"][figure]), rounded(value), "{name}: {figure}");
        }
        let setting = |change: &serde_json::Value| format!("{} {} {}", change["step"], change["args"], change["env"]);
        let steps = report["next"].as_array().unwrap().iter().map(setting).collect::<Vec<_>>().join(" ");
        let with_hints = format!("{steps} {}", report["hints"]);
        let texts = [("has", &steps, true), ("lacks", &steps, false), ("hint", &with_hints, true)];
        for (key, text, is_wanted) in texts.into_iter().chain([("evidence", &report["evidence"].to_string(), true)]) {
            for part in advice[key].as_array().into_iter().flatten() {
                assert_eq!(text.contains(part.as_str().unwrap()), is_wanted, "{name}: {part} in {text}");
            }
        }
    }
}

fn traceback(frames: &str, error: &str) -> String {
    let frames: Vec<_> = frames.split(' ').map(|name| format!("  File \"x.py\", line 1, in {name}\n")).collect();
    format!("Traceback (most recent call last):\n{}{error}\n", frames.concat())
}

#[test]
fn a_failure_to_pin_is_the_hosts_under_any_of_its_frames() {
    let rig = Rig::bare(LADDER);
    for frame in ["device_loading_context", "_offload_to_cpu_internal", "allocate_embedding_weight"] {
        rig.write("vllm.log", traceback(&format!("load_model {frame}"), "RuntimeError: CUDA error: out of memory"));
        assert_eq!(rig.json("diagnose vllm.log")["cause"], "host_memory", "{frame}");
    }
}

#[test]
fn the_bare_mamba_assertion_gets_fewer_sequences_and_keeps_the_context() {
    let rig = Rig::bare(LADDER);
    let start = "INFO 01-01 00:00:00 [a.py:1] vLLM API server version 0.16.0
INFO 01-01 00:00:00 [a.py:1] Using max model len 32768
INFO 01-01 00:00:00 [a.py:1] Available KV cache memory: 4.0 GiB
INFO 01-01 00:00:00 [a.py:1] GPU KV cache size: 131,072 tokens\n";
    rig.write("vllm.log", format!("{start}{}", traceback("capture_model causal_conv1d_update", "AssertionError")));
    let report = rig.json("diagnose vllm.log");
    let steps = steps_of(&report["next"]);
    assert!(report["cause"] == "kv_capacity" && steps.last().unwrap() == "fewer_seqs", "{report}");
    assert!(!steps.contains(&"cap_context".into()));
}

#[test]
fn the_next_command_is_whole_and_quoted_and_has_no_secret() {
    let rig = Rig::bare(LADDER);
    let echo = r#"{'model_tag': 'org/m', 'api_key': ['hunter2-key'], 'served_model_name': ['a b', "it's"], 'max_model_len': 32768, 'hf_overrides': {'rope': {'factor': 2.0, 'on': True}}, 'enable_prefix_caching': False, 'lora_modules': [LoRAModulePath(name='x', path='y')]}"#;
    let error = "ValueError: To serve at least one request with the model's max seq len (32768), (4.00 GiB KV cache is needed, which is larger than the available KV cache memory (3.50 GiB).";
    let log = format!("INFO 01-01 00:00:00 [a.py:1] non-default args: {echo}\n{}", traceback("run_engine_core", error));
    rig.write("vllm.log", log);
    let (text, report) = (rig.output("diagnose vllm.log"), rig.json("diagnose vllm.log"));
    let command = report["command"].as_str().unwrap();
    assert!(text.contains("command:") && !text.contains("hunter2") && !command.contains("hunter2"), "{text}");
    for word in ["org/m", "a b", "it's", r#"{"rope":{"factor":2.0,"on":true}}"#, "--no-enable-prefix-caching"] {
        assert!(shell_words::split(command).unwrap().contains(&word.to_owned()), "{word} in {command}");
    }
    assert!((24_000.0..28_672.0).contains(&crate::value_of(command, "--max-model-len")), "{command}");
    assert_eq!(report["left_out"], serde_json::json!(["`--lora-modules`"]));
}

#[test]
fn our_own_line_ends_the_launch_before_it_in_either_form_of_the_command() {
    let rig = Rig::bare(LADDER);
    let failure = traceback("run_engine_core load_model", "torch.OutOfMemoryError: CUDA out of memory.");
    for program in ["vllm serve", "python3 -m vllm.entrypoints.openai.api_server"] {
        // At the WARNING level, the second launch has no banner.
        let relaunch = format!("vllm-ladder: launch 2: {program} --model m --cpu-offload-gb 4");
        rig.write("vllm.log", format!("{failure}{relaunch}\nINFO:     Application startup complete.\n"));
        assert_eq!(rig.json("diagnose vllm.log")["cause"], "none", "{program}");
    }
}
