//! Attention that caches a key and a value for each head.

use super::Span;
use crate::model::cache_type::CacheType;
use crate::model::config::{Config, number};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Heads {
    pub queries: f64,
    /// The key and value heads.
    pub cached: f64,
    pub key_size: f64,
    pub value_size: f64,
    /// The values that a sparse attention's index keeps for each token.
    pub index_size: f64,
}

impl Heads {
    pub(super) fn read(config: &Config, index: usize, span: Span) -> Result<Self, String> {
        let queries = config.heads()?;
        let stated = config.find(&["num_key_value_heads", "num_kv_heads", "multi_query_group_num"]);
        let mut kv_heads = stated.unwrap_or(if config.is_on("multi_query") { 1.0 } else { queries });
        let mut key_size =
            config.find(&["head_dim", "attention_head_dim", "kv_channels"]).unwrap_or(config.hidden()? / queries);
        // Gemma 4's full layers have fewer and larger heads.
        if span == Span::Full {
            key_size = config.find(&["global_head_dim"]).unwrap_or(key_size);
            let global = config.find(&["num_global_key_value_heads"]).filter(|_| config.is_on("attention_k_eq_v"));
            kv_heads = global.unwrap_or(kv_heads);
        }
        let sparse = &config.text["sparse_attention_config"];
        let index_size = number(sparse, &["sparse_index_dim"]).filter(|_| sparse["sparse_attention_freq"][index] != 0);
        Ok(Self {
            queries,
            cached: kv_heads,
            key_size,
            value_size: config.find(&["v_head_dim"]).unwrap_or(key_size),
            index_size: index_size.unwrap_or(0.0),
        })
    }

    /// For one token on one GPU. With more GPUs than heads, each GPU still holds one.
    pub fn bytes(&self, cache_type: CacheType, value_bytes: f64, tensor_parallel: f64) -> Option<f64> {
        let head = cache_type.head_bytes(self.key_size + self.value_size, value_bytes)?;
        Some((self.cached / tensor_parallel).floor().max(1.0) * head + self.index_size * value_bytes)
    }
}
