//! The models that the stand-in serves, and their configs.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Model {
    pub layers: u64,
    pub hidden: u64,
    pub heads: u64,
    pub kv_heads: u64,
    pub mlp: u64,
    pub experts: u64,
    pub vocabulary: u64,
    pub context: u64,
    pub weight_bits: u64,
    /// The vision encoder's peak for the largest image; zero for a text model.
    pub media_gib: f64,
    /// Whether the profiled video grows with the context, as in Qwen2.5-VL.
    pub has_long_video: bool,
    /// One sequence's Mamba state; zero for a plain transformer.
    pub state_gib: f64,
    pub is_pooling: bool,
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
            mlp,
            experts,
            vocabulary,
            context,
            weight_bits: 16,
            media_gib: 0.0,
            has_long_video: false,
            state_gib: 0.0,
            is_pooling: false,
        }
    }

    pub fn config(&self) -> Value {
        let family = match (self.state_gib > 0.0, self.experts) {
            (true, _) => "nemotron_h",
            (_, 0) if self.has_long_video => "qwen2_5_vl",
            (_, 0) => "llama",
            _ => "mixtral",
        };
        let mut config = json!({
            "architectures": [self.class()], "model_type": family, "num_hidden_layers": self.layers,
            "hidden_size": self.hidden, "num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads,
            "intermediate_size": self.mlp, "num_local_experts": self.experts, "vocab_size": self.vocabulary,
            "max_position_embeddings": self.context, "tie_word_embeddings": false,
        });
        match self.weight_bits {
            4 => config["quantization_config"] = json!({ "quant_method": "awq", "bits": 4, "group_size": 128 }),
            8 => config["quantization_config"] = json!({ "quant_method": "fp8" }),
            _ => {}
        }
        if self.media_gib > 0.0 {
            config["vision_config"] = json!({ "depth": 32 });
        }
        config
    }

    pub fn class(&self) -> &'static str {
        match () {
            () if self.is_pooling => "LlamaModel",
            () if self.has_long_video => "Qwen2_5_VLForConditionalGeneration",
            () => "LlamaForCausalLM",
        }
    }
}
