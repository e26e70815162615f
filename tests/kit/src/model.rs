//! The models that the stand-in serves, with the dimensions of published ones, and their configs.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// One Mamba 2 mixer of Nemotron-H: its heads, the size of a head's state, its groups and its convolution.
const MAMBA_HEADS: u64 = 128;
const MAMBA_STATE: u64 = 128;
const MAMBA_GROUPS: u64 = 8;
const MAMBA_KERNEL: u64 = 4;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Model {
    pub layers: u64,
    pub hidden: u64,
    pub heads: u64,
    pub kv_heads: u64,
    pub head_size: u64,
    pub mlp: u64,
    pub experts: u64,
    pub vocabulary: u64,
    pub context: u64,
    pub weight_bits: u64,
    pub tower: Option<Tower>,
    pub hybrid: Option<Hybrid>,
    pub is_pooling: bool,
}

/// A vision tower.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tower {
    /// The video that it is profiled with grows with the context.
    Qwen25,
    Qwen3,
    Pixtral,
}

/// Nemotron-H, each of whose layers is a Mamba mixer (`M`), attention (`*`) or an MLP (`-`).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hybrid {
    pub pattern: String,
    pub mamba_head_size: u64,
}

/// A weight matrix as vLLM fuses it. Experts are stacked in one.
#[derive(Clone, Copy, Debug)]
pub struct Parameter {
    pub values: u64,
    pub is_expert: bool,
}

impl Model {
    pub fn billions(size: u64) -> Self {
        let (layers, hidden, heads, kv_heads, mlp, experts, vocabulary, context) = match size {
            1 => (16, 2048, 32, 8, 8192, 0, 128_256, 131_072),
            3 => (28, 3072, 24, 8, 8192, 0, 128_256, 131_072),
            7 => (28, 3584, 28, 4, 18_944, 0, 152_064, 32_768),
            8 => (32, 4096, 32, 8, 14_336, 0, 128_256, 131_072),
            12 => (40, 5120, 40, 8, 14_336, 0, 131_072, 131_072),
            14 => (40, 5120, 40, 8, 17_408, 0, 151_936, 40_960),
            24 => (40, 5120, 40, 8, 32_768, 0, 131_072, 131_072),
            32 => (64, 5120, 40, 8, 27_648, 0, 152_064, 32_768),
            47 => (32, 4096, 32, 8, 14_336, 8, 32_000, 32_768),
            _ => (80, 8192, 64, 8, 28_672, 0, 128_256, 131_072),
        };
        Self {
            layers,
            hidden,
            heads,
            kv_heads,
            head_size: hidden / heads,
            mlp,
            experts,
            vocabulary,
            context,
            weight_bits: 16,
            tower: None,
            hybrid: None,
            is_pooling: false,
        }
    }

    /// Qwen2.5-VL-7B, Qwen3-VL-8B or Mistral Small 3.1.
    pub fn vision(tower: Tower) -> Self {
        let language = match tower {
            Tower::Qwen25 => Self { context: 128_000, ..Self::billions(7) },
            Tower::Qwen3 => {
                Self { layers: 36, mlp: 12_288, vocabulary: 151_936, context: 262_144, ..Self::billions(8) }
            }
            Tower::Pixtral => Self { heads: 32, ..Self::billions(24) },
        };
        Self { tower: Some(tower), ..language }
    }

    /// Nemotron-H-8B, or Nemotron Nano v2 of 9 or 12 billion parameters.
    pub fn hybrid(size: u64) -> Self {
        let (pattern, hidden, heads, mlp, mamba_head_size) = match size {
            8 => ("M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-", 4096, 32, 21_504, 64),
            9 => ("M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-", 4480, 40, 15_680, 80),
            _ => ("M-M-M-M*-M-M-M-M*-M-M-M-M*-M-M-M-M*-M-M-M-M*-M-M-M-M*-M-M-M-M-", 5120, 40, 20_480, 80),
        };
        let hybrid = Some(Hybrid { pattern: pattern.into(), mamba_head_size });
        Self { layers: pattern.len() as u64, hidden, heads, mlp, hybrid, ..Self::billions(12) }
    }

    /// The parameters of one layer, in the order that offload moves them.
    pub fn parameters(&self, layer: u64) -> Vec<Parameter> {
        let plain = |rows: u64| Parameter { values: rows * self.hidden, is_expert: false };
        let expert = |rows: u64| Parameter { values: self.experts * rows * self.hidden, is_expert: true };
        let queries = self.heads * self.head_size;
        let [qkv, output] = [queries + 2 * self.kv_heads * self.head_size, queries].map(plain);
        match self.hybrid.as_ref().map(|hybrid| (hybrid, hybrid.pattern.as_bytes()[layer as usize])) {
            None if self.experts > 0 => vec![qkv, output, expert(2 * self.mlp), expert(self.mlp)],
            None => vec![qkv, output, plain(2 * self.mlp), plain(self.mlp)],
            Some((_, b'*')) => vec![qkv, output],
            Some((_, b'-')) => vec![plain(self.mlp), plain(self.mlp)],
            Some((hybrid, _)) => vec![plain(hybrid.inner() + hybrid.convolved() + MAMBA_HEADS), plain(hybrid.inner())],
        }
    }

    pub fn attention_layers(&self) -> u64 {
        self.hybrid.as_ref().map_or(self.layers, |hybrid| hybrid.count('*'))
    }

    pub fn config(&self) -> Value {
        let mut text = json!({
            "model_type": self.family(), "num_hidden_layers": self.layers, "hidden_size": self.hidden,
            "num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads,
            "intermediate_size": self.mlp, "num_local_experts": self.experts, "vocab_size": self.vocabulary,
            "max_position_embeddings": self.context, "tie_word_embeddings": false,
        });
        if self.head_size * self.heads != self.hidden {
            text["head_dim"] = self.head_size.into();
        }
        if let Some(hybrid) = &self.hybrid {
            hybrid.describe(&mut text);
        }
        let mut config = match self.tower {
            Some(Tower::Qwen3) => json!({ "model_type": "qwen3_vl", "text_config": text }),
            Some(Tower::Pixtral) => json!({ "model_type": "mistral3", "spatial_merge_size": 2, "text_config": text }),
            Some(Tower::Qwen25) | None => text,
        };
        config["architectures"] = json!([self.class()]);
        match self.weight_bits {
            4 => config["quantization_config"] = json!({ "quant_method": "awq", "bits": 4, "group_size": 128 }),
            8 => config["quantization_config"] = json!({ "quant_method": "fp8" }),
            _ => {}
        }
        if let Some(tower) = self.tower {
            config["vision_config"] = tower.config(self.hidden);
        }
        config
    }

    fn family(&self) -> &'static str {
        match self.tower {
            Some(Tower::Qwen25) => "qwen2_5_vl",
            Some(Tower::Qwen3) => "qwen3_vl_text",
            Some(Tower::Pixtral) => "mistral",
            None if self.hybrid.is_some() => "nemotron_h",
            None if self.experts > 0 => "mixtral",
            None => "llama",
        }
    }

    pub fn class(&self) -> &'static str {
        match self.tower {
            Some(Tower::Qwen25) => "Qwen2_5_VLForConditionalGeneration",
            Some(Tower::Qwen3) => "Qwen3VLForConditionalGeneration",
            Some(Tower::Pixtral) => "Mistral3ForConditionalGeneration",
            None if self.is_pooling => "LlamaModel",
            None if self.hybrid.is_some() => "NemotronHForCausalLM",
            None => "LlamaForCausalLM",
        }
    }
}

impl Hybrid {
    pub fn count(&self, kind: char) -> u64 {
        self.pattern.matches(kind).count() as u64
    }

    /// One sequence's state in one mixer (`MambaStateShapeCalculator.mamba2_state_shape`).
    pub fn state_bytes(&self, recurrent_value_bytes: u64) -> u64 {
        self.convolved() * (MAMBA_KERNEL - 1) * 2 + self.inner() * MAMBA_STATE * recurrent_value_bytes
    }

    fn inner(&self) -> u64 {
        MAMBA_HEADS * self.mamba_head_size
    }

    fn convolved(&self) -> u64 {
        self.inner() + 2 * MAMBA_GROUPS * MAMBA_STATE
    }

    fn describe(&self, config: &mut Value) {
        config["hybrid_override_pattern"] = self.pattern.as_str().into();
        config["mlp_hidden_act"] = "relu2".into();
        config["mamba_num_heads"] = MAMBA_HEADS.into();
        config["mamba_head_dim"] = self.mamba_head_size.into();
        config["ssm_state_size"] = MAMBA_STATE.into();
        config["n_groups"] = MAMBA_GROUPS.into();
        config["conv_kernel"] = MAMBA_KERNEL.into();
    }
}

impl Tower {
    /// Each of these towers merges two by two patches into one token.
    const PATCHES_PER_TOKEN: u64 = 4;

    /// Its depth, hidden size, MLP's width and patch's side.
    fn dimensions(self) -> (u64, u64, u64, u64) {
        match self {
            Self::Qwen25 => (32, 1280, 3420, 14),
            Self::Qwen3 => (27, 1152, 4304, 16),
            Self::Pixtral => (24, 1024, 4096, 14),
        }
    }

    fn up_projections(self) -> u64 {
        if self == Self::Qwen3 { 1 } else { 2 }
    }

    /// Pixtral has neither videos nor `max_pixels`.
    pub fn is_qwen(self) -> bool {
        self != Self::Pixtral
    }

    /// The tokens of the largest image, and of the largest video if it takes any.
    pub fn largest_items(self, max_pixels: Option<u64>, context: u64) -> (u64, Option<u64>) {
        let (.., patch) = self.dimensions();
        let tokens = |own: u64| (max_pixels.unwrap_or(own) / (Self::PATCHES_PER_TOKEN * patch * patch)).max(1);
        match self {
            // At most 14 frames, in pairs.
            Self::Qwen25 => (tokens(12_845_056), Some(context.clamp(tokens(12_845_056), 7 * tokens(12_845_056)))),
            Self::Qwen3 => (tokens(16_777_216), Some(tokens(25_165_824).div_ceil(2))),
            Self::Pixtral => (55 * 55, None),
        }
    }

    /// The blocks, and the mergers that project into the language model.
    pub fn weight_bytes(self, language_hidden: u64) -> u64 {
        let (depth, hidden, mlp, _) = self.dimensions();
        let merged = Self::PATCHES_PER_TOKEN * hidden;
        let mergers = match self {
            Self::Qwen25 => merged * (merged + language_hidden),
            Self::Qwen3 => 4 * merged * (merged + language_hidden),
            Self::Pixtral => merged * hidden + language_hidden * (hidden + language_hidden),
        };
        2 * (depth * hidden * (4 * hidden + (self.up_projections() + 1) * mlp) + mergers)
    }

    /// What is alive in a block's MLP for each token: the pixels, the block's input, the attention's output, their
    /// sum and its norm, and the projections up with their activation. The ranks divide only the last.
    pub fn peak_bytes_per_token(self, ranks: u64) -> u64 {
        let (_, hidden, mlp, patch) = self.dimensions();
        let pixels = 3 * patch * patch * if self.is_qwen() { 2 } else { 1 };
        2 * Self::PATCHES_PER_TOKEN * (pixels + 4 * hidden + (self.up_projections() + 1) * mlp / ranks)
    }

    fn config(self, language_hidden: u64) -> Value {
        let (depth, hidden, mlp, patch) = self.dimensions();
        let mut config = match self {
            Self::Qwen25 => json!({ "depth": depth, "hidden_act": "silu", "window_size": 112 }),
            Self::Qwen3 => {
                json!({ "depth": depth, "hidden_act": "gelu_pytorch_tanh", "deepstack_visual_indexes": [8, 16, 24] })
            }
            Self::Pixtral => json!({ "model_type": "pixtral", "num_hidden_layers": depth, "image_size": 1540 }),
        };
        config["hidden_size"] = hidden.into();
        config["intermediate_size"] = mlp.into();
        config["patch_size"] = patch.into();
        if self.is_qwen() {
            config["spatial_merge_size"] = 2.into();
            config["temporal_patch_size"] = 2.into();
            config["out_hidden_size"] = language_hidden.into();
        }
        config
    }
}
