//! The matrices that a config implies, as vLLM fuses them.

use super::config::Config;
use super::layers::{self, Attention, Experts, Layer};
use super::quantization::Quantization;
use super::{Split, length};

/// How tensor parallelism divides a matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shard {
    Outputs,
    Inputs,
    Whole,
    /// Its outputs, of which `shared` belong to key and value heads that cannot be cut smaller than one.
    Attention {
        shared: f64,
        kv_heads: f64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Layer,
    Expert,
    /// The first pipeline stage holds the input table, and the last the output table.
    Embedding,
    /// Computed at load, and not in the files.
    Rotary,
    /// A 16-bit copy of a layer's quantized matrix, which is not in the files either.
    Dequantized,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Matrix {
    pub role: Role,
    pub shard: Shard,
    pub inputs: f64,
    pub outputs: f64,
    /// How many are stacked in one parameter: the experts, or 1.
    pub stacked: f64,
    /// The projections fused in it, each of which has its own LoRA adapter.
    pub fused: f64,
    /// For each weight, once loaded.
    pub bytes: f64,
    /// For each weight in the files, which lack a kernel's padding.
    pub stored_bytes: f64,
    pub fewest_bytes: f64,
    /// How many layers have it.
    pub count: f64,
}

impl Matrix {
    /// The inputs and outputs that one GPU holds.
    pub fn shape(&self, split: Split) -> (f64, f64) {
        let ranks = (split.tensor * if self.role == Role::Expert { split.data } else { 1 }) as f64;
        match self.shard {
            Shard::Outputs => (self.inputs, self.outputs / ranks),
            Shard::Inputs => (self.inputs / ranks, self.outputs),
            Shard::Whole => (self.inputs, self.outputs),
            Shard::Attention { shared, kv_heads } => {
                (self.inputs, (self.outputs - shared) / ranks + shared / ranks.min(kv_heads))
            }
        }
    }

    /// Of one parameter on one GPU.
    pub fn values(&self, split: Split) -> f64 {
        let (inputs, outputs) = self.shape(split);
        self.stacked * inputs * outputs
    }
}

pub struct Builder<'a> {
    config: &'a Config,
    quantization: Option<&'a Quantization>,
    hidden: f64,
    value_bytes: f64,
    /// The layer being added.
    index: usize,
    pub matrices: Vec<Matrix>,
}

impl<'a> Builder<'a> {
    pub fn new(config: &'a Config, quantization: Option<&'a Quantization>, value_bytes: f64) -> Result<Self, String> {
        Ok(Self { config, quantization, hidden: config.hidden()?, value_bytes, index: 0, matrices: vec![] })
    }

    pub fn add_layers(&mut self, layers: &[Layer], first_index: usize) {
        for (index, layer) in (first_index..).zip(layers) {
            self.index = index;
            if let Some(attention) = layer.attention {
                self.add_attention(attention);
            }
            if let Some(state) = layer.state {
                self.add("linear_attn.in_proj_qkv", Shard::Outputs, self.hidden, state.projected, 2.0);
                self.add("linear_attn.out_proj", Shard::Inputs, state.inner, self.hidden, 1.0);
            }
            if layer.mlp > 0.0 {
                let is_plural =
                    self.config.find(&["shared_expert_intermediate_size"]).is_none() && self.config.family != "llama4";
                let shared = if is_plural { "shared_experts" } else { "shared_expert" };
                let is_shared = layer.experts.is_some() && !self.config.is_on("enable_moe_block");
                let name =
                    if is_shared { format!("{}.{shared}", self.expert_block()) } else { self.dense_block().into() };
                let gates = up_projections(self.config);
                self.add(&format!("{name}.up_proj"), Shard::Outputs, self.hidden, gates * layer.mlp, gates);
                self.add(&format!("{name}.down_proj"), Shard::Inputs, layer.mlp, self.hidden, 1.0);
            }
            if let Some(experts) = layer.experts {
                self.add_experts(experts);
            }
        }
    }

    pub fn add_embeddings(&mut self, has_output_table: bool) -> Result<(), String> {
        let (config, hidden) = (self.config, self.hidden);
        let table = self.plain(Role::Embedding, Shard::Outputs, hidden, config.vocabulary()?);
        self.push(table);
        if has_output_table {
            self.push(self.quantized("lm_head", table));
        }
        // Gemma's small models have another table for each layer.
        let per_layer = config.get(&["hidden_size_per_layer_input"]) * config.layers()? as f64;
        let rows = config.get(&["vocab_size_per_layer_input"]) + 3.0 * hidden;
        self.push(Matrix { inputs: per_layer, outputs: rows, ..table });
        Ok(())
    }

    pub fn add_rotary_table(&mut self) -> Result<(), String> {
        let (config, hidden) = (self.config, self.hidden);
        let head_size =
            config.find(&["qk_rope_head_dim", "rotary_dim", "head_dim"]).unwrap_or(hidden / config.heads()?);
        let partial = config
            .find(&["partial_rotary_factor"])
            .or(config.text["rope_parameters"]["partial_rotary_factor"].as_f64());
        let width = match config.find(&["global_head_dim"]) {
            Some(global) => global + head_size,
            None => head_size * partial.unwrap_or(1.0).clamp(0.0, 1.0),
        };
        let rotary = self.plain(Role::Rotary, Shard::Whole, width, length::rotary_positions(config));
        self.push(Matrix { stored_bytes: 0.0, fewest_bytes: 0.0, ..rotary });
        Ok(())
    }

    /// The projection that joins a draft head's two inputs.
    pub fn add_draft_input(&mut self) {
        self.push(self.plain(Role::Layer, Shard::Whole, 2.0 * self.hidden, self.hidden));
    }

    fn add_attention(&mut self, attention: Attention) {
        let hidden = self.hidden;
        let is_gated = self.config.is_on("attn_output_gate") || self.config.is_on("mla_use_output_gate");
        let mut add = |name: &str, shard, inputs, outputs, fused| {
            self.add(&format!("self_attn.{name}"), shard, inputs, outputs, fused);
        };
        match attention {
            Attention::Heads(heads) => {
                let shared = heads.cached * (heads.key_size + heads.value_size);
                let queries = heads.queries * heads.key_size * if is_gated { 2.0 } else { 1.0 };
                add("q_proj", Shard::Attention { shared, kv_heads: heads.cached }, hidden, queries + shared, 3.0);
                add("o_proj", Shard::Inputs, heads.queries * heads.value_size, hidden, 1.0);
            }
            Attention::Latent(latent) => {
                let (queries, values) = (latent.heads * (latent.nope + latent.rope), latent.heads * latent.value);
                add("kv_a_proj_with_mqa", Shard::Whole, hidden, latent.q_rank + latent.kv_rank + latent.rope, 2.0);
                add("q_b_proj", Shard::Outputs, if latent.q_rank > 0.0 { latent.q_rank } else { hidden }, queries, 1.0);
                add("kv_b_proj", Shard::Outputs, latent.kv_rank, latent.heads * latent.nope + values, 1.0);
                add("g_proj", Shard::Outputs, hidden, if is_gated { values } else { 0.0 }, 1.0);
                add("o_proj", Shard::Inputs, values, hidden, 1.0);
                add("indexer.wq_b", Shard::Whole, latent.q_rank, latent.index_queries, 1.0);
                add("indexer.wk", Shard::Whole, hidden, latent.index_size, 1.0);
                self.add_dequantized("self_attn.kv_b_proj", latent.kv_rank, latent.heads * latent.nope + values);
            }
            Attention::Compressed(compressed) => {
                let width = compressed.heads * compressed.head_size;
                add("wq_a", Shard::Whole, hidden, compressed.q_rank + compressed.head_size, 2.0);
                add("wq_b", Shard::Outputs, compressed.q_rank, width, 1.0);
                add("wo_a", Shard::Inputs, width, compressed.output_rank, 1.0);
                add("wo_b", Shard::Inputs, compressed.output_groups * compressed.output_rank, hidden, 1.0);
            }
        }
    }

    /// Decoding multiplies by this matrix itself, and so needs it unquantized (`W_UK_T` and `W_UV`).
    fn add_dequantized(&mut self, name: &str, inputs: f64, outputs: f64) {
        if self.quantization.is_some_and(|quantization| quantization.bytes(&self.full_name(name)).is_some()) {
            let copy = self.plain(Role::Dequantized, Shard::Outputs, inputs, outputs);
            self.push(Matrix { stored_bytes: 0.0, fewest_bytes: 0.0, ..copy });
        }
    }

    fn add_experts(&mut self, experts: Experts) {
        let gates = up_projections(self.config);
        let is_padded = self.quantization.is_some_and(|quantization| quantization.is_experts_only);
        let padded = |size: f64, unit: f64| if is_padded { (size / unit).ceil() * unit } else { size };
        let padding = padded(experts.input, 256.0) * padded(experts.width, 128.0) / (experts.input * experts.width);
        let (up, down) =
            if self.expert_block() == "block_sparse_moe" { ("w3", "w2") } else { ("up_proj", "down_proj") };
        // Gemma 4's experts stand beside its MLP, not inside it.
        let block =
            if self.config.is_on("enable_moe_block") { String::new() } else { format!("{}.", self.expert_block()) };
        for (name, shard, inputs, outputs, fused) in [
            (up, Shard::Outputs, experts.input, gates * experts.width, gates),
            (down, Shard::Inputs, experts.width, experts.input, 1.0),
        ] {
            let name = self.full_name(&format!("{block}experts.0.{name}"));
            let matrix = self.quantized(&name, self.plain(Role::Expert, shard, inputs, outputs));
            self.push(Matrix { stacked: experts.count, fused, bytes: matrix.bytes * padding, ..matrix });
        }
        let latent = if experts.input < self.hidden { 2.0 * experts.input } else { 0.0 };
        // The router, and the projections into and out of a latent mixture.
        let shared = self.plain(Role::Layer, Shard::Whole, self.hidden, experts.count + latent);
        self.push(Matrix { fused: 0.0, fewest_bytes: 0.5, ..shared });
    }

    fn add(&mut self, name: &str, shard: Shard, inputs: f64, outputs: f64, fused: f64) {
        let matrix = Matrix { fused, ..self.plain(Role::Layer, shard, inputs, outputs) };
        self.push(self.quantized(&self.full_name(name), matrix));
    }

    /// The names in a checkpoint, which a quantizer's lists go by.
    fn dense_block(&self) -> &'static str {
        if self.config.family == "llama4" { "feed_forward" } else { "mlp" }
    }

    fn expert_block(&self) -> &'static str {
        let is_named_so =
            ["mixtral", "minimax", "phimoe", "kimi_linear"].iter().any(|name| self.config.family.starts_with(name));
        if is_named_so { "block_sparse_moe" } else { self.dense_block() }
    }

    /// The full name of a module in the layer being added.
    fn full_name(&self, name: &str) -> String {
        match name.split_once('.') {
            Some((_, rest)) if layers::has_one_part_a_layer(self.config) => {
                format!("layers.{}.mixer.{}", self.index, rest.trim_end_matches("_qkv"))
            }
            _ => format!("layers.{}.{name}", self.index),
        }
    }

    fn plain(&self, role: Role, shard: Shard, inputs: f64, outputs: f64) -> Matrix {
        let bytes = self.value_bytes;
        Matrix {
            role,
            shard,
            inputs,
            outputs,
            stacked: 1.0,
            fused: 1.0,
            bytes,
            stored_bytes: bytes,
            fewest_bytes: bytes,
            count: 1.0,
        }
    }

    fn quantized(&self, name: &str, matrix: Matrix) -> Matrix {
        let Some(quantization) = self.quantization else { return matrix };
        let bytes = quantization.bytes(name).unwrap_or(matrix.bytes);
        let fewest_bytes = if matrix.role == Role::Embedding { bytes } else { bytes.min(quantization.fewest_bytes()) };
        Matrix { bytes, stored_bytes: bytes, fewest_bytes, ..matrix }
    }

    fn push(&mut self, matrix: Matrix) {
        match self.matrices.iter_mut().find(|other| Matrix { count: 1.0, ..**other } == matrix) {
            Some(same) => same.count += 1.0,
            None if matrix.inputs * matrix.outputs > 0.0 => self.matrices.push(matrix),
            None => {}
        }
    }
}

/// Two in a gated MLP, else one.
pub fn up_projections(config: &Config) -> f64 {
    let keys = ["mlp_hidden_act", "hidden_act", "hidden_activation", "activation_function"];
    let activation = keys.iter().find_map(|key| config.text[key].as_str()).unwrap_or_default();
    let is_plain = ["gpt2", "phi", "nemotron_h"].contains(&config.family.as_str())
        || ["gelu", "relu", "xielu"].iter().any(|name| activation.starts_with(name))
            && !config.family.contains("gemma");
    if is_plain { 1.0 } else { 2.0 }
}
