//! Mistral's `params.json`, put into the keys of a `config.json` as vLLM does (`transformers_utils/configs/mistral.py`).

use serde_json::{Map, Value, json};

use super::config::Config;
use crate::vllm::Flags;

/// vLLM's length where neither file states one.
const DEFAULT_LENGTH: f64 = 128_000.0;

const RENAMED: [(&str, &str); 7] = [
    ("dim", "hidden_size"),
    ("n_layers", "num_hidden_layers"),
    ("n_heads", "num_attention_heads"),
    ("n_kv_heads", "num_key_value_heads"),
    ("hidden_dim", "intermediate_size"),
    ("activation", "hidden_act"),
    ("tied_embeddings", "tie_word_embeddings"),
];

const RENAMED_OF_EXPERTS: [(&str, &str); 6] = [
    ("num_experts", "n_routed_experts"),
    ("num_experts_per_tok", "num_experts_per_tok"),
    ("num_shared_experts", "n_shared_experts"),
    ("expert_hidden_dim", "moe_intermediate_size"),
    ("first_k_dense_replace", "first_k_dense_replace"),
    ("route_every_n", "decoder_sparse_step"),
];

/// `beside` is the `config.json` of the same folder, or null. `None` for a kind of model that we do not translate.
/// A key that we do not know is kept, so that it becomes a doubt.
pub fn config_from_params(params: &Value, beside: &Value) -> Option<Value> {
    let mut params = params.as_object()?.clone();
    params.retain(|_, value| !value.is_null());
    let is_other_kind = params.get("model_type").is_some_and(|kind| kind != "transformer")
        || params.contains_key("dsa")
        || params.get("multimodal").is_some_and(|parts| parts.get("whisper_model_args").is_some());
    if is_other_kind || !params.contains_key("dim") {
        return None;
    }
    let mut take = |key| params.remove(key).unwrap_or_default();
    let (experts, yarn, window) = (take("moe"), take("yarn"), take("sliding_window"));
    let quantization = match take("quantization") {
        Value::Null => Some(take("quantization_config")).filter(Value::is_object),
        stated if stated["qformat_weight"] == "fp8_e4m3" => Some(json!({"quant_method": "fp8"})),
        stated => Some(stated),
    };
    let vision = [take("vision_encoder"), take("multimodal")["vision_encoder_args"].clone()];

    for (old, new) in RENAMED {
        if let Some(value) = params.remove(old) {
            params.insert(new.into(), value);
        }
    }
    params.extend(RENAMED_OF_EXPERTS.iter().filter_map(|(old, new)| Some(((*new).into(), experts.get(old)?.clone()))));
    params.extend(windows(&window, &params));
    let length = Config::new(beside.clone(), &Flags::default()).find(&["max_position_embeddings"]);
    params.entry("max_position_embeddings").or_insert(length.unwrap_or(DEFAULT_LENGTH).into());

    let mut text = Value::Object(params);
    if yarn.is_object() {
        text["rope_parameters"] = yarn;
        text["rope_parameters"]["rope_type"] = "yarn".into();
    }
    let (kind, class) = match experts["num_shared_experts"].as_u64() {
        Some(1..) => ("deepseek_v3", "MistralLarge3ForCausalLM"),
        _ if experts.is_object() => ("mixtral", "MixtralForCausalLM"),
        _ => ("mistral", "MistralForCausalLM"),
    };
    text["model_type"] = kind.into();
    text["architectures"] = json!([class]);

    let mut config = match vision.into_iter().find(Value::is_object) {
        None => text,
        Some(mut vision) => {
            vision["model_type"] = "pixtral".into();
            json!({
                "model_type": "pixtral", "architectures": ["PixtralForConditionalGeneration"],
                "text_config": text, "vision_config": vision,
            })
        }
    };
    config["quantization_config"] = quantization.unwrap_or_else(|| beside["quantization_config"].clone());
    Some(config)
}

/// A list gives the windows of some layers, with null for a full one, and repeats.
fn windows(stated: &Value, params: &Map<String, Value>) -> Map<String, Value> {
    let Some(pattern) = stated.as_array() else { return Map::from_iter([("sliding_window".into(), stated.clone())]) };
    let layers = params.get("num_hidden_layers").and_then(Value::as_u64).unwrap_or(0).min(1024);
    let kind = |window: &Value| if window.is_null() { "full_attention" } else { "sliding_attention" };
    let kinds: Value = pattern.iter().cycle().take(layers as usize).map(kind).collect();
    let window = pattern.iter().find(|window| !window.is_null()).cloned().unwrap_or_default();
    Map::from_iter([("layer_types".into(), kinds), ("sliding_window".into(), window)])
}
