//! Checks a server that is up for signs of life: its counters first, and a probe only when they stand still.

use std::time::Duration;

use hyper::StatusCode;
use procfs::process::Process;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until, timeout};

use super::api::{self, COMPLETIONS, EMBEDDINGS, RequestError};
use super::hang::{Check, Counters, Processes, Silence};
use super::http::Client;
use super::scrape::Metrics;
use crate::host::processes;

/// The part of one core above which the server computes. One that is idle and is being scraped stays far below it.
const COMPUTING_SHARE: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reply {
    Alive,
    /// vLLM says that its engine does not answer.
    EngineSilent,
    None,
    /// The server has no probe that we may use.
    Unavailable,
}

pub struct Checker {
    client: Client,
    keeper: i32,
    period: Duration,
    may_send_requests: bool,
    has_sleep_mode: bool,
    has_health_generate: bool,
    progress: Option<Vec<f64>>,
    cpu_seconds: (Instant, f64),
}

impl Checker {
    pub fn new(client: Client, keeper: i32, period: Duration, may_send_requests: bool, has_sleep_mode: bool) -> Self {
        Self {
            client,
            keeper,
            period,
            may_send_requests,
            has_sleep_mode,
            has_health_generate: true,
            progress: None,
            cpu_seconds: (Instant::now(), 0.0),
        }
    }

    pub async fn check(&mut self) -> Check {
        if self.counters_if_unmoved().await.is_none() {
            return Check::Alive;
        }
        let began = Instant::now();
        // The sample after the probe counts CPU time from here.
        self.sample_processes();
        // vLLM's own verdict comes at the end of its time, and needs a moment to reach us.
        let reply = timeout(self.period * 3 / 2, self.probe()).await.unwrap_or(Reply::None);
        tracing::debug!("the counters stand still, so the server was probed: {reply:?}");
        // A probe waits behind a full queue, and one that was answered must not pass for traffic at the next check.
        let Some(counters) = self.counters_if_unmoved().await else { return Check::Alive };
        if reply == Reply::Alive || reply == Reply::Unavailable && counters != Counters::ShowRequests {
            return Check::Alive;
        }
        // A probe that fails at once leaves no time in which to see what the processes do.
        sleep_until(began + self.period).await;
        Check::Silent(Silence {
            is_confirmed: reply == Reply::EngineSilent,
            counters,
            processes: self.sample_processes(),
        })
    }

    async fn counters_if_unmoved(&mut self) -> Option<Counters> {
        let metrics = Metrics::read_within(self.period / 2, &self.client).await;
        let Some(progress) = metrics.progress() else { return Some(Counters::Missing) };
        let has_moved = self.progress.replace(progress.clone()).is_some_and(|earlier| earlier != progress);
        (!has_moved).then_some(if metrics.has_requests() { Counters::ShowRequests } else { Counters::ShowNoRequests })
    }

    async fn probe(&mut self) -> Reply {
        if self.has_health_generate {
            let path = format!("/health_generate?timeout_s={}", self.period.as_secs_f64());
            let Ok(response) = self.client.get(&path).await else { return Reply::None };
            let body: Value = serde_json::from_slice(&response.body).unwrap_or_default();
            match body["reason"].as_str() {
                _ if response.status.is_success() => return Reply::Alive,
                Some("sleeping" | "paused") => return Reply::Alive,
                Some("probe_timeout" | "engine_dead") => return Reply::EngineSilent,
                // Its forward pass may fail on a server that takes real requests.
                _ => self.has_health_generate = response.status != StatusCode::NOT_FOUND,
            }
        }
        // A request would kill a sleeping engine, and wait for a paused one.
        for state in ["is_sleeping", "is_paused"] {
            let Ok(response) = self.client.get(&format!("/{state}")).await else { return Reply::None };
            let body: Value = serde_json::from_slice(&response.body).unwrap_or_default();
            // Where it may fall asleep at any moment, the engine's answer to this question must do.
            if body[state] == true || self.has_sleep_mode && body["is_sleeping"] == false {
                return Reply::Alive;
            }
        }
        if self.may_send_requests { self.ask_for_one_token().await } else { Reply::Unavailable }
    }

    async fn ask_for_one_token(&self) -> Reply {
        let model = api::model_name(&self.client).await;
        for (path, request) in [
            (COMPLETIONS, json!({ "model": model, "prompt": "Hello", "max_tokens": 1 })),
            (EMBEDDINGS, json!({ "model": model, "input": "Hello" })),
        ] {
            match api::post_json(&self.client, path, &request).await {
                Ok(_) => return Reply::Alive,
                Err(RequestError::Unanswered(_)) => return Reply::None,
                // An error comes from a server that is running, and may be about our request alone.
                Err(RequestError::Refused(_) | RequestError::Failed(_)) => {}
            }
        }
        Reply::Unavailable
    }

    /// What they have done since the last call. Processes that we cannot see may be computing.
    fn sample_processes(&mut self) -> Processes {
        let pids = processes::descendants(self.keeper);
        let stats: Vec<_> = pids.iter().filter_map(|pid| Process::new(*pid).ok()?.stat().ok()).collect();
        let ticks: u64 = stats.iter().map(|stat| stat.utime + stat.stime).sum();
        let used = ticks as f64 / procfs::ticks_per_second() as f64;
        let (then, used_then) = std::mem::replace(&mut self.cpu_seconds, (Instant::now(), used));

        if stats.iter().any(|stat| stat.state == 'T') {
            Processes::Stopped
        } else if !stats.is_empty() && used - used_then <= COMPUTING_SHARE * then.elapsed().as_secs_f64() {
            Processes::Idle
        } else {
            Processes::Computing
        }
    }
}
