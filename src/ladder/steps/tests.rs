//! What each step offers, and that the planner takes it where it is the cure.

use serde_json::{Value, json};

use crate::detect::{Detector, Stream};
use crate::ladder::{Attempt, Climb, Decision};
use crate::memory::{Card, Facts};
use crate::model::{Files, Model};
use crate::testing::{llama_8b, llama_70b, model_config, words};
use crate::vllm::{Command, Release};

fn climb(ladder: &str, config: Value, gib: f64, minor: u32, flags: &str) -> Climb {
    let (command, release) = (Command::new(words(&format!("m {flags}"))), Some(Release(0, minor, 2)));
    let facts = Facts {
        release,
        card: Some(Card { total_gib: gib, capability: Some((8, 9)), ..Card::default() }),
        model: Some(Model::new(
            &Files { config, processor: json!({ "max_pixels": 12_845_056 }), ..Files::default() },
            command.flags(),
            release,
        )),
        host_free_gib: Some(64.0),
        ..Facts::default()
    };
    Climb::new(crate::testing::ladder(ladder), command, facts)
}

fn settings(decision: Decision) -> Option<String> {
    let Decision::Launch(Attempt { changes, .. }) = decision else { return None };
    Some(changes.iter().map(crate::ladder::Change::setting).collect::<Vec<_>>().join(" "))
}

fn first(ladder: &str, config: Value, gib: f64, minor: u32, flags: &str) -> Option<String> {
    settings(climb(ladder, config, gib, minor, flags).first())
}

fn after(climb: &mut Climb, log: &str) -> Option<String> {
    let mut detector = Detector::live(&[]);
    detector.feed(Stream::Stdout, log.as_bytes());
    detector.finish();
    settings(climb.after_failure(&detector.diagnosis(), false))
}

fn with(mut config: Value, more: Value) -> Value {
    crate::json::merge(&mut config, more);
    config
}

#[test]
fn a_cut_on_v0_keeps_the_chunked_prefill_that_the_long_context_had() {
    let cut = |minor, flags| first("", llama_8b(), 20.0, minor, flags).unwrap();
    assert!(cut(6, "").contains("--enable-chunked-prefill"), "{}", cut(6, ""));
    assert!(cut(11, "").contains("--max-model-len") && !cut(11, "").contains("chunked"));
    assert!(!cut(6, "--enable-chunked-prefill=False").contains("chunked"));
}

#[test]
fn weights_of_unknown_layers_are_guessed_from_the_dimensions_once_they_did_not_fit() {
    let unknown = with(llama_8b(), json!({ "layer_types": vec!["unheard_of"; 32] }));
    let mut climb = climb("", unknown, 8.0, 11, "--max-model-len 4096");
    assert_eq!(settings(climb.first()).unwrap(), "");
    let log = "INFO 01-01 00:00:00 [a.py:1] Starting to load model m...\ntorch.OutOfMemoryError: CUDA out of memory. Tried to allocate 224.00 MiB. GPU 0 has a total capacity of 8.00 GiB of which 0.10 GiB is free.\n";
    after(&mut climb, log).unwrap();
    // The weights are 15 GiB, of which the card can load 7.5. A guess without the config would move 3.
    let offload = climb.attempt().command.flags().float("cpu-offload-gb").unwrap();
    assert!((7.5..=12.0).contains(&offload), "{offload}");
}

#[test]
fn a_killed_compiler_gets_fewer_jobs_until_there_is_one() {
    let mut climb = climb("", llama_8b(), 80.0, 27, "");
    climb.first();
    let log = "RuntimeError: Ninja build failed. Ninja output:\nFAILED: [code=137] kernel.cuda.o\n";
    let jobs = [(); 3].map(|()| after(&mut climb, log));
    assert_eq!(jobs, [Some("MAX_JOBS=4".into()), Some("MAX_JOBS=1".into()), None]);
}

#[test]
fn pinning_is_turned_on_under_wsl_where_the_release_can() {
    let log = "WARNING 01-01 00:00:00 [a.py:1] Using 'pin_memory=False' as WSL is detected.\nRuntimeError: UVA is not available\n";
    for (minor, cure) in [(27, Some("VLLM_WSL2_ENABLE_PIN_MEMORY=1".to_owned())), (24, None)] {
        let mut climb = climb("", llama_8b(), 80.0, minor, "");
        climb.first();
        assert_eq!(after(&mut climb, log), cure);
    }
}

#[test]
fn a_default_batch_is_raised_for_one_image_and_the_users_is_not() {
    let log = "ValueError: Chunked MM input disabled but max_tokens_per_mm_item (2496) is larger than max_num_batched_tokens (2048).\n";
    for (flags, cure) in
        [("", Some("--max-num-batched-tokens 2496".to_owned())), ("--max-num-batched-tokens 2048", None)]
    {
        let mut climb = climb("", llama_8b(), 48.0, 27, flags);
        climb.first();
        assert_eq!(after(&mut climb, log), cure);
    }
}

#[test]
fn steps_stay_within_the_bounds_of_other_flags() {
    let cut = |flags| first("steps: [cap_context]", llama_8b(), 20.0, 27, flags);
    assert!(
        cut("--max-model-len 128K").is_some()
            && cut("--max-model-len 128K --long-prefill-token-threshold 65536").is_none()
    );
    let flags = "--max-model-len 4096 --max-num-seqs 16384 --max-num-batched-tokens 16384";
    let fewer = |more| first("steps: [fewer_seqs]", llama_8b(), 24.0, 35, &format!("{flags} {more}"));
    assert!(fewer("").is_some() && fewer("--max-num-active-seqs 16000").is_none());
}

#[test]
fn qwen2_gets_no_plain_fp8_cache_but_may_get_one_with_scales() {
    let qwen2 = || with(llama_8b(), json!({ "model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"] }));
    let cache =
        |step: &str, config, minor| first(&format!("steps: [{step}]"), config, 30.0, minor, "--max-model-len 128K");
    assert_eq!(cache("fp8_cache", llama_8b(), 27).unwrap(), "--kv-cache-dtype fp8");
    assert_eq!(cache("fp8_cache", qwen2(), 27), None);
    assert_eq!(cache("int8_cache", qwen2(), 27).unwrap(), "--kv-cache-dtype int8_per_token_head");
    assert_eq!(cache("int8_cache", qwen2(), 19), None);
}

#[test]
fn gpt_oss_gets_fewer_graphs_in_a_form_that_vllm_does_not_override() {
    let log = "INFO 01-01 00:00:00 [a.py:1] Resolved architecture: GptOssForCausalLM\n\
        Capturing CUDA graphs (decode, FULL):   0%\n\
        torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB.\n";
    let cure = |minor, flags: &str| {
        let facts = Facts { release: Some(Release(0, minor, 2)), ..Facts::default() };
        let command = Command::new(words(&format!("m --max-model-len 4096 --max-num-seqs 4 {flags}")));
        let mut climb = Climb::new(crate::testing::ladder("steps: [fewer_graphs]"), command, facts);
        climb.first();
        after(&mut climb, log).unwrap()
    };
    assert!(cure(19, "").starts_with("--max-cudagraph-capture-size"), "{}", cure(19, ""));
    for flags in ["", "--cuda-graph-sizes 256"] {
        let cure = cure(10, flags);
        assert!(cure.contains("cudagraph_capture_sizes") && !cure.contains("--cuda-graph-sizes"), "{cure}");
    }
}

#[test]
fn a_small_card_gives_up_the_margin_before_any_weights() {
    let taken = first("", model_config("llama-3.2-3b"), 7.62, 35, "").unwrap();
    assert!(taken.contains("--kv-cache-memory-bytes") && !taken.contains("offload"), "{taken}");
}

#[test]
fn experts_are_offloaded_first_where_the_release_can() {
    let offload = |minor| {
        first("keep: [quantization]", model_config("qwen3-30b-a3b"), 48.0, minor, "--max-model-len 8192").unwrap()
    };
    assert!(offload(27).contains("--cpu-offload-params experts --cpu-offload-gb"), "{}", offload(27));
    assert!(offload(14).contains("--cpu-offload-gb") && !offload(14).contains("experts"));
}

#[test]
fn a_video_that_follows_the_context_gets_a_number_and_keeps_the_weights_on_the_card() {
    let taken = first("", model_config("qwen2.5-vl-7b"), 22.0, 35, "").unwrap();
    assert!(taken.contains("--max-model-len") && !taken.contains("auto") && !taken.contains("offload"), "{taken}");
    let kept = first("keep: [max-model-len]", model_config("qwen2.5-vl-7b"), 29.0, 35, "").unwrap();
    assert!(kept.contains(r#"{"video":0}"#) && !kept.contains("offload"), "{kept}");
}

#[test]
fn lora_slots_and_a_draft_give_way_where_a_ladder_names_them() {
    let flags = "--max-model-len 8192 --enable-lora --max-loras 8 --max-lora-rank 256";
    assert_eq!(first("steps: [fewer_loras]", llama_8b(), 24.0, 27, flags).unwrap(), "--max-loras 2");
    let flags = r#"--max-model-len 32768 --language-model-only --speculative-config '{"method":"mtp","num_speculative_tokens":16}' --kv-cache-memory-bytes 1400M --enforce-eager"#;
    let mut climb = climb("steps: [smaller_draft]", model_config("qwen3.5-9b"), 80.0, 35, flags);
    let log = "ValueError: To serve at least one request with the model's max seq len (32768), (2.0 GiB KV cache is needed, which is larger than the available KV cache memory (1.37 GiB).\n";
    let taken = settings(climb.first()).filter(|taken| !taken.is_empty()).or_else(|| after(&mut climb, log)).unwrap();
    assert!(taken.starts_with("--speculative-config") && !taken.contains(":16"), "{taken}");
}

#[test]
fn a_cache_that_several_gpus_copy_is_divided_among_them() {
    let config = || with(llama_70b(), json!({ "num_key_value_heads": 2 }));
    let divided = |ranks| {
        first("steps: [context_parallel]", config(), 80.0, 27, &format!("-tp {ranks} --kv-cache-memory-bytes 3G"))
    };
    assert_eq!(divided(8).unwrap(), "--decode-context-parallel-size 2");
    assert_eq!(divided(2), None);
}

#[test]
fn an_offload_states_its_reason_its_price_and_a_way_out() {
    let mut climb = climb("keep: [quantization]", llama_70b(), 80.0, 27, "--max-model-len 32768");
    climb.facts.host_free_gib = Some(256.0);
    let Decision::Launch(attempt) = climb.first() else { panic!() };
    let offload = attempt.changes.last().unwrap();
    assert!(
        offload.why.starts_with("the weights need about")
            && offload.price.as_ref().unwrap().contains("tokens a second")
    );
    let way_out = climb.way_out(Some(4096));
    assert!(way_out[0].contains("32,768 tokens") && way_out[0].contains("4 such GPUs"), "{way_out:?}");
}

#[test]
fn a_target_that_cannot_fit_is_refused_with_the_nearest_that_can() {
    let ladder = |target: &str| format!("target: {target}\nsteps: [cap_context]");
    let Decision::Stop(verdict) = climb(&ladder("8x32K"), llama_8b(), 32.0, 27, "").first() else { panic!() };
    let nearest: Vec<_> = verdict.hints[0].split(": ").nth(1).unwrap().split(" and ").collect();
    assert!(nearest[0].ends_with("x32768") && nearest[1].starts_with("8x"), "{nearest:?}");
    for target in nearest {
        assert!(first(&ladder(target), llama_8b(), 32.0, 27, "").is_some(), "{target}");
    }
    assert_eq!(first(&ladder("2x8K"), llama_8b(), 32.0, 27, "--max-model-len 8192").unwrap(), "");
    assert_eq!(first(&ladder("300x64"), llama_8b(), 32.0, 27, "--max-model-len 8192").unwrap(), "--max-num-seqs 300");
}

#[test]
fn an_oom_while_serving_keeps_most_of_the_context_even_if_the_first_cure_misses() {
    let mut climb = climb("", llama_8b(), 24.0, 27, "--max-model-len 40960");
    let start = |cache: f64| {
        format!(
            "INFO 01-01 00:00:00 [a.py:1] Model loading took 14.99 GiB\nINFO 01-01 00:00:00 [a.py:1] Available KV cache memory: {cache:.2} GiB\n"
        )
    };
    climb.first();
    let oom = "INFO:     Application startup complete.\ntorch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.00 GiB. GPU 0 has a total capacity of 24.00 GiB of which 0.90 GiB is free.\n";
    after(&mut climb, &(start(5.1) + oom)).unwrap();
    let share = climb.attempt().command.flags().float("gpu-memory-utilization").unwrap_or(0.92);
    let cache = 5.1 - 24.0 * (0.92 - share) - 0.2;
    let small = format!(
        "ValueError: To serve at least one request with the model's max seq len (40960), (5.00 GiB KV cache is needed, which is larger than the available KV cache memory ({cache:.2} GiB).\n"
    );
    after(&mut climb, &(start(cache) + &small)).unwrap();
    assert!(climb.attempt().command.flags().count("max-model-len") >= Some(24_000), "{:?}", climb.attempt().changes);
}
