//! Reads figures from a `config.json`, filling in what `transformers` would for a key that is left out.

use serde_json::{Value, json};

use crate::json::merge;
use crate::vllm::Flags;

/// Families that were checked against vLLM's code or real starts. Others are read by the same keys, but may hide
/// something that we do not know, so their lowest figures are far lower.
const CHECKED_FAMILIES: &str = "deepseek_v2 deepseek_v3 deepseek_v32 gemma gemma2 gemma3 gemma4 glm4_moe glm_moe_dsa \
    gpt2 gpt_oss granite kimi_k2 llama llama4 minimax_m2 ministral mistral mixtral nemotron_h olmo2 phi phi3 qwen2 \
    qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe smollm3";

/// The checked families that vLLM runs on its Transformers backend (`model_executor/models/registry.py`).
const ON_TRANSFORMERS_BACKEND: [&str; 8] = ["gemma", "llama", "olmo2", "phi", "phi3", "qwen2", "qwen2_moe", "smollm3"];

pub struct Config {
    pub whole: Value,
    /// The language model's part.
    pub text: Value,
    /// The language model's type, without the `_text` that it has inside a multimodal model.
    pub family: String,
}

impl Config {
    pub fn new(mut whole: Value, flags: &Flags) -> Self {
        if !whole.is_object() {
            whole = json!({});
        }
        merge(&mut whole, Value::Object(flags.json("hf-overrides")));
        if flags.has("rope-scaling") {
            whole["rope_scaling"] = Value::Object(flags.json("rope-scaling"));
        }
        let parts = [&whole["text_config"], &whole["llm_config"], &whole["language_config"]];
        let stated = parts.into_iter().find(|part| part.is_object()).unwrap_or(&whole);
        let kind = stated["model_type"].as_str().or(whole["model_type"].as_str()).unwrap_or_default();
        let family = kind.trim_end_matches("_text").to_owned();
        let mut text = defaults(&family, stated != &whole);
        merge(&mut text, stated.clone());
        Self { whole, text, family }
    }

    pub fn is_checked(&self) -> bool {
        CHECKED_FAMILIES.split(' ').any(|family| family == self.family)
    }

    pub fn is_surely_native(&self) -> bool {
        self.is_checked() && !ON_TRANSFORMERS_BACKEND.contains(&self.family.as_str())
    }

    fn class(&self) -> &str {
        self.whole["architectures"][0].as_str().unwrap_or_default()
    }

    pub fn has_generative_class(&self) -> bool {
        ["ForCausalLM", "ForConditionalGeneration", "LMHeadModel"].iter().any(|end| self.class().ends_with(end))
    }

    pub fn has_pooling_class(&self) -> bool {
        !self.has_generative_class()
            && ["Model", "Classification", "Embedding"].iter().any(|end| self.class().ends_with(end))
    }

    /// The first of the keys that holds a positive number.
    pub fn find(&self, keys: &[&str]) -> Option<f64> {
        number(&self.text, keys)
    }

    /// Zero where none of the keys is there.
    pub fn get(&self, keys: &[&str]) -> f64 {
        self.find(keys).unwrap_or(0.0)
    }

    pub fn need(&self, keys: &[&str]) -> Result<f64, String> {
        self.find(keys).ok_or_else(|| format!("its config has no usable `{}`", keys[0]))
    }

    pub fn is_on(&self, key: &str) -> bool {
        self.text[key] == true
    }

    pub fn hidden(&self) -> Result<f64, String> {
        self.need(&["hidden_size", "n_embd", "d_model"])
    }

    pub fn heads(&self) -> Result<f64, String> {
        self.need(&["num_attention_heads", "n_head", "n_heads"])
    }

    pub fn vocabulary(&self) -> Result<f64, String> {
        self.need(&["vocab_size", "padded_vocab_size"])
    }

    pub fn layers(&self) -> Result<usize, String> {
        let listed = self.text["layers_block_type"].as_array().map(|kinds| kinds.len() as f64);
        let count = self.need(&["num_hidden_layers", "n_layer", "num_layers"]).or_else(|why| listed.ok_or(why))?;
        if (1.0..=1024.0).contains(&count) { Ok(count as usize) } else { Err(format!("it claims {count} layers")) }
    }

    pub fn stated_tie(&self) -> Option<bool> {
        [&self.text, &self.whole].iter().find_map(|part| part["tie_word_embeddings"].as_bool())
    }

    pub fn has_tied_embeddings(&self) -> bool {
        self.stated_tie()
            .unwrap_or(self.family.starts_with("gemma") || self.family.starts_with("cohere") || self.family == "gpt2")
    }

    /// Whether every token sees the whole text, so that nothing is cached.
    pub fn is_bidirectional(&self) -> bool {
        self.text["is_causal"] == false
            || self.is_on("use_bidirectional_attention")
            || self.class().contains("Bidirectional")
            || self.family.contains("bert")
    }
}

/// Counts are floats, so that no config can overflow the arithmetic.
pub fn number(part: &Value, keys: &[&str]) -> Option<f64> {
    keys.iter().find_map(|key| part[key].as_f64().filter(|value| *value > 0.0 && *value < 1e10))
}

/// A config that is nested in another is saved without the keys that have their class's default value.
fn defaults(family: &str, is_nested: bool) -> Value {
    match family {
        "llama" if is_nested => json!({
            "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32,
            "vocab_size": 32000, "max_position_embeddings": 2048,
        }),
        "mistral" if is_nested => json!({
            "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
            "num_key_value_heads": 8, "vocab_size": 32000, "max_position_embeddings": 131_072,
        }),
        "gemma3" => json!({
            "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
            "num_key_value_heads": 4, "head_dim": 256, "vocab_size": 262_208, "max_position_embeddings": 131_072,
            "sliding_window": 4096, "sliding_window_pattern": 6,
        }),
        "gemma2" | "gpt_oss" => json!({"sliding_window_pattern": 2}),
        "cohere2" | "exaone4" | "olmo3" => json!({"sliding_window_pattern": 4}),
        "qwen3_next" | "qwen3_5" | "qwen3_5_moe" => json!({"full_attention_interval": 4, "attn_output_gate": true}),
        "nemotron_h" => json!({"mamba_ssm_cache_dtype": "float32"}),
        "llama4" => json!({"attention_chunk_size": 8192, "no_rope_layer_interval": 4, "n_shared_experts": 1}),
        _ => json!({}),
    }
}
