//! The engine process. Like vLLM's, it does not watch its parent.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write, stderr, stdin, stdout};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::process::exit;
use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process, setsid};
use serde_json::json;

use super::log::{Log, traceback};
use super::{flood_block, journal, park};
use crate::memory::{self, AfterWarmup, Failure, Media, Place, Regime, Run};
use crate::options::{Options, Words};
use crate::world::{Fault, Pastime, World};

const FAILED_TO_START: &str = "EngineCore failed to start.";

pub fn run(world: &World, words: &Words) {
    if world.has(&Fault::EngineLeavesGroup) {
        setsid().unwrap();
    }
    if world.has(&Fault::IgnoresSigterm) {
        signal_hook::flag::register(libc::SIGTERM, std::sync::Arc::default()).unwrap();
    }
    journal(&json!({ "event": "engine", "pid": std::process::id() }));
    // Older torch reads only this name.
    let expandable =
        std::env::var("PYTORCH_CUDA_ALLOC_CONF").is_ok_and(|value| value.contains("expandable_segments:True"));
    let options = Options::of(words, expandable);
    let run = memory::start(world, &options, crate::judge::jitter(&options));
    let log = Log { world, process: if world.minor() < 20 { "EngineCore_DP0" } else { "EngineCore" } };
    if world.has(&Fault::MemoryLingers) {
        fs::write(World::file("lingering"), "12").unwrap();
    }
    narrate(&log, words, &options, &run);
    match &run.failure {
        Some(Failure::KilledByKernel) => kill_process(getpid(), Signal::KILL).unwrap(),
        Some(failure) => {
            log.failure(FAILED_TO_START, failure, &run);
            journal(&json!({ "event": "fatal" }));
            if world.has(&Fault::HangsAfterOom) { park() } else { exit(1) }
        }
        None => serve(&log, &run),
    }
}

/// The log of one start, without its processes. The world must have no faults and no delay.
pub fn transcript(world: &World, words: &Words, options: &Options) -> (Run, String) {
    let (run, log) = (crate::judge::launch(world, options), Log { world, process: "EngineCore" });
    if let Some(complaint) = words.complaint(world.minor()) {
        let text = format!("vllm serve: error: {complaint}\n");
        return (Run { failure: Some(Failure::Refused(complaint)), ..run }, text);
    }
    let text = super::log::captured(|| {
        super::api::greet(&log, words);
        narrate(&log, words, options, &run);
        match &run.failure {
            Some(Failure::KilledByKernel) => {
                log.raw("RuntimeError: Engine core initialization failed. Failed core proc(s): {'EngineCore': -9}");
            }
            Some(failure) => log.failure(FAILED_TO_START, failure, &run),
            None => {}
        }
    });
    (run, text)
}

fn serve(log: &Log, run: &Run) {
    journal(&json!({ "event": "holds", "pid": std::process::id(), "gib": run.held }));
    log.info("init engine (profile, create kv cache, warmup model) took 0.22 seconds");
    let mut api = File::from(stdin().as_fd().try_clone_to_owned().unwrap());
    let _ = writeln!(api, "{} {}", run.context, run.tokens.unwrap_or(0));
    for request in BufReader::new(stdin()).lines().map_while(Result::ok) {
        if let Some(failure) = memory::demanding_request(log.world, run).filter(|_| request == "demanding") {
            log.failure("EngineCore encountered a fatal error.", &failure, run);
            exit(1);
        }
        let _ = writeln!(api, "done");
    }
    park();
}

fn raise(log: &Log, error: &str) -> ! {
    log.record(
        "ERROR",
        &format!("{FAILED_TO_START}\n{}", traceback("run_engine_core determine_available_memory", error)),
    );
    exit(1)
}

fn narrate(log: &Log, flags: &Words, options: &Options, run: &Run) {
    let (world, minor) = (log.world, log.world.minor());
    let engine = if minor < 8 { "an" } else { "a V1" };
    let chunked = if run.is_chunked { "True" } else { "False" };
    log.info(&format!("Initializing {engine} LLM engine (v{}) with config: model='m', max_seq_len={}, device_config=cuda, enable_chunked_prefill={chunked}, seed=0", world.version, run.asked_context));
    if matches!(run.failure, Some(Failure::Busy { .. } | Failure::Oom { place: Place::Device, .. })) {
        return;
    }
    log.info(if minor < 34 { "Starting to load model m..." } else { "Loading model from scratch..." });
    misbehave(world);
    if run.offloaded > 0.0 && minor >= 17 {
        log.info(&format!("Total CPU offloaded parameters: {:.2}", run.offloaded));
    }
    let Some(weights) = run.weights else { return };
    log.raw("Loading safetensors checkpoint shards:   0% Completed | 0/1 [00:00<?, ?it/s]\rLoading safetensors checkpoint shards: 100% Completed | 1/1 [00:00<00:00,  3.74it/s]");
    log.info(&if minor < 8 {
        format!("Loading model weights took {weights:.4} GB")
    } else {
        format!("Model loading took {weights:.2} GiB memory and 3.9 seconds")
    });
    if let Some(Media { modality, item_tokens, items }) = run.media {
        log.info(&format!("Encoder cache will be initialized with a budget of {} tokens, and profiled with {items} {modality} items of the maximum feature size.", item_tokens.max(run.batch)));
    }
    for fault in &world.faults {
        match fault {
            Fault::RaisesWith(flag, error) if flags.has(flag) => raise(log, error),
            Fault::ProfilingRace if File::create_new(World::file("neighbour-left")).is_ok() => {
                raise(
                    log,
                    "AssertionError: Error in memory profiling. Initial free memory 46.12 GiB, current free memory 49.73 GiB.",
                );
            }
            _ => {}
        }
    }
    narrate_cache(log, options, run);
}

fn narrate_cache(log: &Log, options: &Options, run: &Run) {
    let (world, minor) = (log.world, log.world.minor());
    let Some(cache) = run.first_cache else { return };
    if options.cache_bytes.is_some() {
        log.info(&format!("Initial free memory 20.00 GiB, reserved {cache:.2} GiB memory for KV Cache as specified by kv_cache_memory_bytes config and skipped memory profiling. If OOM'ed, check the difference of initial free memory."));
    } else if minor < 8 {
        log.info(&format!("the current vLLM instance can use total_gpu_memory ({:.2}GiB) x gpu_memory_utilization ({:.2})\nPyTorch activation peak memory takes 1.00GiB; the rest of the memory reserved for KV Cache is {cache:.2}GiB.", world.gpu.total_gib, run.share));
    } else if minor > 8 {
        if run.regime == Regime::GraphsEstimated {
            log.info("CUDA graph memory profiling is enabled (default since v0.21.0).");
        }
        log.info(&format!("Available KV cache memory: {cache:.2} GiB"));
    }
    let capture = || {
        if let Some(graphs) = run.graphs {
            log.raw("Capturing CUDA graphs (FULL):   0%|          | 0/35 [00:00<?, ?it/s]\rCapturing CUDA graphs (FULL): 100%|██████████| 35/35 [00:13<00:00,  2.50it/s]");
            log.info(&format!("Graph capturing finished in 15 secs, took {graphs:.2} GiB"));
        }
    };
    if run.regime == Regime::Extensible {
        capture();
    }
    if let Some(AfterWarmup { free, allocated_peak, reservation_growth, cache }) = run.after_warmup {
        let kept = allocated_peak.max(reservation_growth);
        log.info(&format!("Memory after warmup: {free:.2} GiB free, 0.00 GiB committed to the KV cache, {kept:.2} GiB kept for transient activations ({allocated_peak:.2} GiB allocated at peak, {reservation_growth:.2} GiB of torch reservation growth); 2257 KV cache blocks ({:.2} GiB) fit within the requested {:.2} GiB.", cache.max(0.0), run.share * world.gpu.total_gib));
    }
    let Some(tokens) = run.tokens else { return };
    match (options.fits_context, run.context < run.asked_context) {
        (true, true) if minor >= 34 && run.context < 8192 => {
            log.record(
                "WARNING",
                &format!(
                    "--max-model-len auto reduced max_model_len from {} to {} (1 GiB left for the KV cache).",
                    run.asked_context, run.context
                ),
            );
        }
        (true, true) => log.info(&format!(
            "Auto-fit max_model_len: reduced from {} to {} to fit in available GPU memory",
            run.asked_context, run.context
        )),
        (true, false) => log.info(&format!(
            "Auto-fit max_model_len: full model context length {} fits in available GPU memory",
            run.context
        )),
        _ => {}
    }
    let grouped = if tokens < 1000 { tokens.to_string() } else { format!("{},{:03}", tokens / 1000, tokens % 1000) };
    let size = if minor < 8 {
        format!("# GPU blocks: {}, # CPU blocks: 2048", tokens / 16)
    } else {
        format!("GPU KV cache size: {grouped} tokens")
    };
    log.info(&format!(
        "{size}\nMaximum concurrency for {} tokens per request: {:.2}x",
        run.context,
        tokens as f64 / run.context as f64
    ));
    if run.failure.is_none() {
        std::thread::sleep(Duration::from_millis(world.port_delay_ms));
    }
    if run.regime != Regime::Extensible {
        capture();
    }
}

fn misbehave(world: &World) {
    for fault in &world.faults {
        match fault {
            Fault::Gate(pastime) => wait_at_gate(*pastime),
            Fault::Says(text) => eprintln!("{text}"),
            Fault::Alternates(count) => {
                for number in 0..*count {
                    let line = format!("line {number:06} {} end\n", "x".repeat(100));
                    let _ =
                        if number % 2 == 0 { stdout().write(line.as_bytes()) } else { stderr().write(line.as_bytes()) };
                }
            }
            Fault::Floods(kind, bytes) => {
                let (block, mut out) = (flood_block(*kind), File::from(stdout().as_fd().try_clone_to_owned().unwrap()));
                (0..bytes.div_ceil(block.len() as u64)).for_each(|_| drop(out.write_all(&block)));
                let _ = out.write_all(b"\n");
                journal(&json!({ "event": "flooded" }));
            }
            _ => {}
        }
    }
}

fn wait_at_gate(pastime: Pastime) {
    journal(&json!({ "event": "gate" }));
    let mut connection = (pastime == Pastime::Receive).then(|| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
    });
    while !World::file("gate").exists() {
        if let Some((sender, receiver)) = &mut connection {
            sender.write_all(&[0; 8192]).unwrap();
            receiver.read_exact(&mut [0; 8192]).unwrap();
        }
        if pastime == Pastime::Download {
            fs::write(World::file("download"), vec![0; 32_768]).unwrap();
        }
        if pastime != Pastime::Spin {
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}
