//! Watches a launch until it serves or is lost.

use std::future::pending;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep_until};

use super::boot::Boot;
use super::download::Downloads;
use super::http::Client;
use super::launch::Launch;
use super::liveness::{Judgement, Liveness, Node, Progress, Timeouts};
use super::probe::{self, Probe};
use super::promised_context;
use super::signals::Request;
use super::supervisor::Supervisor;
use super::timeline::{Timeline, seconds_since};
use super::turn::Turn;
use crate::detect::{Cause, Diagnosis, Phase, Sign, Trouble};
use crate::host::processes;
use crate::ladder::{Climb, Sizing};
use crate::report::Event;

const HEARTBEAT: Duration = Duration::from_secs(30);

pub enum Start {
    /// With the client that got its answer, unless only the log says so.
    Ready(Option<Client>),
    Failed,
    /// It would start with less context or cache than the user accepts.
    Missed(Box<Diagnosis>),
    /// The measured cache shows a better launch.
    Restart(Box<Climb>),
    Stalled(String),
    PortLost(String),
    Stop(i32),
}

struct Watch<'a> {
    climb: &'a Climb,
    turn: &'a mut Turn,
    timeline: &'a mut Timeline,
    promised_context: Option<u64>,
    downloads: Downloads,
    liveness: Liveness,
    is_reachable: &'a AtomicBool,
    phase: Phase,
    has_considered_restart: bool,
    has_told_doubt: bool,
    last_told: Instant,
}

pub async fn watch(
    launch: &mut Launch,
    boot: &mut Boot,
    timeline: &mut Timeline,
    supervisor: &mut Supervisor,
) -> Start {
    let (relay, node, is_reachable) = (launch.relay.clone(), launch.node, AtomicBool::new(false));
    let probe = Probe { typed: launch.client.clone(), is_typed_sure: launch.is_as_typed, keeper: launch.tree.keeper };
    let readiness =
        async { if node == Node::Server { probe.until_ready(&is_reachable).await } else { pending().await } };
    tokio::pin!(readiness);

    let timeouts = Timeouts { idle: supervisor.settings.stall_timeout, spin: supervisor.settings.spin_timeout };
    let period = (timeouts.idle.min(timeouts.spin) / 4).clamp(Duration::from_millis(50), Duration::from_secs(5));
    let period = period.min(supervisor.reporter.systemd.watchdog_interval()).max(Duration::from_millis(10));
    let mut ticks = interval_at(launch.started + period, period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut watch = Watch {
        climb: &boot.climb,
        turn: &mut boot.turn,
        timeline,
        promised_context: boot.promised_context,
        downloads: Downloads::new(launch.started),
        liveness: Liveness::new(launch.started, node, timeouts),
        is_reachable: &is_reachable,
        phase: Phase::Starting,
        has_considered_restart: false,
        has_told_doubt: false,
        last_told: launch.started,
    };
    watch.liveness.read_log(launch.started, progress(watch.climb, &Diagnosis::default(), Trouble::None));
    watch.show_life(supervisor);
    loop {
        let deadline = watch.liveness.failure_deadline();
        let end = tokio::select! {
            biased;
            request = supervisor.signals.next() => match request {
                Request::Stop(signal) => Some(Start::Stop(signal)),
                Request::Forward(signal) => {
                    launch.signal(signal);
                    None
                }
            },
            () = launch.tree.exited() => Some(Start::Failed),
            () = sleep_until(deadline.unwrap_or(launch.started)), if deadline.is_some() => watch.judge(supervisor),
            outcome = &mut readiness => Some(outcome.map_or_else(Start::PortLost, |client| Start::Ready(Some(client)))),
            _ = ticks.tick() => watch.on_tick(launch, supervisor),
            () = relay.news.notified() => watch.on_news(launch, supervisor).await,
        };
        if let Some(end) = end {
            return end;
        }
    }
}

impl Watch<'_> {
    fn judge(&mut self, supervisor: &Supervisor) -> Option<Start> {
        if self.is_reachable.load(Ordering::Relaxed) {
            self.liveness.reached();
        }
        let judgement = self.liveness.judge(Instant::now());
        if judgement != Judgement::Starting {
            tracing::debug!("the launch is judged: {judgement:?}");
        }
        match judgement {
            Judgement::Starting => None,
            Judgement::Up => Some(Start::Ready(None)),
            Judgement::Failed => Some(Start::Failed),
            Judgement::Stalled(reason) => Some(Start::Stalled(reason)),
            Judgement::Unknown => {
                self.turn.release();
                if !std::mem::replace(&mut self.has_told_doubt, true) {
                    supervisor.reporter.warn(
                        "this node has no port, and its log does not show whether it is up; it is left running, and \
                         `VLLM_LOGGING_LEVEL=INFO` would show more",
                    );
                }
                None
            }
        }
    }

    async fn on_news(&mut self, launch: &mut Launch, supervisor: &Supervisor) -> Option<Start> {
        launch.find_server();
        let (log, trouble) = {
            let observed = launch.relay.observed();
            (observed.detector.diagnosis(), observed.detector.trouble())
        };

        self.liveness.read_log(Instant::now(), progress(self.climb, &log, trouble));
        if let Trouble::Fatal(_) = trouble {
            return None;
        }
        if log.phase != self.phase && log.phase != Phase::Serving && trouble == Trouble::None {
            (self.phase, self.last_told) = (log.phase, Instant::now());
            self.turn.take_back();
            self.timeline.reach(log.phase);
            supervisor.reporter.tell(Event::Phase { launch: launch.number, phase: log.phase });
        }
        if let Some((next, why)) = promised_context::regain(self.climb, &log, self.promised_context) {
            supervisor.reporter.note(why);
            return Some(Start::Restart(Box::new(next)));
        }
        let may_restart = self.may_restart(launch, &log).await;
        match self.climb.after_sizing(&log, may_restart) {
            Sizing::Missed(failure) => Some(Start::Missed(failure)),
            Sizing::Restart(better) => Some(Start::Restart(better)),
            Sizing::GoOn => self.judge(supervisor),
        }
    }

    /// True once, when the cache is first stated. A server that may have traffic is never ended for a gain.
    async fn may_restart(&mut self, launch: &Launch, log: &Diagnosis) -> bool {
        let Some(client) = &launch.client else { return false };
        if log.cache_tokens().is_none() || std::mem::replace(&mut self.has_considered_restart, true) {
            return false;
        }
        let may_have_traffic = log.shows(Sign::AboutToListen)
            || log.phase == Phase::Serving
            || self.is_reachable.load(Ordering::Relaxed)
            || launch.is_as_typed && !probe::is_refused(client).await;
        !may_have_traffic
    }

    fn on_tick(&mut self, launch: &mut Launch, supervisor: &Supervisor) -> Option<Start> {
        launch.find_server();
        let now = Instant::now();
        let pids = processes::descendants(launch.tree.keeper);
        let mut work = processes::work(&pids);
        let (output_bytes, last_line, is_about_download) = {
            let output = &launch.relay.observed().output;
            (output.bytes, output.last_line, output.is_about_download)
        };
        work.io_bytes = work.io_bytes.saturating_sub(output_bytes);
        tracing::debug!("launch {}: {} processes, {work:?}, {:?}", launch.number, pids.len(), self.phase);
        self.liveness.printed(last_line);
        self.liveness.sample(now, work, launch.relay.last_new_line());
        if self.phase <= Phase::Weights && (self.downloads.is_under_way(&pids, output_bytes) || is_about_download) {
            self.turn.lend();
        } else {
            self.turn.take_back();
        }
        if let Some(end) = self.judge(supervisor) {
            return Some(end);
        }
        self.show_life(supervisor);
        if now - self.last_told >= HEARTBEAT.min(supervisor.settings.stall_timeout / 2) && !self.has_told_doubt {
            self.last_told = now;
            let phase = launch.relay.observed().detector.phase();
            supervisor.reporter.tell(Event::Heartbeat {
                launch: launch.number,
                phase,
                seconds: seconds_since(launch.started),
            });
        }
        None
    }

    fn show_life(&self, supervisor: &Supervisor) {
        let systemd = &supervisor.reporter.systemd;
        systemd
            .extend(self.liveness.stall_deadline().saturating_duration_since(Instant::now()) + Duration::from_secs(90));
        // The watchdog runs on during a relaunch after an OOM while serving.
        if supervisor.has_served {
            systemd.feed_watchdog();
        }
    }
}

fn progress(climb: &Climb, log: &Diagnosis, trouble: Trouble) -> Progress {
    // A quiet log has no line about NCCL, and our own spreading must be undone soon in any case.
    let may_be_joining = log.is_in_nccl_setup() || climb.is_spread() && log.phase < Phase::Weights;
    Progress {
        phase: log.phase,
        trouble,
        is_treatable: log.cause.is_memory() || log.cause == Cause::FlagRejected && climb.blames_a_step(log),
        is_logged: log.shows(Sign::LogsProgress),
        is_joining: may_be_joining && !climb.typed().flags().is_one_node_of_several(),
    }
}
