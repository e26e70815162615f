//! Watches a launch until it serves or is lost.

use std::future::pending;
use std::time::Duration;

use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep_until};

use super::launch::{Launch, Surroundings};
use super::probe;
use super::signals::Request;
use super::stall::Stall;
use crate::detect::{Cause, Diagnosis, Figure, Phase, Sign, Trouble};
use crate::host::processes;
use crate::ladder::Climb;
use crate::report::Event;

/// Chained tracebacks and other ranks' errors follow the first within milliseconds.
const TRACEBACK_GRACE: Duration = Duration::from_millis(150);
/// Where vLLM's own exit code is what we pass on, it gets time to produce one.
const EXIT_GRACE: Duration = Duration::from_secs(20);
/// An OOM that may have been handled ends the launch only if nothing at all follows it.
const UNSURE_OOM_SILENCE: Duration = Duration::from_secs(30);
/// A follower node prints no last marker; once it is this quiet after loading, it is waiting for work.
const HEADLESS_SILENCE: Duration = Duration::from_secs(30);
const HEARTBEAT: Duration = Duration::from_secs(30);

pub enum Start {
    Ready,
    Failed,
    /// vLLM fitted a context that the user does not accept.
    BelowFloor(Box<Diagnosis>),
    /// The measured cache shows a better launch.
    Refit(Box<Climb>),
    Stalled(String),
    PortLost(String),
    Stop(i32),
}

struct Watch<'a> {
    climb: &'a Climb,
    phase: Phase,
    has_weighed_refit: bool,
    /// When to end a launch that has logged its own doom.
    doomed_at: Option<Instant>,
    last_told: Instant,
}

pub async fn watch(launch: &mut Launch, climb: &Climb, around: &mut Surroundings) -> Start {
    let (client, keeper, relay) = (launch.client.clone(), launch.tree.keeper, launch.relay.clone());
    let readiness = async {
        match &client {
            Some(client) => probe::until_ready(client, keeper).await,
            None => pending().await,
        }
    };
    tokio::pin!(readiness);
    let (stall_timeout, spin_timeout) = (around.settings.stall_timeout, around.settings.spin_timeout);
    let mut stall = Stall::new(launch.started, stall_timeout, spin_timeout);
    let period = (stall_timeout.min(spin_timeout) / 4).clamp(Duration::from_millis(50), Duration::from_secs(5));
    let period = period.min(around.reporter.systemd.watchdog_interval.unwrap_or(period)).max(Duration::from_millis(10));
    let mut ticks = interval_at(launch.started + period, period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut watch =
        Watch { climb, phase: Phase::Starting, has_weighed_refit: false, doomed_at: None, last_told: launch.started };
    show_life(&stall, around);
    loop {
        let end = tokio::select! {
            biased;
            request = around.signals.next() => match request {
                Request::Stop(signal) => Some(Start::Stop(signal)),
                Request::Forward(signal) => {
                    launch.tree.signal(signal);
                    None
                }
            },
            () = launch.tree.exited() => Some(Start::Failed),
            () = sleep_until(watch.doomed_at.unwrap_or(launch.started)), if watch.doomed_at.is_some() => Some(Start::Failed),
            outcome = &mut readiness => Some(outcome.map_or_else(Start::PortLost, |()| Start::Ready)),
            _ = ticks.tick() => watch.on_tick(launch, &mut stall, around),
            () = relay.news.notified() => watch.on_news(launch, around).await,
        };
        if let Some(end) = end {
            return end;
        }
    }
}

fn show_life(stall: &Stall, around: &Surroundings) {
    let systemd = &around.reporter.systemd;
    systemd.extend(stall.deadline().saturating_duration_since(Instant::now()) + Duration::from_secs(90));
    // The watchdog runs on during a relaunch after an OOM while serving.
    if around.has_served {
        systemd.feed_watchdog();
    }
}

impl Watch<'_> {
    async fn on_news(&mut self, launch: &Launch, around: &Surroundings) -> Option<Start> {
        let (log, trouble) = (launch.diagnosis(), launch.relay.observed().detector.trouble());
        if let Trouble::Fatal(cause) = trouble {
            let is_ours_to_treat = cause.is_memory() || cause == Cause::FlagRejected && self.climb.blames_a_step(&log);
            let deadline = Instant::now() + if is_ours_to_treat { TRACEBACK_GRACE } else { EXIT_GRACE };
            self.doomed_at = Some(self.doomed_at.map_or(deadline, |earlier| earlier.min(deadline)));
            return None;
        }
        if log.phase != self.phase && log.phase != Phase::Serving && trouble == Trouble::None {
            (self.phase, self.last_told) = (log.phase, Instant::now());
            around.reporter.tell(Event::Phase { launch: launch.number, phase: log.phase });
        }
        if let Some(failure) = self.climb.hold_to_floor(&log) {
            return Some(Start::BelowFloor(Box::new(failure)));
        }
        let Some(client) = &launch.client else { return (log.phase >= Phase::EngineUp).then_some(Start::Ready) };
        if log.figure(Figure::KvTokens).is_none() || std::mem::replace(&mut self.has_weighed_refit, true) {
            return None;
        }
        // A server that may have traffic is never ended for a gain.
        let better =
            self.climb.refit(&log).filter(|_| !log.shows(Sign::AboutToListen) && log.phase != Phase::Serving)?;
        client.connect().await.is_err().then(|| Start::Refit(Box::new(better)))
    }

    fn on_tick(&mut self, launch: &Launch, stall: &mut Stall, around: &Surroundings) -> Option<Start> {
        let (now, last_output) = (Instant::now(), launch.relay.last_output());
        stall.sample(now, processes::work(&processes::descendants(launch.tree.keeper)), last_output);
        let (trouble, phase) = {
            let observed = launch.relay.observed();
            (observed.detector.trouble(), observed.detector.phase())
        };
        let verdict = stall.verdict(now);
        let is_quiet_after_loading = phase > Phase::Weights && stall.idle_for(now) >= HEADLESS_SILENCE;
        match trouble {
            Trouble::Possible(cause)
                if cause.is_memory() && (verdict.is_some() || now - last_output >= UNSURE_OOM_SILENCE) =>
            {
                return Some(Start::Failed);
            }
            Trouble::Fatal(_) if verdict.is_some() => return Some(Start::Failed),
            Trouble::None if launch.client.is_none() && (verdict.is_some() || is_quiet_after_loading) => {
                return Some(Start::Ready);
            }
            _ if verdict.is_some() => return verdict.map(Start::Stalled),
            _ => show_life(stall, around),
        }
        if now - self.last_told >= HEARTBEAT.min(around.settings.stall_timeout / 2) {
            self.last_told = now;
            around.reporter.tell(Event::Heartbeat {
                launch: launch.number,
                phase,
                seconds: seconds_since(launch.started),
            });
        }
        None
    }
}

pub fn seconds_since(start: Instant) -> f64 {
    crate::text::round(start.elapsed().as_secs_f64(), 3)
}
