//! Multi-head latent attention, which caches one vector for all heads and holds it whole on every GPU.

use crate::model::cache_type::CacheType;
use crate::model::config::Config;

/// The packed layout of `fp8_ds_mla`: 512 bytes, their four scales, and 64 rotary values at 16 bits.
const PACKED_FP8_BYTES: f64 = 656.0;
/// An index key is fp8, with a scale of four bytes for every 128 values.
pub(super) const INDEX_BYTES_PER_VALUE: f64 = 33.0 / 32.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Latent {
    pub heads: f64,
    pub kv_rank: f64,
    /// Zero where queries are not compressed.
    pub q_rank: f64,
    pub rope: f64,
    pub nope: f64,
    pub value: f64,
    pub is_sparse: bool,
    /// Zero in a layer that has no indexer of its own.
    pub index_size: f64,
    /// The width of its indexer's queries, over all heads.
    pub index_queries: f64,
}

impl Latent {
    pub(super) fn read(config: &Config, index: usize) -> Result<Self, String> {
        let is_sparse = config.find(&["index_topk"]).is_some();
        let has_indexer = is_sparse && config.text["indexer_types"][index] != "shared";
        let pooled = config.find(&["index_kpool"]).unwrap_or(1.0);
        Ok(Self {
            heads: config.heads()?,
            kv_rank: config.need(&["kv_lora_rank"])?,
            q_rank: config.get(&["q_lora_rank"]),
            rope: config.get(&["qk_rope_head_dim"]),
            nope: config.need(&["qk_nope_head_dim"])?,
            value: config.need(&["v_head_dim"])?,
            is_sparse,
            index_size: if has_indexer { config.get(&["index_head_dim"]) / pooled } else { 0.0 },
            index_queries: if has_indexer {
                config.get(&["index_n_heads"]) * config.get(&["index_head_dim"])
            } else {
                0.0
            },
        })
    }

    /// For one token.
    pub fn bytes(&self, cache_type: CacheType, value_bytes: f64) -> Option<f64> {
        let vector = match cache_type {
            CacheType::Auto => (self.kv_rank + self.rope) * value_bytes,
            CacheType::Fp8 if self.is_sparse && self.rope > 0.0 => PACKED_FP8_BYTES,
            CacheType::Fp8 => self.kv_rank + self.rope,
            _ => return None,
        };
        Some(vector + self.index_size * INDEX_BYTES_PER_VALUE)
    }
}
