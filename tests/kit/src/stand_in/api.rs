//! The API server process: binds at once, starts the engine, and listens only when that is up.

use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, exit};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use signal_hook::iterator::Signals;

use super::http::{self, Server};
use super::log::{Log, traceback};
use super::{ENGINE_VARIABLE, journal, park};
use crate::options::Words;
use crate::world::{Fault, World};

#[derive(Default)]
pub struct State {
    pub is_serving: AtomicBool,
    pub is_stopping: AtomicBool,
    pub has_failed: AtomicBool,
    pub preemptions: AtomicU64,
    pub tokens: AtomicU64,
}

pub fn run(world: &World, words: &Words, args: &[String]) {
    let signals = Signals::new([libc::SIGTERM, libc::SIGINT, libc::SIGUSR1]).unwrap();
    let env: serde_json::Map<_, _> = std::env::vars().map(|(name, value)| (name, value.into())).collect();
    let group = rustix::process::getpgrp().as_raw_nonzero().get();
    journal(&json!({ "event": "launch", "pid": std::process::id(), "group": group, "args": args, "env": env }));
    let log = Log { world, process: "APIServer" };
    greet(&log, words);
    let socket = http::bind(world, words).unwrap_or_else(|_| {
        log.raw(&traceback("<module> create_server_socket", "OSError: [Errno 98] Address already in use"));
        exit(1)
    });

    let (link, engines_end) = UnixStream::pair().unwrap();
    let mut engine = Command::new(std::env::current_exe().unwrap());
    let mut child = engine
        .args(std::env::args_os().skip(1))
        .env(ENGINE_VARIABLE, "1")
        .stdin(OwnedFd::from(engines_end))
        .spawn()
        .unwrap();
    drop(engine);
    let (state, engine_pid) = (Arc::new(State::default()), Pid::from_child(&child));
    std::thread::scope(|scope| {
        scope.spawn(|| handle_signals(signals, &log, words, &state, engine_pid));
        let mut context = String::new();
        if BufReader::new(&link).read_line(&mut context).unwrap_or(0) == 0 {
            let code =
                child.wait().unwrap().signal().map_or(String::new(), |signal| format!("'EngineCore': -{signal}"));
            let error = format!(
                "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {{{code}}}"
            );
            log.raw(&traceback("<module> run_server wait_for_engine_startup", &error));
            exit(1);
        }
        state.is_serving.store(true, SeqCst);
        if let Some(socket) = socket {
            log.info("Starting vLLM server on http://127.0.0.1");
            socket.listen(128).unwrap();
            log.raw("INFO:     Application startup complete.");
            let (context, tokens) = context.trim().split_once(' ').unwrap();
            let (context, cache_tokens) = (context.parse().unwrap(), tokens.parse().unwrap());
            let server =
                Server { log: &log, words, state: &state, engine: Arc::new(link.into()), context, cache_tokens };
            scope.spawn(move || server.serve(&socket));
        }
        journal(&json!({ "event": "serving" }));
        child.wait().unwrap();
        if !state.is_stopping.load(SeqCst) {
            state.has_failed.store(true, SeqCst);
            log.record(
                "ERROR",
                &traceback(
                    "output_handler",
                    "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.",
                ),
            );
        }
        // As vLLM does, it exits 0 whether or not it was asked to stop.
        if world.has(&Fault::KeepsAlive) && !state.is_stopping.load(SeqCst) { park() } else { exit(0) }
    });
}

pub(super) fn greet(log: &Log, words: &Words) {
    let (world, minor) = (log.world, log.world.minor());
    if let Some(complaint) = words.complaint(minor) {
        eprintln!("usage: vllm serve [model_tag] [options]\nvllm serve: error: {complaint}");
        exit(2);
    }
    log.info(&format!("vLLM API server version {}", world.version));
    log.info(&format!("non-default args: {}", words.echo(minor)));
    if let Some(Fault::Crashes(text, code)) = world.faults.iter().find(|fault| matches!(fault, Fault::Crashes(..))) {
        log.raw(text);
        exit(*code);
    }
    let run = crate::memory::start(world, &crate::options::Options::of(words, false), 0.0);
    if minor >= 10 {
        log.info(&format!("Resolved architecture: {}\nUsing max model len {}", world.model.class(), run.asked_context));
    }
    if run.is_chunked && minor < 32 {
        log.info(&format!("Chunked prefill is enabled with max_num_batched_tokens={}.", run.batch));
    }
}

fn handle_signals(mut signals: Signals, log: &Log, words: &Words, state: &State, engine: Pid) {
    for signal in &mut signals {
        journal(&json!({ "event": "signal", "number": signal }));
        let is_serving = state.is_serving.load(SeqCst);
        if signal == libc::SIGUSR1
            || log.world.has(&Fault::IgnoresSigterm)
            || !is_serving && log.world.has(&Fault::SwallowsSigtermWhileStarting)
        {
            continue;
        }
        if !is_serving {
            // The engine is left behind, as it is when the real one is still starting.
            log.raw(&traceback("<module> wait_for_engine_startup", "KeyboardInterrupt: terminated"));
            exit(1);
        }
        state.is_stopping.store(true, SeqCst);
        log.info("[shutdown] API server: shutdown triggered");
        // Requests in flight take the whole timeout.
        std::thread::sleep(Duration::from_secs_f64(words.number("shutdown-timeout").unwrap_or(0.0)));
        journal(&json!({ "event": "drained" }));
        let _ = kill_process(engine, Signal::KILL);
        if state.has_failed.load(SeqCst) {
            exit(0);
        }
    }
}
