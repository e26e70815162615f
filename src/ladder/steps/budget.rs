//! Holds the server to the user's budget, or to what unified memory can spare. It is on every ladder, and in no file.

use super::lower_share::fixed_cache;
use super::prelude::*;
use crate::memory::Budget;
use crate::vllm::Regime;

/// `needed` may take a quarter more cache than it must, and aims below that.
const OF_NEEDED: f64 = 1.12;
const LEAST_SHARE: f64 = 0.01;

#[derive(Debug, Serialize)]
pub struct KeepToBudget {}

impl Step for KeepToBudget {
    fn about(&self) -> About {
        About {
            name: "budget",
            gives_up: "nothing that the budget allows",
            causes: &[GpuBusy],
            flags: &[flag::SHARE, flag::CACHE_BYTES],
            effect: Effect::ShrinksCache,
            is_risky: false,
            ..About::PLAIN
        }
    }

    /// An export's budget is that machine's.
    fn moves(&self, _: &Scope) -> Moves {
        Ok(vec![])
    }

    fn sized(&self, scope: &Scope, room: &Room) -> Option<Move> {
        let (prediction, ledger) = (room.prediction, &room.prediction.ledger);
        let knows_need = ledger.request.is_known() && ledger.request.gib.likely > 0.0;
        let is_by_need = scope.demands.budget == Some(Budget::Needed) && knows_need;
        let needed = if is_by_need { OF_NEEDED * ledger.needed_cache().likely } else { f64::INFINITY };
        let cache = room.budget_gib.min(needed);
        if cache >= ledger.cache().likely && (ledger.fixed_cache_gib.is_some() || !is_by_need) {
            return None;
        }
        let is_fixed = scope.flags.has(flag::CACHE_BYTES)
            || is_by_need && scope.deployment.has(Feature::CacheBytesFlag) && ledger.regime != Regime::Cpu;
        let cache = if is_by_need && ledger.weights.is_known() && ledger.card.is_known() {
            cache.min(room.most_gib)
        } else {
            cache
        };
        let share = (ledger.share_for(cache) * 1000.0).floor() / 1000.0;
        let share = share.min(prediction.knobs.share).max(LEAST_SHARE);
        let share = (share < prediction.knobs.share || is_fixed).then(|| Move::flag(flag::SHARE, share));
        share.into_iter().chain(is_fixed.then(|| fixed_cache(cache))).reduce(Move::and)
    }

    fn is_useless(&self, _: &Comparison) -> Option<&'static str> {
        None
    }
}
