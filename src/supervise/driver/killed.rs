//! What follows boots that were killed whole during a launch, as a container is when it runs out of RAM.

use std::ops::ControlFlow::{self, Break, Continue};

use super::Driver;
use crate::detect::{Cause, Diagnosis, Evidence, Sign};
use crate::exit;
use crate::ladder::{Attempt, Decision};
use crate::records::{Start, Time};
use crate::vllm::flag;

/// A single SIGKILL may have had any cause.
const LEAST_KILLS_TO_BLAME: usize = 2;

impl Driver<'_> {
    /// Leaves the trace that the next boot finds if this one is killed.
    pub(super) async fn note_start(&mut self) {
        let key = self.boot.key(&self.supervisor.settings).current;
        self.boot.remembered.folder.note_start(Start { key, steps: steps(&self.attempt), time: Time::now() }).await;
    }

    /// This launch, or another if earlier boots kept being killed in it.
    pub(super) fn after_killed_boots(&mut self, attempt: Attempt) -> ControlFlow<u8, Attempt> {
        let steps = steps(&attempt);
        let kills = self.boot.remembered.killed_starts.extract_if(.., |start| start.steps == steps).count();
        if kills == 0 {
            return Continue(attempt);
        }
        let boots = if kills == 1 { "an earlier boot was".into() } else { format!("{kills} earlier boots were") };
        let text = format!("{boots} killed during this launch, as happens to a container that runs out of host memory");
        self.supervisor.reporter.warn(&text);
        // Only offload makes a launch take more of the host than the user's own command does.
        let offloads = attempt.changes.iter().any(|change| change.flags().has(flag::OFFLOAD));
        if kills < LEAST_KILLS_TO_BLAME || !offloads {
            return Continue(attempt);
        }
        let key = self.boot.key(&self.supervisor.settings).current;
        self.boot.remembered.folder.forget_killed_starts(key);
        let evidence = Some(Evidence::without_line(text.clone()));
        let signs = [Sign::KilledByKernel].into();
        let log = Diagnosis { cause: Cause::HostMemory, evidence, signs, ..Diagnosis::default() };
        if let Decision::Launch(next) = self.boot.climb.after_failure(&log, false) {
            self.boot.save_climb(&self.supervisor.settings, None);
            self.tell_notes();
            return Continue(next);
        }
        let hint = "raise the container's memory limit, or use a smaller checkpoint; it does not fit with less offload";
        Break(self.give_up(exit::TRY_LATER, text, vec![hint.into()]))
    }
}

fn steps(attempt: &Attempt) -> Vec<String> {
    attempt.changes.iter().map(|change| change.step.clone()).collect()
}
