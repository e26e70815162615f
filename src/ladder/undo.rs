//! Takes back the steps that vLLM refused, that changed nothing, or that the host could not bear.

use super::Climb;
use super::beliefs;
use super::blame::{self, Launched};
use super::climb::evidence_of;
use super::guess::Stage;
use super::steps::{cap_context, cpu_offload, other_model};
use crate::detect::{Diagnosis, Figure, Phase, Sign};
use crate::vllm::flag;

const MOST_GUESSED_REJECTIONS: usize = 2;

impl Climb {
    /// Compares a failure with the one before it, to see what the steps between them did.
    pub(super) fn undo_useless(&mut self, after: &Launched) {
        let Some(before) = self.history.last().cloned() else { return };
        let (then, now) = (self.ground().point(&before.plan), self.ground().point(&after.plan));
        let change = |figure| Some(after.log.figure(figure)? - before.log.figure(figure)?);
        let more_offload = now.setup.offload_gib - then.setup.offload_gib;
        if then.setup.offload_gib > 0.0
            && change(Figure::WeightsGib).is_some_and(|gib| gib + more_offload > 0.3 && more_offload > 0.0)
        {
            self.facts.seen.most_offload_gib = Some(now.setup.offload_gib);
        }
        let guess = beliefs::typical(&self.facts);
        if let [stage @ (Stage::Encoder | Stage::Forward | Stage::Sampler | Stage::Tuning | Stage::WarmSampler)] =
            Stage::suspects(&after.log, after.log.site)
            && (before.log.cause, before.log.site) == (after.log.cause, after.log.site)
            && guess.part(*stage, &now) < 0.8 * guess.part(*stage, &then)
        {
            self.facts.seen.sites_mislead |= change(Figure::TriedGib).is_none_or(|gib| gib.abs() < 1e-3);
        }
        for index in blame::useless(&self.ladder, &before, after) {
            self.ban(index, "it changed nothing");
        }
    }

    pub(super) fn shrink_offload(&mut self, log: &Diagnosis) -> bool {
        let is_ours = self.ladder.position(&cpu_offload::STEP).is_some_and(|index| self.plan[index].is_some());
        let is_offloads_fault = is_ours && !log.shows(Sign::SharedMemory) && !log.shows(Sign::SwapSpace);
        if is_offloads_fault {
            self.facts.seen.offload_too_large_gib = Some(self.ground().setup(self.plan.iter().flatten()).offload_gib);
            self.notes.push("the host could not hold that much offload".into());
        }
        is_offloads_fault
    }

    /// Whether the error names a setting that one of our steps made.
    pub fn blames_a_step(&self, log: &Diagnosis) -> bool {
        blame::named(&self.ladder, &self.plan, log).is_some()
    }

    pub(super) fn undo_rejected(&mut self, log: &Diagnosis) -> bool {
        // We only ever shorten the user's length, so if ours is too long then theirs is too.
        let is_same_model = self.ladder.position(&other_model::STEP).is_none_or(|index| self.plan[index].is_none());
        if log.rejected_flag.as_deref() == Some(flag::CONTEXT)
            && self.typed().flags().has(flag::CONTEXT)
            && is_same_model
        {
            return false;
        }
        if let Some(index) = blame::named(&self.ladder, &self.plan, log) {
            if self.fits_context_itself() && self.ladder.rungs[index].is(&cap_context::STEP) {
                self.facts.seen.refuses_auto = true;
                self.notes.push("this vLLM refused `--max-model-len auto`".into());
            } else {
                self.ban(index, "vLLM refused it");
            }
            return true;
        }
        let error = evidence_of(log);
        let is_not_ours = error.contains(": error: ")
            || log.phase >= Phase::EngineUp
            || [Sign::PortTaken, Sign::Surroundings].into_iter().any(|sign| log.shows(sign));
        if is_not_ours || self.suspected.len() >= MOST_GUESSED_REJECTIONS {
            return false;
        }
        if let Some((innocent, _)) = self.suspected.last().filter(|(_, earlier)| *earlier == error) {
            self.banned.remove(innocent);
        }
        let earlier = self.history.last().map(|failure| &failure.plan);
        let is_cleared = |index| self.suspected.iter().any(|(suspect, _)| *suspect == index);
        let Some(index) = blame::suspect(&self.ladder, &self.plan, earlier, is_cleared) else { return false };
        self.suspected.push((index, error));
        self.ban(index, "it is the likeliest reason for this failure");
        true
    }

    fn ban(&mut self, index: usize, why: &str) {
        self.banned.insert(index);
        self.notes.push(format!("undoing {}: {why}", self.ladder.rungs[index].name));
    }
}
