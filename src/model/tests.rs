use serde_json::{Value, json};

use super::*;
use crate::testing::{llama_8b, llama_70b, words};

const PAGING: Paging = Paging {
    split: Split { tensor: 1, pipeline: 1, data: 1, decode_context: 1 },
    cache_type: CacheType::Auto,
    block_tokens: 16,
    in_flight_tokens: 2048,
    draft_tokens: 0,
    state_bytes: None,
    prefix_states: 0,
    frees_windows: true,
};

fn of_files(files: &Files, line: &str) -> Model {
    Model::new(files, &Flags::parse(&words(line)), None)
}

fn model(config: Value, line: &str) -> Model {
    of_files(&Files { config, ..Files::default() }, line)
}

fn with(mut config: Value, more: Value) -> Value {
    crate::json::merge(&mut config, more);
    config
}

fn tensor_parallel(tensor: u64) -> Split {
    Split { tensor, ..Split::default() }
}

fn weights(config: Value) -> f64 {
    model(config, "").weights(&Load::default()).unwrap().likely
}

fn request(config: Value, tokens: u64, paging: Paging) -> f64 {
    model(config, "").request(tokens, &paging).unwrap().likely
}

fn stored(config: &Value, tensors: &[(&str, &str, f64)]) -> Files {
    let entry = |(name, dtype, gib): &(&str, &str, f64)| {
        ((*name).to_owned(), json!({"dtype": dtype, "data_offsets": [0, (gib * GIB) as u64]}))
    };
    let mut tally = Tensors::new(config);
    tally.add_header(Value::Object(tensors.iter().map(entry).collect()).to_string().as_bytes()).unwrap();
    Files { config: config.clone(), stored: Some(Stored::Tensors(tally)), ..Files::default() }
}

#[track_caller]
fn assert_near(actual: f64, expected: f64, tolerance: f64) {
    assert!((actual / expected - 1.0).abs() <= tolerance, "{actual} is not within {tolerance} of {expected}");
}

fn qwen2_7b() -> Value {
    json!({
        "model_type": "qwen2", "num_hidden_layers": 28, "hidden_size": 3584, "num_attention_heads": 28,
        "num_key_value_heads": 4, "intermediate_size": 18944, "vocab_size": 152_064, "max_position_embeddings": 32768,
    })
}

fn gemma4(text: Value, layers: usize) -> Value {
    let kinds: Vec<_> = (1..=layers).map(|n| if n % 6 == 0 { "full_attention" } else { "sliding_attention" }).collect();
    let common = json!({
        "model_type": "gemma4_text", "num_hidden_layers": layers, "layer_types": kinds, "head_dim": 256,
        "global_head_dim": 512, "vocab_size": 262_144, "max_position_embeddings": 262_144,
    });
    json!({"text_config": with(common, text)})
}

fn deepseek_v2_lite() -> Value {
    json!({
        "model_type": "deepseek_v2", "num_hidden_layers": 27, "hidden_size": 2048, "num_attention_heads": 16,
        "intermediate_size": 10944, "moe_intermediate_size": 1408, "n_routed_experts": 64, "n_shared_experts": 2,
        "first_k_dense_replace": 1, "vocab_size": 102_400, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128, "v_head_dim": 128,
    })
}

// Unless a test says otherwise, its expected figures are those that vLLM logged in the real starts.

#[test]
fn dense_weights_follow_the_split_and_quantizing_on_load() {
    let llama = model(llama_8b(), "");
    let gib = |load| llama.weights(&load).unwrap().likely;
    assert_near(gib(Load::default()), 14.99, 0.001);
    assert_near(gib(Load { split: tensor_parallel(2), ..Load::default() }), 7.51, 0.001);
    assert_near(gib(Load { split: Split { pipeline: 4, ..Split::default() }, ..Load::default() }), 4.26, 0.001);
    assert_near(gib(Load { quantized_bytes: bytes_on_load("fp8"), ..Load::default() }), 8.49, 0.001);
    assert_near(model(llama_8b(), "--dtype float32").weights(&Load::default()).unwrap().likely, 29.98, 0.001);
}

#[test]
fn quantized_weights_count_their_scales() {
    let quantized = |config, stated| weights(with(config, json!({"quantization_config": stated})));
    assert_near(quantized(qwen2_7b(), json!({"quant_method": "gptq", "bits": 8, "group_size": 128})), 8.31, 0.01);
    let fp8 = json!({"config_groups": {"all": {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float"}}}});
    assert_near(quantized(qwen2_7b(), fp8.clone()), 8.14, 0.005);
    assert_near(quantized(llama_70b(), fp8), 2.0 * 33.88, 0.002);
}

#[test]
fn modules_that_a_checkpoint_skips_stay_at_16_bits() {
    let skipping = |list: Value| {
        weights(with(llama_8b(), json!({"quantization_config": {"quant_method": "fp8", "ignore": list}})))
    };
    // Attention has 1.25 Gi weights in all.
    let each_layer: Vec<_> = (0..32).map(|layer| format!("language_model.model.layers.{layer}.self_attn")).collect();
    for list in
        [json!(["re:.*self_attn.*"]), json!(["model.layers.*.self_attn*"]), json!(["self_attn"]), json!(each_layer)]
    {
        assert_near(skipping(list) - skipping(json!([])), 1.25, 1e-9);
    }
    assert_near(skipping(json!(["re:(?!x)", "mlp.gate"])), skipping(json!([])), 0.0);
}

#[test]
fn experts_and_latent_attention_match_their_starts() {
    assert_near(weights(deepseek_v2_lite()), 29.43, 0.01);
    let split = tensor_parallel(8);
    assert_near(request(deepseek_v2_lite(), 8192, Paging { split, ..PAGING }), 43.61 / 183.78, 0.001);
    assert_near(weights(gpt_oss_20b()), 13.64, 0.005);
}

#[test]
fn an_indexer_adds_132_bytes_in_the_layers_that_have_one() {
    let sparse =
        json!({"num_hidden_layers": 2, "index_topk": 2048, "index_head_dim": 128, "indexer_types": ["full", "shared"]});
    let bytes = |cache_type| {
        request(with(deepseek_v2_lite(), sparse.clone()), 64, Paging { cache_type, ..PAGING }) * GIB / 64.0
    };
    assert_near(bytes(CacheType::Auto), 2.0 * 1152.0 + 132.0, 1e-9);
    assert_near(bytes(CacheType::Fp8), 2.0 * 656.0 + 132.0, 1e-9);
}

#[test]
fn heads_are_divided_down_to_one() {
    assert_near(request(llama_70b(), 131_072, Paging { split: tensor_parallel(4), ..PAGING }), 10.0, 0.0);
    assert_near(request(llama_70b(), 131_072, Paging { split: tensor_parallel(16), ..PAGING }), 5.0, 0.0);
    let int8 = Paging { cache_type: CacheType::parse("int8_per_token_head"), ..PAGING };
    assert_near(request(llama_70b(), 131_072, int8), 40.0 * 264.0 / 512.0, 0.0);
}

#[test]
fn gemma_3_has_defaults_and_padding_layers() {
    let text = json!({
        "model_type": "gemma3_text", "num_hidden_layers": 62, "hidden_size": 5376, "intermediate_size": 21504,
        "num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128, "sliding_window": 1024,
    });
    let paging = Paging { in_flight_tokens: 8192, ..PAGING };
    assert_near(request(json!({"text_config": text}), 8192, paging), 19.53 / 4.46, 0.002);
}

#[test]
fn gemma_4_shares_caches_and_has_larger_full_heads() {
    let small = json!({
        "hidden_size": 2560, "intermediate_size": 10240, "num_attention_heads": 8, "num_key_value_heads": 2,
        "sliding_window": 512, "num_kv_shared_layers": 18,
    });
    assert_near(request(gemma4(small, 42), 16_384, PAGING), 16.45 / 47.14, 0.003);
    let large = json!({
        "hidden_size": 5376, "intermediate_size": 21504, "num_attention_heads": 32, "num_key_value_heads": 16,
        "sliding_window": 1024, "attention_k_eq_v": true, "num_global_key_value_heads": 4,
    });
    assert_near(request(gemma4(large.clone(), 60), 8192, PAGING), 22.46 / 7.53, 0.003);
    assert_near(weights(gemma4(large, 60)), 57.91, 0.005);
}

#[test]
fn a_draft_model_adds_its_weights_and_its_cache() {
    let line = r#"big -sc '{"method":"draft_model","model":"small","num_speculative_tokens":4}'"#;
    let draft = Some(Box::new(Files { config: qwen2_7b(), ..Files::default() }));
    let pair = of_files(&Files { config: llama_8b(), draft, ..Files::default() }, line);
    assert_near(pair.weights(&Load { has_draft: true, ..Load::default() }).unwrap().likely, 14.99 + 14.19, 0.001);
    assert_near(pair.weights(&Load::default()).unwrap().likely, 14.99, 0.001);
    assert_near(pair.request(8192, &Paging { draft_tokens: 4, ..PAGING }).unwrap().likely, 1.0 + 0.4375, 0.0);
    assert!(model(llama_8b(), line).weights(&Load::default()).unwrap_err().contains("draft model"));
    assert!(model(llama_8b(), "-sc.method ngram").weights(&Load::default()).is_ok());
}

#[test]
fn lora_slots_take_their_rank_of_every_projection() {
    let lora = Some(Lora { slots: 8, rank: 256, is_fully_sharded: false });
    // One rank of one slot, over the seven projections of 32 layers, takes 5 MiB.
    assert_near(model(llama_8b(), "").weights(&Load { lora, ..Load::default() }).unwrap().likely, 14.99 + 10.0, 0.001);
}

/// The ratios follow from the fused shapes, each rounded up to a power of two. Users have reported the second.
#[test]
fn an_offload_pins_its_rounded_parameters() {
    let pinned = |config| model(config, "").offload(&Load::default(), 0.0, false).unwrap().pinned_per_gib;
    assert_near(pinned(llama_8b()).likely, 1.15, 0.005);
    assert_near(pinned(qwen2_7b()).likely, 1.87, 0.005);
    assert_near(pinned(qwen2_7b()).low, 1.0, 0.0);
    let experts = model(deepseek_v2_lite(), "").offload(&Load::default(), 0.0, true).unwrap();
    assert_near(experts.most_gib * GIB, 26.0 * 64.0 * 3.0 * 2048.0 * 1408.0 * 2.0, 1e-9);
}

#[test]
fn headers_count_what_is_loaded_at_its_loaded_width() {
    let config =
        with(llama_8b(), json!({"vision_config": {}, "tie_word_embeddings": true, "max_position_embeddings": 1}));
    let files = stored(
        &config,
        &[
            ("model.layers.0.w", "F32", 20.0),
            ("model.layers.0.q", "I32", 1.0),
            ("model.layers.32.w", "BF16", 2.0),
            ("lm_head.weight", "BF16", 4.0),
            ("visual.blocks.0.w", "BF16", 0.5),
            ("model.layers.1.engram.embed.weight", "BF16", 95.0),
        ],
    );
    let gib = |line, load| of_files(&files, line).weights(&load).unwrap().likely;
    assert_near(gib("", Load::default()), 11.5, 1e-6);
    assert_near(gib("", Load { media: MediaLimits::NONE_ALLOWED, ..Load::default() }), 11.0, 1e-6);
    assert_near(gib("-sc.method mtp", Load { has_draft: true, ..Load::default() }), 13.5, 1e-6);
    assert_near(gib("--engram-config.cpu_offload false", Load::default()), 106.5, 1e-6);
    assert_near(of_files(&files, "").host_tables_gib, 95.0, 0.0);
}

#[test]
fn a_gguf_file_is_sized_as_stored_or_not_at_all() {
    let files = Files { config: llama_70b(), stored: Some(Stored::Gguf(40.0 * GIB)), ..Files::default() };
    assert_near(of_files(&files, "m.gguf").weights(&Load::default()).unwrap().likely, 40.0, 0.001);
    assert!(model(llama_70b(), "org/m-GGUF:Q4_K_M").weights(&Load::default()).unwrap_err().contains("GGUF"));
}

#[test]
fn a_bidirectional_model_has_no_cache() {
    for sign in [json!({"is_causal": false}), json!({"architectures": ["LlamaBidirectionalModel"]})] {
        let embedder = model(with(llama_8b(), sign), "");
        assert_eq!((embedder.request(8192, &PAGING), embedder.generates_text), (Ok(Amount::ZERO), false));
    }
    assert_eq!(model(llama_8b(), "--runner pooling").request(8192, &PAGING), Ok(Amount::exact(1.0)));
}

#[test]
fn the_length_goes_by_release_and_keeps_default_and_limit_apart() {
    let length = |more, minor| {
        let files = Files { config: with(llama_8b(), more), ..Files::default() };
        let length = Model::new(&files, &Flags::default(), Some(Release(0, minor, 0))).length.unwrap();
        (length.default, length.limit)
    };
    let yarn = json!({
        "max_position_embeddings": 40960,
        "rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768},
    });
    assert_eq!(length(yarn.clone(), 27), (131_072, 131_072));
    assert_eq!(length(yarn, 30), (40_960, 40_960));
    let long = json!({"original_max_position_embeddings": 4096, "rope_scaling": {"rope_type": "longrope"}});
    assert_eq!(length(long, 35), (4096, 131_072));
    assert_eq!(model(llama_8b(), "--hf-overrides.max_position_embeddings 999").length.unwrap().limit, 999);
}

#[test]
fn what_cannot_be_sized_says_why() {
    for (more, why) in [
        (json!({"model_type": "nemotron_h"}), "which of its layers"),
        (json!({"layer_types": ["linear_attention"]}), "size of its Mamba"),
        (json!({"layer_types": ["novel"]}), "`novel`"),
        (json!({"block_configs": []}), "`block_configs`"),
        (json!({"hidden_size": 1e300}), "`hidden_size`"),
    ] {
        let model = model(with(llama_8b(), more), "");
        assert!(model.weights(&Load::default()).unwrap_err().contains(why), "{why}");
        assert!(model.request(1, &PAGING).unwrap_err().contains(why), "{why}");
    }
    assert!(model(json!([]), "").weights(&Load::default()).is_err());
    assert!(model(llama_8b(), "").request(1, &Paging { cache_type: CacheType::Other, ..PAGING }).is_err());
}

#[test]
fn an_unchecked_family_is_estimated_but_its_cache_cuts_nothing() {
    let novel = model(with(llama_8b(), json!({"model_type": "novel"})), "");
    assert_eq!(novel.request(8192, &PAGING), Ok(Amount::new(0.0, 1.0, 1.1)));
    assert!(novel.weights(&Load::default()).unwrap().low < 7.5);
}

#[test]
fn an_ordinary_config_raises_no_doubt() {
    let saved = json!({
        "_name_or_path": "x", "bos_token_id": 1, "rms_norm_eps": 1e-5, "transformers_version": "4.43", "use_cache": true,
        "rope_scaling": {"rope_type": "llama3"}, "attention_dropout": 0.0, "torch_dtype": "bfloat16", "of_a_tool": null,
        "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": false, "sym": true},
    });
    assert_eq!(model(with(llama_8b(), saved), "-q gptq_marlin").doubts(), [""; 0]);
}

#[test]
fn what_is_not_listed_in_a_config_is_a_doubt() {
    let quantized = |more| json!({"quantization_config": with(json!({"quant_method": "fp8"}), more)});
    for (more, line, named) in [
        (json!({"shared_layers": 4}), "", "`shared_layers`"),
        (json!({}), r#"--hf-overrides '{"kv_sharing":2}'"#, "`kv_sharing`"),
        (json!({"compression_config": {"quant_method": "fp8"}}), "", "`compression_config`"),
        (json!({"model_type": "novel"}), "", "`novel`"),
        (quantized(json!({"quant_method": "aqlm"})), "", "`aqlm`"),
        (quantized(json!({"sparsity_config": {"format": "sparse-24-bitmask"}})), "", "`sparsity_config`"),
        (quantized(json!({"dynamic": {"+:.*mlp.*": {"bits": 2}}})), "", "`dynamic`"),
        (quantized(json!({})), "-q fp8_per_block", "`--quantization`"),
    ] {
        let model = model(with(llama_8b(), more), line);
        assert!(model.doubts().len() == 1 && model.doubts()[0].contains(named), "{named}: {:?}", model.doubts());
    }
}

#[test]
fn the_older_name_of_a_quantization_config_is_read() {
    let stated = json!({"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": {"num_bits": 4}}}});
    let [old, new] =
        ["compression_config", "quantization_config"].map(|key| weights(with(llama_8b(), json!({key: stated}))));
    assert!(old < 6.0 && (old - new).abs() < 1e-9, "{old} and {new}");
}

#[test]
fn flags_that_change_the_weights_in_ways_that_we_do_not_follow_leave_them_unsized() {
    for line in ["--quantization-config.linear mxfp4", "--cpu-offload-gb 8 --cpu-offload-params visual"] {
        assert!(model(llama_8b(), line).weights(&Load::default()).is_err(), "{line}");
    }
}

#[test]
fn states_of_a_type_that_we_do_not_know_are_not_sized() {
    let config = testkit::model::Model::hybrid(8).config();
    let sizes = |name| model(config.clone(), &format!("--mamba-ssm-cache-dtype {name}")).sizes_cache();
    assert_eq!(["bfloat16", "int8"].map(sizes), [true, false]);
}

#[test]
fn a_header_may_have_null_for_its_metadata() {
    let mut tensors = Tensors::new(&llama_8b());
    tensors.add_header(br#"{"__metadata__": null, "w": {"dtype": "I8", "data_offsets": [0, 64]}}"#).unwrap();
    assert_near(tensors.language.bytes(2.0), 64.0, 0.0);
}

fn gpt_oss_20b() -> Value {
    json!({
        "model_type": "gpt_oss", "num_hidden_layers": 24, "hidden_size": 2880, "num_attention_heads": 64,
        "num_key_value_heads": 8, "head_dim": 64, "intermediate_size": 2880, "num_local_experts": 32,
        "num_experts_per_tok": 4, "vocab_size": 201_088, "quantization_config": {"quant_method": "mxfp4"},
    })
}

const FP8_ON_LOAD: Load = Load {
    split: PAGING.split,
    quantized_bytes: Some(1.0),
    lora: None,
    has_draft: false,
    media: MediaLimits::NONE_ALLOWED,
};

fn on_release(config: Value, minor: u32) -> Model {
    Model::new(&Files { config, ..Files::default() }, &Flags::default(), Some(Release(0, minor, 0)))
}

#[test]
fn gpt_oss_has_experts_to_offload() {
    let model = model(gpt_oss_20b(), "");
    let widths = model.widths.unwrap();
    assert_eq!([widths.experts, widths.active_experts, widths.expert_width].map(|n| n as u64), [32, 4, 0]);
    // 24 layers of 32 experts, each three matrices padded to 3,072 by 2,944, at 4.25 bits.
    assert_near(model.offload(&Load::default(), 4.0, true).unwrap().most_gib, 10.31, 0.002);
}

#[test]
fn quantizing_on_load_peaks_at_one_layer_or_at_all_of_them() {
    let peak = |minor| on_release(llama_8b(), minor).quantizing_gib(&FP8_ON_LOAD).unwrap();
    let layer_gib = 218_103_808.0 / GIB;
    assert_near(peak(35), 2.0 * layer_gib, 1e-9);
    assert_near(peak(10), 33.0 * layer_gib, 1e-9);
    assert_eq!(model(gpt_oss_20b(), "").quantizing_gib(&FP8_ON_LOAD), Some(0.0));
}

#[test]
fn older_releases_cannot_quantize_every_model_on_ampere() {
    use testkit::model::{Model as Published, Tower};
    let (experts, odd_tower) = (Published::billions(47).config(), Published::vision(Tower::Qwen25).config());
    for (config, minor, capability, works) in [
        (&llama_8b(), 8, (8, 0), true),
        (&experts, 8, (8, 6), false),
        (&experts, 8, (8, 9), true),
        (&experts, 10, (8, 6), true),
        (&odd_tower, 10, (8, 0), false),
        (&odd_tower, 35, (8, 0), true),
    ] {
        let obstacle = on_release(config.clone(), minor).fp8_obstacle(capability, Split::default());
        assert_eq!(obstacle.is_none(), works, "0.{minor} on {capability:?}: {obstacle:?}");
    }
}

#[test]
fn nemotrons_states_were_narrow_in_early_releases() {
    let state = |minor| on_release(testkit::model::Model::hybrid(8).config(), minor).widths.unwrap().state_bytes;
    assert_near(state(35) - state(10), 128.0 * 64.0 * 128.0 * 2.0, 1e-9);
}

#[test]
fn modelopts_mixed_precision_is_sized_module_by_module() {
    let modules = [("self_attn.q_proj", "FP8"), ("block_sparse_moe.experts.0.w2", "W4A16_NVFP4")];
    let layers = (0..32).flat_map(|layer| {
        modules.map(|(name, algorithm)| (format!("model.layers.{layer}.{name}"), json!({"quant_algo": algorithm})))
    });
    let stated = json!({"quant_algo": "MIXED_PRECISION", "quantized_layers": Value::Object(layers.collect())});
    let plain = testkit::model::Model::billions(47).config();
    let saved = weights(plain.clone()) - weights(with(plain, json!({"quantization_config": stated})));
    assert_near(saved * GIB, 32.0 * 4096.0 * (6144.0 + 8.0 * 14_336.0 * (2.0 - 0.5625)), 1e-9);
}

#[test]
fn a_skipped_mlp_does_not_cover_the_experts_beside_it() {
    let text = json!({
        "hidden_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 8, "intermediate_size": 2112,
        "enable_moe_block": true, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704,
    });
    let ignored: Vec<_> = (0..30).map(|layer| format!("model.language_model.layers.{layer}.mlp*")).collect();
    let quantized = |ignore| json!({"quantization_config": {"quant_algo": "NVFP4", "ignore": ignore}});
    let [without, all] = [ignored, vec![]].map(|ignore| weights(with(gemma4(text.clone(), 30), quantized(ignore))));
    assert_near((without - all) * GIB, 30.0 * 3.0 * 2816.0 * 2112.0 * (2.0 - 0.5625), 1e-9);
}

#[test]
fn gptqs_rules_leave_modules_at_16_bits() {
    let gptq = |rules| json!({"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128, "dynamic": rules}});
    let [without, all] = [json!({"-:.*attn.*": {}}), json!({})].map(|rules| weights(with(llama_8b(), gptq(rules))));
    assert_near((without - all) * GIB, 32.0 * 4096.0 * (6144.0 + 4096.0) * (2.0 - 0.5 - 2.5 / 128.0), 1e-9);
}

#[test]
fn mistrals_params_describe_the_same_model_as_its_config() {
    let params = json!({
        "dim": 5120, "n_layers": 40, "head_dim": 128, "hidden_dim": 32768, "n_heads": 32, "n_kv_heads": 8,
        "rope_theta": 1e9, "norm_eps": 1e-5, "vocab_size": 131_072, "moe": null,
        "vision_encoder": {
            "hidden_size": 1024, "image_size": 1540, "patch_size": 14, "intermediate_size": 4096,
            "num_hidden_layers": 24, "spatial_merge_size": 2,
        },
    });
    let config = testkit::model::Model::vision(testkit::model::Tower::Pixtral).config();
    let translated = config_from_params(&params, &config).unwrap();
    assert_near(weights(translated.clone()), weights(config), 1e-9);
    let model = model(translated, "");
    assert_eq!((model.length.unwrap().default, model.doubts()), (131_072, &[][..]));
}

#[test]
fn mistrals_params_bring_their_windows_experts_and_quantization() {
    let params =
        json!({"dim": 4096, "n_layers": 32, "hidden_dim": 14336, "n_heads": 32, "n_kv_heads": 8, "vocab_size": 32000});
    let config = |more| config_from_params(&with(params.clone(), more), &Value::Null);
    let experts = config(json!({"moe": {"num_experts": 8, "num_experts_per_tok": 2}})).unwrap();
    assert_near(weights(experts), 87.0, 0.002);
    let fp8 = config(json!({"quantization": {"qformat_weight": "fp8_e4m3"}})).unwrap();
    assert_near(weights(fp8), 7.02, 0.005);
    let windowed = config(json!({"sliding_window": [null, 4096, 4096, 4096]})).unwrap();
    assert_eq!(model(windowed.clone(), "").length.unwrap().default, 128_000);
    assert_near(request(windowed, 65_536, PAGING), (65_536.0 + 3.0 * 6160.0) / 32_768.0, 1e-9);
    assert_eq!(config(json!({"model_type": "mamba"})), None);
}

#[test]
fn latent_attention_holds_its_indexer_whole_and_a_copy_of_what_it_expands_with() {
    let on_two = |more| {
        let load = Load { split: tensor_parallel(2), ..Load::default() };
        model(with(with(deepseek_v2_lite(), json!({"q_lora_rank": 1536})), more), "").weights(&load).unwrap().likely
            * GIB
    };
    let indexer = json!({"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128});
    assert_near(on_two(indexer) - on_two(json!({})), 27.0 * 2.0 * (1536.0 * 8192.0 + 2048.0 * 128.0), 1e-6);
    let fp8 = |skipped| json!({"quantization_config": {"quant_method": "fp8", "ignored_layers": skipped}});
    // Each GPU has half of it at 8 bits beside the copy at 16, or only at 16.
    assert_near(on_two(fp8(json!([]))) - on_two(fp8(json!(["kv_b_proj"]))), 27.0 * 512.0 * 2048.0, 1e-6);
}

#[test]
fn a_tower_in_data_parallel_mode_is_whole_on_every_gpu() {
    let config = testkit::model::Model::vision(testkit::model::Tower::Qwen25).config();
    let load = Load { split: tensor_parallel(2), ..Load::default() };
    let [sharded, whole] =
        ["", "--mm-encoder-tp-mode data"].map(|line| model(config.clone(), line).weights(&load).unwrap());
    assert_near(whole.likely - sharded.likely, 1.26 / 2.0, 0.01);
}

#[test]
fn turboquant_packs_all_but_four_layers() {
    let paging = Paging { cache_type: CacheType::parse("turboquant_3bit_nc"), ..PAGING };
    let token = model(llama_8b(), "").request(1024, &paging).unwrap().likely * GIB / 1024.0;
    // A head of 128 values takes 50 bytes for its key and 52 for its value, where 16 bits take 512.
    assert_near(token, 8.0 * (28.0 * 102.0 + 4.0 * 512.0), 1e-9);
}
