//! An error that names none of our settings is put to a trial: one launch without our risky steps. If the error comes
//! again, they are cleared. If it does not, they are left out one at a time, the likeliest first.

use super::Climb;
use crate::detect::{Cause, Diagnosis, Phase};
use crate::ladder::plan::{Launched, Plan, Reasons};
use crate::ladder::situation::Ban;
use crate::ladder::step::Move;
use crate::ladder::{Decision, Rung, Verdict, blame};
use crate::memory::Stage;

impl Climb {
    pub(super) fn begin_trial(&mut self, log: &Diagnosis) -> Option<Decision> {
        if blame::is_not_ours(log) {
            return None;
        }
        let situation = self.situation();
        if self.has_restarted && self.history.iter().any(|launch| !situation.has_failed(&launch.plan)) {
            return Some(self.replan(log));
        }
        let suspects = self.suspects(log);
        let got_further =
            |launch: &Launched| launch.log.phase > log.phase && suspects.iter().all(|rung| !launch.plan.has(*rung));
        let has_evidence = self.history.iter().any(got_further);
        self.suspected = suspects.iter().map(|rung| (*rung, blame::error_of(log))).collect();
        if suspects.is_empty() {
            None
        } else if has_evidence {
            self.leave_out_a_suspect(log).then(|| self.replan(log))
        } else {
            self.launch_trial(&suspects, log)
        }
    }

    /// Our risky steps with which no launch has got further, the newest and most costly first.
    fn suspects(&self, log: &Diagnosis) -> Vec<usize> {
        let is_suspect = |(rung, taken): &(usize, &Move)| {
            let clears = |launch: &Launched| launch.log.phase > log.phase && launch.plan.get(*rung) == Some(taken);
            self.ladder.rungs[*rung].about.is_risky && self.is_our_doing(*rung) && !self.history.iter().any(clears)
        };
        let mut suspects: Vec<_> = self.plan.iter().rev().filter(is_suspect).map(|(rung, _)| rung).collect();
        let before = self.history.iter().rev().nth(1);
        suspects.sort_by_key(|rung| before.is_some_and(|launch| launch.plan.has(*rung)));
        suspects
    }

    /// The same flags without the suspects. Where those would run out of memory before the error, a more costly step
    /// takes their place, or else only the suspects go that can be spared.
    fn launch_trial(&mut self, suspects: &[usize], log: &Diagnosis) -> Option<Decision> {
        let spare = |plan: Plan, rung: &usize| {
            Some(plan.without(*rung)).filter(|less| self.may_reach(less, log.phase)).unwrap_or(plan)
        };
        let spared = suspects.iter().fold(self.plan.only(|rung| !self.banned.contains_key(&rung)), spare);
        let (left_out, needed): (Vec<usize>, Vec<usize>) = suspects.iter().partition(|rung| !spared.has(**rung));
        let is_new = !left_out.is_empty() && !self.without(&left_out).situation().has_failed(&spared);
        let substitute = (!is_new || !needed.is_empty()).then(|| self.without(suspects).next_plan(log).ok()).flatten();
        let substitute = substitute.filter(|other| other.plan.rungs().max() >= needed.iter().copied().max());
        if substitute.is_none() && !is_new {
            return None;
        }
        let left_out = if substitute.is_some() { suspects } else { &left_out };
        self.suspected.retain(|(rung, _)| left_out.contains(rung));
        self.try_without(left_out);
        match substitute {
            Some(other) => self.take_found(other),
            None => self.take(spared, Reasons::new()),
        }
        self.is_replay = false;
        Some(self.launch())
    }

    /// Whether a launch with this plan is likely to get as far as that phase. Unified memory must not run out at all.
    fn may_reach(&self, plan: &Plan, phase: Phase) -> bool {
        let comes_first = |stage: Stage| match stage.cause() {
            _ if self.facts.is_unified() => true,
            Cause::GpuBusy => phase > Phase::Device,
            Cause::Weights => phase > Phase::Weights,
            Cause::Activations => phase > Phase::Profiling,
            Cause::KvCapacity => phase > Phase::KvSizing,
            _ => false,
        };
        !self.situation().predict(plan).stages().any(|(stage, headroom)| headroom.likely < 0.0 && comes_first(stage))
    }

    /// Takes in a launch that went without suspects. There is a decision only if their error has come again.
    pub(super) fn judge_trial(&mut self, log: &Diagnosis, before: Option<&Launched>) -> Option<Decision> {
        let error = self.suspected.first()?.1.clone();
        let suspects = self.suspected.iter().map(|(rung, _)| *rung);
        let absent: Vec<_> = suspects.filter(|rung| self.banned.contains_key(rung)).collect();
        if blame::error_of(log) == error {
            self.notes
                .push(format!("the cause lies elsewhere, since the same error came without {}", self.names(&absent)));
            self.banned.retain(|rung, _| !absent.contains(rung));
            self.suspected.retain(|(rung, _)| self.plan.has(*rung));
            let goes_on = self.leave_out_a_suspect(log);
            return Some(if goes_on {
                self.replan(log)
            } else {
                Decision::Stop(Verdict::untreatable(log, &self.ladder))
            });
        }
        let erred = before.filter(|launch| blame::error_of(&launch.log) == error)?;
        if absent.len() > 1 {
            self.banned.retain(|rung, _| !absent.contains(rung));
            if !self.leave_out_a_suspect(log) {
                self.try_without(&absent[..1]);
            }
        } else if let Some(rung) = absent.first().filter(|_| log.phase > erred.log.phase) {
            self.ban(*rung, Ban::Harmful, "the error did not come without it");
        }
        None
    }

    /// The likeliest one that the climb can do without. Returns whether there is one.
    fn leave_out_a_suspect(&mut self, log: &Diagnosis) -> bool {
        let mut suspects = self.suspected.iter().map(|(rung, _)| *rung);
        let Some(rung) = suspects.find(|rung| self.without(&[*rung]).next_plan(log).is_ok()) else { return false };
        self.try_without(&[rung]);
        true
    }

    fn try_without(&mut self, rungs: &[usize]) {
        *self = self.without(rungs);
        let names = self.names(rungs);
        self.notes.push(format!("the error names none of our settings, so the next launch tries without {names}"));
    }

    /// Another risky step that sets the same flag would bring the error back, and so clear these wrongly.
    fn without(&self, rungs: &[usize]) -> Self {
        let flags: Vec<_> = rungs.iter().flat_map(|rung| self.ladder.rungs[*rung].about.flags).collect();
        let mut climb = self.clone();
        for (index, Rung { about, .. }) in self.ladder.rungs.iter().enumerate() {
            let is_alike =
                about.is_risky && !self.plan.has(index) && about.flags.iter().any(|flag| flags.contains(&flag));
            if rungs.contains(&index) || is_alike {
                climb.leave_out(index);
            }
        }
        climb
    }

    fn names(&self, rungs: &[usize]) -> String {
        rungs.iter().map(|rung| self.ladder.rungs[*rung].name()).collect::<Vec<_>>().join(", ")
    }
}
