//! Where the seconds of a boot went.

use tokio::time::Instant;

use crate::detect::Phase;
use crate::report::Seconds;
use crate::text;

pub struct Timeline {
    began: Instant,
    first_launch: Option<Instant>,
    /// Of the launch in force: when it began, and when its log showed each phase.
    phases: Vec<(Phase, Instant)>,
}

impl Timeline {
    pub fn begin() -> Self {
        Self { began: Instant::now(), first_launch: None, phases: vec![] }
    }

    pub fn launch(&mut self) {
        let now = Instant::now();
        self.first_launch.get_or_insert(now);
        self.phases = vec![(Phase::Starting, now)];
    }

    pub fn reach(&mut self, phase: Phase) {
        self.phases.push((phase, Instant::now()));
    }

    pub fn total(&self) -> f64 {
        seconds_since(self.began)
    }

    /// A phase that the log does not show counts with the one before it.
    pub fn parts(&self) -> Seconds {
        let now = Instant::now();
        let at = |wanted| self.phases.iter().find(|(phase, _)| *phase >= wanted).map_or(now, |(_, time)| *time);
        let between = |start: Instant, end: Instant| text::round((end - start).as_secs_f64(), 3);
        let first_launch = self.first_launch.unwrap_or(now);
        Seconds {
            waiting: between(self.began, first_launch),
            earlier_launches: between(first_launch, at(Phase::Starting)),
            start_up: between(at(Phase::Starting), at(Phase::Weights)),
            weights: between(at(Phase::Weights), at(Phase::Profiling)),
            profiling: between(at(Phase::Profiling), at(Phase::KvSizing)),
            cache_and_graphs: between(at(Phase::KvSizing), at(Phase::EngineUp)),
            api_server: between(at(Phase::EngineUp), at(Phase::Serving)),
            proofs: between(at(Phase::Serving), now),
        }
    }
}

pub fn seconds_since(start: Instant) -> f64 {
    text::round(start.elapsed().as_secs_f64(), 3)
}
