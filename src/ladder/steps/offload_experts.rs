use std::collections::BTreeMap;

use super::offload::{self, PARAMETERS};
use super::prelude::*;
use crate::scalar::{self, Gib};
use crate::vllm::Flags;

/// Keeps only experts in the host's RAM. A token reads few of them, so less speed is lost.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct OffloadExperts {
    /// The most to offload for each GPU
    #[serde(default, deserialize_with = "scalar::given", skip_serializing_if = "Option::is_none")]
    max_gib: Option<Gib>,
}

impl Step for OffloadExperts {
    fn about(&self) -> About {
        About {
            name: "offload_experts",
            gives_up: "speed",
            causes: CURED_BY_SMALLER_WEIGHTS,
            flags: &[flag::OFFLOAD, PARAMETERS],
            loss: Loss::MuchSpeed,
            excludes: &["quantize"],
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        let knobs = offload::of_experts(scope)?;
        let sizes = offload::sizes(scope, &knobs, self.max_gib.map(|limit| limit.0))?;
        Ok(sizes.map(|gib| Move::flag(PARAMETERS, "experts").and(Move::flag(flag::OFFLOAD, gib))).collect())
    }

    fn depth(&self, knobs: &Knobs) -> Option<f64> {
        Some(knobs.offload_gib)
    }

    fn is_taken_in(&self, flags: &Flags, _: &BTreeMap<String, String>) -> bool {
        flags.values(PARAMETERS) == ["experts"]
    }

    fn is_useless(&self, launches: &Comparison) -> Option<&'static str> {
        offload::is_useless(launches)
    }

    fn regained(&self, now: &Knobs, next: &Knobs) -> Option<String> {
        offload::regained(now, next)
    }

    fn price(&self, scope: &Scope, knobs: &Knobs) -> Option<String> {
        offload::price(scope, knobs)
    }
}
