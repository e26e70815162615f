//! Takes in a failure, and decides whether the climb can go on from it.

use super::Climb;
use crate::detect::{Cause, Diagnosis, Sign};
use crate::ladder::plan::Reason;
use crate::ladder::{Decision, Verdict, blame};

impl Climb {
    pub(super) fn treat(&mut self, log: &Diagnosis, was_released: bool) -> Decision {
        let may_retry = self.patience_for(log.cause).is_some_and(|patience| self.retries < patience.retries);
        if may_retry && (was_released || log.shows(Sign::ProfilingRace)) {
            self.retries += 1;
            self.notes.push("another process was releasing memory, so the same flags get another try".into());
            self.facts.learn(log, &self.flags());
            self.facts.seen.others_gib = None;
            return self.first();
        }
        let before = self.history.last().cloned();
        self.record(log);
        if let Some(verdict) = self.model_too_short() {
            return Decision::Stop(verdict);
        }
        if let Some((before, after)) = before.as_ref().zip(self.history.last()).filter(|_| log.cause.is_device_memory())
        {
            for (rung, ban, why) in blame::useless(&self.ladder, before, after) {
                self.ban(rung, ban, why);
            }
        }
        let is_placed = self.situation().calibration.failures().next_back().flatten().is_some();
        let is_cured = self.apply_cures(log);
        let can_go_on = match log.cause {
            _ if is_cured || is_placed => true,
            Cause::HostMemory => self.withdraws_a_move("the host could not hold that much offload"),
            Cause::FlagRejected | Cause::Other | Cause::None => self.undo_rejected(log, before.as_ref()),
            _ => false,
        };
        if can_go_on { self.replan(log) } else { Decision::Stop(Verdict::untreatable(log)) }
    }

    /// Takes the moves that cure this failure by themselves, and returns whether there were any.
    pub(in crate::ladder) fn apply_cures(&mut self, log: &Diagnosis) -> bool {
        let situation = self.situation();
        let scope = situation.scope(&situation.held);
        let rungs = self.ladder.rungs.iter().enumerate();
        let usable = rungs.filter(|(index, rung)| rung.treats(log.cause) && situation.check(*index).is_ok());
        let cures = usable.filter_map(|(index, rung)| Some((index, rung.step.cure(&scope, log)?)));
        let cures: Vec<_> = cures.filter(|(_, cure)| !situation.touches_kept(&cure.setting.args)).collect();
        let is_cured = !cures.is_empty();
        for (rung, cure) in cures {
            let evidence = log.evidence.as_ref().map_or(cure.why.clone(), |evidence| evidence.text.clone());
            self.cures.take(&self.ladder, rung, cure.setting);
            self.reasons.insert(rung, Reason { cause: log.cause, evidence, why: cure.why });
        }
        is_cured
    }
}
