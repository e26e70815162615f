use super::prelude::*;
use crate::scalar::{self, Count};

/// Spreads the model over other idle GPUs.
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
            causes: &[Weights, Activations, KvCapacity, GraphCapture, Warmup, UnknownOom],
            flags: &[flag::TENSOR_PARALLEL],
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        let model = scope.facts.model();
        unless(scope.flags.has(flag::TENSOR_PARALLEL), "your size is a ceiling")?;
        unless(scope.facts.is_cpu(), "there are no GPUs")?;
        unless(model.is_some_and(|model| model.is_preloaded), "the weights are preloaded")?;
        let idle = scope.facts.idle_gpus.map(|idle| idle / scope.flags.ranks());
        let most = self.max.map(|limit| limit.0).into_iter().chain(idle).min().filter(|most| *most > 1);
        let heads = model.map(|model| (model.heads, model.kv_heads)).filter(|(heads, kv_heads)| heads * kv_heads > 0);
        let divides = |size: &u64| match heads {
            Some((heads, kv_heads)) => {
                heads.is_multiple_of(*size) && (kv_heads.is_multiple_of(*size) || size.is_multiple_of(kv_heads))
            }
            None => size.is_power_of_two(),
        };
        let sizes = (2..=most.ok_or("we know of no other idle GPU")?).filter(divides);
        Ok(sizes.map(|size| Move::flag(flag::TENSOR_PARALLEL, size)).collect())
    }

    fn depth(&self, knobs: &Knobs) -> Option<f64> {
        Some(knobs.split.tensor as f64)
    }
}
