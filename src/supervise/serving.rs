//! Watches a server that is up. It sets no timer and makes no request unless a watchdog, an error or a neighbour
//! calls for one.

use std::future::pending;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::boot::Boot;
use super::card_use;
use super::http::Client;
use super::launch::{Launch, Supervisor};
use super::probe::{self, Health};
use super::relay::Relay;
use super::signals::Request;
use crate::detect::{Sign, Trouble};
use crate::report::Reporter;

/// When one rank fails and the others wait for it, `/health` stays good until the engine's own 5-minute timeout.
const FATAL_SUSPICION: Duration = Duration::from_secs(6 * 60);
const PASSING_SUSPICION: Duration = Duration::from_secs(1);
const MOST_UNANSWERED: u32 = 6;
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub enum End {
    Died,
    Stop(i32),
}

pub async fn watch(launch: &mut Launch, boot: &Boot, supervisor: &mut Supervisor) -> End {
    let Supervisor { reporter, signals, .. } = supervisor;
    let (relay, client) = (launch.relay.clone(), launch.client.clone());
    let ill_health = until_unhealthy(&relay, client.as_ref(), reporter);
    let watchdog = feed_watchdog(client.as_ref(), reporter);
    let neighbour = card_use::watch_neighbour(boot, launch.tree.keeper, reporter);
    tokio::pin!(ill_health, watchdog, neighbour);
    loop {
        tokio::select! {
            biased;
            request = signals.next() => match request {
                Request::Stop(signal) => return End::Stop(signal),
                Request::Forward(signal) => {
                    launch.signal(signal);
                }
            },
            () = launch.tree.exited() => return End::Died,
            () = &mut ill_health => return End::Died,
            () = &mut watchdog => {}
            () = &mut neighbour => {}
        }
    }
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
        if since.elapsed() >= if is_fatal { FATAL_SUSPICION } else { PASSING_SUSPICION } {
            observed.detector.proved_healthy();
            return false;
        }
    }
}
