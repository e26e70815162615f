//! `--ladder-listen`: a read-only port that answers for the whole of a boot.
//!
//! It has a thread of its own, and each client has a bounded time and a bounded place, so none can hold up supervision.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::net::{TcpListener, ToSocketAddrs};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Handle};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::Event;
use super::metrics::Metrics;
use super::status::{ENDED, Entry, RELAUNCHING};
use crate::detect::Phase;
use crate::exit::{self, Error, Result};
use crate::host::{self, ports};
use crate::records::Status;
use crate::vllm::{Address, Command, Endpoint};

/// One more pushes out the oldest, so that a probe gets through however many others hold a connection.
const MOST_CLIENTS: usize = 128;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
const MOST_HEAD_BYTES: usize = 16 * 1024;
/// Supervision that takes longer than this to run an empty task is stuck.
const SUPERVISOR_TIMEOUT: Duration = Duration::from_secs(5);

const TEXT: &str = "text/plain; charset=utf-8";

#[derive(Clone)]
pub struct Listener {
    pub port: u16,
    entry: Entry,
    metrics: Arc<Mutex<Metrics>>,
    supervisor: Handle,
}

impl Listener {
    pub fn start(address: &str, command: &Command, entry: Entry) -> Result<Self> {
        let socket = bind(address, command)?;
        let start = || {
            let listener = Self {
                port: socket.local_addr()?.port(),
                entry,
                metrics: Arc::new(Mutex::new(Metrics::new(command, host::name()))),
                supervisor: Handle::current(),
            };
            socket.set_nonblocking(true)?;
            let accepting = listener.clone();
            std::thread::Builder::new().name("listen".into()).spawn(move || {
                Builder::new_current_thread()
                    .enable_all()
                    .build()
                    .map(|runtime| runtime.block_on(accepting.accept(socket)))
            })?;
            io::Result::Ok(listener)
        };
        start().map_err(|error| Error::new(exit::TRY_LATER, format!("cannot listen on {address}: {error}")))
    }

    pub fn tell(&self, event: &Event) {
        self.metrics().update(event);
    }

    pub fn withdraw(&self) {
        self.entry.get().phase = RELAUNCHING.into();
    }

    fn metrics(&self) -> MutexGuard<'_, Metrics> {
        self.metrics.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn accept(self, socket: TcpListener) {
        let Ok(socket) = tokio::net::TcpListener::from_std(socket) else { return };
        let mut clients = VecDeque::<JoinHandle<()>>::new();
        loop {
            let Ok((stream, _)) = socket.accept().await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            clients.retain(|client| !client.is_finished());
            if clients.len() >= MOST_CLIENTS {
                clients.pop_front().inspect(JoinHandle::abort);
            }
            clients.push_back(tokio::spawn(self.clone().serve(stream)));
            // A request that has arrived is answered before a flood can push its client out.
            tokio::task::yield_now().await;
        }
    }

    async fn serve(self, stream: TcpStream) {
        let service = service_fn(|request| self.answer(request));
        let mut builder = http1::Builder::new();
        let connection = builder.keep_alive(false).half_close(true).max_buf_size(MOST_HEAD_BYTES);
        let _ = timeout(CLIENT_TIMEOUT, connection.serve_connection(TokioIo::new(stream), service)).await;
    }

    async fn answer(&self, request: Request<Incoming>) -> std::result::Result<Response<Full<Bytes>>, Infallible> {
        let instance = self.entry.get().clone();
        let phase = |is_good| {
            let status = if is_good { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
            (status, TEXT, format!("{}\n", instance.phase))
        };
        let (status, kind, body) = match request.uri().path() {
            _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
                (StatusCode::METHOD_NOT_ALLOWED, TEXT, "this port is read-only\n".into())
            }
            // A stalled start or a hung server is ours to end, so a platform need only replace a launcher that is stuck.
            "/live" => {
                let is_supervised = timeout(SUPERVISOR_TIMEOUT, self.supervisor.spawn(async {})).await.is_ok();
                phase(is_supervised && instance.phase != ENDED)
            }
            "/ready" => phase(instance.phase == Phase::Serving.to_string()),
            "/metrics" => (StatusCode::OK, "text/plain; version=0.0.4", self.metrics().render(SystemTime::now())),
            "/status" => {
                (StatusCode::OK, "application/json", format!("{:#}\n", serde_json::json!(Status::of_one(instance))))
            }
            _ => (StatusCode::NOT_FOUND, TEXT, "this port has /live, /ready, /status and /metrics\n".into()),
        };
        let mut response = Response::new(Full::from(body));
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
        response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        Ok(response)
    }
}

fn bind(address: &str, command: &Command) -> Result<TcpListener> {
    let refuse = |code, why: String| Error::new(code, format!("`--ladder-listen {address}`: {why}"));
    let mistake =
        |why| refuse(exit::USAGE, why).hint("give an address of this machine and a free port, such as 0.0.0.0:8100");
    let addresses: Vec<_> = address.to_socket_addrs().map_err(|error| mistake(error.to_string()))?.collect();
    let Some(first) = addresses.first().filter(|first| first.port() != 0) else {
        return Err(mistake("it names no port".into()));
    };
    if let Some(Address::Tcp { host, port }) = Endpoint::of(command.flags()).map(|endpoint| endpoint.address)
        && port == first.port()
        && ports::resolve(&host, port)
            .is_some_and(|its| its == *first || its.ip().is_unspecified() || first.ip().is_unspecified())
    {
        return Err(mistake("that is vLLM's own port".into()));
    }
    TcpListener::bind(&addresses[..]).map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => {
            let obstacle = ports::obstacle(&Address::Tcp { host: first.ip().to_string(), port: first.port() });
            refuse(exit::TRY_LATER, obstacle.unwrap_or(error.to_string())).hint("free that port, or give another")
        }
        _ => mistake(error.to_string()),
    })
}
