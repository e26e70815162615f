//! Takes back the steps that a proof has put under suspicion, and brings back those that it has cleared.

use super::Climb;
use crate::detect::Diagnosis;
use crate::ladder::plan::{Plan, Reasons};
use crate::ladder::situation::Ban;
use crate::ladder::{Decision, Rung};

impl Climb {
    /// The cheapest of our steps in force that changes the answers. It is the easiest to do without.
    pub fn lossy_step(&self) -> Option<&str> {
        self.own_rungs().find(|rung| rung.about.is_lossy).map(Rung::name)
    }

    /// The likeliest of our steps in force to make a request crash. The lossy ones bring kernels of their own.
    pub fn risky_step(&self) -> Option<&str> {
        self.lossy_step().or_else(|| self.own_rungs().filter(|rung| rung.about.is_risky).last().map(Rung::name))
    }

    /// Whether one of our steps in force must pass the load proof before it is recorded.
    pub fn needs_load_proof(&self) -> bool {
        self.own_rungs().any(|rung| rung.about.needs_load_proof)
    }

    fn own_rungs(&self) -> impl Iterator<Item = &Rung> {
        self.plan.rungs().filter(|rung| self.is_our_doing(*rung)).map(|rung| &self.ladder.rungs[rung])
    }

    /// The launch of this log started, and failed its proof. The climb goes on without the step.
    pub fn undo_step(&mut self, step: &str, why: &str, log: &Diagnosis) -> Decision {
        self.record(log);
        let rung = self.plan.rungs().find(|rung| self.ladder.rungs[*rung].name() == step && self.is_our_doing(*rung));
        if let Some(rung) = rung {
            self.ban(rung, Ban::Harmful, why);
        }
        self.within_launch_limit(log, |climb| climb.replan(log))
    }

    /// The launch of this log started without these steps, and has shown that they are not to blame.
    pub fn bring_back(&mut self, steps: &[String], log: &Diagnosis) -> Decision {
        self.record(log);
        self.banned.retain(|rung, _| !steps.iter().any(|step| step == self.ladder.rungs[*rung].name()));
        self.facts.spoiling_steps.retain(|step| !steps.contains(step));
        // The launch that raised the first suspicion is known to start, which beats any estimate.
        let has_first = |plan: &Plan| {
            plan.rungs().any(|rung| steps.first().is_some_and(|step| step == self.ladder.rungs[rung].name()))
        };
        let suspected = self.last_that_started(has_first);
        self.within_launch_limit(log, |climb| match suspected {
            Some(plan) => {
                climb.take_and_tell(plan, Reasons::new());
                climb.launch()
            }
            None => climb.replan(log),
        })
    }
}
