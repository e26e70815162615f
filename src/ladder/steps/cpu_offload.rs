use std::collections::BTreeMap;

use super::offload::{self, PARAMETERS};
use super::prelude::*;
use crate::memory;
use crate::model::EMBEDDINGS;
use crate::scalar::{self, Gib};
use crate::vllm::Flags;

/// Keeps part of the weights in the host's RAM.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CpuOffload {
    /// The most to offload for each GPU
    #[serde(default, deserialize_with = "scalar::given", skip_serializing_if = "Option::is_none")]
    max_gib: Option<Gib>,
}

impl Step for CpuOffload {
    fn about(&self) -> About {
        About {
            name: "cpu_offload",
            gives_up: "much speed",
            causes: CURED_BY_SMALLER_WEIGHTS,
            flags: &[flag::OFFLOAD],
            loss: Loss::MuchSpeed,
            // Weights that are quantized on load stay on the GPU.
            excludes: &["quantize"],
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        let sizes = offload::sizes(scope, &scope.knobs, self.max_gib.map(|limit| limit.0))?;
        // Other weights move only where all the experts are not enough.
        let experts = offload::of_experts(scope).ok().filter(|_| scope.steps.contains(&"offload_experts"));
        let experts_gib =
            experts.and_then(|knobs| memory::offload(&knobs, scope.facts)).map_or(0.0, |all| all.most_gib);
        let sizes: Vec<_> = sizes.filter(|gib| *gib > experts_gib).collect();
        unless(sizes.is_empty(), "the host has no RAM for more than the experts")?;
        Ok(sizes.into_iter().map(|gib| Move::flag(flag::OFFLOAD, gib)).collect())
    }

    fn depth(&self, knobs: &Knobs) -> Option<f64> {
        Some(knobs.offload_gib)
    }

    fn is_taken_in(&self, flags: &Flags, _: &BTreeMap<String, String>) -> bool {
        flags.values(PARAMETERS) != [EMBEDDINGS]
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
