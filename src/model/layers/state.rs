//! Mamba and linear-attention layers, which keep a state of fixed size for each sequence.

use crate::model::config::{Config, number};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct State {
    /// The width of the layer's output before its last projection.
    pub inner: f64,
    /// The width of its input projections.
    pub projected: f64,
    convolved: f64,
    kernel: f64,
    recurrent: f64,
    is_float32: bool,
}

impl State {
    pub(super) fn read(config: &Config) -> Result<Self, String> {
        let readers = [Self::gated_delta, Self::kimi_delta, Self::mamba2, Self::short_convolution];
        let state = readers.iter().find_map(|read| read(config));
        let state = state.ok_or("its config does not give the size of its Mamba or linear-attention layers")?;
        let is_stated = ["mamba_ssm_dtype", "mamba_ssm_cache_dtype"].iter().any(|key| config.text[key] == "float32");
        Ok(Self { is_float32: state.is_float32 || is_stated, ..state })
    }

    fn gated_delta(config: &Config) -> Option<Self> {
        let key_size = config.find(&["linear_key_head_dim"])?;
        let keys = config.find(&["linear_num_key_heads"])? * key_size;
        let inner = config.find(&["linear_num_value_heads"])? * config.find(&["linear_value_head_dim"])?;
        Some(Self {
            inner,
            projected: 2.0 * keys + 2.0 * inner,
            convolved: 2.0 * keys + inner,
            kernel: config.find(&["linear_conv_kernel_dim"])?,
            recurrent: inner * key_size,
            is_float32: false,
        })
    }

    fn kimi_delta(config: &Config) -> Option<Self> {
        let part = &config.text["linear_attn_config"];
        let find = |nested, flat| number(part, &[nested]).or(config.find(&[flat]));
        let head_size = find("head_dim", "linear_head_dim")?;
        let inner = find("num_heads", "linear_num_heads")? * head_size;
        Some(Self {
            inner,
            projected: inner * if part["use_full_rank_gate"] == true { 4.0 } else { 3.0 },
            convolved: 3.0 * inner,
            kernel: find("short_conv_kernel_size", "linear_conv_kernel_dim")?,
            recurrent: inner * head_size,
            is_float32: true,
        })
    }

    fn mamba2(config: &Config) -> Option<Self> {
        let heads = config.find(&["mamba_num_heads", "mamba_n_heads"])?;
        let inner = heads * config.find(&["mamba_head_dim", "mamba_d_head"])?;
        let state_size = config.find(&["ssm_state_size", "mamba_d_state"])?;
        let convolved = inner + 2.0 * config.find(&["n_groups", "mamba_n_groups"])? * state_size;
        Some(Self {
            inner,
            projected: convolved + inner + heads,
            convolved,
            kernel: config.find(&["conv_kernel", "mamba_d_conv"])?,
            recurrent: inner * state_size,
            is_float32: false,
        })
    }

    fn short_convolution(config: &Config) -> Option<Self> {
        let (inner, kernel) = (config.hidden().ok()?, config.find(&["conv_L_cache"])?);
        Some(Self { inner, projected: 3.0 * inner, convolved: inner, kernel, recurrent: 0.0, is_float32: false })
    }

    /// For one sequence, over all GPUs. `recurrent_bytes` is the width that the flags ask for.
    pub fn bytes(&self, value_bytes: f64, recurrent_bytes: Option<f64>, draft_tokens: f64) -> f64 {
        let recurrent_bytes = recurrent_bytes.unwrap_or(if self.is_float32 { 4.0 } else { value_bytes });
        self.convolved * (self.kernel - 1.0 + draft_tokens) * value_bytes + self.recurrent * recurrent_bytes
    }
}
