//! Asks the server whether it is up, and checks that the one who answers is our child.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::http::Client;
use crate::host::ports::{self, Owner};
use crate::host::server::{self, Server};
use crate::vllm::{Endpoint, Protocol};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// This host's own kernel refuses a connection at once.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(1);
/// A TLS server may offer only ciphers that we lack. After this many tries, that it listens must be enough.
const MOST_TLS_FAILURES: u32 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Good,
    /// It says itself that its engine is dead.
    Bad,
    NoAnswer,
}

pub async fn health(client: &Client) -> Health {
    health_within(ANSWER_TIMEOUT, client).await
}

pub async fn health_within(limit: Duration, client: &Client) -> Health {
    let ask = async {
        if !client.endpoint.speaks_http() {
            return client.connect().await.map(|_| Health::Good);
        }
        // A middleware may guard `/health` too; any answer but a server error shows a running application.
        client.health().await.map(|status| if status.is_server_error() { Health::Bad } else { Health::Good })
    };
    let health = timeout(limit, ask).await.ok().and_then(Result::ok).unwrap_or(Health::NoAnswer);
    tracing::debug!("health of {}: {health:?}", client.endpoint);
    health
}

/// A full backlog neither takes a connection nor refuses it, and must not hold us up for the kernel's two minutes.
pub async fn is_refused(client: &Client) -> bool {
    timeout(REFUSAL_TIMEOUT, client.connect()).await.is_ok_and(|connection| connection.is_err())
}

/// Looks for the address at which a starting launch answers.
pub struct Probe {
    /// For the address in the user's flags.
    pub typed: Option<Client>,
    /// Otherwise a wrapper or a config file may give vLLM another, and the typed one may be anybody's.
    pub is_typed_sure: bool,
    pub keeper: i32,
}

impl Probe {
    /// Returns when our child answers, or with the name of another process that listens on its address.
    pub async fn until_ready(&self, is_reachable: &AtomicBool) -> Result<Client, String> {
        let start = Instant::now();
        let (mut failures, mut server) = (0, None);
        loop {
            let mut candidates = Vec::from_iter(self.typed.clone());
            if !self.is_typed_sure || self.typed.is_none() {
                server = server.or_else(|| Server::below(self.keeper));
                candidates.splice(..0, self.real_clients(server.as_ref()));
            }
            for client in candidates {
                if !self.is_ours(&client).await? {
                    continue;
                }
                is_reachable.store(true, Ordering::Relaxed);
                let is_tls_given_up = client.endpoint.protocol == Protocol::Https && failures >= MOST_TLS_FAILURES;
                // Users may have found the port first, and a loaded server is slow to answer.
                match health_within(ANSWER_TIMEOUT * (failures + 1).min(12), &client).await {
                    Health::Good => return Ok(client),
                    Health::NoAnswer if is_tls_given_up => return Ok(client),
                    _ => failures += 1,
                }
            }
            sleep((Duration::from_millis(10) + start.elapsed() / 20).min(Duration::from_millis(250))).await;
        }
    }

    /// For the address in the server's own words, and for those on which it listens.
    fn real_clients(&self, server: Option<&Server>) -> Vec<Client> {
        let Some(pid) = server.map(|server| server.pid).or_else(|| server::likeliest_below(self.keeper)) else {
            return vec![];
        };
        let endpoint = server.and_then(|server| Endpoint::of(server.command.flags()));
        let like = endpoint.as_ref().or(self.typed.as_ref().map(|client| &client.endpoint));
        let protocol = like.map_or(Protocol::Http, |endpoint| endpoint.protocol);
        let listening = ports::addresses_of(pid).into_iter().map(|address| Endpoint { address, protocol });
        endpoint.into_iter().chain(listening).map(|endpoint| Client { endpoint, api_key: None }).collect()
    }

    /// vLLM binds its port at once, but refuses connections until start-up is complete.
    async fn is_ours(&self, client: &Client) -> Result<bool, String> {
        let owner = || ports::owner(&client.endpoint.address, self.keeper);
        // An address that is only a guess gets no connection until it is known to be our launch's.
        if !self.is_typed_sure && !matches!(owner(), Owner::Ours | Owner::Unknown) {
            return Ok(false);
        }
        if !timeout(ANSWER_TIMEOUT, client.connect()).await.is_ok_and(|connection| connection.is_ok()) {
            return Ok(false);
        }
        match owner() {
            Owner::Other(holder) if self.is_typed_sure => Err(holder),
            owner => Ok(matches!(owner, Owner::Ours | Owner::Unknown)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;
    use crate::testing::words;
    use crate::vllm::Flags;

    #[tokio::test]
    async fn only_a_closed_port_counts_as_refused() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        rustix::net::listen(&listener, 0).unwrap();
        let address = listener.local_addr().unwrap();
        let _fills_backlog = TcpStream::connect(address).unwrap();
        let flags = Flags::parse(&words(&format!("--host 127.0.0.1 --port {}", address.port())));
        let client = Client { endpoint: Endpoint::of(&flags).unwrap(), api_key: None };
        assert!(!is_refused(&client).await);
        rustix::net::shutdown(&listener, rustix::net::Shutdown::Both).unwrap();
        assert!(is_refused(&client).await);
    }
}
