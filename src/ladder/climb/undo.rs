//! Takes back the steps that vLLM refused, or that the host could not bear.

use super::Climb;
use crate::detect::{Diagnosis, Figure};
use crate::ladder::blame;
use crate::ladder::plan::Launched;
use crate::ladder::reasons::evidence_of;
use crate::ladder::situation::Ban;
use crate::ladder::step::{Move, Scope};
use crate::vllm::{Context, flag};

const MOST_GUESSED_REJECTIONS: usize = 2;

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

    pub(super) fn undo_rejected(&mut self, log: &Diagnosis, before: Option<&Launched>) -> bool {
        // We only ever shorten the user's length, so if ours is too long then theirs is too.
        let is_too_long =
            log.rejected_flag.as_deref() == Some(flag::CONTEXT) && evidence_of(log).contains("derived max_model_len");
        if is_too_long && self.ceilings.has(flag::CONTEXT) && self.flags().model() == self.ceilings.model() {
            return false;
        }
        if let Some(rung) = blame::named(&self.ladder, &self.plan, log) {
            // The refusal may have told the step where its bound is.
            let has_bound = self.facts.seen.refuses_auto && self.flags().context() == Context::Auto
                || log.figure(Figure::MediaItemTokens).is_some();
            if !(has_bound && self.withdraws_a_move("vLLM refused that value, so another is tried")) {
                self.ban(rung, Ban::Harmful, "vLLM refused it");
            }
            return true;
        }
        if blame::is_not_ours(log) || self.suspected.len() >= MOST_GUESSED_REJECTIONS {
            return false;
        }
        let error = evidence_of(log);
        if let Some((innocent, _)) = self.suspected.last().filter(|(_, earlier)| *earlier == error) {
            self.banned.remove(innocent);
        }
        let is_cleared = |rung| self.suspected.iter().any(|(suspect, _)| *suspect == rung);
        let earlier = before.map(|launch| &launch.plan);
        let Some(rung) = blame::suspect(&self.ladder, &self.plan, earlier, is_cleared) else { return false };
        self.suspected.push((rung, error));
        self.ban(rung, Ban::Harmful, "it is the likeliest reason for this failure");
        true
    }

    pub(super) fn ban(&mut self, rung: usize, ban: Ban, why: &str) {
        self.banned.insert(rung, ban);
        (self.cures, self.proven) = (self.cures.without(rung), self.proven.without(rung));
        self.notes.push(format!("undoing {}: {why}", self.ladder.rungs[rung].name()));
    }
}
