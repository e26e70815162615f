//! Takes back the steps that vLLM refused, that the host could not bear, or that cured nothing.

use super::Climb;
use crate::detect::{Diagnosis, Figure};
use crate::ladder::reasons::evidence_of;
use crate::ladder::situation::Ban;
use crate::ladder::step::{Move, Scope};
use crate::ladder::{Decision, blame};
use crate::vllm::{Context, Flags, flag};

impl Climb {
    /// Whether the last log has made a step withdraw the move that is in force.
    pub(super) fn withdraws_a_move(&mut self, note: &str) -> bool {
        let scope = Scope { is_last_resort: true, ..self.situation().scope(&self.cures) };
        let is_withdrawn = |(index, taken): &(usize, &Move)| {
            let rung = &self.ladder.rungs[*index];
            let is_offered = rung.step.moves(&scope).is_ok_and(|moves| moves.contains(taken));
            let is_listed = !rung.sizes_cache() && !self.cures.has(*index) && !taken.is_in(&self.ceilings);
            is_listed && !is_offered && rung.step.delegated(&scope).as_ref() != Some(taken)
        };
        let withdrawn: Vec<_> = self.plan.iter().filter(is_withdrawn).map(|(index, _)| index).collect();
        self.proven = self.proven.only(|rung| !withdrawn.contains(&rung));
        let is_new = self.history.iter().rev().skip(1).all(|earlier| earlier.plan != self.plan);
        self.notes.extend((!withdrawn.is_empty()).then(|| note.to_owned()));
        !withdrawn.is_empty() && is_new
    }

    /// Whether the error names a setting that one of our steps made.
    pub fn blames_a_step(&self, log: &Diagnosis) -> bool {
        blame::named(&self.ladder, &self.plan, log).is_some()
    }

    /// The next launch after an error that is not about memory, if one of our steps may be its cause.
    pub(super) fn undo_rejected(&mut self, log: &Diagnosis) -> Option<Decision> {
        // We only ever shorten the user's length, so if ours is too long then theirs is too.
        let is_too_long =
            log.rejected_flag.as_deref() == Some(flag::CONTEXT) && evidence_of(log).contains("derived max_model_len");
        if is_too_long && self.ceilings.has(flag::CONTEXT) && self.flags().model() == self.ceilings.model() {
            return None;
        }
        let Some(rung) = blame::named(&self.ladder, &self.plan, log) else { return self.begin_trial(log) };
        // The refusal may have told the step where its bound is.
        let has_bound = self.facts.seen.refuses_auto && self.flags().context() == Context::Auto
            || log.figure(Figure::MediaItemTokens).is_some();
        if !(has_bound && self.withdraws_a_move("vLLM refused that value, so another is tried")) {
            self.ban(rung, Ban::Harmful, "vLLM refused it");
        }
        Some(self.replan(log))
    }

    /// Takes back each cure whose own failure has come again.
    pub(super) fn undo_failed_cures(&mut self, log: &Diagnosis) {
        for rung in self.plan.rungs().collect::<Vec<_>>() {
            let Some(failure) = self.ladder.rungs[rung].step.known_failure() else { continue };
            let goes_further = failure.remedy.is_some_and(|remedy| remedy.has_degrees)
                && self.cures_for(log).iter().any(|(other, _)| *other == rung);
            if failure.is_in(log) && !goes_further {
                self.ban(rung, Ban::NoEffect, "the same failure came back");
            }
        }
    }

    /// Whether the launch in force has more GPUs than the user's command.
    pub fn is_spread(&self) -> bool {
        self.flags().ranks() > self.ceilings.ranks()
    }

    /// Goes back to the user's own GPUs for good, and drops the cures that only several need.
    pub(super) fn undo_spreading(&mut self) {
        let sizes = [flag::TENSOR_PARALLEL, flag::PIPELINE_PARALLEL];
        for index in 0..self.ladder.rungs.len() {
            let (rung, taken) = (&self.ladder.rungs[index], self.plan.get(index));
            let sets = |size| {
                rung.about.flags.contains(&size) || taken.is_some_and(|taken| Flags::parse(&taken.args).has(size))
            };
            if sizes.into_iter().any(sets) && taken.is_some() {
                self.ban(index, Ban::Harmful, "the GPUs do not work together here");
            } else if sizes.into_iter().any(sets)
                || rung.step.known_failure().is_some_and(|failure| failure.is_of_spreading)
            {
                self.leave_out(index);
            }
        }
    }

    pub(super) fn ban(&mut self, rung: usize, ban: Ban, why: &str) {
        self.leave_out(rung);
        self.banned.insert(rung, ban);
        self.notes.push(format!("undoing {}: {why}", self.ladder.rungs[rung].name()));
    }

    pub(super) fn leave_out(&mut self, rung: usize) {
        self.banned.entry(rung).or_insert(Ban::Harmful);
        (self.cures, self.proven) = (self.cures.without(rung), self.proven.without(rung));
    }
}
