use super::prelude::*;
use crate::detect::Sign;
use crate::scalar::{self, Text};

/// Quantizes 16-bit weights while they load.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Quantize {
    /// The value of `--quantization`; by default this release's name for fp8
    #[serde(default, deserialize_with = "scalar::given", skip_serializing_if = "Option::is_none")]
    method: Option<Text>,
}

fn check_card(scope: &Scope) -> Result<(), &'static str> {
    let facts = scope.facts;
    unless(facts.is_cpu(), "the CPU backend lacks it")?;
    // Below the cards with fp8 units vLLM uses the Marlin kernel, which exists only for CUDA.
    if let Some(card) = facts.card().filter(|card| card.is_amd()) {
        return unless(!["MI3", "MI4"].iter().any(|series| card.name.contains(series)), "this card lacks it");
    }
    let Some(capability) = scope.capability() else { return Ok(()) };
    unless(capability < if facts.has(Feature::Fp8WeightsOnTuring) { (7, 5) } else { (8, 0) }, "this card lacks it")?;
    facts.model().and_then(|model| model.fp8_obstacle(capability, scope.knobs.split)).map_or(Ok(()), Err)
}

impl Step for Quantize {
    fn about(&self) -> About {
        let is_sized = self.method.as_ref().is_none_or(|method| crate::model::bytes_on_load(&method.0).is_some());
        About {
            name: "quantize",
            gives_up: "a little accuracy",
            causes: CURED_BY_SMALLER_WEIGHTS,
            flags: &[flag::QUANTIZATION],
            effect: if is_sized { Effect::Frees } else { Effect::Unknown },
            is_lossy: true,
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        let facts = scope.facts;
        unless(
            facts.is_quantized(&scope.flags) || scope.flags.has("quantization-config"),
            "the weights are quantized already",
        )?;
        let is_known_plain = facts.model.is_some() || facts.shows(Sign::Unquantized);
        unless(!is_known_plain && !scope.is_last_resort, "nothing shows that the weights have 16 bits")?;
        unless(facts.is_preloaded(), "the weights are preloaded")?;
        unless(scope.knobs.offload_gib > 0.0, "it does not work with offload")?;
        check_card(scope)?;
        // Where the config is known, the ledger has the peak of such a load.
        let loads_whole = !facts.has(Feature::QuantizesByLayer) && facts.seen.failed_loading;
        unless(loads_whole, "this release loads all the 16-bit weights first")?;
        let has_new_name = facts.release.is_some_and(|release| release.has(Feature::Fp8PerTensorName));
        let fp8 = if has_new_name { "fp8_per_tensor" } else { "fp8" };
        Ok(vec![Move::flag(flag::QUANTIZATION, self.method.as_ref().map_or(fp8, |method| &method.0))])
    }
}
