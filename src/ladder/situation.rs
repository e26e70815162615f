//! Everything that one decision rests on, and the predictions that follow from it.

use std::collections::BTreeMap;

use super::plan::{Launched, Plan};
use super::step::{Moves, Scope, unless};
use super::{Facts, Ladder, NEIGHBOUR_GIB};
use crate::detect::Cause;
use crate::memory::{Calibration, Deployment, Knobs, MANY_FAILURES, Observed, Prediction, Stage};
use crate::vllm::{Flags, flag};

/// What a climb knows.
#[derive(Clone, Copy)]
pub struct Known<'a> {
    pub ladder: &'a Ladder,
    pub typed: &'a Flags,
    pub facts: &'a Facts,
    /// The moves that stay in every plan.
    pub held: &'a Plan,
    pub banned: &'a BTreeMap<usize, Ban>,
}

/// Why a rung has been undone for good.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ban {
    /// The launches that had it ran as if they had not.
    NoEffect,
    Harmful,
}

impl<'a> Known<'a> {
    pub fn deployment(&self, flags: &Flags) -> Deployment<'a> {
        let typed_ranks = self.typed.size(flag::TENSOR_PARALLEL) * self.typed.size(flag::PIPELINE_PARALLEL);
        Deployment { typed_ranks: Some(typed_ranks), ..self.facts.deployment(flags, Some(&self.ladder.demands)) }
    }

    fn read(&self, flags: &Flags) -> (Knobs, Deployment<'a>) {
        let deployment = self.deployment(flags);
        (Knobs::read(flags, &deployment, self.ladder.demands.context_floor()), deployment)
    }

    pub fn knobs(&self, plan: &Plan) -> Knobs {
        self.read(&plan.over(self.typed)).0
    }

    /// What a step sees when `base` is already taken.
    pub fn scope(&self, base: &Plan) -> Scope<'a> {
        let flags = base.over(self.typed);
        let (knobs, deployment) = self.read(&flags);
        let demands = &self.ladder.demands;
        Scope { flags, env: base.env(), knobs, deployment, facts: self.facts, demands, is_last_resort: false }
    }

    /// Why a rung may not be used at all.
    pub fn check(&self, index: usize) -> Result<(), &'static str> {
        let rung = &self.ladder.rungs[index];
        unless(self.banned.contains_key(&index), "it was tried and undone")?;
        unless(self.facts.spoiling_steps.contains(rung.name()), "it has spoiled this model's answers before")?;
        let is_kept = rung.about.flags.iter().all(|name| self.ladder.demands.keep.contains(*name));
        unless(is_kept && !rung.about.flags.is_empty(), KEPT)?;
        let clashes = self.held.rungs().any(|other| other > index && self.ladder.rungs[other].clashes_with(rung));
        unless(clashes, "it does not work with a step that is in force")
    }

    pub fn touches_kept(&self, args: &[String]) -> bool {
        let keep = &self.ladder.demands.keep;
        !keep.is_empty() && Flags::parse(args).iter().any(|(name, _)| keep.contains(name))
    }

    /// The moves that a rung offers within the user's terms.
    pub fn moves(&self, index: usize, scope: &Scope) -> Moves {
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
}

const KEPT: &str = "`--ladder-keep` keeps its flag";

pub struct Situation<'a> {
    pub known: Known<'a>,
    /// The launches of the model that is now in use, with their numbers.
    pub launches: Vec<(u32, &'a Launched)>,
    pub calibration: Calibration,
}

impl<'a> Situation<'a> {
    pub fn new(known: Known<'a>, history: &'a [Launched]) -> Self {
        let model = known.held.over(known.typed).model().map(str::to_owned);
        let is_same_model = |(_, launch): &(u32, &Launched)| launch.plan.over(known.typed).model() == model.as_deref();
        let launches: Vec<_> = history.iter().map(|launch| (launch.number, launch)).filter(is_same_model).collect();
        // A smaller difference is the error of one reading or the other.
        let has_changed = |then: &f64| (then - known.facts.others_gib()).abs() >= NEIGHBOUR_GIB;
        let observe = |(number, launch): &(u32, &'a Launched)| {
            let in_effect = launch.plan.only(|rung| known.banned.get(&rung) != Some(&Ban::NoEffect));
            let (knobs, deployment) = known.read(&in_effect.over(known.typed));
            let deployment = Deployment {
                others_gib: launch.others_gib.filter(has_changed).or(deployment.others_gib),
                ..deployment
            };
            Observed { number: *number, knobs, deployment, log: &launch.log, freed_gib: freed_since(known, launch) }
        };
        let calibration = Calibration::new(&launches.iter().map(observe).collect::<Vec<_>>());
        Self { known, launches, calibration }
    }

    pub fn predict(&self, plan: &Plan) -> Prediction {
        self.predict_flags(&plan.over(self.known.typed))
    }

    pub fn predict_flags(&self, flags: &Flags) -> Prediction {
        let (knobs, deployment) = self.known.read(flags);
        self.calibration.predict(&knobs, &deployment)
    }

    /// The cache for one request of this length under a plan.
    pub fn request_gib(&self, tokens: u64, plan: &Plan) -> Option<f64> {
        let (knobs, deployment) = self.known.read(&plan.over(self.known.typed));
        let request = self.calibration.request(tokens, &knobs, &deployment);
        request.is_known().then_some(request.gib.likely)
    }

    /// How many launches ran out of memory.
    pub fn failures(&self) -> usize {
        self.calibration.failures().iter().flatten().count()
    }

    /// Two OOMs that nothing places leave as much in doubt as three that the log explains.
    pub fn has_failed_often(&self) -> bool {
        let unplaced = self.launches.iter().filter(|(_, launch)| launch.log.cause == Cause::UnknownOom);
        self.failures() >= MANY_FAILURES || unplaced.count() >= 2
    }

    /// The last launch that failed in this stage, with its number.
    pub fn failure_in(&self, stage: Stage) -> Option<(u32, &'a Launched)> {
        let failures = self.launches.iter().zip(self.calibration.failures());
        failures.rev().find(|(_, failed)| **failed == Some(stage)).map(|(launch, _)| *launch)
    }

    /// What the stage's trouble is called: by the log, which may not have placed it, and by the stage itself.
    pub fn causes(&self, stage: Stage) -> [Cause; 2] {
        [self.failure_in(stage).map_or(stage.cause(), |(_, launch)| launch.log.cause), stage.cause()]
    }

    pub fn treats(&self, rung: usize, stage: Stage) -> bool {
        self.causes(stage).iter().any(|cause| self.known.ladder.rungs[rung].treats(*cause))
    }

    pub fn is_trusted_for(&self, rung: usize, stage: Stage) -> bool {
        self.causes(stage).iter().any(|cause| self.known.ladder.rungs[rung].is_trusted_for(*cause))
    }
}

/// What the moves that were taken outside the ledger since a failure have freed for it.
fn freed_since(known: Known, launch: &Launched) -> f64 {
    let later = known.held.iter().filter(|(rung, taken)| launch.plan.get(*rung) != Some(*taken));
    let freed = |(rung, _)| {
        let rung: &super::Rung = &known.ladder.rungs[rung];
        if rung.is_trusted_for(launch.log.cause) { f64::INFINITY } else { rung.step.frees(&launch.log) }
    };
    later.map(freed).sum()
}
