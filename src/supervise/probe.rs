//! Asks the server whether it is up, and checks that the one who answers is our child.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::http::Client;
use crate::host::ports::{self, Owner};
use crate::vllm::Protocol;

const ANSWER_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Good,
    /// It says itself that its engine is dead.
    Bad,
    NoAnswer,
}

pub async fn health(client: &Client) -> Health {
    let ask = async {
        if !client.endpoint.speaks_http() {
            return client.connect().await.map(|_| Health::Good);
        }
        // A middleware may guard `/health` too; any answer but a server error shows a running application.
        client.health().await.map(|status| if status.is_server_error() { Health::Bad } else { Health::Good })
    };
    timeout(ANSWER_PATIENCE, ask).await.ok().and_then(Result::ok).unwrap_or(Health::NoAnswer)
}

/// Returns when our child answers, or with the name of another process that listens on its address.
pub async fn until_ready(client: &Client, keeper: i32) -> Result<(), String> {
    let start = Instant::now();
    let mut tls_failures = 0;
    loop {
        // vLLM binds its port at once, but refuses connections until start-up is complete.
        if timeout(ANSWER_PATIENCE, client.connect()).await.is_ok_and(|connection| connection.is_ok()) {
            match ports::owner(&client.endpoint.address, keeper) {
                Owner::Other(holder) => return Err(holder),
                Owner::Nobody => {}
                Owner::Ours | Owner::Unknown => match health(client).await {
                    Health::Good => return Ok(()),
                    // It may offer only ciphers that we lack; that it listens must then be enough.
                    Health::NoAnswer if client.endpoint.protocol == Protocol::Https && tls_failures == 20 => {
                        return Ok(());
                    }
                    _ => tls_failures += 1,
                },
            }
        }
        sleep((Duration::from_millis(10) + start.elapsed() / 20).min(Duration::from_millis(250))).await;
    }
}
