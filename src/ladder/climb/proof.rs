//! Takes back the steps that a proof has shown to do harm.

use super::Climb;
use crate::detect::Diagnosis;
use crate::ladder::Decision;
use crate::ladder::situation::Ban;

impl Climb {
    /// The cheapest of our steps in force that changes the answers. It is the easiest to do without.
    pub fn lossy_step(&self) -> Option<&str> {
        self.lossy_rung().map(|rung| self.ladder.rungs[rung].name())
    }

    fn lossy_rung(&self) -> Option<usize> {
        self.plan.rungs().find(|rung| self.ladder.rungs[*rung].about.is_lossy && self.is_our_doing(*rung))
    }

    /// The launch started, and answered nonsense. Its lossy step is undone, and the climb goes on without it.
    pub fn after_nonsense(&mut self, log: &Diagnosis) -> Decision {
        self.record(log);
        self.lossy_rung().into_iter().for_each(|rung| self.ban(rung, Ban::Harmful, "it spoiled the answers"));
        self.within_launch_limit(log, |climb| climb.replan(log))
    }
}
