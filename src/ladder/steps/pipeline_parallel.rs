use super::prelude::*;
use super::spread::{self, Spread};
use crate::scalar::{self, Count};

/// Spreads the layers over other idle GPUs, whose number need not divide the heads.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PipelineParallel {
    /// The most GPUs; also the number to assume where NVML cannot count them
    #[serde(default, deserialize_with = "scalar::given", skip_serializing_if = "Option::is_none")]
    max: Option<Count<2, 64>>,
}

impl Step for PipelineParallel {
    fn about(&self) -> About {
        About {
            name: "pipeline_parallel",
            gives_up: "other GPUs",
            causes: CURED_BY_SMALLER_WEIGHTS,
            flags: &[flag::PIPELINE_PARALLEL],
            excludes: &["allotted_gpus", "tensor_parallel"],
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        let most = spread::most_unallotted_gpus(scope, self.max.map(|limit| limit.0))?;
        spread::check_pipeline(scope)?;
        let by_tensor =
            spread::tensor_sizes(most, scope.facts).last().filter(|_| scope.steps.contains(&"tensor_parallel"));
        let used = by_tensor.map_or(1, |spread| spread.tensor);
        unless(used == most, "tensor_parallel can use all the GPUs")?;
        Ok((used + 1..=most).map(|pipeline| Spread { tensor: 1, pipeline }.setting()).collect())
    }

    fn depth(&self, knobs: &Knobs) -> Option<f64> {
        Some(knobs.split.pipeline as f64)
    }

    fn price(&self, _: &Scope, knobs: &Knobs) -> Option<String> {
        Some(spread::price(knobs))
    }
}
