//! Everything that one decision rests on, and the predictions that follow from it.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::Ladder;
use super::plan::{Launched, Plan};
use super::step::{Moves, Scope, unless};
use crate::detect::Cause;
use crate::memory::policy::NEIGHBOUR_GIB;
use crate::memory::{Calibration, Facts, Goal, Knobs, Observed, Part, Prediction, Stage};
use crate::vllm::Flags;

const KEPT: &str = "`--ladder-keep` keeps its flag";

/// Why a step has been undone for good.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ban {
    /// The launches that had it ran as if they had not.
    NoEffect,
    Harmful,
}

#[derive(Clone)]
pub struct Situation<'a> {
    pub ladder: &'a Ladder,
    pub typed: &'a Flags,
    pub facts: &'a Facts,
    /// The moves that stay in every plan.
    pub held: Plan,
    banned: &'a BTreeMap<usize, Ban>,
    /// The launches of the model that is now in use.
    pub launches: Vec<&'a Launched>,
    pub calibration: Calibration,
}

impl<'a> Situation<'a> {
    pub(super) fn new(
        ladder: &'a Ladder,
        typed: &'a Flags,
        facts: &'a Facts,
        held: Plan,
        banned: &'a BTreeMap<usize, Ban>,
        history: &'a [Launched],
    ) -> Self {
        let goal = Goal { target: ladder.demands.target, budget: ladder.demands.budget };
        let flags = held.over(typed);
        let launches = history.iter().filter(|launch| launch.plan.over(typed).model() == flags.model()).collect();
        let blank = Self { ladder, typed, facts, held, banned, launches, calibration: Calibration::new(goal, &[]) };
        let observed: Vec<_> = blank.launches.iter().map(|launch| blank.observe(launch)).collect();
        Self { calibration: Calibration::new(goal, &observed), ..blank }
    }

    fn observe(&self, launch: &'a Launched) -> Observed<'a> {
        let in_effect = launch.plan.only(|rung| self.banned.get(&rung) != Some(&Ban::NoEffect));
        // A smaller difference is the error of one reading or the other.
        let others = launch.others_gib.filter(|then| (then - self.facts.others_gib()).abs() >= NEIGHBOUR_GIB);
        let cures = |index: usize| {
            let rung = &self.ladder.rungs[index];
            rung.is_trusted_for(launch.log.cause) || rung.step.cure(&self.scope(&launch.plan), &launch.log).is_some()
        };
        let mut taken_since = self.held.iter().filter(|(rung, taken)| launch.plan.get(*rung) != Some(*taken));
        Observed {
            number: launch.number,
            knobs: self.knobs(&in_effect),
            facts: others.map_or(Cow::Borrowed(self.facts), |gib| Cow::Owned(self.facts.with_others(gib))),
            log: &launch.log,
            is_cured: taken_since.any(|(rung, _)| cures(rung)),
        }
    }

    pub fn knobs(&self, plan: &Plan) -> Knobs {
        Knobs::read(&plan.over(self.typed), self.facts, self.ladder.demands.context_floor())
    }

    pub fn predict(&self, plan: &Plan) -> Prediction {
        self.calibration.predict(&self.knobs(plan), self.facts)
    }

    /// The cache for one request of this length under a plan.
    pub fn request_gib(&self, tokens: u64, plan: &Plan) -> Option<f64> {
        let request = self.calibration.request(tokens, &self.knobs(plan), self.facts);
        request.is_known().then_some(request.gib.likely)
    }

    /// How many requests of the target's length the cache holds under a plan.
    pub(super) fn requests_held(&self, plan: &Plan) -> Option<f64> {
        let (prediction, target) = (self.predict(plan), self.ladder.demands.target?);
        let (needed, spare) = (prediction.ledger.likely(Part::Target), prediction.headroom[Stage::Target]?.likely);
        (needed > 0.0).then(|| target.requests as f64 * (needed + spare) / needed)
    }

    /// What a step sees when `base` is already taken.
    pub(super) fn scope(&self, base: &Plan) -> Scope<'a> {
        let usable = self.ladder.rungs.iter().enumerate().filter(|(index, _)| self.check(*index).is_ok());
        Scope {
            flags: base.over(self.typed),
            env: base.env(),
            knobs: self.knobs(base),
            facts: self.facts,
            demands: &self.ladder.demands,
            steps: usable.map(|(_, rung)| rung.about.name).collect(),
            is_last_resort: false,
        }
    }

    /// Why a rung may not be used at all.
    pub(super) fn check(&self, index: usize) -> Result<(), &'static str> {
        let rung = &self.ladder.rungs[index];
        unless(self.banned.contains_key(&index), "it was tried and undone")?;
        unless(self.facts.spoiling_steps.contains(rung.name()), "it has spoiled this model's answers before")?;
        let is_kept = rung.about.flags.iter().all(|name| self.ladder.demands.keep.contains(*name));
        unless(is_kept && !rung.about.flags.is_empty(), KEPT)?;
        let clashes = self.held.rungs().any(|other| other > index && self.ladder.rungs[other].clashes_with(rung));
        unless(clashes, "it does not work with a step that is in force")
    }

    pub(super) fn touches_kept(&self, args: &[String]) -> bool {
        let keep = &self.ladder.demands.keep;
        !keep.is_empty() && Flags::parse(args).iter().any(|(name, _)| keep.contains(name))
    }

    /// The moves that a rung offers within the user's terms.
    pub(super) fn moves(&self, index: usize, scope: &Scope) -> Moves {
        self.check(index)?;
        let (rung, keep) = (&self.ladder.rungs[index], &self.ladder.demands.keep);
        let mut moves = rung.step.moves(scope)?;
        if !rung.sizes_cache() {
            unless(moves.is_empty(), "it is at its limit already")?;
            unless(rung.about.flags.iter().any(|name| keep.contains(*name)), KEPT)?;
            moves.retain(|taken| !self.touches_kept(&taken.args));
            unless(moves.is_empty(), KEPT)?;
        }
        Ok(moves)
    }

    /// The rungs, cheapest first. After an OOM in capture, a step goes behind those that it yields to.
    pub(super) fn order(&self) -> Vec<usize> {
        let rungs = &self.ladder.rungs;
        let has_failed = self.calibration.failures().flatten().any(|stage| stage.cause() == Cause::GraphCapture);
        let place = |index: &usize| {
            let others = rungs[*index].about.yields_in_capture;
            let last = rungs.iter().rposition(|other| has_failed && others.contains(&other.about.name));
            last.filter(|last| last > index).map_or((*index, false), |last| (last, true))
        };
        let mut order: Vec<usize> = (0..rungs.len()).collect();
        order.sort_by_key(place);
        order
    }

    /// The most costly step of a plan that the user's command lacks, with its place in that order.
    pub(super) fn most_costly(&self, plan: &Plan) -> Option<(usize, usize)> {
        let is_ours = |rung: usize| {
            !self.ladder.rungs[rung].is_implied && plan.get(rung).is_some_and(|taken| !taken.is_in(self.typed))
        };
        self.order().into_iter().enumerate().rfind(|(_, rung)| is_ours(*rung))
    }

    /// Whether a launch with the same flags and variables has failed.
    pub(super) fn has_failed(&self, plan: &Plan) -> bool {
        let (flags, env) = (plan.over(self.typed), plan.env());
        let mut failures = self.launches.iter().filter(|launch| launch.has_failed());
        failures.any(|launch| launch.plan.over(self.typed) == flags && launch.plan.env() == env)
    }

    /// The last launch that failed in this stage.
    pub(super) fn failure_in(&self, stage: Stage) -> Option<&'a Launched> {
        let failures = self.launches.iter().zip(self.calibration.failures());
        failures.rev().find(|(_, failed)| *failed == Some(stage)).map(|(launch, _)| *launch)
    }

    /// What the stage's trouble is called: by the log, which may not have placed it, and by the stage itself.
    fn causes(&self, stage: Stage) -> [Cause; 2] {
        [self.failure_in(stage).map_or(stage.cause(), |launch| launch.log.cause), stage.cause()]
    }

    pub(super) fn treats(&self, rung: usize, stage: Stage) -> bool {
        self.causes(stage).iter().any(|cause| self.ladder.rungs[rung].treats(*cause))
    }

    pub(super) fn is_trusted_for(&self, rung: usize, stage: Stage) -> bool {
        self.causes(stage).iter().any(|cause| self.ladder.rungs[rung].is_trusted_for(*cause))
    }
}
