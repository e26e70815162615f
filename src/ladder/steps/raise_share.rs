use std::collections::BTreeMap;

use super::lower_share::round_down;
use super::prelude::*;
use crate::scalar::Positive;
use crate::vllm::Flags;

/// Gives the cache more of the card than vLLM's default does.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RaiseShare {
    /// The highest share
    max: Positive<1>,
}

impl Default for RaiseShare {
    fn default() -> Self {
        Self { max: Positive(0.95) }
    }
}

impl Step for RaiseShare {
    fn about(&self) -> About {
        About {
            name: "raise_share",
            gives_up: "headroom",
            causes: &[KvCapacity],
            flags: &[flag::SHARE],
            effect: Effect::GrowsCache,
            is_risky: false,
            joins_for_gain: true,
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        unless(scope.flags.has(flag::SHARE), "your share is a ceiling")?;
        unless(scope.knobs.fixed_cache_gib.is_some(), "the cache is fixed")?;
        // Without a release, only a log can rule out a default of 1.0, which this step would lower.
        let knows_default = scope.knobs.knows_share || scope.facts.shows(crate::detect::Sign::CacheTooSmall);
        unless(!knows_default, "vLLM's default share is unknown")?;
        unless(scope.knobs.share >= self.max.0, "vLLM's default share is as high already")?;
        Ok(vec![Move::flag(flag::SHARE, self.max.0)])
    }

    fn sized(&self, scope: &Scope, room: &Room) -> Option<Move> {
        let (prediction, ledger) = (room.prediction, &room.prediction.ledger);
        let checked = if ledger.checks_free_memory { room.checked_share(scope.is_last_resort) } else { 1.0 };
        let wanted = (ledger.share_for(room.wanted_gib) * 100.0).ceil() / 100.0;
        let share = round_down(wanted.min(ledger.share_for(room.most_gib)).min(checked).min(self.max.0));
        let default = if prediction.knobs.knows_share { prediction.knobs.share } else { 0.92 };
        let is_free = !room.flags.has(flag::SHARE) && ledger.fixed_cache_gib.is_none() && ledger[Part::Card].is_known();
        (is_free && share > default + 1e-9).then(|| Move::flag(flag::SHARE, share))
    }

    fn depth(&self, knobs: &Knobs) -> Option<f64> {
        Some(knobs.share)
    }

    /// Another machine's share is taken only to lower ours.
    fn is_taken_in(&self, _: &Flags, _: &BTreeMap<String, String>) -> bool {
        false
    }
}
