//! An OOM shows only what its last allocation lacked, so the whole shortfall is guessed. None of these constants is
//! measured.

use super::observed::CacheFigure;
use super::part::Part;
use super::{Ledger, Observed, Stage};
use crate::detect::{Cause, Figure};

/// A peak is a few allocations of about the size of the one that failed.
const OF_TRIED: f64 = 0.5;
/// By the table of assumptions, Qwen2.5-VL's encoder takes this many times its largest allocation. Ungated ones take more.
const ENCODER_OF_TRIED: f64 = 2.5;
/// Before the cache exists, an item's estimate is seldom further off than this.
const OF_ITEM: f64 = 0.15;
/// After it, a capture fails in one of many small allocations, and a margin costs only cache. This is a part of what
/// the item has turned out to take at least.
const OF_ITEM_BESIDE_CACHE: f64 = 0.2;
/// A cache that is empty where we expected a large one is likely to lack this part of that.
const OF_EXPECTED_CACHE: f64 = 0.3;
/// Beside a fixed cache, the error in weights that nothing states is part of the shortfall.
const OF_CARD_BESIDE_FIXED_CACHE: f64 = 0.05;
pub const LEAST_GIB: f64 = 0.1;
const LEAST_BESIDE_CACHE_GIB: f64 = 0.3;
const LEAST_WHILE_SERVING_GIB: f64 = 0.75;
/// Weights that nothing states are taken to overflow the card by this part of it.
const OF_CARD_FOR_WEIGHTS: f64 = 0.35;
/// Or, where their config has dimensions, to be this much larger than those imply.
const ABOVE_CONFIG: f64 = 1.08;
/// When a failure repeats, the guess is at least this many times the last.
pub const GROWTH: f64 = 2.0;

/// The least that a failed stage lacked, and a guess at all of it. For an empty cache, that is to have any at all.
pub fn of_stage(launch: &Observed, stage: Stage, ledger: &Ledger) -> (f64, f64) {
    match stage {
        Stage::FreeCheck if launch.log.figure(Figure::FreeGib).is_some() => (0.0, LEAST_GIB),
        Stage::FreeCheck => (0.0, 0.1 * ledger.card.gib.likely),
        _ if stage.needs_cache() => (0.0, of_cache(launch, stage, ledger)),
        _ => {
            let least = launch.log.lacked_gib().unwrap_or(0.0);
            (least, least + beyond_allocation(launch, stage, ledger))
        }
    }
}

fn of_cache(launch: &Observed, stage: Stage, ledger: &Ledger) -> f64 {
    let cache = ledger.cache().likely;
    if launch.has_empty_cache() {
        let is_first = launch.cache_figure() == CacheFigure::First;
        let later = if is_first { ledger.first_cache().likely - cache } else { 0.0 };
        return later + LEAST_BESIDE_CACHE_GIB + OF_EXPECTED_CACHE * cache.max(0.0);
    }
    let needed = cache - ledger.spare(stage).likely;
    (needed * if launch.log.has_cache_figure() { 0.05 } else { 0.5 }).max(0.01)
}

/// What the stage would still have lacked, had the failed allocation succeeded.
fn beyond_allocation(launch: &Observed, stage: Stage, ledger: &Ledger) -> f64 {
    let tried = launch.log.figure(Figure::TriedGib).unwrap_or(0.0);
    let spare = ledger.spare(stage).likely;
    let item = match stage.culprits() {
        [Part::Weights] => 0.2 * ledger.weights.gib.likely,
        [part] => ledger.item(*part).gib.likely,
        _ => 0.0,
    };
    let by_stage = match stage {
        Stage::Serve => LEAST_WHILE_SERVING_GIB,
        Stage::Encoder => {
            let reached = (item + spare).max(0.0) + launch.log.lacked_gib().unwrap_or(0.0);
            (ENCODER_OF_TRIED * tried - reached).max(OF_ITEM * item)
        }
        _ if ledger.holds_cache(stage) => {
            let hides_weights = ledger.fixed_cache_gib.is_some() && !ledger.weights.is_known();
            let by_weights = if hides_weights { OF_CARD_BESIDE_FIXED_CACHE * ledger.card.gib.likely } else { 0.0 };
            (OF_ITEM_BESIDE_CACHE * (item + spare.max(0.0))).max(by_weights).max(LEAST_BESIDE_CACHE_GIB)
        }
        _ => OF_ITEM * item,
    };
    by_stage.max(OF_TRIED * tried).max(LEAST_GIB)
}

/// One GPU's weights without any step, where only the launches in which they did not fit tell of them.
pub fn guessed_weights(launches: &[Observed]) -> Option<f64> {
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
