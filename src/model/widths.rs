//! The dimensions that decide how much memory a forward pass takes.

use super::config::Config;
use super::layers::{Attention, Experts, Layer};
use super::matrices::up_projections;

/// Counts of values for one token, in the widest layer of each kind.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Widths {
    pub layers: f64,
    pub hidden: f64,
    pub vocabulary: f64,
    pub value_bytes: f64,
    /// What is alive inside an MLP: its projections up, and their activation.
    pub mlp: f64,
    /// The bytes of one sequence's state in one Mamba or linear-attention layer.
    pub state_bytes: f64,
    pub experts: f64,
    pub has_gated_delta: bool,
    pub active_experts: f64,
    /// An expert's sizes, as they count for the kernels' workspace. gpt-oss's kernels have none.
    pub expert_input: f64,
    pub expert_width: f64,
    /// The keys and values that latent attention expands a cached token into.
    pub expanded_latent: f64,
    pub has_indexer: bool,
}

impl Widths {
    /// Llama 3.1 8B's, scaled to weights of this size.
    pub fn typical(weights_gib: f64) -> Self {
        let scale = (weights_gib / 15.0).cbrt().clamp(0.25, 2.5);
        Self {
            layers: 32.0 * scale,
            hidden: 4096.0 * scale,
            vocabulary: 140_000.0,
            value_bytes: 2.0,
            mlp: 3.0 * 14_336.0 * scale,
            ..Self::default()
        }
    }

    /// `layers` is empty for a model whose layers we cannot read.
    pub(super) fn read(config: &Config, layers: &[Layer], value_bytes: f64) -> Option<Self> {
        let hidden = config.hidden().ok()?;
        let widest = |width: &dyn Fn(&Layer) -> Option<f64>| layers.iter().filter_map(width).fold(0.0, f64::max);
        let mlp = if layers.is_empty() { 3.5 * hidden } else { widest(&|layer| Some(layer.mlp)) };
        let experts = layers.iter().find_map(|layer| layer.experts).unwrap_or_default();
        let with_workspace = if config.family == "gpt_oss" { Experts::default() } else { experts };
        Some(Self {
            layers: config.layers().ok()? as f64,
            hidden,
            vocabulary: config.vocabulary().ok()?,
            value_bytes,
            mlp: mlp * (up_projections(config) + 1.0),
            state_bytes: widest(&|layer| Some(layer.state?.bytes(value_bytes, None, 0.0))),
            experts: experts.count,
            has_gated_delta: config.find(&["linear_num_value_heads"]).is_some(),
            active_experts: experts.active,
            expert_input: with_workspace.input,
            expert_width: with_workspace.width,
            expanded_latent: widest(&|layer| match layer.attention? {
                Attention::Latent(latent) if !latent.is_sparse => Some(latent.heads * (latent.nope + latent.value)),
                _ => None,
            }),
            has_indexer: config.find(&["index_topk"]).is_some(),
        })
    }
}
