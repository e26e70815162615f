//! Goes through the launches so far, correcting the ledger and noting the bounds that each has set on each stage.

use super::corrections::Corrections;
use super::observed::CacheFigure;
use super::part::Part;
use super::prediction::{Bound, Prediction, Variants};
use super::{Deployment, Item, Knobs, Ledger, Observed, Stage};
use crate::detect::{Cause, Figure, Sign};

// An OOM shows only what its last allocation lacked, so the whole shortfall is guessed. None of these is measured.
/// A peak is a few allocations of about the size of the one that failed.
const OF_TRIED: f64 = 0.5;
/// Before the cache exists, an item's estimate is seldom further off than this.
const OF_ITEM: f64 = 0.15;
/// After it, a capture fails in one of many small allocations, and a margin costs only cache. This is a part of what
/// the item has turned out to take at least.
const OF_ITEM_BESIDE_CACHE: f64 = 0.2;
const LEAST_GIB: f64 = 0.1;
const LEAST_BESIDE_CACHE_GIB: f64 = 0.3;
const LEAST_WHILE_SERVING_GIB: f64 = 0.75;
/// One request that asks for too much must not take more than this part of the card from all others.
const MOST_WHILE_SERVING: f64 = 0.1;
/// Weights that nothing states are taken to overflow the card by this part of it.
const OF_CARD_FOR_WEIGHTS: f64 = 0.35;
/// Or, where their config has dimensions, to be this much larger than those imply.
const ABOVE_CONFIG: f64 = 1.08;
/// When a failure repeats, the guess is at least this many times the last.
const GROWTH: f64 = 2.0;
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
        this.corrections.guessed_weights_gib = guessed_weights(launches);
        for (index, launch) in launches.iter().enumerate() {
            let repeats = launches[..index].iter().filter(|earlier| earlier.log.cause == launch.log.cause).count();
            this.take(launch, index, repeats);
        }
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

    fn take(&mut self, launch: &Observed, index: usize, repeats: usize) {
        let cache = self.corrections.take_figures(launch);
        if let Some(gib) = cache.filter(|_| launch.knobs.fixed_cache_gib.is_none()) {
            let bound = Bound::Measured { launch: index, figure: launch.cache_figure(), gib };
            self.bounds.extend(Stage::NEED_CACHE.map(|stage| (stage, bound)));
        }
        let failed = self.likeliest_failure(launch, repeats);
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

    /// Of the suspects, the one with the least to spare.
    fn likeliest_failure(&self, launch: &Observed, repeats: usize) -> Option<Stage> {
        let (ledger, suspects) = (self.ledger(&launch.knobs, &launch.deployment), launch.suspects(repeats));
        let possible = suspects.iter().copied().filter(|stage| ledger.has(*stage));
        // The first stage that is short is the one that a start would not get past.
        let first_short = Stage::ALL
            .into_iter()
            .find(|stage| suspects.contains(stage) && ledger.has(*stage) && ledger.spare(*stage).likely < 0.0);
        let tightest = possible.min_by(|a, b| ledger.spare(*a).likely.total_cmp(&ledger.spare(*b).likely));
        first_short.or(tightest).or(suspects.first().copied())
    }

    /// The last shortfall of this stage that was guessed, not foreseen.
    fn last_guess(&self, stage: Stage) -> f64 {
        let guess = |(failed, bound): &(Stage, Bound)| match bound {
            Bound::Failed { likely, least, margin, .. } if *failed == stage && *margin > 0.0 => Some(likely - least),
            _ => None,
        };
        self.bounds.iter().rev().find_map(guess).unwrap_or(0.0)
    }

    /// A profiling peak that fails in a smaller allocation than last time is smaller, and so is what it may lack.
    fn shrinkage(&self, launch: &Observed, stage: Stage, ledger: &Ledger) -> f64 {
        let tried = launch.log.figure(Figure::TriedGib).zip(self.tried_gib[stage as usize]);
        let is_peak = stage != Stage::Load && !ledger.holds_cache(stage);
        tried.filter(|_| is_peak).map_or(1.0, |(now, before)| (now / before).min(1.0))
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
        let spare = ledger.spare(stage).likely;
        let repeats = self.failures.iter().filter(|earlier| **earlier == Some(stage)).count();
        let (least, guess) = shortfall(launch, stage, &ledger);
        // An empty cache lacks a whole request for sure, which would hide the growth of what is guessed beyond that.
        let sure = if stage.needs_cache() { least } else { 0.0 };
        let guess = guess.max(sure + GROWTH * self.last_guess(stage) * self.shrinkage(launch, stage, &ledger));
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
            Bound::Failed { launch: index, least, likely: -spare, margin: 0.0, is_measured }
        } else {
            if spare > -guess && !is_measured || stage == Stage::Serve {
                self.corrections.blame(launch, stage, guess);
            }
            let margin = if stage == Stage::Serve || stage == Stage::Load { ROUNDING_GIB } else { guess / 2.0 };
            Bound::Failed { launch: index, least, likely: guess, margin, is_measured: false }
        };
        self.bounds.push((stage, bound));
        true
    }
}

/// The least that a failed stage lacked, and a guess at all of it.
fn shortfall(launch: &Observed, stage: Stage, ledger: &Ledger) -> (f64, f64) {
    let log = launch.log;
    let least = log.lacked_gib().unwrap_or(0.0);
    let by_tried = OF_TRIED * log.figure(Figure::TriedGib).unwrap_or(0.0);
    let item = match stage.culprits() {
        [Part::Weights] => 0.2 * ledger.weights.gib.likely,
        [part] => ledger.item(*part).gib.likely,
        _ => 0.0,
    };
    let needed = ledger.cache().likely - ledger.spare(stage).likely;
    match stage {
        Stage::FreeCheck if log.figure(Figure::FreeGib).is_some() => (0.0, LEAST_GIB),
        Stage::FreeCheck => (0.0, 0.1 * ledger.card.gib.likely),
        _ if stage.needs_cache() && log.shows(Sign::EmptyCache) && launch.cache_gib().is_none() => {
            let is_first = launch.cache_figure() == CacheFigure::First;
            let later = if is_first { ledger.first_cache().likely - ledger.cache().likely } else { 0.0 };
            (needed, needed + later + LEAST_BESIDE_CACHE_GIB)
        }
        _ if stage.needs_cache() && log.has_cache_figure() => (0.0, (0.05 * needed).max(0.01)),
        _ if stage.needs_cache() => (0.0, (0.5 * needed).max(0.01)),
        Stage::Serve => (least, least + by_tried.max(LEAST_WHILE_SERVING_GIB)),
        _ if ledger.holds_cache(stage) => (
            least,
            least
                + by_tried
                    .max(OF_ITEM_BESIDE_CACHE * (item + ledger.spare(stage).likely.max(0.0)))
                    .max(LEAST_BESIDE_CACHE_GIB),
        ),
        _ => (least, least + by_tried.max(OF_ITEM * item).max(LEAST_GIB)),
    }
}

/// One GPU's weights without any step, where only the launches in which they did not fit tell of them.
fn guessed_weights(launches: &[Observed]) -> Option<f64> {
    let mut guess: Option<f64> = None;
    let (mut repeats, mut unplaced) = (0, 0);
    for launch in launches {
        let failed_loading = launch.suspects(unplaced) == [Stage::Load] && launch.freed_gib.is_finite();
        unplaced += usize::from(launch.log.cause == Cause::UnknownOom);
        let ledger = Ledger::estimate(&launch.knobs, &launch.deployment);
        if failed_loading && !ledger.weights.is_known() {
            let overflow = OF_CARD_FOR_WEIGHTS * ledger.card.gib.likely * GROWTH.powi(repeats);
            let loaded = ledger.free().likely + launch.knobs.offload_gib + overflow;
            let share = launch.knobs.weight_share();
            // The config's dimensions are the better guess, for as long as they explain the failures.
            let by_config = launch.deployment.model.and_then(|model| model.guessed_weights_gib);
            let by_config = by_config.map(|gib| gib * ABOVE_CONFIG).filter(|gib| gib * share > loaded - overflow);
            guess = Some(guess.unwrap_or(0.0).max(by_config.unwrap_or(loaded / share)));
            repeats += i32::from(by_config.is_none());
        }
    }
    guess
}
