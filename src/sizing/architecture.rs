//! Reads a model's dimensions from its `config.json`.

use serde_json::Value;

use crate::vllm::Flags;

/// Families whose layers are plain attention and a gated MLP or experts, which is what our formulas describe.
const KNOWN_FAMILIES: &[&str] = &[
    "llama",
    "mistral",
    "mixtral",
    "ministral",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_moe",
    "gemma",
    "gemma2",
    "gemma3_text",
    "phi3",
    "granite",
    "olmo2",
    "smollm3",
    "glm4_moe",
    "gpt_oss",
    "deepseek_v2",
    "deepseek_v3",
    "kimi_k2",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen2_vl_text",
    "qwen2_5_vl_text",
    "qwen3_vl_text",
    "qwen3_vl_moe_text",
    "gpt2",
];

/// Counts are floats, so that no config can overflow the arithmetic.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Architecture {
    pub family: String,
    pub is_known: bool,
    pub is_generative: bool,
    pub is_multimodal: bool,
    pub is_quantized: bool,
    pub has_tied_embeddings: bool,
    pub context: Option<u64>,
    pub layers: f64,
    pub hidden: f64,
    pub heads: u64,
    pub kv_heads: f64,
    pub head_size: f64,
    pub mlp: f64,
    pub vocabulary: f64,
    pub experts: u64,
    pub expert_mlp: f64,
    pub shared_mlp: f64,
    pub dense_layers: f64,
    pub latent: Option<Latent>,
    pub window: Option<f64>,
    pub window_layers: f64,
    /// Bytes per value that is not quantized, once loaded.
    pub value_bytes: f64,
    /// Bytes per weight of the linear layers; `None` for a quantization that we do not know.
    pub linear_bytes: Option<f64>,
    pub quantizes_attention: bool,
    pub has_fp8_cache: bool,
}

/// Multi-head latent attention.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Latent {
    pub kv_rank: f64,
    pub q_rank: f64,
    pub rope: f64,
    pub nope: f64,
    pub value: f64,
}

fn number(config: &Value, keys: &[&str]) -> Option<f64> {
    keys.iter().find_map(|key| config[key].as_f64()).filter(|value| *value > 0.0 && *value < 1e10)
}

impl Architecture {
    pub fn read(config: &Value, flags: &Flags) -> Self {
        let text = if config["text_config"].is_object() { &config["text_config"] } else { config };
        let get = |keys: &[&str]| number(text, keys).unwrap_or(0.0);
        let family = text["model_type"].as_str().unwrap_or_default().to_owned();
        let (layers, hidden) = (get(&["num_hidden_layers", "n_layer"]), get(&["hidden_size", "n_embd"]));
        let heads = get(&["num_attention_heads", "n_head"]);
        let mlp = number(text, &["intermediate_size", "n_inner"]).unwrap_or(if family == "gpt2" {
            4.0 * hidden
        } else {
            0.0
        });
        let expert_mlp = number(text, &["moe_intermediate_size"]).unwrap_or(mlp);
        let quantization =
            [&config["quantization_config"], &text["quantization_config"]].into_iter().find(|q| q.is_object());
        let value_bytes = if matches!(flags.text("dtype"), Some("float32" | "float")) { 4.0 } else { 2.0 };
        let (window, window_layers) = sliding_window(text, &family, layers);
        let class = config["architectures"][0].as_str().unwrap_or_default();
        let ties_by_default = family.starts_with("gemma") || family == "gpt2";
        Self {
            is_known: KNOWN_FAMILIES.contains(&family.as_str())
                && layers * hidden * heads * mlp > 0.0
                && has_only_attention(text),
            is_generative: ["ForCausalLM", "ForConditionalGeneration", "LMHeadModel"]
                .iter()
                .any(|end| class.ends_with(end)),
            is_multimodal: ["vision_config", "audio_config", "visual"].iter().any(|key| config[key].is_object()),
            is_quantized: quantization.is_some(),
            has_tied_embeddings: [text, config]
                .iter()
                .find_map(|part| part["tie_word_embeddings"].as_bool())
                .unwrap_or(ties_by_default),
            context: context(text, &family),
            layers,
            hidden,
            heads: heads as u64,
            kv_heads: number(text, &["num_key_value_heads"]).unwrap_or(heads),
            head_size: number(text, &["head_dim"]).unwrap_or(hidden / heads.max(1.0)),
            mlp,
            vocabulary: get(&["vocab_size"]),
            experts: get(&["n_routed_experts", "num_local_experts", "num_experts"]) as u64,
            expert_mlp,
            shared_mlp: get(&["shared_expert_intermediate_size"]) + get(&["n_shared_experts"]) * expert_mlp,
            dense_layers: get(&["first_k_dense_replace"]).min(layers),
            latent: number(text, &["kv_lora_rank"]).map(|kv_rank| Latent {
                kv_rank,
                q_rank: get(&["q_lora_rank"]),
                rope: get(&["qk_rope_head_dim"]),
                nope: get(&["qk_nope_head_dim"]),
                value: get(&["v_head_dim"]),
            }),
            window,
            window_layers,
            value_bytes,
            linear_bytes: quantization.map_or(Some(value_bytes), linear_bytes),
            quantizes_attention: quantization.is_none_or(|q| q["quant_method"] != "mxfp4"),
            has_fp8_cache: quantization
                .is_some_and(|q| q["kv_cache_scheme"].is_object() || q["kv_cache_quant_algo"].is_string()),
            family,
        }
    }
}

fn has_only_attention(text: &Value) -> bool {
    let is_attention = |kind: &Value| kind == "full_attention" || kind == "sliding_attention";
    text["layer_types"].as_array().is_none_or(|kinds| kinds.iter().all(is_attention))
        && ["num_kv_shared_layers", "index_topk", "hybrid_override_pattern"].iter().all(|key| text[key].is_null())
}

fn sliding_window(text: &Value, family: &str, layers: f64) -> (Option<f64>, f64) {
    let window = number(text, &["sliding_window"]).filter(|_| text["use_sliding_window"] != false);
    let period = number(text, &["sliding_window_pattern"]).or(match family {
        "gemma2" | "gpt_oss" => Some(2.0),
        "gemma3_text" => Some(6.0),
        _ => None,
    });
    let count = match (text["layer_types"].as_array(), period) {
        _ if window.is_none() => 0.0,
        (Some(kinds), _) => kinds.iter().filter(|kind| *kind == "sliding_attention").count() as f64,
        (None, Some(period)) => layers - (layers / period).floor(),
        (None, None) => layers,
    };
    (window, count.clamp(0.0, layers))
}

/// The length that vLLM takes when given none. Some rope scalings stretch it.
fn context(text: &Value, family: &str) -> Option<u64> {
    let keys = ["max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length"];
    let stated = keys.iter().filter_map(|key| number(text, &[key])).reduce(f64::min)?;
    let rope = [&text["rope_parameters"], &text["rope_scaling"]]
        .into_iter()
        .find(|rope| rope.is_object())
        .unwrap_or(&Value::Null);
    let (original, factor) =
        (number(rope, &["original_max_position_embeddings"]), number(rope, &["factor"]).unwrap_or(1.0));
    let length = match rope["rope_type"].as_str().or(rope["type"].as_str()) {
        _ if family.starts_with("gemma3") => stated,
        Some("su" | "longrope") => original.or(number(text, &["original_max_position_embeddings"])).unwrap_or(stated),
        Some("yarn") => original.unwrap_or(stated) * factor,
        None | Some("llama3") => stated,
        Some(_) => stated * factor,
    };
    (1.0..1e8).contains(&length).then_some(length as u64)
}

/// Includes the scales and zero points that come with each group of weights.
fn linear_bytes(quantization: &Value) -> Option<f64> {
    const NVFP4: f64 = 0.5 + 1.0 / 16.0;
    let grouped = |bits: f64, group: Option<f64>| bits / 8.0 + group.map_or(0.0, |group| (2.0 + bits / 8.0) / group);
    let algorithm = quantization["quant_algo"].as_str().unwrap_or_default();
    match quantization["quant_method"].as_str().unwrap_or("modelopt").to_lowercase().as_str() {
        "fp8" | "fbgemm_fp8" => Some(1.0),
        "awq" | "gptq" => {
            Some(grouped(number(quantization, &["bits", "w_bit"])?, number(quantization, &["group_size"])))
        }
        "mxfp4" => Some(0.5 + 1.0 / 32.0),
        method if method.starts_with("modelopt") && algorithm == "FP8" => Some(1.0),
        method if method.starts_with("modelopt") && algorithm == "NVFP4" => Some(NVFP4),
        "compressed-tensors" => {
            let groups = quantization["config_groups"].as_object()?.values().map(|group| &group["weights"]);
            let bytes = groups.filter_map(|weights| match number(weights, &["num_bits"])? {
                bits if bits < 5.0 && weights["type"] == "float" => Some(NVFP4),
                bits => Some(grouped(bits, number(weights, &["group_size"]))),
            });
            bytes.reduce(f64::min)
        }
        _ => None,
    }
}
