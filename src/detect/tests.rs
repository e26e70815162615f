use std::fs;
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use serde_json::Value;

use super::*;
use crate::testing::seeded;

const OOM: &str = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity \
                   of 23.55 GiB of which 512.00 MiB is free.";

const LABELLED_LOGS: usize = 71;

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

fn diagnose(log: impl AsRef<[u8]>) -> Diagnosis {
    diagnose_with(&[], log.as_ref(), usize::MAX)
}

fn diagnose_with(patterns: &[UserPattern], log: &[u8], chunk: usize) -> Diagnosis {
    let mut detector = Detector::saved(patterns);
    log.chunks(chunk).for_each(|bytes| detector.feed(Stream::Stdout, bytes));
    detector.finish();
    detector.diagnosis()
}

struct Labelled {
    name: String,
    log: String,
    cause: Cause,
    figures: Value,
}

impl Labelled {
    fn all() -> Vec<Self> {
        let table = fs::read_to_string(fixtures().join("logs/expected.tsv")).unwrap();
        let rows = table.lines().skip(1).map(|row| row.split('\t').collect::<Vec<_>>());
        let read = |name| fs::read_to_string(fixtures().join("logs").join(name)).unwrap();
        rows.map(|row| Self {
            name: row[0].into(),
            log: read(row[0]),
            cause: row[1].parse().unwrap(),
            figures: serde_json::from_str(row[2]).unwrap(),
        })
        .collect()
    }

    fn mismatch(&self, log: &str) -> Option<String> {
        let found = diagnose(log);
        let figures = serde_json::to_value(&found.figures).unwrap();
        let wrong = self.figures.as_object().unwrap().iter().any(|(name, value)| figures[name] != *value);
        (found.cause != self.cause || wrong)
            .then(|| format!("{}: {} {figures} {:?}", self.name, found.cause, found.evidence))
    }
}

fn assert_labels_hold(change: impl Fn(&Labelled) -> String) {
    let all = Labelled::all();
    assert_eq!(all.len(), LABELLED_LOGS);
    let wrong: Vec<_> = all.iter().filter_map(|case| case.mismatch(&change(case))).collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

fn each_line(log: &str, change: impl Fn(&str) -> String) -> String {
    log.lines().map(|line| change(line) + "\n").collect()
}

fn is_plain(case: &Labelled) -> bool {
    !case.log.contains('\x1b') && !case.log.starts_with('{') && !case.name.contains("wrapped")
}

#[test]
fn labelled_logs_come_out_as_labelled() {
    assert_labels_hold(|case| case.log.clone());
}

#[test]
fn labels_survive_a_terminal_that_cuts_lines_at_its_width() {
    for width in [60, 80, 100, 120, 200] {
        let cut = |line: &str| {
            line.chars().collect::<Vec<_>>().chunks(width).map(String::from_iter).collect::<Vec<_>>().join("\n")
        };
        assert_labels_hold(|case| if is_plain(case) { each_line(&case.log, cut) } else { case.log.clone() });
    }
}

#[test]
fn labels_survive_floods_between_the_lines() {
    let flood = "INFO 01-02 03:04:05 [logger.py:1] Added a thing to the queue of things, nothing more\n".repeat(420);
    assert_labels_hold(|case| {
        let pad = |line: &str| {
            if line.contains(" INFO ") || line.contains("failed to start") {
                format!("{flood}{line}")
            } else {
                line.into()
            }
        };
        if is_plain(case) { each_line(&case.log, pad) } else { case.log.clone() }
    });
}

#[test]
fn labels_survive_being_pasted_through_a_web_page() {
    assert_labels_hold(|case| {
        let pasted = case.log.replace(' ', "\u{a0}").replace('\'', "’").replace('"', "”");
        if is_plain(case) { pasted } else { case.log.clone() }
    });
}

#[test]
fn labels_survive_dockers_json_files() {
    assert_labels_hold(|case| {
        each_line(&case.log, |line| serde_json::json!({"log": format!("{line}\n"), "stream": "stdout"}).to_string())
    });
}

#[test]
fn the_last_of_two_launches_counts() {
    let earlier = fs::read_to_string(fixtures().join("logs/weights--v2-runner-no-hint.log")).unwrap();
    assert_labels_hold(|case| {
        let starts_plainly = ["non-default args", "server version", "usage: ", "failed to start"]
            .iter()
            .any(|text| case.log.contains(text));
        if starts_plainly { format!("{earlier}{}", case.log) } else { case.log.clone() }
    });
}

fn real_cause(version: &str, case: &str) -> Cause {
    match (version, case) {
        (_, "kv-too-small" | "len-estimate-plus1" | "kv-under-one-block" | "share-too-small") => Cause::KvCapacity,
        ("0.35.0", "share-too-large") => Cause::GpuBusy,
        (_, "len-over-model") | ("0.10.2", "fp8" | "len-auto") => Cause::FlagRejected,
        (_, "kill-engine-startup") => Cause::HostMemory,
        (_, "kill-engine-serving" | "missing-model" | "missing-model-offline" | "port-taken" | "unknown-flag")
        | ("0.35.0", "second-vllm" | "sigterm-startup" | "group-sigterm-startup") => Cause::Other,
        _ => Cause::None,
    }
}

#[test]
fn real_logs_come_out_right_live_and_saved() {
    let mut checked = 0;
    for version in ["0.10.2", "0.35.0"] {
        let paths =
            fs::read_dir(fixtures().join("real-logs").join(version)).unwrap().map(|entry| entry.unwrap().path());
        for path in paths.filter(|path| path.extension().unwrap() == "stdout") {
            let (out, err) = (fs::read(&path).unwrap(), fs::read(path.with_extension("stderr")).unwrap());
            let expected = real_cause(version, path.file_stem().unwrap().to_str().unwrap());
            let mut live = Detector::live(&[]);
            live.feed(Stream::Stdout, &out);
            live.feed(Stream::Stderr, &err);
            assert_eq!(live.diagnosis().cause, expected, "{path:?}: {:?}", live.diagnosis().evidence);
            assert_eq!(diagnose([out, err].concat()).cause, expected, "{path:?}");
            checked += 1;
        }
    }
    assert_eq!(checked, 55);
}

#[test]
fn real_figures_are_read() {
    let read = |name: &str| diagnose(fs::read(fixtures().join("real-logs").join(name)).unwrap());
    for name in ["0.35.0/kv-too-small.stdout", "0.35.0/kv-too-small.stderr"] {
        assert_eq!(read(name).figures.count(Figure::EstimatedMaxLen), Some(4352));
    }
    assert_eq!(read("0.10.2/kv-too-small.stdout").figures.count(Figure::EstimatedMaxLen), Some(46592));
    let auto = read("0.35.0/len-auto.stdout");
    assert_eq!(
        (auto.context(), auto.cache_tokens(), auto.version.as_deref()),
        (Some(4352), Some(4480.0), Some("0.35.0"))
    );
}

#[test]
fn each_wording_has_its_cause() {
    let frames = |function: &str| {
        format!(
            "Traceback (most recent call last):\n  File \"a.py\", line 1, in run_engine_core\n  File \"b.py\", line 2, in {function}\n    code()\n"
        )
    };
    let cases = [
        (
            "f",
            "ValueError: Free memory on device cuda:0 (9.1/79.2 GiB) on startup is less than the engine's budget after excluding external process's weights (0.9, 50.0 GiB)",
            Cause::GpuBusy,
        ),
        (
            "f",
            "ValueError: Externally held weights on device 0 (60/79 GiB) exceed the desired GPU memory utilization (0.5, 39 GiB)",
            Cause::KvCapacity,
        ),
        (
            "f",
            "ValueError: Cannot auto-fit max_model_len: not enough GPU memory available to serve even a single token.",
            Cause::KvCapacity,
        ),
        (
            "f",
            "ValueError: frontend multimodal GPU decoding reserves 4 GiB (2 x 2), but only 1 GiB is available for the KV cache.",
            Cause::KvCapacity,
        ),
        (
            "f",
            "ValueError: Available memory on node 0 (9/31 GiB) on kv cache allocation is less than requested memory for kv (-1.2/6.2 GiB).",
            Cause::KvCapacity,
        ),
        ("_check_enough_kv_cache_memory", "ValueError: The pool is smaller than a request", Cause::KvCapacity),
        ("profile_run", "RuntimeError: Triton Error [CUDA]: out of memory", Cause::Activations),
        (
            "capture_model",
            "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
            Cause::GraphCapture,
        ),
        ("capture_model", "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED", Cause::Other),
        ("capture_model", "RuntimeError: CUDA error: an illegal memory access was encountered", Cause::Other),
        (
            "capture_model",
            "RuntimeError: Buffer overflow when allocating memory for batch_prefill_tmp_v. Increase the workspace buffer size.",
            Cause::Other,
        ),
        ("load_model", "OSError: bigscience/BLOOM has no room for zoom", Cause::Other),
        ("load_model", "OSError: acme/OutOfMemory-bot is not a valid model identifier", Cause::Other),
        ("init_device", "RuntimeError: NCCL error: unhandled cuda error", Cause::Other),
        ("f", "vendor.AllocError: accelerator ran OUT OF MEMORY", Cause::UnknownOom),
        ("f", "RuntimeError: not enough device memory for the arena", Cause::UnknownOom),
        (
            "load_model",
            "RuntimeError: [enforce fail] DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes.",
            Cause::HostMemory,
        ),
        ("_maybe_offload_to_cpu", "RuntimeError: CUDA error: out of memory", Cause::HostMemory),
        (
            "f",
            "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.",
            Cause::HostMemory,
        ),
        ("f", "NotImplementedError: FlashAttention does not support fp8 kv-cache on this device.", Cause::FlagRejected),
        ("f", "NotImplementedError: FP8 KV cache on CPU requires x86 with AVX-512 or AMX", Cause::FlagRejected),
        (
            "f",
            "ValueError: No valid attention backend found for cuda with Config(kv_cache_dtype=auto). Reasons: {X: [kv_cache_dtype not supported]}",
            Cause::Other,
        ),
        ("f", "ValueError: Unknown quantization method: bitsandbytes.", Cause::FlagRejected),
    ];
    for (function, message, cause) in cases {
        let found = diagnose(frames(function) + message);
        assert_eq!((found.cause, found.evidence.unwrap().line), (cause, 5), "{message}");
    }
    let nccl = "node:1:1 [0] alloc.h:1 NCCL WARN Cuda failure 2 'out of memory'\n".to_owned() + &frames("profile_run");
    assert_eq!(diagnose(nccl + "RuntimeError: NCCL error: unhandled cuda error").cause, Cause::Activations);
}

#[test]
fn a_last_word_ends_a_launch_only_once_its_failure_is_explained() {
    let last_word = "RuntimeError: Engine core initialization failed. See root cause above.\n";
    let error =
        format!("ERROR 01-02 03:04:05 [a.py:1] EngineCore failed to start.\nERROR 01-02 03:04:05 [a.py:1] {OOM}\n");
    let start = "INFO 01-02 03:04:05 [a.py:1] vLLM API server version 0.11.2\nINFO 01-02 03:04:05 [a.py:1] Starting to load model m\n";
    let overtaken = diagnose([start, last_word, &error].concat());
    assert_eq!((overtaken.cause, overtaken.version.as_deref()), (Cause::Weights, Some("0.11.2")));
    let broken_install = "ModuleNotFoundError: No module named 'vllm'";
    assert_eq!(diagnose([start, &error, last_word, broken_install].concat()).cause, Cause::Other);
}

#[test]
fn harmless_lines_are_no_trouble() {
    let warning = "WARNING 01-02 03:04:05 [a.py:1] ";
    for log in [
        format!("{warning}First inference may OOM due to autotuner\n{warning}Traceback (most recent call last):\n{warning}{OOM}"),
        format!("{warning}This may cause out-of-memory errors"),
        "2026-01-02 03:04:05,123 - WARNING - autotuner.py:1 - [Autotuner]: OOM detected, falling back to default tactic".into(),
        "[rank0]:[W102 03:04:05.1 CUDACachingAllocator.cpp:1] expandable_segments: memory mapping failed with OOM on device 0".into(),
        format!("[rank0]:E0102 03:04:05.123000 12 torch/_inductor/select_algorithm.py:1] {OOM} Ignoring this choice."),
        format!("Exception ignored in: <function f>\nTraceback (most recent call last):\n  File \"a.py\", line 1, in __del__\n{OOM}"),
        format!("INFO 01-02 03:04:05 [logger.py:1] Received request 1: prompt: 'ERROR 01-02 03:04:05 [a.py:1]\n{OOM}'"),
        format!("vllm-ladder: evidence: {OOM}"),
        "Nov 05 10:26:59 node kernel: Out of memory: Killed process 12 (chrome) total-vm:1kB\nINFO 01-02 03:04:05 [a.py:1] Starting to load model m".into(),
        format!("{OOM}\nINFO 01-02 03:04:05 [a.py:1] init engine (profile, create kv cache, warmup model) took 1 s"),
    ] {
        assert_eq!(diagnose(&log).cause, Cause::None, "{log}");
    }
}

#[test]
fn a_handled_oom_is_not_fatal_and_an_unhandled_one_is() {
    for (outermost, trouble) in
        [("autotune", Trouble::Possible(Cause::Warmup)), ("worker_busy_loop", Trouble::Fatal(Cause::Warmup))]
    {
        let mut detector = Detector::live(&[]);
        let log = format!(
            "Traceback (most recent call last):\n  File \"a.py\", line 1, in {outermost}\n  File \"a.py\", line 1, in kernel_warmup\n{OOM}\n"
        );
        detector.feed(Stream::Stderr, log.as_bytes());
        assert_eq!(detector.trouble(), trouble);
    }
}

#[test]
fn an_error_that_ends_a_thread_or_a_helper_or_is_logged_is_not_fatal() {
    let traceback = |header: &str, functions: &str, error: &str| {
        let frames = functions.split(' ').map(|name| format!("{header}  File \"a.py\", line 1, in {name}\n"));
        format!("{header}Traceback (most recent call last):\n{}{header}{error}\n", frames.collect::<String>())
    };
    let logged = "ERROR 01-02 03:04:05 [a.py:1] ";
    for log in [
        traceback("", "_bootstrap_inner run _report_usage_worker", "PermissionError: [Errno 13] Permission denied"),
        traceback("", "_bootstrap_inner run execute_method", OOM),
        traceback(logged, "load_plugins <module>", "ImportError: no such kernel"),
        traceback("", "<module> main", "json.decoder.JSONDecodeError: Expecting value"),
        "Killed\n".into(),
        "Bus error (core dumped)\n".into(),
    ] {
        let mut detector = Detector::live(&[]);
        detector.feed(Stream::Stderr, log.as_bytes());
        assert!(matches!(detector.trouble(), Trouble::Possible(_)), "{log}");
    }
}

#[test]
fn a_native_crash_keeps_its_last_words_behind_a_flood() {
    let flood = "DEBUG 01-02 03:04:05 [a.py:1] Mapped one more tensor to shard 0\n".repeat(2000);
    for (last_words, cause) in [
        ("terminate called after throwing an instance of 'std::bad_alloc'", Cause::HostMemory),
        ("[node:1 :0:1] Caught signal 11 (Segmentation fault: address not mapped)", Cause::Other),
        ("double free or corruption (out)", Cause::Other),
        ("Illegal instruction (core dumped)", Cause::Other),
    ] {
        let found = diagnose(format!("{flood}{last_words}\n"));
        assert_eq!((found.cause, found.evidence.unwrap().text.as_str()), (cause, last_words));
    }
}

#[test]
fn interleaved_ranks_keep_their_own_frames() {
    let line = |rank: u8, text: &str| {
        format!("(RayWorkerWrapper pid=7{rank}, ip=198.51.100.2) ERROR 01-02 03:04:05 [w.py:1] {text}\n")
    };
    let log = [
        line(0, "Traceback (most recent call last):"),
        line(0, "  File \"a.py\", line 1, in capture_model [repeated 3x across cluster]"),
        line(1, "Traceback (most recent call last):"),
        line(1, "  File \"a.py\", line 1, in determine_available_memory"),
        line(1, "RuntimeError: Connection reset by peer"),
        line(0, OOM),
    ];
    assert_eq!(diagnose(log.concat()).cause, Cause::GraphCapture);
}

#[test]
fn a_cut_line_gives_no_wrong_figure() {
    let found = diagnose(
        "ValueError: To serve at least one request with the model's max seq len (8192), (1 GiB KV cache is needed, the estimated maximum model length is 43",
    );
    assert_eq!((found.cause, found.figure(Figure::EstimatedMaxLen)), (Cause::KvCapacity, None));
}

#[test]
fn user_patterns_come_before_the_table() {
    let pattern = |regex: &str, cause| [UserPattern { regex: regex_automata::meta::Regex::new(regex).unwrap(), cause }];
    let cause = |patterns: &[UserPattern], log: &str| diagnose_with(patterns, log.as_bytes(), 7).cause;
    assert_eq!(cause(&pattern("pool is dry", Cause::Weights), "the pool is dry"), Cause::Weights);
    assert_eq!(cause(&pattern("Tried to", Cause::Warmup), OOM), Cause::Warmup);
    assert_eq!(cause(&pattern("Tried to", Cause::None), OOM), Cause::None);
}

#[test]
fn memory_stays_bounded() {
    let mut detector = Detector::live(&[]);
    for rank in 0..3000 {
        detector.feed(
            Stream::Stdout,
            format!("(Worker_TP{rank} pid={rank}) Traceback (most recent call last):\nmore\n").as_bytes(),
        );
        detector.feed(Stream::Stderr, &[b'x'; 4096]);
        assert!(detector.held_bytes() < 600 * 1024);
    }
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn chunk_boundaries_do_not_matter(index in 0..LABELLED_LOGS, chunk in 1..900_usize) {
        let log = &Labelled::all()[index].log;
        prop_assert_eq!(diagnose_with(&[], log.as_bytes(), chunk), diagnose(log));
    }

    #[test]
    fn prefixes_do_not_matter(
        index in 0..LABELLED_LOGS,
        prefix in prop_oneof![
            "Nov [12][0-9] 10:2[0-9]:34 node-[a-z] (vllm|vllm-ladder)\\[[0-9]{1,5}\\]: ",
            "2026-12-19T16:06:46\\.[0-9]{9}Z (stdout F )?",
            "(vllm-ladder|llm)-[0-9] {1,3}\\| ",
            "\\[pod/vllm-[a-f0-9]{5}/vllm\\] ",
            "\\[[a-z]{2,8}\\] |[a-z]{3,8}> |\\x1b\\[3[0-9]m[a-z]{4}\\x1b\\[0m \\| ",
        ],
    ) {
        let case = &Labelled::all()[index];
        prop_assert_eq!(case.mismatch(&each_line(&case.log, |line| format!("{prefix}{line}"))), None);
    }

    #[test]
    fn damaged_logs_never_panic(index in 0..LABELLED_LOGS, edits in prop::collection::vec((any::<usize>(), any::<u8>()), 0..200)) {
        let mut log = Labelled::all().swap_remove(index).log.into_bytes();
        for (at, byte) in edits {
            let at = at % log.len();
            log[at] = byte;
        }
        let lines = log.split(|byte| *byte == b'\n').count() as u64;
        prop_assert!(diagnose(&log).evidence.is_none_or(|evidence| evidence.line <= lines));
    }
}

#[test]
fn a_refusal_that_a_step_can_cause_names_the_steps_flag() {
    for (flag, error) in [
        ("max-loras", "Static data-parallel LoRA requires max_cpu_loras == max_loras."),
        ("max-num-batched-tokens", "Chunked prefill is disabled, but one step fits only 4093 prompt tokens"),
        ("max-num-batched-tokens", "Consider increasing max_num_batched_tokens or decreasing num_speculative_tokens"),
        ("max-num-batched-tokens", "Prefill chunks aligned to 1024 tokens need max_num_batched_tokens >= 1280"),
        ("mamba-ssm-cache-dtype", "Stochastic rounding for Mamba cache requires the SSM cache to be float16"),
        ("language-model-only", "--language-model-only is incompatible with cudagraph_mm_encoder=True"),
    ] {
        let header = "pydantic_core._pydantic_core.ValidationError: 1 validation error for VllmConfig";
        for log in [format!("ValueError: {error}"), format!("{header}\n  Value error, {error}")] {
            assert_eq!(diagnose(&log).rejected_flag.as_deref(), Some(flag), "{log}");
        }
    }
    let warning = "WARNING 01-01 00:00:00 [a.py:1] This may lead to suboptimal performance. Consider increasing \
                   max_num_batched_tokens to accommodate the additional draft token slots";
    assert_eq!(diagnose(warning).cause, Cause::None);
}

#[test]
fn our_own_verdict_counts_where_vllms_lines_explain_nothing() {
    let verdict = "vllm-ladder: giving up with exit code 75: it does not fit while other processes hold 9.0 GiB\n";
    let served = "INFO:     Application startup complete.\nvllm-ladder: stopped\n";
    assert_eq!(diagnose(format!("{served}{verdict}")).cause, Cause::GpuBusy);
    let failure = format!("{OOM}\nvllm-ladder: launch 1 failed while starting: unknown_oom (it ran out)\n{verdict}");
    assert_eq!(diagnose(&failure).figure(Figure::TriedGib), Some(2.0));
    assert_eq!(diagnose(format!("{failure}{verdict}")).cause, Cause::GpuBusy);
    assert_eq!(diagnose(format!("{verdict}vllm-ladder: launch 1: vllm serve m\n{served}")).cause, Cause::None);
}
