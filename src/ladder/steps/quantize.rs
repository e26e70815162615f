use super::prelude::*;
use crate::scalar::{self, Text};

/// Quantizes 16-bit weights while they load.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Quantize {
    /// The value of `--quantization`; by default this release's name for fp8
    #[serde(default, deserialize_with = "scalar::given", skip_serializing_if = "Option::is_none")]
    method: Option<Text>,
}

impl Step for Quantize {
    fn about(&self) -> About {
        let is_sized = self.method.as_ref().is_none_or(|method| crate::model::bytes_on_load(&method.0).is_some());
        About {
            name: "quantize",
            gives_up: "accuracy",
            causes: &[Weights, Activations, KvCapacity, GraphCapture, Warmup, UnknownOom],
            flags: &[flag::QUANTIZATION],
            effect: if is_sized { Effect::Frees } else { Effect::Unknown },
            is_lossy: true,
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        let facts = scope.facts;
        unless(scope.facts.is_quantized(&scope.flags), "the weights are quantized already")?;
        unless(facts.model().is_some_and(|model| model.is_preloaded), "the weights are preloaded")?;
        unless(scope.knobs.offload_gib > 0.0, "it does not work with offload")?;
        let least = if facts.has(Feature::Fp8WeightsOnTuring) { (7, 5) } else { (8, 0) };
        unless(
            facts.is_cpu() || scope.capability().is_some_and(|capability| capability < least),
            "this card lacks it",
        )?;
        let loads_whole = !facts.has(Feature::QuantizesByLayer) && scope.facts.seen.failed_loading;
        unless(loads_whole, "this release loads all the 16-bit weights first")?;
        let has_new_name = facts.release.is_some_and(|release| release.has(Feature::Fp8PerTensorName));
        let fp8 = if has_new_name { "fp8_per_tensor" } else { "fp8" };
        Ok(vec![Move::flag(flag::QUANTIZATION, self.method.as_ref().map_or(fp8, |method| &method.0))])
    }
}
