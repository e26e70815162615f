use super::prelude::*;
use crate::scalar::Count;
use crate::text::thousands;

/// Puts fewer tokens through the model at once, which shrinks the forward pass.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SmallerBatches {
    /// The fewest tokens in a batch
    min: Count<1, { 1 << 24 }>,
}

impl Default for SmallerBatches {
    fn default() -> Self {
        Self { min: Count(1024) }
    }
}

impl Step for SmallerBatches {
    fn about(&self) -> About {
        About {
            name: "smaller_batches",
            gives_up: "prefill speed",
            causes: &[Activations, KvCapacity, Warmup, RuntimeOom, UnknownOom],
            flags: &[flag::BATCH],
            is_slower: true,
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        let (knobs, facts) = (&scope.knobs, scope.facts);
        unless(!knobs.is_chunked && !knobs.knows_max_len, "a batch must hold a whole request")?;
        // With LoRA, vLLM refuses a batch that does not hold every sequence's draft.
        let of_seqs = knobs.seqs * (1 + if knobs.lora.is_some() { knobs.draft_tokens } else { 0 });
        let of_request = (!knobs.is_chunked).then_some(knobs.max_len + knobs.draft_tokens * knobs.seqs);
        let bounds = [self.min.0, of_seqs, facts.seen.media_item_tokens.unwrap_or(0)];
        let least = bounds.into_iter().chain(of_request).max().unwrap_or(1);
        let is_sure = scope.flags.has(flag::BATCH) || facts.knows_batch_defaults();
        let start = if is_sure { knobs.batch } else { knobs.batch.min(2049) };
        Ok(halvings(start, least).map(|tokens| Move::flag(flag::BATCH, tokens)).collect())
    }

    fn depth(&self, knobs: &Knobs) -> Option<f64> {
        Some(-(knobs.batch as f64))
    }

    fn price(&self, _: &Scope, knobs: &Knobs) -> Option<String> {
        Some(format!("a prompt is read {} tokens at a time", thousands(knobs.batch)))
    }
}
