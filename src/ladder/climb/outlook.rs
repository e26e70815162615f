//! Where a climb is likely to end under other demands. Unlike the first launch, this goes by the estimate.

use crate::detect::Diagnosis;
use crate::ladder::forecast::Forecast;
use crate::ladder::search::Candidate;
use crate::ladder::step::Effect;
use crate::ladder::{Change, Climb, Verdict};
use crate::memory::{Budget, Stage, Target};
use crate::vllm::flag;

/// Less than this is rounding.
const NOISE_GIB: f64 = 0.01;

/// The dearest kind of step that a plan takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sacrifice {
    Nothing,
    Context,
    Other,
    Offload,
}

#[derive(Clone, Debug)]
pub struct Outlook {
    /// Without those that only keep to the budget or the target.
    pub changes: Vec<Change>,
    pub sacrifice: Sacrifice,
    /// Whether it fits with the margin of error to spare.
    pub is_safe: bool,
    /// The cache that the target, or one request, needs.
    pub needed_cache_gib: f64,
    pub forecast: Forecast,
}

impl Climb {
    /// For the command with exactly the target's context.
    pub fn outlook_for(&self, target: Target) -> Result<Outlook, Verdict> {
        let mut ladder = self.ladder.clone();
        ladder.demands.target = Some(target);
        let typed = self.typed().with(&[format!("--{}", flag::CONTEXT), target.tokens.to_string()]);
        Self::new(ladder, typed, self.facts.clone()).outlook()
    }

    /// For the command under this budget, on a card of which `more_others_gib` more are taken.
    pub fn outlook_within(&self, budget: Budget, more_others_gib: f64) -> Result<Outlook, Verdict> {
        let (mut ladder, mut facts) = (self.ladder.clone(), self.facts.clone());
        ladder.demands.budget = Some(budget);
        facts.card.iter_mut().for_each(|card| card.others_gib += more_others_gib);
        Self::new(ladder, self.typed().clone(), facts).outlook()
    }

    fn outlook(mut self) -> Result<Outlook, Verdict> {
        let no_log = Diagnosis::default();
        self.model_too_short().map_or(Ok(()), Err)?;
        self.apply_cures(&no_log);
        let (Candidate { plan, prediction, .. }, reasons) = self.next_plan(&no_log)?;
        self.take_and_tell(plan, reasons);
        let missing = prediction.slacks().map(|(_, slack)| -slack.likely).fold(0.0, f64::max);
        if prediction.slacks().any(|(_, slack)| slack.likely + slack.hopeful < -NOISE_GIB) {
            return Err(Verdict::likely_short(missing));
        }
        let typed_offload = self.typed().flags().float(flag::OFFLOAD).unwrap_or(0.0);
        let sacrifice = |rung: usize| match &self.ladder.rungs[rung] {
            rung if rung.is_implied => Sacrifice::Nothing,
            _ if prediction.knobs.offload_gib > typed_offload => Sacrifice::Offload,
            rung if rung.about.effect == Effect::Shortens || rung.sizes_cache() => Sacrifice::Context,
            _ => Sacrifice::Other,
        };
        Ok(Outlook {
            changes: self
                .attempt()
                .changes
                .iter()
                .filter(|change| change.is_sacrifice())
                .map(Change::without_secrets)
                .collect(),
            sacrifice: self.plan.rungs().map(sacrifice).max().unwrap_or(Sacrifice::Nothing),
            is_safe: prediction.slacks().all(|(stage, slack)| stage == Stage::Budget || slack.careful > -NOISE_GIB),
            needed_cache_gib: prediction.ledger.needed_cache().likely,
            forecast: self.forecast(),
        })
    }
}
