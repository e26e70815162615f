use serde_json::{Value, json};

use super::*;
use crate::testing::{llama_8b, llama_70b, words};
use crate::text::GIB;

fn sized(config: Value, line: &str) -> Checkpoint {
    Checkpoint::new(config, None, false, &Flags::parse(&words(line)))
}

fn with(mut config: Value, more: Value) -> Value {
    crate::json::merge(&mut config, more);
    config
}

#[track_caller]
fn assert_near(actual: f64, expected: f64, tolerance: f64) {
    assert!((actual / expected - 1.0).abs() <= tolerance, "{actual} is not within {tolerance} of {expected}");
}

fn gigabytes(config: Value) -> f64 {
    sized(config, "m").weights.unwrap().gib * GIB / 1e9
}

#[test]
fn llama_8b_matches_its_published_figures() {
    assert_near(gigabytes(llama_8b()), 16.06, 0.002);
    assert_near(16.0 * sized(llama_8b(), "m").cache.unwrap().gib(8192.0, 0.0, 1.0, false), 16.0, 0.0);
}

#[test]
fn llama_70b_matches_its_published_figures() {
    let model = sized(llama_70b(), "m");
    assert_near(model.weights.unwrap().gib, 131.4, 0.002);
    let cache = model.cache.unwrap();
    assert_near(cache.gib(131_072.0, 0.0, 1.0, false), 40.0, 0.0);
    assert_near(cache.gib(131_072.0, 0.0, 1.0, true), 20.0, 0.0);
    let fp8 = sized(with(llama_70b(), json!({"quantization_config": {"quant_method": "fp8"}})), "m");
    assert_near(fp8.weights.unwrap().gib, 67.7, 0.002);
    assert_near(15.3 / fp8.cache.unwrap().gib(1.0, 0.0, 1.0, true), 100_000.0, 0.01);
}

#[test]
fn four_bit_weights_count_their_scales() {
    // 6.98e9 linear weights, and 1.05e9 embeddings at 16 bits.
    for (quantization, bytes_each) in [
        (json!({"quant_method": "awq", "bits": 4, "group_size": 128}), 0.5 + 2.5 / 128.0),
        (json!({"quant_method": "gptq", "bits": 4, "group_size": -1}), 0.5),
        (json!({"quant_method": "modelopt", "quant_algo": "NVFP4"}), 0.5625),
        (
            json!({"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": {"num_bits": 4, "type": "float", "group_size": 16}}}}),
            0.5625,
        ),
    ] {
        assert_near(
            gigabytes(with(llama_8b(), json!({"quantization_config": quantization}))),
            6.979 * bytes_each + 2.101,
            0.001,
        );
    }
}

#[test]
fn mixtures_of_experts_match_their_parameter_counts() {
    let mixtral = with(llama_8b(), json!({"model_type": "mixtral", "vocab_size": 32000, "num_local_experts": 8}));
    assert_near(gigabytes(mixtral) / 2.0, 46.7, 0.005);
    let deepseek = json!({
        "model_type": "deepseek_v3", "num_hidden_layers": 61, "hidden_size": 7168, "num_attention_heads": 128,
        "intermediate_size": 18432, "moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1,
        "first_k_dense_replace": 3, "vocab_size": 129_280, "kv_lora_rank": 512, "q_lora_rank": 1536,
        "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128,
    });
    assert_near(gigabytes(deepseek.clone()) / 2.0, 671.0, 0.005);
    // Latent attention is not divided by tensor parallelism.
    assert_near(sized(deepseek, "m").cache.unwrap().gib(1.0, 0.0, 8.0, false) * GIB, 61.0 * 576.0 * 2.0, 0.0);
}

#[test]
fn parallelism_and_windows_shrink_the_cache() {
    let gib = |config, line, tensor_parallel| {
        sized(config, line).cache.unwrap().gib(131_072.0, 2048.0, tensor_parallel, false)
    };
    assert_near(gib(llama_70b(), "m -pp 2", 4.0), 5.0, 0.0);
    assert_near(gib(llama_70b(), "m", 16.0), 5.0, 0.0);
    let windowed = with(llama_8b(), json!({"model_type": "gemma2", "sliding_window": 2048}));
    assert_near(gib(windowed, "m", 1.0), 8.0 + 0.25, 0.0);
}

#[test]
fn what_cannot_be_sized_is_unknown() {
    for config in [
        with(llama_8b(), json!({"model_type": "nemotron_h"})),
        with(llama_8b(), json!({"layer_types": ["linear_attention"]})),
        with(llama_8b(), json!({"hidden_size": 1e300})),
        json!([]),
    ] {
        let model = sized(config, "m");
        assert_eq!((model.weights, model.cache), (None, None));
    }
    assert_eq!(sized(llama_8b(), "m --quantization fp8").weights, None);
}

#[test]
fn overrides_and_rope_scaling_set_the_context() {
    let context = |line| sized(llama_8b(), line).architecture.context;
    assert_eq!(context("m --hf-overrides.max_position_embeddings 999"), Some(999));
    let yarn = r#"m --hf-overrides '{"rope_scaling":{"rope_type":"yarn","factor":4,"original_max_position_embeddings":1000}}'"#;
    assert_eq!(context(yarn), Some(4000));
}

#[test]
fn headers_count_what_is_loaded_at_its_loaded_width() {
    let header = json!({
        "__metadata__": {"format": "pt"},
        "model.layers.0.w": {"dtype": "F32", "shape": [100], "data_offsets": [0, 400]},
        "model.layers.0.q": {"dtype": "I32", "shape": [10], "data_offsets": [400, 440]},
        "model.layers.1.w": {"dtype": "BF16", "shape": [500], "data_offsets": [440, 1440]},
    });
    let mut tally = tensors::Tally::default();
    tally.add_header(header.to_string().as_bytes(), Some(1)).unwrap();
    assert_eq!(tally.total(), tensors::Stored { float_values: 100.0, other_bytes: 40.0, ..Default::default() });
}
