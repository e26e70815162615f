//! Where and how a server started with given flags will answer.

use std::fmt;
use std::path::PathBuf;

use super::Flags;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Tcp { host: String, port: u16 },
    Unix(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Http,
    Https,
    /// HTTPS that demands a client certificate, which we do not have.
    MutualTls,
    Grpc,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub address: Address,
    pub protocol: Protocol,
}

impl Endpoint {
    /// `None` for a node that serves no requests, or a port that only vLLM will know.
    pub fn of(flags: &Flags) -> Option<Self> {
        if flags.is_headless() {
            return None;
        }
        let protocol = match (flags.has("ssl-certfile"), flags.count("ssl-cert-reqs")) {
            _ if flags.is_on("grpc") => Protocol::Grpc,
            (true, Some(2)) => Protocol::MutualTls,
            (true, _) => Protocol::Https,
            (false, _) => Protocol::Http,
        };
        if let Some(path) = flags.text("uds").filter(|_| protocol != Protocol::Grpc) {
            return Some(Self { address: Address::Unix(path.into()), protocol });
        }
        let port = if flags.is_on("data-parallel-multi-port-external-lb") {
            flags.count("data-parallel-supervisor-port").unwrap_or(9256)
        } else {
            flags.count("port").unwrap_or(8000)
        };
        let port = u16::try_from(port).ok().filter(|port| *port != 0)?;
        let host = flags.text("host").filter(|host| !["", "None"].contains(host)).unwrap_or("0.0.0.0");
        Some(Self { address: Address::Tcp { host: host.trim_matches(['[', ']']).to_owned(), port }, protocol })
    }

    pub fn speaks_http(&self) -> bool {
        matches!(self.protocol, Protocol::Http | Protocol::Https)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
            Self::Unix(path) => write!(f, "{}", path.display()),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = match (&self.address, self.protocol) {
            (Address::Unix(_), _) => "unix",
            (_, Protocol::Http) => "http",
            (_, Protocol::Https | Protocol::MutualTls) => "https",
            (_, Protocol::Grpc) => "grpc",
        };
        write!(f, "{scheme}://{}", self.address)
    }
}
