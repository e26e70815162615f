//! Chooses between the search's best plan, the way back, and giving up.

use super::Climb;
use crate::detect::{Cause, Diagnosis};
use crate::ladder::plan::{Plan, Reasons};
use crate::ladder::search::{Candidate, Found, search};
use crate::ladder::{Decision, Rung, Verdict, reasons};

impl Climb {
    pub(super) fn replan(&mut self, log: &Diagnosis) -> Decision {
        self.is_replay = false;
        if self.has_restarted
            && log.cause != Cause::None
            && let Some(decision) = self.return_to_what_started()
        {
            return decision;
        }
        let mut outcome = self.next_plan(log);
        // What a record took gives way where it blocks a cure.
        if outcome.is_err() && !self.proven.is_empty() {
            self.proven = Plan::default();
            outcome = self.next_plan(log);
        }
        match outcome {
            Ok(best) => {
                self.take_found(best);
                self.launch()
            }
            Err(_) if log.cause == Cause::Other => {
                // The step under suspicion cannot be done without, so no launch will put that to the test.
                self.notes.clear();
                Decision::Stop(Verdict::untreatable(log, &self.ladder))
            }
            Err(verdict) => self.return_to_what_started().unwrap_or(Decision::Stop(verdict)),
        }
    }

    pub(in crate::ladder) fn next_plan(&self, log: &Diagnosis) -> Result<Candidate, Verdict> {
        let situation = self.situation();
        // A server that has served keeps its context if another step treats the OOM.
        if log.cause == Cause::RuntimeOom
            && let Found::Fits(best) = search(&situation, |rung: &Rung| rung.is_implied || rung.treats(log.cause))
        {
            return Ok(best);
        }
        // A launch that is likely to fail is worth making, unless it is only advice or could hang the host.
        let may_risk = self.facts.host_free_gib.is_some() && !self.facts.is_unified();
        match search(&situation, |_| true) {
            Found::Fits(best) => Ok(best),
            Found::Unlikely(best) if may_risk => Ok(best),
            Found::Unlikely(furthest) | Found::Impossible(furthest) => {
                Err(Verdict::out_of_steps(&situation, &furthest, log))
            }
        }
    }

    pub(in crate::ladder) fn take_found(&mut self, found: Candidate) {
        let reasons = reasons::of_plan(&self.situation(), &found.plan);
        self.take_and_tell(found.plan, reasons);
        self.decided_by = Some(found.prediction);
    }

    /// A launch that was ended for a gain is still there to be had, if the gain came to nothing.
    fn return_to_what_started(&mut self) -> Option<Decision> {
        let plan = self.last_that_started(|_| true)?;
        self.notes.push("nothing better fits, so the flags that started before are used".into());
        self.has_restarted = true;
        self.take_and_tell(plan, Reasons::new());
        Some(self.launch())
    }

    /// The last such plan that has started, has not failed since, and has no step that is ruled out.
    pub(super) fn last_that_started(&self, is_wanted: impl Fn(&Plan) -> bool) -> Option<Plan> {
        let situation = self.situation();
        let is_sound =
            |plan: &Plan| !situation.has_failed(plan) && plan.rungs().all(|rung| !self.banned.contains_key(&rung));
        let plans = self.history.iter().filter(|launch| !launch.has_failed()).map(|launch| &launch.plan);
        plans.rev().find(|plan| is_sound(plan) && is_wanted(plan)).cloned()
    }
}
