//! The KV cache that a request needs.

use super::Architecture;
use crate::text::GIB;
use crate::vllm::{Flags, flag};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CacheShape {
    full_layers: f64,
    window_layers: f64,
    window: f64,
    /// `None` for latent attention, which every GPU holds whole.
    kv_heads: Option<f64>,
    values_per_head: f64,
    value_bytes: f64,
    /// Pipeline stages divide the layers, and decode context parallelism the tokens.
    divisor: f64,
}

impl CacheShape {
    pub fn of(model: &Architecture, flags: &Flags) -> Option<Self> {
        let dtype = flags.text(flag::CACHE_DTYPE).unwrap_or("auto");
        let is_plain = !flags.has_compressed_cache() || ["fp8", "fp8_e4m3", "fp8_e5m2"].contains(&dtype);
        (model.is_known && is_plain && !flags.asks_for_pooling()).then(|| Self {
            full_layers: model.layers - model.window_layers,
            window_layers: model.window_layers,
            window: model.window.unwrap_or(0.0),
            kv_heads: model.latent.is_none().then_some(model.kv_heads),
            values_per_head: model.latent.map_or(2.0 * model.head_size, |latent| latent.kv_rank + latent.rope),
            value_bytes: if model.has_fp8_cache && dtype == "auto" { 1.0 } else { model.value_bytes },
            divisor: (flags.size(flag::PIPELINE_PARALLEL) * flags.size("decode-context-parallel-size")) as f64,
        })
    }

    /// Per GPU, for one request of `tokens`, of which `in_flight` are being processed at once.
    pub fn gib(&self, tokens: f64, in_flight: f64, tensor_parallel: f64, is_fp8: bool) -> f64 {
        let heads = self.kv_heads.map_or(1.0, |heads| (heads / tensor_parallel).floor().max(1.0));
        let per_layer_token = heads * self.values_per_head * if is_fp8 { 1.0 } else { self.value_bytes };
        let layer_tokens = self.full_layers * tokens + self.window_layers * tokens.min(self.window + in_flight);
        per_layer_token * layer_tokens / self.divisor / GIB
    }
}
