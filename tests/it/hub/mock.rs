//! A Hub on loopback. Like the real one it redirects small files within itself, and weights to another origin.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use serde_json::{Value, json};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Manner {
    #[default]
    Sound,
    Silent,
    /// It gives the config, and then never finishes a header.
    StallsOnWeights,
    IgnoresRanges,
    /// A login page in place of every answer.
    Portal,
    /// A status and its `X-Error-Code`.
    Refuses(u16, &'static str),
    RedirectsForEver,
    /// It lists two files on a page.
    Pages,
    /// It lists the first three files, and links to no more.
    Truncates,
    /// It closes the connection a byte before the end of each answer.
    BreaksOff,
    /// Every token has expired, and the model is public.
    RefusesTokens,
}

pub struct Request {
    pub is_to_storage: bool,
    /// The path, or for a tunnel the host.
    pub target: String,
    pub authorization: Option<String>,
}

#[derive(Default)]
pub struct State {
    pub manner: Manner,
    pub requests: Vec<Request>,
    pub bytes_sent: usize,
    /// Where every branch is.
    pub commit: &'static str,
    /// By `/OWNER/MODEL/resolve/REVISION/FILE`: its first bytes, and its length. The rest is zeros.
    files: BTreeMap<String, (Vec<u8>, u64)>,
}

#[derive(Clone)]
pub struct Hub {
    pub address: String,
    storage: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn start() -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [address, storage] =
            listeners.each_ref().map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        let hub = Self { address, storage, state: Arc::default() };
        for (listener, is_storage) in listeners.into_iter().zip([false, true]) {
            let hub = hub.clone();
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let hub = hub.clone();
                    thread::spawn(move || hub.converse(&stream, is_storage));
                }
            });
        }
        hub
    }

    pub fn down() -> Self {
        let hub = Self::start();
        hub.state().manner = Manner::Refuses(503, "");
        hub
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// `at` is `OWNER/MODEL`, with `@REVISION` unless that is `main`.
    pub fn put(&self, at: &str, file: &str, start: Vec<u8>, length: u64) {
        let (model, revision) = at.split_once('@').unwrap_or((at, "main"));
        self.state().files.insert(format!("/{model}/resolve/{revision}/{file}"), (start, length));
    }

    pub fn put_json(&self, at: &str, file: &str, value: &Value) {
        self.put(at, file, value.to_string().into(), value.to_string().len() as u64);
    }

    fn converse(&self, mut stream: &TcpStream, mut is_to_storage: bool) -> io::Result<()> {
        let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
        loop {
            let head: Vec<_> = lines.by_ref().take_while(|line| !line.is_empty()).collect();
            let Some(target) = head.first().and_then(|line| line.split(' ').nth(1)) else { return Ok(()) };
            let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name)).map(str::to_owned);
            let authorization = header("authorization: ");
            self.state().requests.push(Request { is_to_storage, target: target.into(), authorization });
            let last_byte = header("range: bytes=0-").map(|end| end.parse().unwrap());
            // As a proxy, it is its own far end.
            let answer = if head[0].starts_with("CONNECT") {
                is_to_storage = self.storage.ends_with(target);
                b"HTTP/1.1 200 OK\r\n\r\n".to_vec()
            } else if self.state().manner == Manner::RefusesTokens && header("authorization: ").is_some() {
                response(401, "", b"")
            } else {
                self.answer(target, last_byte, is_to_storage)
            };
            self.state().bytes_sent += answer.len();
            if self.state().manner == Manner::BreaksOff {
                return stream.write_all(&answer[..answer.len() - 1]);
            }
            stream.write_all(&answer)?;
        }
    }

    fn answer(&self, target: &str, last_byte: Option<u64>, is_to_storage: bool) -> Vec<u8> {
        let state = self.state();
        let redirect = |location: String| response(302, &format!("location: {location}\r\n"), b"Found");
        match state.manner {
            Manner::Silent => return vec![],
            Manner::StallsOnWeights if is_to_storage => return b"HTTP/1.1 206 X\r\ncontent-length: 99\r\n\r\n1".into(),
            Manner::Portal => return response(200, "", b"<html>Please sign in</html>"),
            Manner::Refuses(status, code) => return response(status, &format!("x-error-code: {code}\r\n"), b""),
            Manner::RedirectsForEver => return redirect(target.into()),
            _ => {}
        }
        if target.contains("/revision/") {
            return response(200, "", json!({ "sha": state.commit }).to_string().as_bytes());
        }
        if let Some(tree) = target.strip_prefix("/api/models") {
            return state.listing(tree);
        }
        let cached = target.strip_prefix("/api/resolve-cache");
        let Some((start, length)) = state.files.get(cached.unwrap_or(target)) else { return response(404, "", b"") };
        match (is_to_storage || cached.is_some(), target.contains(".json")) {
            (false, true) => return redirect(format!("/api/resolve-cache{target}")),
            (false, false) => return redirect(format!("{}{target}", self.storage)),
            (true, _) => {}
        }
        let range = last_byte.filter(|_| state.manner != Manner::IgnoresRanges);
        let mut body = start.clone();
        body.resize(range.map_or(1 << 20, |last| last + 1).min(*length) as usize, 0);
        response(if range.is_some() { 206 } else { 200 }, "", &body)
    }
}

impl State {
    fn listing(&self, tree: &str) -> Vec<u8> {
        let (tree, query) = tree.split_once('?').unwrap_or((tree, ""));
        let folder = tree.replace("/tree/", "/resolve/") + "/";
        let entry = |(path, (_, size)): (&String, &(Vec<u8>, u64))| {
            let path = path.strip_prefix(&folder).filter(|path| query == "recursive=true" || !path.contains('/'))?;
            Some(json!({ "type": "file", "path": path, "size": size }))
        };
        let entries: Vec<_> = self.files.iter().filter_map(entry).collect();
        let start = query.strip_prefix("cursor=").map_or(0, |cursor| cursor.parse().unwrap());
        let (end, link) = match self.manner {
            Manner::Pages if start + 2 < entries.len() => (
                start + 2,
                format!("link: <https://hub.invalid/api/models{tree}?cursor={}>; rel=\"next\"\r\n", start + 2),
            ),
            Manner::Truncates => (3, String::new()),
            _ => (entries.len(), String::new()),
        };
        response(if entries.is_empty() { 404 } else { 200 }, &link, json!(entries[start..end]).to_string().as_bytes())
    }
}

fn response(status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    [format!("HTTP/1.1 {status} X\r\n{headers}content-length: {}\r\n\r\n", body.len()).as_bytes(), body].concat()
}
