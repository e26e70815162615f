//! vLLM's routes, and a few under `/test` that make things happen.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rustls::pki_types::PrivateKeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};
use socket2::{SockAddr, Socket, Type};

use super::api::State;
use super::journal;
use super::log::Log;
use crate::World;
use crate::options::Words;

pub const QUOTED_OOM: &str = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 96.00 MiB.";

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
    pub engine: UnixStream,
    pub context: u64,
}

impl Server<'_> {
    pub fn serve(&self, socket: &Socket) {
        let tls = self.words.has("ssl-certfile").then(self_signed);
        while let Ok((stream, _)) = socket.accept() {
            let _ = match &tls {
                _ if self.words.has("grpc") => Ok(()),
                Some(config) => self.answer(StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), stream)),
                None => self.answer(stream),
            };
        }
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
        let body = body.to_string();
        stream.get_mut().write_all(
            format!("HTTP/1.1 {status} X\r\ncontent-length: {}\r\nconnection: close\r\n\r\n{body}", body.len())
                .as_bytes(),
        )?;
        stream.get_mut().flush()
    }

    fn route(&self, path: &str, body: &[u8]) -> (u16, Value) {
        let name = self.words.text("served-model-name").or(self.words.text("model"));
        let request: Value = serde_json::from_slice(body).unwrap_or_default();
        let task = if self.log.world.model.is_pooling { "/v1/embeddings" } else { "/v1/completions" };
        let status = match path {
            "/health" if self.state.has_failed.load(SeqCst) => 503,
            "/health" => 200,
            "/v1/models" => return (200, json!({ "data": [{ "id": name, "max_model_len": self.context }] })),
            _ if path == task && request["model"] == json!(name) => {
                self.ask_engine(if self.log.world.has(&crate::Fault::EveryRequestIsDemanding) {
                    "demanding"
                } else {
                    "plain"
                })
            }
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

    fn ask_engine(&self, request: &str) -> u16 {
        let mut answer = String::new();
        let _ = writeln!(&self.engine, "{request}").and_then(|()| BufReader::new(&self.engine).read_line(&mut answer));
        if answer.is_empty() { 500 } else { 200 }
    }
}

#[allow(deprecated, reason = "the only provider that builds without a large C library")]
fn self_signed() -> Arc<ServerConfig> {
    let pair = rcgen::generate_simple_self_signed(["llm.example".to_owned()]).unwrap();
    let key = PrivateKeyDer::Pkcs8(pair.signing_key.serialize_der().into());
    let builder = ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .with_safe_default_protocol_versions();
    Arc::new(builder.unwrap().with_no_client_auth().with_single_cert(vec![pair.cert.der().clone()], key).unwrap())
}
