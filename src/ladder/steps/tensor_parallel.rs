use super::prelude::*;
use super::spread::{self, Spread};
use crate::scalar::{self, Count};

/// Spreads each layer over other idle GPUs.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TensorParallel {
    /// The most GPUs; also the number to assume where NVML cannot count them
    #[serde(default, deserialize_with = "scalar::given", skip_serializing_if = "Option::is_none")]
    max: Option<Count<2, 64>>,
}

impl Step for TensorParallel {
    fn about(&self) -> About {
        About {
            name: "tensor_parallel",
            gives_up: "other GPUs",
            causes: CURED_BY_SMALLER_WEIGHTS,
            flags: &[flag::TENSOR_PARALLEL],
            excludes: &["allotted_gpus"],
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        let most = spread::most_unallotted_gpus(scope, self.max.map(|limit| limit.0))?;
        Ok(spread::tensor_sizes(most, scope.facts).map(Spread::setting).collect())
    }

    fn depth(&self, knobs: &Knobs) -> Option<f64> {
        Some(knobs.split.tensor as f64)
    }

    fn price(&self, _: &Scope, knobs: &Knobs) -> Option<String> {
        Some(spread::price(knobs))
    }
}
