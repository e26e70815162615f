//! Judges whether a starting launch is alive, up, lost or stalled. It is told the time, and does no I/O.
//!
//! A launch is given up only for a failure that vLLM does not survive, or when nothing at all happens in it.

use std::time::Duration;

use tokio::time::Instant;

use crate::detect::{Phase, Trouble};
use crate::host::processes::Work;
use crate::text;

/// Chained tracebacks and other ranks' errors follow the first within milliseconds.
const TRACEBACK_GRACE: Duration = Duration::from_millis(150);
/// Where vLLM's own exit code is what we pass on, it gets time to produce one.
const EXIT_GRACE: Duration = Duration::from_secs(20);
/// uvicorn reports its start a moment before it listens.
const LISTEN_GRACE: Duration = Duration::from_secs(10);
/// A follower that is this quiet after sizing its cache is waiting for work.
const FOLLOWER_SILENCE: Duration = Duration::from_secs(30);

/// NCCL's set-up takes seconds, and ranks that wait in it spin. A guess, which leaves room for a slow import.
const JOINING_SILENCE: Duration = Duration::from_secs(180);

/// An idle Python process still wakes up now and then, and vLLM's processes poll one another.
const IDLE_CPU_SHARE: f64 = 0.03;
const IDLE_BYTES_PER_SECOND: f64 = 2048.0;
const IDLE_WAKEUPS_PER_SECOND: f64 = 2.0;
/// CPU time comes in ticks of 10 ms, so one tick proves nothing.
const LEAST_CPU_SECONDS: f64 = 0.015;

/// What kind of node a launch is, which decides how it shows that it is up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Node {
    /// It answers requests.
    Server,
    /// It has an engine and no port, and its log says when the engine is up.
    Headless,
    /// It has only workers, which print no last line.
    Follower,
}

#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// For a launch that does nothing.
    pub idle: Duration,
    /// For one that only computes.
    pub spin: Duration,
}

/// What the log has shown so far.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    pub phase: Phase,
    pub trouble: Trouble,
    /// Whether the ladder would answer this trouble with another launch.
    pub is_treatable: bool,
    /// Whether vLLM logs its progress at all, which it does not above the INFO level.
    pub is_logged: bool,
    /// Whether its ranks may be in NCCL's set-up, with no other node to wait for.
    pub is_joining: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Judgement {
    Starting,
    /// The log says so, and there is no port at which to ask.
    Up,
    Failed,
    Stalled(String),
    /// It is quiet, as a working node would be too, and has no way to show which it is.
    Unknown,
}

pub struct Liveness {
    node: Node,
    timeouts: Timeouts,
    progress: Progress,
    sampled: (Instant, Work),
    /// A new line, or I/O.
    last_progress: Instant,
    last_activity: Instant,
    failed_at: Option<Instant>,
    claimed_up_at: Option<Instant>,
    is_reachable: bool,
}

impl Liveness {
    pub fn new(now: Instant, node: Node, timeouts: Timeouts) -> Self {
        Self {
            node,
            timeouts,
            progress: Progress {
                phase: Phase::Starting,
                trouble: Trouble::None,
                is_treatable: false,
                is_logged: false,
                is_joining: false,
            },
            sampled: (now, Work::default()),
            last_progress: now,
            last_activity: now,
            failed_at: None,
            claimed_up_at: None,
            is_reachable: false,
        }
    }

    pub fn read_log(&mut self, now: Instant, progress: Progress) {
        self.progress = progress;
        if let Trouble::Fatal(_) = progress.trouble {
            let deadline = now + if progress.is_treatable { TRACEBACK_GRACE } else { EXIT_GRACE };
            self.failed_at = Some(self.failed_at.map_or(deadline, |earlier| earlier.min(deadline)));
        }
        if progress.phase == Phase::Serving {
            self.claimed_up_at.get_or_insert(now);
        }
    }

    /// Its port takes connections, so its answer counts and its log does not.
    pub fn reached(&mut self) {
        self.is_reachable = true;
    }

    /// A line that repeats shows life, as CPU use does, and no progress.
    pub fn printed(&mut self, at: Instant) {
        self.last_activity = self.last_activity.max(at);
    }

    pub fn sample(&mut self, now: Instant, work: Work, last_new_line: Instant) {
        let (then, earlier) = std::mem::replace(&mut self.sampled, (now, work));
        let seconds = (now - then).as_secs_f64();
        let rate = |now: u64, earlier: u64| now.saturating_sub(earlier) as f64 / seconds;
        let computed = work.cpu_seconds - earlier.cpu_seconds > (IDLE_CPU_SHARE * seconds).max(LEAST_CPU_SECONDS);
        if computed || rate(work.socket_wakeups, earlier.socket_wakeups) > IDLE_WAKEUPS_PER_SECOND {
            self.last_activity = now;
        }
        let did_io = rate(work.io_bytes, earlier.io_bytes) > IDLE_BYTES_PER_SECOND;
        self.last_progress = if did_io { now } else { self.last_progress.max(last_new_line) };
    }

    /// When a launch that has logged its own failure is ended.
    pub fn failure_deadline(&self) -> Option<Instant> {
        self.failed_at
    }

    /// When the launch counts as stalled, if nothing happens until then.
    pub fn stall_deadline(&self) -> Instant {
        let Timeouts { idle, spin } = self.timeouts;
        // Activity without progress puts the deadline off, up to the spin timeout.
        let while_active = (self.last_activity + idle).min(self.last_progress + spin);
        let deadline = while_active.max(self.last_progress + idle);
        if self.progress.is_joining { deadline.min(self.last_progress + JOINING_SILENCE) } else { deadline }
    }

    pub fn judge(&self, now: Instant) -> Judgement {
        // Only a sample can show that nothing has happened.
        let sampled_at = self.sampled.0;
        let is_stalled = sampled_at >= self.stall_deadline();
        if let Some(failed_at) = self.failed_at {
            return if now >= failed_at || is_stalled { Judgement::Failed } else { Judgement::Starting };
        }
        if self.is_up(now, is_stalled) {
            return Judgement::Up;
        }
        if !is_stalled {
            return Judgement::Starting;
        }
        let Progress { trouble, phase, is_logged, .. } = self.progress;
        match (trouble, self.node) {
            // An OOM that might have been handled was not, if the launch never moved again.
            (Trouble::Possible(cause), _) if cause.is_memory() => Judgement::Failed,
            (_, Node::Headless | Node::Follower) if !is_logged => Judgement::Unknown,
            (_, Node::Follower) if phase > Phase::Weights => Judgement::Unknown,
            _ => Judgement::Stalled(self.describe_stall(sampled_at)),
        }
    }

    fn is_up(&self, now: Instant, is_stalled: bool) -> bool {
        let Progress { phase, trouble, .. } = self.progress;
        match self.node {
            Node::Server => {
                !self.is_reachable && self.claimed_up_at.is_some_and(|since| is_stalled || now >= since + LISTEN_GRACE)
            }
            Node::Headless | Node::Follower if phase >= Phase::EngineUp => true,
            Node::Headless => false,
            Node::Follower => {
                let is_quiet = is_stalled || self.sampled.0 >= self.last_progress + FOLLOWER_SILENCE;
                phase >= Phase::KvSizing && trouble == Trouble::None && is_quiet
            }
        }
    }

    fn describe_stall(&self, now: Instant) -> String {
        let is_active = self.last_activity + self.timeouts.idle > now;
        let what = if is_active { "nothing but CPU use or repeated lines" } else { "no output, CPU use or I/O" };
        let place = if self.progress.is_joining { " in NCCL's set-up" } else { "" };
        format!("the launch stalled{place}: it showed {what} for {}", text::duration(now - self.last_progress))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::detect::Cause;

    const IDLE: Work = Work { cpu_seconds: 0.01, io_bytes: 100, socket_wakeups: 0 };
    const COMPUTING: Work = Work { cpu_seconds: 1.0, ..IDLE };
    const DOWNLOADING: Work = Work { io_bytes: 100_000, ..IDLE };

    fn at(phase: Phase, trouble: Trouble) -> Progress {
        let is_treatable = matches!(trouble, Trouble::Fatal(cause) if cause.is_memory());
        Progress { phase, trouble, is_treatable, is_logged: true, is_joining: false }
    }

    fn launch(node: Node, progress: Progress) -> Liveness {
        let timeouts = Timeouts { idle: Duration::from_secs(600), spin: Duration::from_secs(1800) };
        let start = Instant::now();
        let mut liveness = Liveness::new(start, node, timeouts);
        liveness.read_log(start, progress);
        liveness
    }

    /// The first judgement within two hours, and its second, for a launch that does this much each second.
    fn end(mut liveness: Liveness, rate: Work) -> Option<(u64, &'static str)> {
        let start = liveness.sampled.0;
        (1..7200).find_map(|second| {
            let now = start + Duration::from_secs(second);
            let work = Work {
                cpu_seconds: rate.cpu_seconds * second as f64,
                io_bytes: rate.io_bytes * second,
                socket_wakeups: rate.socket_wakeups * second,
            };
            liveness.sample(now, work, start);
            match liveness.judge(now) {
                Judgement::Starting => None,
                Judgement::Up => Some((second, "up")),
                Judgement::Failed => Some((second, "failed")),
                Judgement::Stalled(_) => Some((second, "stalled")),
                Judgement::Unknown => Some((second, "unknown")),
            }
        })
    }

    #[test]
    fn idling_ends_a_launch_and_spinning_ends_it_later_and_downloading_never() {
        let loading = |rate| end(launch(Node::Server, at(Phase::Weights, Trouble::None)), rate);
        assert_eq!(loading(IDLE), Some((600, "stalled")));
        assert_eq!(loading(COMPUTING), Some((1800, "stalled")));
        assert_eq!(loading(Work { socket_wakeups: 5, ..IDLE }), Some((1800, "stalled")));
        assert_eq!(loading(DOWNLOADING), None);
    }

    #[test]
    fn ranks_that_are_joining_get_minutes_unless_they_download() {
        let joining =
            |rate| end(launch(Node::Server, Progress { is_joining: true, ..at(Phase::Device, Trouble::None) }), rate);
        assert_eq!([IDLE, COMPUTING, DOWNLOADING].map(joining), [Some((180, "stalled")), Some((180, "stalled")), None]);
    }

    #[test]
    fn an_error_that_may_have_been_handled_gets_the_same_patience() {
        let after = |cause, rate| end(launch(Node::Server, at(Phase::Profiling, Trouble::Possible(cause))), rate);
        assert_eq!(after(Cause::Activations, DOWNLOADING), None);
        assert_eq!(after(Cause::Activations, COMPUTING), Some((1800, "failed")));
        assert_eq!(after(Cause::Other, IDLE), Some((600, "stalled")));
    }

    #[test]
    fn a_fatal_error_ends_it_at_once_if_we_can_treat_it() {
        let after = |cause| end(launch(Node::Server, at(Phase::Weights, Trouble::Fatal(cause))), DOWNLOADING);
        assert_eq!([after(Cause::Weights), after(Cause::Other)], [Some((1, "failed")), Some((20, "failed"))]);
    }

    #[test]
    fn a_server_out_of_our_reach_is_taken_at_its_word_and_one_within_it_must_answer() {
        let mut server = launch(Node::Server, at(Phase::Serving, Trouble::None));
        server.reached();
        assert_eq!(end(server, IDLE), Some((600, "stalled")));
        assert_eq!(end(launch(Node::Server, at(Phase::Serving, Trouble::None)), IDLE), Some((10, "up")));
    }

    #[test]
    fn a_node_without_a_port_is_up_only_by_its_log() {
        let quiet = |node, phase| end(launch(node, at(phase, Trouble::None)), IDLE).unwrap();
        assert_eq!(quiet(Node::Headless, Phase::EngineUp), (1, "up"));
        assert_eq!(quiet(Node::Headless, Phase::Warmup), (600, "stalled"));
        assert_eq!(quiet(Node::Follower, Phase::Weights), (600, "stalled"));
        assert_eq!(quiet(Node::Follower, Phase::Profiling), (600, "unknown"));
        assert_eq!(quiet(Node::Follower, Phase::Warmup), (30, "up"));
        let unlogged = Progress { is_logged: false, ..at(Phase::Weights, Trouble::None) };
        assert_eq!(end(launch(Node::Headless, unlogged), IDLE), Some((600, "unknown")));
    }
}
