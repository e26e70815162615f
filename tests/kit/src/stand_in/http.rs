//! vLLM's routes, and a few under `/test` that make things happen.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustls::pki_types::PrivateKeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};
use socket2::{SockAddr, Socket, Type};

use super::api::State;
use super::journal;
use super::log::Log;
use crate::options::Words;
use crate::{Fault, World};

const QUOTED_OOM: &str = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 96.00 MiB.";
/// A prompt of this many tokens is a demanding request.
const LONG_PROMPT: usize = 2048;

pub fn bind(world: &World, words: &Words) -> io::Result<Option<Socket>> {
    if words.has("headless") {
        return Ok(None);
    }
    let host = words.text("host").unwrap_or("127.0.0.1").parse().unwrap();
    let address = match words.text("uds") {
        Some(path) => SockAddr::unix(path)?,
        None => SocketAddr::new(host, words.count("port").unwrap() as u16).into(),
    };
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    if !address.is_unix() {
        socket.set_reuse_address(true)?;
        socket.set_reuse_port((8..=23).contains(&world.minor()))?;
    }
    socket.bind(&address).map(|()| Some(socket))
}

pub struct Server<'a> {
    pub log: &'a Log<'a>,
    pub words: &'a Words,
    pub state: &'a State,
    pub engine: Arc<Mutex<UnixStream>>,
    pub context: u64,
    pub cache_tokens: u64,
}

impl Server<'_> {
    pub fn serve(&self, socket: &Socket) {
        let tls = self.words.has("ssl-certfile").then(self_signed);
        std::thread::scope(|scope| {
            while let Ok((stream, _)) = socket.accept() {
                scope.spawn(|| match &tls {
                    _ if self.words.has("grpc") => Ok(()),
                    Some(config) => {
                        self.answer(StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), stream))
                    }
                    None => self.answer(stream),
                });
            }
        });
    }

    fn answer(&self, stream: impl Read + Write) -> io::Result<()> {
        let mut stream = BufReader::new(stream);
        let head: Vec<String> =
            stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else { return Ok(()) };
        let header = |name: &str| {
            head.iter()
                .filter_map(|line| line.split_once(": "))
                .find(|(key, _)| key.eq_ignore_ascii_case(name))
                .map(|(_, value)| value)
        };
        let mut body = vec![0; header("content-length").map_or(0, |length| length.parse().unwrap())];
        stream.read_exact(&mut body)?;
        let key = self.words.text("api-key").map(str::to_owned).or(std::env::var("VLLM_API_KEY").ok());
        let is_refused =
            path.starts_with("/v1") && key.is_some_and(|key| header("authorization") != Some(&format!("Bearer {key}")));
        let (status, body) =
            if is_refused { (401, json!({ "error": "Unauthorized" })) } else { self.route(path, &body) };
        journal(&json!({ "event": "request", "path": path, "status": status }));
        let body = body.as_str().map_or_else(|| body.to_string(), str::to_owned);
        let length = body.len() + usize::from(path == "/v1/completions" && self.log.world.has(&Fault::BreaksOff));
        stream.get_mut().write_all(
            format!("HTTP/1.1 {status} X\r\ncontent-length: {length}\r\nconnection: close\r\n\r\n{body}").as_bytes(),
        )?;
        stream.get_mut().flush()
    }

    fn route(&self, path: &str, body: &[u8]) -> (u16, Value) {
        let name = self.words.text("served-model-name").or(self.words.text("model"));
        let request: Value = serde_json::from_slice(body).unwrap_or_default();
        let task = if self.log.world.model.is_pooling { "/v1/embeddings" } else { "/v1/completions" };
        let status = match path {
            "/health" if self.state.has_failed.load(SeqCst) => 503,
            "/health" => self.good_health(),
            "/is_sleeping" if self.words.has("enable-sleep-mode") => {
                return (200, json!({ "is_sleeping": World::file("asleep").exists() }));
            }
            "/is_paused" if World::file("paused").exists() => return (200, json!({ "is_paused": true })),
            _ if path.starts_with("/health_generate?") && self.log.world.minor() >= 35 => {
                return self.health_generate(path);
            }
            "/v1/models" => return (200, json!({ "data": [{ "id": name, "max_model_len": self.context }] })),
            "/metrics" if !self.log.world.has(&Fault::NoMetrics) => return (200, self.metrics().into()),
            _ if path == task && request["model"] == json!(name) => return self.complete(&request),
            "/test/demanding" => self.ask_engine("demanding"),
            "/test/quote" => {
                self.log.info(&format!("Received request cmpl-1: prompt: '{QUOTED_OOM}'"));
                self.log.raw(&super::log::traceback("run_engine_core run_busy_loop", QUOTED_OOM));
                200
            }
            "/test/preempt" => {
                self.log
                    .info("Engine 000: Avg prompt throughput: 9.0 tokens/s, Preemptions: 3, GPU KV cache usage: 99.9%");
                200
            }
            "/test/sicken" => {
                self.state.has_failed.store(true, SeqCst);
                200
            }
            _ => 404,
        };
        (status, json!({}))
    }

    fn good_health(&self) -> u16 {
        for fault in self.log.world.faults.iter().filter(|_| World::file("busy").exists()) {
            if let Fault::SlowHealth(seconds) = fault {
                std::thread::sleep(Duration::from_secs_f64(*seconds));
            }
        }
        200
    }

    /// The engine answers between its steps, and the question outlives its caller.
    fn health_generate(&self, path: &str) -> (u16, Value) {
        if World::file("asleep").exists() {
            return (503, json!({ "status": "not_ready", "reason": "sleeping" }));
        }
        let limit = Duration::from_secs_f64(path.split_once("timeout_s=").unwrap().1.parse().unwrap());
        let (engine, (answered, answer)) = (self.engine.clone(), std::sync::mpsc::channel());
        std::thread::spawn(move || answered.send(ask(&engine, "plain")));
        match answer.recv_timeout(limit) {
            Ok(200) => (200, json!({})),
            Ok(_) => (503, json!({ "status": "not_ready", "reason": "engine_dead" })),
            Err(_) => (503, json!({ "status": "not_ready", "reason": "probe_timeout" })),
        }
    }

    fn metrics(&self) -> String {
        let (blocks, preemptions) = (self.cache_tokens / 16, self.state.preemptions.load(SeqCst));
        let tokens = self.state.tokens.load(SeqCst);
        let running = if self.log.world.has(&Fault::HasTraffic) { 30 } else { 0 };
        format!(
            "vllm:num_requests_running{{engine=\"0\"}} {running}.0\n\
             vllm:generation_tokens_total{{engine=\"0\"}} {tokens}.0\n\
             vllm:num_preemptions_total{{engine=\"0\"}} {preemptions}.0\n\
             vllm:cache_config_info{{block_size=\"16\",engine=\"0\",num_gpu_blocks=\"{blocks}\"}} 1.0\n"
        )
    }

    fn complete(&self, request: &Value) -> (u16, Value) {
        let (world, prompt) = (self.log.world, request.get("prompt").unwrap_or(&request["input"]));
        let (text, reply) = (prompt.as_str().unwrap_or_default(), request["max_tokens"].as_u64().unwrap_or(0) as usize);
        let prompts = if prompt[0].is_array() { prompt.as_array().unwrap() } else { std::slice::from_ref(prompt) };
        let length = prompts[0].as_array().map_or(text.split(' ').count(), Vec::len);
        for prompt in prompts {
            let opening = prompt.as_array().map(|ids| &ids[..ids.len().min(16)]);
            journal(&json!({ "event": "prompt", "tokens": length + reply, "opening": opening }));
        }
        if (length + reply) as u64 > self.context {
            return (400, json!({ "error": { "message": "This model's maximum context length is exceeded." } }));
        }
        let mut words = continuation(text, reply);
        for fault in &world.faults {
            match fault {
                Fault::Replies(status, body) => return (*status, body.as_str().into()),
                Fault::NonsenseWith(flag) if self.words.has(flag) => words = " pe 0".repeat(reply / 2),
                Fault::CrashesOnRequestWith(flag) if self.words.has(flag) => {
                    let error = super::log::traceback("run_engine_core run_busy_loop", "ValueError: no such kernel");
                    self.log.record("ERROR", &format!("EngineCore encountered a fatal error.\n{error}"));
                    self.state.has_failed.store(true, SeqCst);
                    return (500, json!({}));
                }
                Fault::HoldsPrompts(least) if length >= *least => {
                    crate::rig::holds_within(Duration::from_secs(600), || World::file("gate").exists());
                }
                Fault::PreemptsWithout(flag) if length >= LONG_PROMPT && !self.words.has(flag) => {
                    self.state.preemptions.fetch_add(1, SeqCst);
                }
                _ => {}
            }
        }
        let is_demanding = world.has(&Fault::EveryRequestIsDemanding) || length >= LONG_PROMPT;
        match self.ask_engine(if is_demanding { "demanding" } else { "plain" }) {
            200 => (
                200,
                json!({ "choices": [{ "text": words }], "usage": { "completion_tokens": reply * prompts.len() } }),
            ),
            status => (status, json!({})),
        }
    }

    fn ask_engine(&self, request: &str) -> u16 {
        let status = ask(&self.engine, request);
        self.state.tokens.fetch_add(1, SeqCst);
        status
    }
}

fn ask(engine: &Mutex<UnixStream>, request: &str) -> u16 {
    let (engine, mut answer) = (engine.lock().unwrap(), String::new());
    let _ = writeln!(&*engine, "{request}").and_then(|()| BufReader::new(&*engine).read_line(&mut answer));
    if answer.is_empty() { 500 } else { 200 }
}

/// Each word is the one that followed the last two words before.
fn continuation(prompt: &str, count: usize) -> String {
    let mut words: Vec<_> = prompt.split(' ').collect();
    let given = words.len();
    for _ in 0..count {
        let earlier = words.windows(3).find(|run| words.ends_with(&run[..2]));
        words.push(earlier.map_or("and", |run| run[2]));
    }
    words[given..].iter().flat_map(|word| [" ", word]).collect()
}

#[allow(deprecated, reason = "the only provider that builds without a large C library")]
fn self_signed() -> Arc<ServerConfig> {
    let pair = rcgen::generate_simple_self_signed(["llm.example".to_owned()]).unwrap();
    let key = PrivateKeyDer::Pkcs8(pair.signing_key.serialize_der().into());
    let builder = ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .with_safe_default_protocol_versions();
    Arc::new(builder.unwrap().with_no_client_auth().with_single_cert(vec![pair.cert.der().clone()], key).unwrap())
}
