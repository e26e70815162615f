//! Takes in a failure, and decides whether the climb can go on from it.

use super::Climb;
use crate::detect::{Cause, Diagnosis, Sign};
use crate::ladder::plan::Reason;
use crate::ladder::step::Cure;
use crate::ladder::{Decision, Verdict, blame, failures};

impl Climb {
    pub(super) fn treat(&mut self, log: &Diagnosis, was_released: bool) -> Decision {
        let may_retry = self.waiting_for(log.cause).is_some_and(|waiting| self.retries < waiting.retries);
        if may_retry && (was_released || log.shows(Sign::ProfilingRace)) {
            self.retries += 1;
            self.notes.push("another process was releasing memory, so the same flags get another try".into());
            self.facts.learn(log, &self.flags());
            self.facts.seen.others_gib = None;
            return self.first();
        }
        let (before, log) = (self.history.last().cloned(), &self.recognised(log));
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
        if let Some(decision) = self.judge_trial(log, before.as_ref()) {
            return decision;
        }
        self.undo_failed_cures(log);
        if self.take_known_cure(log) {
            return self.launch();
        }
        let is_placed = self.situation().calibration.failures().next_back().flatten().is_some();
        let is_cured = self.apply_cures(log);
        let next = match log.cause {
            _ if is_cured || is_placed => Some(self.replan(log)),
            _ if self.is_spread() && failures::is_of_spreading(log) => {
                self.undo_spreading();
                Some(self.replan(log))
            }
            Cause::HostMemory => {
                self.withdraws_a_move("the host could not hold that much offload").then(|| self.replan(log))
            }
            Cause::FlagRejected | Cause::Other | Cause::None => self.undo_rejected(log),
            _ => None,
        };
        next.unwrap_or_else(|| Decision::Stop(Verdict::untreatable(log, &self.ladder)))
    }

    fn recognised(&self, log: &Diagnosis) -> Diagnosis {
        let mut log = log.clone();
        // Above the INFO level no line says that the ranks have begun to connect.
        if log.cause == Cause::Hang && !log.shows(Sign::LogsProgress) && self.flags().ranks() > 1 {
            log.signs.insert(Sign::SeveralRanks);
        }
        // From 0.27 no line need say that it runs under WSL2.
        log.signs.extend(self.facts.is_wsl.then_some(Sign::Wsl));
        failures::recognised(log)
    }

    /// Adds the first cure from the table that applies. Such a failure says nothing of memory, so the other flags stay.
    fn take_known_cure(&mut self, log: &Diagnosis) -> bool {
        let place = |rung: usize| failures::CURES.iter().position(|name| *name == self.ladder.rungs[rung].about.name);
        let known = self.cures_for(log).into_iter().filter(|(rung, _)| place(*rung).is_some());
        let Some((rung, cure)) = known.min_by_key(|(rung, _)| place(*rung)) else { return false };
        let mut plan = self.plan.only(|rung| !self.banned.contains_key(&rung));
        plan.take(&self.ladder, rung, cure.setting);
        self.take(plan, [(rung, reason(log, cure.why))].into());
        self.is_replay = false;
        true
    }

    /// Takes the moves that cure this failure by themselves, and returns whether there were any.
    pub(in crate::ladder) fn apply_cures(&mut self, log: &Diagnosis) -> bool {
        let cures = self.cures_for(log);
        let is_cured = !cures.is_empty();
        for (rung, cure) in cures {
            self.cures.take(&self.ladder, rung, cure.setting);
            self.reasons.insert(rung, reason(log, cure.why));
        }
        is_cured
    }

    pub(super) fn cures_for(&self, log: &Diagnosis) -> Vec<(usize, Cure)> {
        let situation = self.situation();
        let scope = situation.scope(&situation.held);
        let rungs = self.ladder.rungs.iter().enumerate();
        let usable = rungs.filter(|(index, rung)| rung.treats(log.cause) && situation.check(*index).is_ok());
        let cures = usable.filter_map(|(index, rung)| Some((index, rung.step.cure(&scope, log)?)));
        cures.filter(|(_, cure)| !situation.touches_kept(&cure.setting.args)).collect()
    }
}

fn reason(log: &Diagnosis, why: String) -> Reason {
    let evidence = log.evidence.as_ref().map_or(why.clone(), |evidence| evidence.text.clone());
    Reason { cause: log.cause, evidence, why }
}
