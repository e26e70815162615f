//! Watches a server that is up: for its death, a hang, and a neighbour that leaves.

use std::cell::Cell;
use std::future::pending;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use super::api;
use super::boot::Boot;
use super::card_use;
use super::hang::{HangJudge, Judgement, ServerFacts};
use super::hang_check::Checker;
use super::http::Client;
use super::launch::Launch;
use super::probe::{self, Health};
use super::relay::Relay;
use super::signals::Request;
use super::supervisor::Supervisor;
use crate::config::{Proof, Settings};
use crate::detect::{Sign, Trouble};
use crate::records::AnswerCheck;
use crate::report::{Event, Reporter};
use crate::{host, text};

/// How long `/health` is polled after a fatal error in the log. When one rank fails and the others wait for it,
/// `/health` stays good until the engine's own 5-minute timeout.
const POLLING_AFTER_FATAL_ERROR: Duration = Duration::from_secs(6 * 60);
const POLLING_AFTER_OTHER_ERROR: Duration = Duration::from_secs(1);
const MOST_UNANSWERED: u32 = 6;
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub enum End {
    /// With how long it had been silent, if that is long enough to explain its death.
    Died(Option<Duration>),
    Hung(Duration),
    Stop(i32),
}

pub async fn watch(launch: &mut Launch, boot: &Boot, supervisor: &mut Supervisor) -> End {
    let Supervisor { reporter, signals, settings, .. } = supervisor;
    let (relay, client) = (launch.relay.clone(), launch.client.clone());
    let ill_health = until_unhealthy(&relay, client.as_ref(), reporter);
    let watchdog = feed_watchdog(client.as_ref(), reporter);
    let neighbour = card_use::watch_neighbour(boot, launch.tree.keeper, reporter);
    let silent_for = Cell::new(Duration::ZERO);
    let hang = until_hung(hang_watch(launch, boot, settings), &silent_for, reporter);
    // With worker processes, vLLM ends itself when a step takes too long.
    let died = || End::Died(Some(silent_for.get()).filter(|time| *time > settings.hang_timeout / 2));
    tokio::pin!(ill_health, watchdog, neighbour, hang);
    loop {
        tokio::select! {
            biased;
            request = signals.next() => match request {
                Request::Stop(signal) => return End::Stop(signal),
                Request::Forward(signal) => {
                    launch.signal(signal);
                }
            },
            () = launch.tree.exited() => return died(),
            () = &mut ill_health => return died(),
            time = &mut hang => return End::Hung(time),
            () = &mut watchdog => {}
            () = &mut neighbour => {}
        }
    }
}

/// `None` where the watch is turned off, or the server takes no plain HTTP requests.
fn hang_watch(launch: &Launch, boot: &Boot, settings: &Settings) -> Option<(HangJudge, Checker)> {
    let client =
        launch.client.clone().filter(|client| client.endpoint.speaks_http() && !settings.hang_timeout.is_zero())?;
    let (flags, facts) = (launch.flags(), &boot.climb.facts);
    let has_dev_routes = host::variable("VLLM_SERVER_DEV_MODE").is_some_and(|value| value != "0");
    let server = ServerFacts {
        // A quiet log does not name its backend.
        is_on_cpu: facts.is_cpu() || facts.card.is_none() && !launch.diagnosis().shows(Sign::LogsProgress),
        may_be_blocked: has_dev_routes || flags.has("weight-transfer-config") || flags.has("worker-extension-cls"),
        speed_bound: boot.climb.speed_bound(),
    };
    let may_send_requests = !api::takes_only_proxied_requests(flags)
        && settings.prove != Some(Proof::None)
        && boot.answer_check != AnswerCheck::AlwaysCrashes;
    let judge = HangJudge::new(Instant::now(), settings.hang_timeout, server);
    let has_sleep_mode = flags.is_on("enable-sleep-mode");
    let checker = Checker::new(client, launch.tree.keeper, judge.period(), may_send_requests, has_sleep_mode);
    Some((judge, checker))
}

/// Returns how long the server has been silent.
async fn until_hung(watch: Option<(HangJudge, Checker)>, silent_for: &Cell<Duration>, reporter: &Reporter) -> Duration {
    let Some((mut judge, mut checker)) = watch else { return pending().await };
    let (mut began, mut was_unresponsive) = (Instant::now(), false);
    loop {
        sleep_until(began + judge.period()).await;
        began = Instant::now();
        let check = checker.check().await;
        let judgement = judge.judge(began, Instant::now(), check);
        tracing::debug!("checked the server: {check:?}, so {judgement:?}");
        let time = match judgement {
            Judgement::Hung(time) => return time,
            Judgement::Unresponsive(time) => Some(time),
            Judgement::Serving => None,
        };
        silent_for.set(time.unwrap_or_default());
        let unresponsive = time.is_some();
        if unresponsive != was_unresponsive {
            was_unresponsive = unresponsive;
            reporter.tell(Event::Unresponsive { unresponsive, message: time.map(describe_silence) });
        }
    }
}

pub fn describe_silence(time: Duration) -> String {
    format!("its counters have stood still and its probes have failed for {}", text::duration(time))
}

/// A loaded vLLM can take 40 s over `/health` (its pull request 38157), so an answer gets all the time that systemd gives.
async fn feed_watchdog(client: Option<&Client>, reporter: &Reporter) {
    let Some(limit) = reporter.systemd.watchdog_limit else { return pending().await };
    // It has just answered.
    reporter.systemd.feed_watchdog();
    loop {
        let pause = match client {
            Some(client) if probe::health_within(limit, client).await != Health::Good => RETRY_PAUSE,
            _ => {
                reporter.systemd.feed_watchdog();
                limit
            }
        };
        sleep(pause.min(limit / 10)).await;
    }
}

/// Text in the log only makes us ask; the server's answer decides.
async fn until_unhealthy(relay: &Relay, client: Option<&Client>, reporter: &Reporter) {
    let mut has_warned = false;
    loop {
        relay.news.notified().await;
        let (log, trouble) = {
            let observed = relay.observed();
            (observed.detector.diagnosis(), observed.detector.trouble())
        };
        if log.shows(Sign::Preempted) && !std::mem::replace(&mut has_warned, true) {
            reporter.warn("requests are being preempted because the KV cache is full; a shorter context or fewer sequences would ease that");
        }
        if let Some(client) = client.filter(|_| trouble != Trouble::None)
            && turns_out_unhealthy(relay, client).await
        {
            return;
        }
    }
}

async fn turns_out_unhealthy(relay: &Relay, client: &Client) -> bool {
    let (since, mut unanswered) = (Instant::now(), 0);
    loop {
        sleep((since.elapsed() / 4).clamp(Duration::from_millis(100), Duration::from_secs(5))).await;
        let health = probe::health(client).await;
        let mut observed = relay.observed();
        let is_fatal = matches!(observed.detector.trouble(), Trouble::Fatal(_));
        unanswered = if health == Health::NoAnswer && is_fatal { unanswered + 1 } else { 0 };
        if health == Health::Bad || unanswered == MOST_UNANSWERED {
            return true;
        }
        if since.elapsed() >= if is_fatal { POLLING_AFTER_FATAL_ERROR } else { POLLING_AFTER_OTHER_ERROR } {
            observed.detector.proved_healthy();
            return false;
        }
    }
}
