//! DeepSeek V4's attention: a short window in full, and one vector for every few tokens before it.

use super::Span;
use super::latent::INDEX_BYTES_PER_VALUE;
use crate::model::config::Config;

/// Only the layers of this ratio have an indexer, and their compressor's windows overlap.
const INDEXED_RATIO: f64 = 4.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Compressed {
    pub heads: f64,
    pub head_size: f64,
    pub q_rank: f64,
    pub output_rank: f64,
    pub output_groups: f64,
    rope: f64,
    window: f64,
    /// Tokens for each cached vector; zero in a layer that has only the window.
    ratio: f64,
    index_size: f64,
}

impl Compressed {
    pub(super) fn read(config: &Config, ratio: Option<f64>) -> Result<Self, String> {
        Ok(Self {
            heads: config.heads()?,
            head_size: config.need(&["head_dim"])?,
            q_rank: config.need(&["q_lora_rank"])?,
            output_rank: config.need(&["o_lora_rank"])?,
            output_groups: config.need(&["o_groups"])?,
            rope: config.get(&["qk_rope_head_dim"]),
            window: config.need(&["sliding_window"])?,
            ratio: ratio.filter(|ratio| *ratio > 1.0).unwrap_or(0.0),
            index_size: config.get(&["index_head_dim"]),
        })
    }

    /// Bytes for each token, and how far back they are kept. The cache is always fp8, with 16-bit rotary values.
    pub fn parts(&self) -> impl Iterator<Item = (f64, Span)> {
        let vector = self.head_size + self.rope + 8.0;
        let (index_size, overlap) = if self.ratio <= INDEXED_RATIO { (self.index_size, 2.0) } else { (0.0, 1.0) };
        let compressed = (vector + index_size * INDEX_BYTES_PER_VALUE) / self.ratio;
        // The compressor keeps a value and a score at 32 bits for the tokens that it has not merged yet.
        let pending = 8.0 * overlap * (self.head_size + index_size);
        let parts = [
            (vector, Span::Window(self.window)),
            (compressed, Span::Full),
            (pending, Span::Window(overlap * self.ratio)),
        ];
        parts.into_iter().take(if self.ratio > 0.0 { 3 } else { 1 })
    }
}
