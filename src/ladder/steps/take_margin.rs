use std::collections::BTreeMap;

use super::lower_share::{fixed_cache, round_down};
use super::prelude::*;
use crate::memory::policy::LEFT_BESIDE_PEAK_GIB;
use crate::memory::{Budget, Stage};
use crate::vllm::{Flags, Regime};

/// vLLM keeps a block of the cache for itself, which for a hybrid model is about this large.
const NULL_BLOCK_GIB: f64 = 0.06;
/// vLLM's default share once the cache is fixed.
const FIXED_SHARE: f64 = 0.92;

/// Fixes the cache's size, to use part of the margin that the extensible cache leaves free.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TakeMargin {}

impl Step for TakeMargin {
    fn about(&self) -> About {
        About {
            name: "take_margin",
            gives_up: "vLLM's safety margin against running out under load",
            causes: &[KvCapacity],
            flags: &[flag::CACHE_BYTES, flag::SHARE],
            effect: Effect::GrowsCache,
            needs_load_proof: true,
            is_risky: false,
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        unless(scope.knobs.regime != Regime::Extensible, "only the extensible cache has such a margin")?;
        unless(scope.demands.budget == Some(Budget::Needed), "the budget fixes the cache")?;
        Ok(vec![fixed_cache(1024.0)])
    }

    fn sized(&self, scope: &Scope, room: &Room) -> Option<Move> {
        let (prediction, ledger) = (room.prediction, &room.prediction.ledger);
        let headroom = prediction.headroom[Stage::Capacity].filter(|_| ledger.regime == Regime::Extensible)?;
        // A cache that is fixed for a guessed request is often too small, so that is tried only before giving up.
        let is_guessed = !ledger[Part::Request].is_known();
        if is_guessed && !scope.is_last_resort {
            return None;
        }
        let cache = headroom.likely + ledger.likely(Part::Request);
        let taken = ledger.weights_on_card().likely + ledger.working().likely;
        let within_share = ledger.requested().likely - taken;
        let enough = ledger.needed_cache().high * 1.02 + NULL_BLOCK_GIB;
        let beside_peak = ledger.free().likely - taken - LEFT_BESIDE_PEAK_GIB;
        let within_card = match (scope.is_last_resort, is_guessed) {
            (false, _) => beside_peak - headroom.margin / 2.0,
            // As a last resort, doubt must not rule out the one step that may still fit.
            (true, true) => beside_peak,
            // A cache that is too small is sure to fail, and the peak may be lower than we think.
            (true, false) => beside_peak.max(enough),
        };
        let most = within_share.min(within_card).min(room.budget_gib);
        let size = if is_guessed { most } else { most.min(enough) };
        let is_needed = room.wanted_gib > ledger.cache().likely && most > cache.max(0.0) + 0.1;
        // A fixed cache brings back the check of free memory.
        let share = round_down(room.checked_share(false)).min(prediction.knobs.share);
        let needs_share = share < if room.flags.has(flag::SHARE) { prediction.knobs.share } else { FIXED_SHARE };
        is_needed
            .then(|| fixed_cache(size).and(if needs_share { Move::flag(flag::SHARE, share) } else { Move::default() }))
    }

    fn depth(&self, knobs: &Knobs) -> Option<f64> {
        Some(knobs.fixed_cache_gib.unwrap_or(0.0))
    }

    fn is_taken_in(&self, _: &Flags, _: &BTreeMap<String, String>) -> bool {
        false
    }

    fn is_useless(&self, _: &Comparison) -> Option<&'static str> {
        None
    }

    fn price(&self, _: &Scope, _: &Knobs) -> Option<String> {
        Some(format!("as little as {LEFT_BESIDE_PEAK_GIB} GiB stay free beside the peak, not 1 or more"))
    }
}
