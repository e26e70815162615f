use super::prelude::*;
use crate::model::Model;

const FLAG: &str = "mamba-ssm-cache-dtype";

/// Stores the states of Mamba and linear-attention layers in 16 bits.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NarrowStates {}

impl Step for NarrowStates {
    fn about(&self) -> About {
        About {
            name: "narrow_states",
            gives_up: "some accuracy in long texts",
            causes: &[KvCapacity, UnknownOom],
            flags: &[FLAG],
            is_lossy: true,
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        scope.needs(Feature::Float16States)?;
        unless(!scope.facts.model().is_some_and(Model::has_states), "the model has no such states")?;
        unless(scope.knobs.state_bytes == Some(2.0), "the states have 16 bits already")?;
        let is_narrow = |name: &str| !["auto", "float32"].contains(&name);
        unless(scope.flags.text(FLAG).is_some_and(is_narrow), "you chose the states' type")?;
        // Some kernels refuse float16, and stochastic rounding refuses bfloat16.
        let has_bfloat16 = scope.facts.has(Feature::Bfloat16States) && scope.capability().is_none_or(|c| c >= (8, 0));
        let has_bfloat16 = has_bfloat16 && !scope.flags.is_on("enable-mamba-cache-stochastic-rounding");
        Ok(vec![Move::flag(FLAG, if has_bfloat16 { "bfloat16" } else { "float16" })])
    }
}
