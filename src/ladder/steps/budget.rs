//! Holds the server to the user's budget, or to what unified memory can spare. It is on every ladder, and in no file.

use super::lower_share::fixed_cache;
use super::prelude::*;
use crate::memory::Amount;
use crate::memory::policy::{NEEDED_CACHE_AIM, NEEDED_CACHE_MOST};
use crate::vllm::Regime;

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
            loss: Loss::AskedFor,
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
        let is_kept = |name| scope.demands.keep.contains(name);
        let can_fix = scope.flags.has(flag::CACHE_BYTES)
            || scope.facts.surely_has(Feature::CacheBytesFlag) && ledger.regime != Regime::Cpu;
        let can_fix = can_fix && !is_kept(flag::CACHE_BYTES);
        let knows_sizes = ledger.knows_card_and_weights();
        let by_need = scope.demands.needed_gib(prediction).map(|needed| {
            // A share gives only about the cache that it aims at, so it aims higher.
            let aim = if can_fix { 0.0 } else { room.wanted_gib.min((NEEDED_CACHE_MOST - 0.05) * needed) };
            aim.max(NEEDED_CACHE_AIM * needed)
        });
        let by_need = by_need.filter(|gib| *gib < ledger.cache().likely || !knows_sizes);
        let cache = by_need.map_or(room.budget_gib, |gib| gib.min(room.budget_gib));
        let cache = if by_need.is_some() && knows_sizes { cache.min(room.most_gib) } else { cache };
        let share = ((ledger.share_for(cache) * 1000.0).floor() / 1000.0).max(LEAST_SHARE);
        // The extensible cache would grow into what a neighbour leaves, so a share is set even if it changes nothing now.
        let is_lower = share < prediction.knobs.share;
        let is_smaller = ledger.fixed_cache_gib.map_or(is_lower || by_need.is_some(), |fixed| cache < fixed);
        // A share is a part of the card, so it is no use where nothing states the card's size.
        let wants_fixed = ledger.fixed_cache_gib.is_some()
            || by_need.is_some()
            || is_kept(flag::SHARE)
            || ledger[Part::Weights].is_known() && scope.facts.total_gib().is_none();
        // Beside a fixed cache, the share only gets the server past vLLM's check of free memory.
        let share = (is_lower && !is_kept(flag::SHARE)).then(|| Move::flag(flag::SHARE, share));
        // Under a share, vLLM takes our error in the rest out of the cache. A fixed cache must leave room for it.
        let error = |gib: Amount| gib.high - gib.likely;
        let is_newly_fixed = ledger.fixed_cache_gib.is_none() && knows_sizes;
        let margin =
            if is_newly_fixed { error(ledger.weights_on_card()).hypot(error(ledger.working()) / 2.0) } else { 0.0 };
        let size = (can_fix && wants_fixed).then(|| fixed_cache(cache.min(room.budget_gib - margin)));
        share.into_iter().chain(size).reduce(Move::and).filter(|_| is_smaller)
    }

    fn is_useless(&self, _: &Comparison) -> Option<&'static str> {
        None
    }
}
