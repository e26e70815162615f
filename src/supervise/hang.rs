//! Judges whether a server that is up has hung. It is told the time and what each check found, and does no I/O.
//!
//! Killing a sound server is worse than missing a hang, so the less a silence proves, the longer it must last.

use std::time::Duration;

use tokio::time::Instant;

const CHECKS_PER_LIMIT: u32 = 5;
const LONGEST_PERIOD: Duration = Duration::from_secs(60);
/// A silence that a very slow server could share must last this many times the limit. A guess.
const LIKELY_HANG_FACTOR: u32 = 3;
/// A prefill step reads offloaded weights once for each tile of its batch: 256 times, for 16,384 tokens in tiles of 64.
const READS_PER_STEP: f64 = 256.0;

/// What is known of the server beforehand.
#[derive(Clone, Copy, Debug, Default)]
pub struct ServerFacts {
    /// One step on a CPU can take any time.
    pub is_on_cpu: bool,
    /// Whether its operator can keep the engine from answering, as an update of the weights does.
    pub may_be_blocked: bool,
    /// The tokens a second to which an offload bounds one request.
    pub speed_bound: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    /// A counter has moved, the probe was answered, or the engine says that it sleeps or is paused.
    Alive,
    Silent(Silence),
}

/// The counters stood still, and the probe got no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Silence {
    /// Whether vLLM itself says that its engine does not answer. A request of ours may only be waiting in the queue.
    pub is_confirmed: bool,
    pub counters: Counters,
    pub processes: Processes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counters {
    Missing,
    ShowNoRequests,
    ShowRequests,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Processes {
    /// A signal has stopped one of them.
    Stopped,
    Idle,
    /// A long step uses the CPU, and so does a rank that waits for a dead one.
    Computing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Judgement {
    Serving,
    /// It has been silent for this long, which does not yet prove a hang, and may never.
    Unresponsive(Duration),
    Hung(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Certainty {
    Doubtful,
    Likely,
    Sure,
}

pub struct HangJudge {
    limit: Duration,
    server: ServerFacts,
    last_check: Instant,
    /// How long every check has found a silence of at least each certainty.
    silent_for: [Duration; 3],
}

impl HangJudge {
    pub fn new(now: Instant, limit: Duration, server: ServerFacts) -> Self {
        Self { limit, server, last_check: now, silent_for: Default::default() }
    }

    /// The time from one check to the next, and the time that each question gets.
    pub fn period(&self) -> Duration {
        (self.limit / CHECKS_PER_LIMIT).min(LONGEST_PERIOD)
    }

    /// Takes in a check that ran from `began` until `now`.
    pub fn judge(&mut self, began: Instant, now: Instant, check: Check) -> Judgement {
        let since_last = now - std::mem::replace(&mut self.last_check, now);
        // No check takes this long, so we were suspended ourselves, and the server probably was too.
        let was_suspended = since_last > 6 * self.period();
        let silence = match check {
            Check::Silent(silence) if !was_suspended => silence,
            _ => {
                self.silent_for = Default::default();
                return Judgement::Serving;
            }
        };
        let (certainty, most) = (self.certainty(silence), 2 * self.period());
        for (level, time) in self.silent_for.iter_mut().enumerate() {
            let passed = if time.is_zero() { now - began } else { since_last };
            *time = if level <= certainty as usize { *time + passed.min(most) } else { Duration::ZERO };
        }
        let [any, likely, sure] = self.silent_for;
        if sure >= self.limit || likely >= self.limit_when_likely() {
            Judgement::Hung(any)
        } else {
            Judgement::Unresponsive(any)
        }
    }

    fn certainty(&self, silence: Silence) -> Certainty {
        let Silence { is_confirmed, counters, processes } = silence;
        let ServerFacts { is_on_cpu, may_be_blocked, speed_bound } = self.server;
        match processes {
            Processes::Stopped => Certainty::Sure,
            _ if may_be_blocked => Certainty::Doubtful,
            Processes::Computing if is_on_cpu => Certainty::Doubtful,
            // A full queue looks the same.
            Processes::Computing if !is_confirmed && counters == Counters::Missing => Certainty::Doubtful,
            _ if speed_bound.is_some() => Certainty::Likely,
            Processes::Idle if is_confirmed || counters == Counters::ShowNoRequests => Certainty::Sure,
            Processes::Computing if is_confirmed && counters != Counters::Missing => Certainty::Sure,
            _ => Certainty::Likely,
        }
    }

    fn limit_when_likely(&self) -> Duration {
        let longest_step = self.server.speed_bound.map_or(0.0, |speed| READS_PER_STEP / speed.max(0.001));
        (self.limit.saturating_mul(LIKELY_HANG_FACTOR)).max(Duration::from_secs_f64(longest_step))
    }
}

#[cfg(test)]
mod tests {
    use super::Counters::{Missing, ShowNoRequests, ShowRequests};
    use super::Processes::{Computing, Idle, Stopped};
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);
    const GPU: ServerFacts = ServerFacts { is_on_cpu: false, may_be_blocked: false, speed_bound: None };

    fn silent(is_confirmed: bool, counters: Counters, processes: Processes) -> Check {
        Check::Silent(Silence { is_confirmed, counters, processes })
    }

    /// The minute within a day at which it is called hung, at the default limit. A minute without a check is `None`.
    fn hung_at(server: ServerFacts, check_at: impl Fn(u32) -> Option<Check>) -> Option<u32> {
        let start = Instant::now();
        let mut judge = HangJudge::new(start, 5 * MINUTE, server);
        assert_eq!(judge.period(), MINUTE);
        (1..1440).find(|minute| {
            let now = start + MINUTE * *minute;
            let began = judge.last_check;
            check_at(*minute).is_some_and(|check| matches!(judge.judge(began, now, check), Judgement::Hung(_)))
        })
    }

    #[test]
    fn the_less_a_silence_proves_the_longer_it_must_last() {
        let cpu = ServerFacts { is_on_cpu: true, ..GPU };
        let updated = ServerFacts { may_be_blocked: true, ..GPU };
        let offloaded = ServerFacts { speed_bound: Some(0.1), ..GPU };
        for (what, server, check, minute) in [
            ("a deadlock", GPU, silent(true, ShowNoRequests, Idle), Some(5)),
            ("a collective that spins", GPU, silent(true, ShowRequests, Computing), Some(5)),
            ("an old release that takes no request", GPU, silent(false, ShowNoRequests, Idle), Some(5)),
            ("an old release, perhaps in a long step", GPU, silent(false, ShowRequests, Computing), Some(15)),
            ("a full queue without counters", GPU, silent(false, Missing, Computing), None),
            ("a long prefill on the CPU", cpu, silent(true, ShowRequests, Computing), None),
            ("a frozen worker on the CPU", cpu, silent(false, ShowRequests, Stopped), Some(5)),
            ("an update of the weights", updated, silent(true, ShowNoRequests, Idle), None),
            ("a step of the slowest offload", offloaded, silent(true, ShowRequests, Computing), Some(43)),
            ("a sound server", GPU, Check::Alive, None),
        ] {
            assert_eq!(hung_at(server, |_| Some(check)), minute, "{what}");
        }
    }

    #[test]
    fn any_sign_of_life_starts_the_time_anew() {
        let check = |minute| Some(if minute % 5 == 0 { Check::Alive } else { silent(true, ShowRequests, Idle) });
        assert_eq!(hung_at(GPU, check), None);
    }

    #[test]
    fn a_long_step_that_turns_into_a_freeze_counts_from_the_freeze() {
        let check = |minute| Some(silent(true, ShowRequests, if minute > 20 { Stopped } else { Computing }));
        assert_eq!(hung_at(ServerFacts { is_on_cpu: true, ..GPU }, check), Some(25));
    }

    #[test]
    fn the_time_for_which_the_host_was_suspended_does_not_count() {
        for woken in [6, 600] {
            let check = |minute| match minute {
                _ if minute < woken => None,
                _ if minute == woken => Some(silent(true, ShowRequests, Idle)),
                _ => Some(Check::Alive),
            };
            assert_eq!(hung_at(GPU, check), None);
        }
    }
}
