//! Goes through the launches so far, correcting the ledger and noting the bounds that each has set on each stage.

use super::corrections::Corrections;
use super::prediction::{Bound, Prediction, Variants};
use super::shortfall::{self, GROWTH, LEAST_GIB};
use super::{Deployment, Item, Knobs, Ledger, Observed, Stage, failed_stage};
use crate::detect::Figure;

/// One request that asks for too much must not take more than this part of the card from all others.
const MOST_WHILE_SERVING: f64 = 0.1;
/// How often the measured caches are gone through again. More rounds would fit their jitter.
const ROUNDS: usize = 3;
/// A stage that is short by less than this has not failed for that.
const ROUNDING_GIB: f64 = 0.001;

#[derive(Clone, Debug, Default)]
pub struct Calibration {
    corrections: Corrections,
    bounds: Vec<(Stage, Bound)>,
    /// For each launch, the ledger that its bounds refer to.
    launches: Vec<Variants>,
    failures: Vec<Option<Stage>>,
    /// For each stage, the allocation that failed last.
    tried_gib: [Option<f64>; Stage::ALL.len()],
}

impl Calibration {
    pub fn new(launches: &[Observed]) -> Self {
        let mut this = Self::default();
        this.corrections.guessed_weights_gib = shortfall::guessed_weights(launches);
        for index in 0..launches.len() {
            this.take(launches, index);
        }
        this.reconcile(launches);
        this.revise_guesses(launches);
        let variants = |launch: &Observed| {
            let ledger = this.ledger(&launch.knobs, &launch.deployment);
            Variants::of(&Ledger { weights: launch.weights().unwrap_or(ledger.weights), ..ledger })
        };
        this.launches = launches.iter().map(variants).collect();
        this
    }

    /// The stage in which each launch failed.
    pub fn failures(&self) -> &[Option<Stage>] {
        &self.failures
    }

    pub fn ledger(&self, knobs: &Knobs, deployment: &Deployment) -> Ledger {
        self.corrections.ledger(knobs, deployment)
    }

    /// The cache for one request of any length.
    pub fn request(&self, tokens: u64, knobs: &Knobs, deployment: &Deployment) -> Item {
        self.corrections.request(tokens, knobs, deployment)
    }

    pub fn predict(&self, knobs: &Knobs, deployment: &Deployment) -> Prediction {
        let mut ledger = self.ledger(knobs, deployment);
        // A guess at what a request needs is no reason to cut, until a cache has proved too small.
        if !ledger.request.is_known() && !self.failures.contains(&Some(Stage::Capacity)) {
            (ledger.request.gib, ledger.target.gib) = (Item::NOTHING.gib, Item::NOTHING.gib);
        }
        Prediction::new(knobs, &ledger, &self.bounds, &self.launches)
    }

    /// The last launch that told its cache.
    fn last_measured(&self) -> Option<usize> {
        self.bounds.iter().rev().find_map(|(_, bound)| match bound {
            Bound::Measured { launch, .. } => Some(*launch),
            _ => None,
        })
    }

    fn take(&mut self, launches: &[Observed], index: usize) {
        let launch = &launches[index];
        let cache = self.corrections.take_figures(launch);
        if let Some(gib) = cache.filter(|_| launch.knobs.fixed_cache_gib.is_none()) {
            let bound = Bound::Measured { launch: index, figure: launch.cache_figure(), gib };
            self.bounds.extend(Stage::NEED_CACHE.map(|stage| (stage, bound)));
        }
        let failed = failed_stage::likeliest(launches, index, &self.corrections);
        for stage in Stage::ALL.into_iter().filter(|stage| launch.passed(*stage) && Some(*stage) != failed) {
            let is_measured = stage.needs_cache() && cache.is_some();
            let ledger = self.ledger(&launch.knobs, &launch.deployment);
            if !ledger.has(stage) || is_measured || stage == Stage::Capacity && !ledger.request.is_known() {
                continue;
            }
            if ledger.spare(stage).likely < 0.0 {
                self.corrections.explain(launch, |ledger| ledger.spare(stage).likely, 0.0, stage.culprits());
            }
            self.bounds.push((stage, Bound::Passed { launch: index }));
        }
        let failed = failed.filter(|stage| self.take_failure(index, launch, *stage, cache));
        if let Some(stage) = failed {
            self.spread_blame(launch, stage);
        }
        self.failures.push(failed);
    }

    /// An OOM beside the cache that nothing places may have been in any such stage, so its cure must help them all.
    fn spread_blame(&mut self, launch: &Observed, blamed: Stage) {
        let ledger = self.ledger(&launch.knobs, &launch.deployment);
        let Some((_, bound)) = self.bounds.last().copied().filter(|_| ledger.holds_cache(blamed)) else { return };
        let is_open = |stage: &&Stage| **stage != blamed && ledger.has(**stage) && ledger.holds_cache(**stage);
        self.bounds.extend(launch.suspects(0).iter().filter(is_open).map(|stage| (*stage, bound)));
    }

    /// One cache leaves open which item is off, and several may not. Explaining them again in turn brings the
    /// ledger closer to all.
    fn reconcile(&mut self, launches: &[Observed]) {
        let cache = |(stage, bound): &(Stage, Bound)| match bound {
            Bound::Measured { launch, gib, .. } if *stage == Stage::Capacity => Some((&launches[*launch], *gib)),
            _ => None,
        };
        let caches: Vec<_> = self.bounds.iter().filter_map(cache).collect();
        if caches.len() < 2 {
            return;
        }
        for _ in 0..ROUNDS {
            for (launch, gib) in &caches {
                self.corrections.take_cache(launch, *gib);
            }
        }
    }

    /// The last shortfall of this stage that was guessed, not foreseen.
    fn last_guess(&self, stage: Stage) -> f64 {
        let guess = |(failed, bound): &(Stage, Bound)| match bound {
            Bound::Failed { likely, least, margin, .. } if *failed == stage && *margin > 0.0 => Some(likely - least),
            _ => None,
        };
        self.bounds.iter().rev().find_map(guess).unwrap_or(0.0)
    }

    /// How many times the last guess this stage lacks at least, now that it has failed again.
    fn growth(&self, launch: &Observed, stage: Stage, ledger: &Ledger) -> f64 {
        let tried = launch.log.figure(Figure::TriedGib).zip(self.tried_gib[stage as usize]);
        match tried.filter(|_| stage != Stage::Load && !ledger.holds_cache(stage)) {
            // An encoder's allocation tells its whole peak.
            Some(_) if stage == Stage::Encoder => 0.0,
            // A profiling peak that fails in a smaller allocation is smaller, and so is what it may lack.
            Some((now, before)) => GROWTH * (now / before).min(1.0),
            None => GROWTH,
        }
    }

    /// Once a later launch has measured the cache, the ledger knows a profiling run's shortfall better than our guess.
    fn revise_guesses(&mut self, launches: &[Observed]) {
        let measured = self.last_measured();
        for (stage, bound) in &mut self.bounds {
            if let Bound::Failed { launch, least, likely, margin, .. } = bound
                && Some(*launch) < measured
                && (*stage as usize) < Stage::Capacity as usize
            {
                let failed = &launches[*launch];
                let lacking = -self.corrections.ledger(&failed.knobs, &failed.deployment).spare(*stage).likely;
                (*likely, *margin) = (lacking.max(*least + LEAST_GIB).min(*likely), margin.min(LEAST_GIB));
            }
        }
    }

    /// Returns whether the failure still stands, which it does not if enough has been freed since.
    fn take_failure(&mut self, index: usize, launch: &Observed, stage: Stage, cache: Option<f64>) -> bool {
        let ledger = self.ledger(&launch.knobs, &launch.deployment);
        // An empty cache says nothing of what a request needs, so it bounds the cache alone.
        let is_empty = stage.needs_cache() && launch.has_empty_cache();
        let spare = if is_empty { ledger.cache() } else { ledger.spare(stage) }.likely;
        let repeats = self.failures.iter().filter(|earlier| **earlier == Some(stage)).count();
        let (least, guess) = shortfall::of_stage(launch, stage, &ledger);
        let guess = guess.max(self.last_guess(stage) * self.growth(launch, stage, &ledger));
        self.tried_gib[stage as usize] = launch.log.figure(Figure::TriedGib);
        let guess = if stage == Stage::Serve { guess.min(MOST_WHILE_SERVING * ledger.card.gib.likely) } else { guess };
        if launch.freed_gib >= f64::midpoint(least.min(guess), guess) {
            return false;
        }
        let (least, guess) = ((least.min(guess) - launch.freed_gib).max(0.0), guess - launch.freed_gib);
        let is_foreseen = spare < -least - ROUNDING_GIB && stage != Stage::Serve;
        let is_measured = stage.needs_cache() && cache.is_some();
        let is_known = ledger.card.is_known() && (ledger.weights.is_known() || stage == Stage::FreeCheck);
        let bound = if is_foreseen && (is_measured || is_known && (repeats == 0 || spare < -guess)) {
            Bound::Failed { launch: index, least, likely: -spare, margin: 0.0, is_measured, is_empty }
        } else {
            if spare > -guess && !is_measured || stage == Stage::Serve {
                let needed = spare - ledger.spare(stage).likely;
                self.corrections.blame(launch, stage, needed + guess);
            }
            let margin = if stage == Stage::Serve || stage == Stage::Load { ROUNDING_GIB } else { guess / 2.0 };
            Bound::Failed { launch: index, least, likely: guess, margin, is_measured: false, is_empty }
        };
        self.bounds.push((stage, bound));
        true
    }
}
