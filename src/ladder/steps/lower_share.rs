use super::prelude::*;
use crate::memory::Stage;
use crate::scalar::{self, Positive};
use crate::text::GIB;

/// A fixed cache is not cut below this part of the user's size.
const LEAST_OF_FIXED: u64 = 25;

/// Gives the cache less of the card, to make room for a neighbour or for what comes after the cache.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LowerShare {
    /// The lowest share
    min: Positive<1>,
    /// A cap on the share that holds from the first launch on
    #[serde(default, deserialize_with = "scalar::given", skip_serializing_if = "Option::is_none")]
    max: Option<Positive<1>>,
}

impl Default for LowerShare {
    fn default() -> Self {
        Self { min: Positive(0.05), max: None }
    }
}

/// The whole percent at or below `share`.
pub fn round_down(share: f64) -> f64 {
    (share * 100.0 + 1e-6).floor() / 100.0
}

/// A cache of whole MiB.
pub fn fixed_cache(gib: f64) -> Move {
    Move::flag(flag::CACHE_BYTES, ((gib * GIB) as u64 >> 20).max(1) << 20)
}

impl Step for LowerShare {
    fn about(&self) -> About {
        About {
            name: "lower_share",
            gives_up: "some cache",
            causes: &[GpuBusy, KvAllocation, GraphCapture, Warmup, RuntimeOom, UnknownOom],
            flags: &[flag::SHARE, flag::CACHE_BYTES],
            effect: Effect::ShrinksCache,
            is_risky: false,
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        let size =
            scope.flags.count(flag::CACHE_BYTES).map(|bytes| Move::flag(flag::CACHE_BYTES, bytes / LEAST_OF_FIXED));
        Ok(vec![Move::flag(flag::SHARE, self.min.0).and(size.unwrap_or_default())])
    }

    fn sized(&self, scope: &Scope, room: &Room) -> Option<Move> {
        let (prediction, ledger) = (room.prediction, &room.prediction.ledger);
        let is_too_large = room.is_short && room.most_gib < ledger.cache().likely;
        let is_checked = room.is_short && prediction.headroom[Stage::FreeCheck].is_some();
        // With a fixed cache the share matters only to the check of free memory, so a risk there gains nothing.
        let checked = room.checked_share(scope.is_last_resort && ledger.fixed_cache_gib.is_none());
        let limits = [
            self.max.map(|cap| cap.0),
            is_checked.then(|| round_down(checked)),
            (is_too_large && ledger.fixed_cache_gib.is_none()).then(|| round_down(ledger.share_for(room.most_gib))),
        ];
        let share = limits.into_iter().flatten().fold(1.0, f64::min).max(self.min.0);
        let is_lower = share < prediction.knobs.share - 1e-9 || self.max.is_some() && !prediction.knobs.knows_share;
        let may_lower = is_lower && share < 1.0 && !scope.demands.keep.contains(flag::SHARE);
        let share = may_lower.then(|| Move::flag(flag::SHARE, share.min(prediction.knobs.share)));
        let typed_bytes = scope.flags.count(flag::CACHE_BYTES).filter(|_| is_too_large);
        let size = typed_bytes.map(|bytes| fixed_cache(room.most_gib.max((bytes / LEAST_OF_FIXED) as f64 / GIB)));
        share.into_iter().chain(size).reduce(Move::and)
    }

    fn depth(&self, knobs: &Knobs) -> Option<f64> {
        Some(-knobs.share - knobs.fixed_cache_gib.unwrap_or(0.0))
    }

    fn is_useless(&self, _: &Comparison) -> Option<&'static str> {
        None
    }

    fn check(&self) -> Result<(), String> {
        if self.max.is_some_and(|max| self.min.0 > max.0) { Err("`min` is above `max`".into()) } else { Ok(()) }
    }
}
