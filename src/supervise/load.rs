//! The heaviest work that a server claims to take, sent to it and timed.

use std::cell::Cell;
use std::ops::Range;

use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::api::{self, RequestError};
use super::http::Client;
use super::scrape::Metrics;
use crate::memory::Target;
use crate::report::Load;
use crate::text;

/// Every vocabulary has these, down to one of bytes.
const TOKEN_IDS: Range<u8> = 100..255;
/// For this many steps all requests of a round generate together.
const STEPS_TOGETHER: u64 = 16;
/// Well under the usual limit of 1,024 open files. Beyond it, requests share a connection.
const MOST_CONNECTIONS: u64 = 256;

/// One prompt of the full context, and then the requests at once.
pub struct Workload {
    pub model: String,
    pub generates: bool,
    pub context: u64,
    pub at_once: Target,
    /// The tokens that the server reads in one step.
    pub batch: u64,
}

pub struct Outcome {
    pub load: Load,
    pub was_preempted: bool,
    /// The port is open, so users may have sent requests too.
    pub had_traffic: bool,
}

impl Workload {
    pub async fn run(&self, client: &Client, answered: &Cell<u64>) -> Result<Outcome, RequestError> {
        // With one token to write, the whole reply takes the time to the first.
        let alone = self.round(client, Target { requests: 1, tokens: self.context }, 1, answered).await?;
        let before = Metrics::read(client).await;
        let together = self.round(client, self.at_once, self.reply_tokens(), answered).await?;
        let after = Metrics::read(client).await;
        let rate = |tokens: u64| text::round(tokens as f64 / together.seconds, 1);
        let load = Load {
            context: self.context,
            first_token_seconds: text::round(alone.seconds, 3),
            at_once: self.at_once,
            prompt_tokens_per_second: rate(together.read),
            tokens_per_second: self.generates.then(|| rate(together.written)),
        };
        Ok(Outcome {
            load,
            was_preempted: after.preemptions().zip(before.preemptions()).is_some_and(|(after, before)| after > before),
            had_traffic: after.shows_traffic(&before, self.at_once.requests, together.read),
        })
    }

    /// The first request must still be generating when the last prompt has been read, or they are never held at once.
    fn reply_tokens(&self) -> u64 {
        let Target { requests, tokens } = self.at_once;
        (((requests - 1) * tokens).div_ceil(self.batch) + STEPS_TOGETHER).min(tokens / 2).max(1)
    }

    async fn round(
        &self,
        client: &Client,
        work: Target,
        reply: u64,
        answered: &Cell<u64>,
    ) -> Result<Round, RequestError> {
        let reply = if self.generates { reply } else { 0 };
        let length = work.tokens.saturating_sub(reply).max(1);
        let sharing = work.requests.div_ceil(MOST_CONNECTIONS);
        let counts = (0..work.requests).step_by(sharing as usize).map(|sent| sharing.min(work.requests - sent));
        let mut pending = JoinSet::new();
        for count in counts {
            let (client, (path, request)) = (client.clone(), self.request(count, length, reply));
            let body = request.to_string().into_bytes();
            pending.spawn(async move { (count, api::post(&client, path, api::JSON, body).await) });
        }
        let (began, mut written) = (Instant::now(), 0);
        while let Some(joined) = pending.join_next().await {
            let (count, outcome) = joined.map_err(|error| RequestError::Unanswered(error.to_string()))?;
            written += outcome?["usage"]["completion_tokens"].as_u64().unwrap_or(count * reply);
            answered.set(answered.get() + count);
        }
        Ok(Round { seconds: began.elapsed().as_secs_f64().max(1e-6), read: work.requests * length, written })
    }

    /// Token ids make the length exact, and random ones leave the prefix cache nothing to share.
    fn request(&self, count: u64, length: u64, reply: u64) -> (&'static str, Value) {
        let prompt = || (0..length).map(|_| fastrand::u8(TOKEN_IDS)).collect::<Value>();
        let input = if count == 1 { prompt() } else { (0..count).map(|_| prompt()).collect() };
        if self.generates {
            (api::COMPLETIONS, json!({ "model": self.model, "prompt": input, "max_tokens": reply, "ignore_eos": true }))
        } else {
            (api::EMBEDDINGS, json!({ "model": self.model, "input": input }))
        }
    }
}

struct Round {
    seconds: f64,
    read: u64,
    written: u64,
}
