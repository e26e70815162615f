use std::collections::BTreeMap;

use super::prelude::*;
use super::spread::{self, Spread};
use crate::vllm::Flags;

/// Spreads the model over the GPUs that were plainly given to this server.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AllottedGpus {}

impl Step for AllottedGpus {
    fn about(&self) -> About {
        About {
            name: "allotted_gpus",
            gives_up: "nothing",
            causes: CURED_BY_SMALLER_WEIGHTS,
            flags: &[flag::TENSOR_PARALLEL, flag::PIPELINE_PARALLEL],
            loss: Loss::Nothing,
            ..About::PLAIN
        }
    }

    /// A pipeline is slower, so it comes in only for the GPUs that tensor parallelism alone cannot use.
    fn moves(&self, scope: &Scope) -> Moves {
        let most = spread::most_gpus(scope, None)?;
        unless(!scope.facts.are_gpus_allotted, "the other GPUs were not plainly given to this server")?;
        let mut spreads: Vec<_> = spread::tensor_sizes(most, scope.facts).collect();
        if spread::check_pipeline(scope).is_ok() {
            let used = spreads.last().map_or(1, |spread| spread.tensor);
            spreads.extend((used + 1..=most).map(|gpus| Spread::over(gpus, scope.facts)));
        }
        Ok(spreads.into_iter().map(Spread::setting).collect())
    }

    fn depth(&self, knobs: &Knobs) -> Option<f64> {
        Some(spread::depth(knobs))
    }

    fn is_taken_in(&self, _: &Flags, _: &BTreeMap<String, String>) -> bool {
        false
    }

    fn price(&self, _: &Scope, knobs: &Knobs) -> Option<String> {
        Some(spread::price(knobs))
    }
}
