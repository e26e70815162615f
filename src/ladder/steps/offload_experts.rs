use std::collections::BTreeMap;

use super::offload;
use super::prelude::*;
use crate::scalar::{self, Gib};
use crate::vllm::Flags;

const PARAMETERS: &str = "cpu-offload-params";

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
            causes: &[Weights, Activations, KvCapacity, GraphCapture, Warmup, UnknownOom],
            flags: &[flag::OFFLOAD, PARAMETERS],
            loss: Loss::MuchSpeed,
            excludes: &["quantize"],
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        scope.needs(Feature::SelectiveOffload)?;
        let widths = scope.facts.model().and_then(|model| model.widths);
        unless(!widths.is_some_and(|widths| widths.active_experts > 0.0), "we know of no experts in this model")?;
        let is_other = scope.knobs.offload_gib > 0.0 && !scope.knobs.offloads_experts_only;
        unless(
            is_other || scope.flags.has(PARAMETERS) && !scope.knobs.offloads_experts_only,
            "your own offload says what moves",
        )?;
        let knobs = Knobs { offloads_experts_only: true, ..scope.knobs };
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
        let widths = scope.facts.model()?.widths?;
        let gib = knobs.offload_gib * widths.active_experts / widths.experts.max(widths.active_experts);
        let speed = offload::BUS_GIB_A_SECOND / gib;
        Some(format!(
            "by estimate {gib:.2} GiB cross the bus for each token, which bounds a request to {speed:.0} tokens a second on PCIe 4.0"
        ))
    }
}
