use super::prelude::*;

/// Divides the attention cache among GPUs that would otherwise each hold a copy of it.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ContextParallel {}

impl Step for ContextParallel {
    fn about(&self) -> About {
        About {
            name: "context_parallel",
            gives_up: "some decode speed, to traffic between the GPUs",
            causes: &[KvCapacity, UnknownOom],
            flags: &[flag::DECODE_CONTEXT_PARALLEL],
            is_slower: true,
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        scope.needs(Feature::DecodeContextParallel)?;
        unless(scope.flags.has(flag::DECODE_CONTEXT_PARALLEL), "your size is a ceiling")?;
        let model = scope.facts.model().ok_or("the model's heads are unknown")?;
        let ranks = scope.knobs.split.tensor;
        let copies = if model.has_latent_attention { ranks } else { ranks / model.kv_heads.max(1) };
        unless(copies < 2, "no two GPUs hold the same cache")?;
        let queries = model.heads / model.kv_heads.max(1);
        let fits =
            |size: &u64| copies.is_multiple_of(*size) && (model.has_latent_attention || queries.is_multiple_of(*size));
        Ok((2..=copies).filter(fits).map(|size| Move::flag(flag::DECODE_CONTEXT_PARALLEL, size)).collect())
    }

    fn depth(&self, knobs: &Knobs) -> Option<f64> {
        Some(knobs.split.decode_context as f64)
    }
}
