use super::offload::{self, BUS_GIB_A_SECOND};
use super::prelude::*;
use crate::scalar::{self, Gib};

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
            causes: &[Weights, Activations, KvCapacity, GraphCapture, Warmup, UnknownOom],
            flags: &[flag::OFFLOAD],
            loss: Loss::MuchSpeed,
            // Weights that are quantized on load stay on the GPU.
            excludes: &["quantize"],
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        let sizes = offload::sizes(scope, &scope.knobs, self.max_gib.map(|limit| limit.0))?;
        Ok(sizes.map(|gib| Move::flag(flag::OFFLOAD, gib)).collect())
    }

    fn depth(&self, knobs: &Knobs) -> Option<f64> {
        Some(knobs.offload_gib)
    }

    fn is_useless(&self, launches: &Comparison) -> Option<&'static str> {
        offload::is_useless(launches)
    }

    fn regained(&self, now: &Knobs, next: &Knobs) -> Option<String> {
        offload::regained(now, next)
    }

    fn price(&self, _: &Scope, knobs: &Knobs) -> Option<String> {
        let (gib, speed) = (knobs.offload_gib, BUS_GIB_A_SECOND / knobs.offload_gib);
        Some(format!(
            "up to {gib} GiB cross the bus for each token, which by estimate bounds a request to {speed:.1} tokens a second on PCIe 4.0"
        ))
    }
}
