//! Chooses the next plan from the needs that launches have shown and those that can be foreseen.

use super::beliefs::{self, Beliefs};
use super::blame::Launched;
use super::gauge::Outlook;
use super::need::{Kind, Need};
use super::planner::Planner;
use super::step::{Effect, Move, Plan};
use super::steps::{cap_context, cpu_offload, other_model};
use super::{Climb, foresight};
use crate::detect::{Cause, Sign};
use crate::vllm::{Context, Release, flag};

const STEPS_PER_UNKNOWN_OOM: usize = 3;

/// The cause and evidence behind each rung taken.
pub type Reasons = Vec<(usize, (Cause, String))>;

impl Climb {
    pub(super) fn planner<'a>(
        &'a self,
        beliefs: &'a Beliefs,
        needs: impl IntoIterator<Item = &'a Need>,
    ) -> Planner<'a> {
        Planner::new(self.ground(), beliefs, needs, |index| self.banned.contains(&index))
    }

    fn beliefs(&self) -> Beliefs {
        let model = self.ladder.position(&other_model::STEP);
        let is_same_model = |launch: &&Launched| model.is_none_or(|index| launch.plan[index] == self.plan[index]);
        let as_it_worked = |launch: &Launched| {
            let mut launch = launch.clone();
            self.banned.iter().for_each(|index| launch.plan[*index] = None);
            launch
        };
        Beliefs::fit(self.ground(), &self.history.iter().filter(is_same_model).map(as_it_worked).collect::<Vec<_>>())
    }

    /// The next plan with its reasons, or how much is missing.
    pub(super) fn next_plan(&self) -> Result<(Plan, Reasons), Option<f64>> {
        let beliefs = self.beliefs();
        let mut foreseen = foresight::needs(self.ground(), &beliefs, &self.needs);
        let guarded = self.planner(&beliefs, self.needs.iter().chain(&foreseen)).plan();
        let guards = foreseen.iter().filter(|need| need.is_guard);
        let is_doomed =
            guarded.as_ref().is_some_and(|plan| self.planner(&beliefs, guards).margin(plan, Outlook::Hopeful) < 0.0);
        for need in &mut foreseen {
            need.is_guard &= !is_doomed;
        }
        let planner = self.planner(&beliefs, self.needs.iter().chain(&foreseen));
        let numeric = if is_doomed { planner.plan() } else { guarded }.ok_or_else(|| planner.missing_gib())?;

        let cache = foreseen.iter().find(|need| matches!(need.kind, Kind::ForeseenCache));
        let predicts_shortfall = self.planner(&beliefs, cache).margin(&numeric, Outlook::Careful) < 0.0;
        let candidates = self.with_auto_context(&numeric, predicts_shortfall).into_iter().chain([numeric.clone()]);
        let has_failed =
            |plan: &Plan| self.history.iter().any(|launch| launch.plan == *plan && launch.log.cause != Cause::None);
        let plan = candidates.into_iter().find(|plan| !has_failed(plan)).ok_or_else(|| planner.missing_gib())?;
        let reason = |index: usize| {
            let for_auto = cache.or(self.needs.last()).filter(|_| numeric[index].is_none());
            let need = for_auto.or_else(|| planner.reason(&numeric, index))?;
            Some((index, (need.cause, need.evidence.clone())))
        };
        let reasons = (0..plan.len()).filter(|index| plan[*index].is_some()).filter_map(reason).collect();
        Ok((plan, reasons))
    }

    /// Lets vLLM fit the length, where it can and our own number would be a guess.
    fn with_auto_context(&self, plan: &Plan, predicts_shortfall: bool) -> Option<Plan> {
        let ground = self.ground();
        let index = self.ladder.position(&cap_context::STEP).filter(|index| !self.banned.contains(index))?;
        let (next, guess) = (ground.point(plan), beliefs::typical(&self.facts));
        let is_measured = self.needs.iter().any(|need| {
            let is_same_room = (guess.cache(&ground.point(&need.plan)) - guess.cache(&next)).abs() < 1e-6;
            matches!(need.kind, Kind::Cache { gib: Some(_), is_before_capture: false })
                && (is_same_room || next.setup.fixed_cache_gib.is_some())
                && self.facts.seen.curve.is_some()
        });
        let offloads = next.setup.offload_gib > ground.setup([]).offload_gib && next.setup.fixed_cache_gib.is_none();
        let is_likely_short = (offloads || self.facts.shows(Sign::EmptyCache)) && self.facts.seen.curve.is_none();
        let is_wanted = (plan[index].is_some() || predicts_shortfall || is_likely_short) && !is_measured;
        let is_pinned = self.needs.iter().any(|need| matches!(need.kind, Kind::Pinned(_) | Kind::Blind));
        let is_allowed = ground.typed.context() == Context::Unset
            && self.facts.release.is_some_and(Release::has_sound_auto_length)
            && self.facts.generates_text(ground.typed)
            && !self.facts.seen.refuses_auto
            && next.setup.is_chunked
            && self.ladder.min_concurrency <= 1.0
            && self.ladder.rungs[index].treats(Cause::KvCapacity);
        // Where the context is dearer than a step that is left, vLLM must not spend it first.
        let is_next_in_order = plan[index].is_some()
            || (0..index).all(|earlier| {
                !self.ladder.rungs[earlier].treats(Cause::KvCapacity)
                    || self.ladder.rungs[earlier].step.flags.is_empty()
            });
        (is_wanted && is_allowed && is_next_in_order && !is_pinned && !ground.moves(index).is_empty()).then(|| {
            let mut plan = plan.clone();
            plan[index] = Some(Move::flag(flag::CONTEXT, "auto"));
            plan
        })
    }

    /// More room has twice not been enough for a request, so the steps that make it smaller go one move deeper.
    pub(super) fn smaller_requests(&self) -> Option<Kind> {
        let shrinks = |index: &usize| {
            let rung = &self.ladder.rungs[*index];
            rung.treats(Cause::RuntimeOom) && rung.step.effect == Effect::Guessed
        };
        let deeper = |index: usize| (index, self.ground().depth(index, self.plan[index].as_ref()) + 1.0);
        let pins: Vec<_> = (0..self.plan.len()).filter(shrinks).map(deeper).collect();
        (!pins.is_empty()).then_some(Kind::Pinned(pins))
    }

    /// With no figures and no phase: a few more steps, and those already taken go deeper.
    pub(super) fn next_steps_in_order(&self) -> Option<Kind> {
        let ground = self.ground();
        let probe = Need::new(Cause::UnknownOom, "", self.plan.clone(), Kind::Blind);
        let mut pins = Vec::new();
        let mut new_steps = 0;
        for (index, rung) in self.ladder.rungs.iter().enumerate().filter(|(index, _)| !self.banned.contains(index)) {
            let depth = ground.depth(index, self.plan[index].as_ref());
            let has_room =
                ground.moves(index).last().is_some_and(|deepest| ground.depth(index, Some(deepest)) > depth + 1e-9);
            let is_new = self.plan[index].is_none();
            let applies =
                rung.treats(Cause::UnknownOom) && (rung.causes.is_some() || (rung.step.helps)(&probe, &self.facts));
            let is_superseded = (index + 1..self.plan.len())
                .any(|later| self.plan[later].is_some() && rung.clashes_with(&self.ladder.rungs[later]));
            // A lower share helps at once or not at all, and offload is too dear to join other new steps.
            let is_spent = rung.step.effect == Effect::Trades && !(is_new && self.plan.iter().all(Option::is_none));
            let must_wait =
                is_new && (new_steps == STEPS_PER_UNKNOWN_OOM || rung.is(&cpu_offload::STEP) && new_steps > 0);
            if has_room && applies && !is_spent && !must_wait && !is_superseded {
                new_steps += usize::from(is_new);
                pins.push((index, depth + 1.0));
            }
        }
        (!pins.is_empty()).then_some(Kind::Pinned(pins))
    }
}
