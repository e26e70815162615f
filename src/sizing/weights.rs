//! The size of a model's weights once loaded.

use super::Architecture;
use super::tensors::Stored;
use crate::text::GIB;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Weights {
    /// Over all GPUs.
    pub gib: f64,
    /// A bound that holds even if vLLM skips the tensors that it may skip.
    pub least_gib: f64,
    pub is_from_files: bool,
}

impl Weights {
    pub fn of(model: &Architecture, stored: Option<Stored>) -> Option<Self> {
        let derived = derive(model);
        let Some(stored) = stored.filter(|stored| !stored.is_by_index || derived.is_none()) else {
            return derived.map(|gib| Self { gib, least_gib: gib * 0.95, is_from_files: false });
        };
        let gib = (stored.float_values * model.value_bytes + stored.other_bytes) / GIB;
        let core = gib * (1.0 - stored.optional_share);
        // A family that we do not know may load only part of its files.
        let least_gib =
            derived.map_or(core * if model.is_known { 0.95 } else { 0.7 }, |derived| core.min(derived) * 0.98);
        (gib > 0.0).then_some(Self { gib, least_gib, is_from_files: !stored.is_by_index })
    }
}

fn derive(model: &Architecture) -> Option<f64> {
    let linear_bytes = model.linear_bytes.filter(|_| model.is_known)?;
    let (hidden, heads) = (model.hidden, model.heads as f64);
    let attention = match model.latent {
        None => 2.0 * hidden * model.head_size * (heads + model.kv_heads),
        Some(latent) => {
            let queries = heads * (latent.nope + latent.rope);
            let query = if latent.q_rank > 0.0 { latent.q_rank * (hidden + queries) } else { hidden * queries };
            let key_value =
                hidden * (latent.kv_rank + latent.rope) + latent.kv_rank * heads * (latent.nope + latent.value);
            query + key_value + heads * latent.value * hidden
        }
    };
    let matrices = if model.family == "gpt2" { 2.0 } else { 3.0 };
    let expert_layers = if model.experts > 0 { model.layers - model.dense_layers } else { 0.0 };
    let mlp_width = (model.layers - expert_layers) * model.mlp
        + expert_layers * (model.experts as f64 * model.expert_mlp + model.shared_mlp);

    let attention_bytes = if model.quantizes_attention { linear_bytes } else { model.value_bytes };
    let in_layers = model.layers * attention * attention_bytes + matrices * hidden * mlp_width * linear_bytes;
    Some(in_layers / GIB + model.embeddings_gib())
}

impl Architecture {
    /// The weights outside the layers, which are neither quantized nor offloaded.
    pub fn embeddings_gib(&self) -> f64 {
        let positions = if self.family == "gpt2" { self.context.unwrap_or(0) as f64 } else { 0.0 };
        let rows = self.vocabulary * if self.has_tied_embeddings { 1.0 } else { 2.0 } + positions;
        self.hidden * rows * self.value_bytes / GIB
    }
}
