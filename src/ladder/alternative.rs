//! Where a climb is likely to end under other demands. Unlike the first launch, this goes by the estimate.

use super::step::Effect;
use super::{Change, Climb, Ladder, Loss, PlanFigures, Verdict};
use crate::detect::Diagnosis;
use crate::memory::{Budget, Facts, Stage, Target};
use crate::vllm::{Command, flag};

/// The most costly kind of step that a plan takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sacrifice {
    Nothing,
    Context,
    Other,
    Offload,
}

#[derive(Clone, Debug)]
pub struct Alternative {
    /// Without those that only keep to the budget or the target.
    pub changes: Vec<Change>,
    pub sacrifice: Sacrifice,
    /// Whether the cache has its whole margin.
    pub is_safe: bool,
    /// The cache that the target, or one request, needs.
    pub needed_cache_gib: f64,
    pub figures: PlanFigures,
}

impl Alternative {
    /// The command as it is, once its launches have borne the estimate out.
    pub fn by_estimate(climb: &Climb) -> Result<Self, Verdict> {
        Self::of(climb.ladder().clone(), climb.typed().clone(), climb.facts.clone())
    }

    /// The command with exactly the target's context.
    pub fn for_target(climb: &Climb, target: Target) -> Result<Self, Verdict> {
        let mut ladder = climb.ladder().clone();
        ladder.demands.target = Some(target);
        let typed = climb.typed().with(&[format!("--{}", flag::CONTEXT), target.tokens.to_string()]);
        Self::of(ladder, typed, climb.facts.clone())
    }

    /// The command under this budget, on a card of which `more_others_gib` more are taken.
    pub fn within(climb: &Climb, budget: Budget, more_others_gib: f64) -> Result<Self, Verdict> {
        let mut ladder = climb.ladder().clone();
        ladder.demands.budget = Some(budget);
        Self::of(ladder, climb.typed().clone(), climb.facts.with_others(climb.facts.others_gib() + more_others_gib))
    }

    fn of(ladder: Ladder, typed: Command, facts: Facts) -> Result<Self, Verdict> {
        let (mut climb, no_log) = (Climb::new(ladder, typed, Facts { doubts: vec![], ..facts }), Diagnosis::default());
        climb.model_too_short().map_or(Ok(()), Err)?;
        climb.apply_cures(&no_log);
        let found = climb.next_plan(&no_log)?;
        if !found.prediction.is_likely_to_start() {
            return Err(Verdict::likely_short(found.prediction.missing_gib()));
        }
        let (plan, prediction) = (found.plan.clone(), climb.situation().predict(&found.plan));
        climb.take_found(found);
        let sacrifice = |rung: usize| match &climb.ladder().rungs[rung] {
            rung if rung.about.loss <= Loss::Nothing => Sacrifice::Nothing,
            rung if rung.about.loss == Loss::MuchSpeed => Sacrifice::Offload,
            rung if rung.about.effect == Effect::Shortens || rung.sizes_cache() => Sacrifice::Context,
            _ => Sacrifice::Other,
        };
        let changes = climb.attempt().changes;
        Ok(Self {
            changes: changes.iter().filter(|change| !change.is_asked_for()).map(Change::without_secrets).collect(),
            sacrifice: plan.rungs().map(sacrifice).max().unwrap_or(Sacrifice::Nothing),
            is_safe: prediction.stages().all(|(stage, headroom)| stage == Stage::Budget || !headroom.is_short()),
            needed_cache_gib: prediction.ledger.needed_cache().likely,
            figures: PlanFigures::of(&climb.situation(), &plan),
        })
    }
}
