use proptest::prelude::*;
use serde_json::{Value, json};

use super::profile::encoder_run;
use super::seen::Seen;
use super::*;
use crate::detect::Sign;
use crate::model::{Files, Modality, Model};
use crate::testing::{llama_8b, model_config, seeded, words};
use crate::vllm::{Flags, Regime, Release};

fn rtx_4090() -> Card {
    Card { name: "RTX 4090".into(), total_gib: 23.52, capability: Some((8, 9)), ..Card::default() }
}

fn with<T>(config: Option<Value>, line: &str, minor: u32, card: &Card, read: impl Fn(&Knobs, &Facts) -> T) -> T {
    let (flags, release) = (Flags::parse(&words(line)), Some(Release(0, minor, 0)));
    let model = config.map(|config| Model::new(&Files { config, ..Files::default() }, &flags, release));
    let facts = Facts { release, card: Some(card.clone()), model, ..Facts::default() };
    read(&Knobs::read(&flags, &facts, 4096), &facts)
}

fn ledger(config: Value, line: &str, minor: u32) -> Ledger {
    with(Some(config), line, minor, &rtx_4090(), Ledger::estimate)
}

fn measured(gib: f64) -> Item {
    Item::new(Amount::exact(gib), Source::Measured(1))
}

#[test]
fn defaults_follow_the_card_and_the_release() {
    let defaults = |name: &str, total_gib, minor, line| {
        let card = Card { name: name.into(), total_gib, ..Card::default() };
        with(Some(llama_8b()), line, minor, &card, |knobs, _| {
            (knobs.seqs, knobs.batch, knobs.capture_limit, knobs.share)
        })
    };
    assert_eq!(defaults("L4", 22.0, 11, ""), (256, 2048, 512, 0.9));
    assert_eq!(defaults("H100", 79.2, 27, ""), (1024, 8192, 512, 0.92));
    assert_eq!(defaults("A100", 79.2, 35, "--max-num-seqs 16"), (16, 2048, 32, 1.0));
    assert_eq!(defaults("B200", 178.0, 35, "--enforce-eager --kv-cache-memory-bytes 1G"), (1024, 16_384, 0, 0.92));
    assert_eq!(defaults("H100", 79.2, 6, "--max-model-len 16384"), (256, 16_384, 512, 0.9));
    assert_eq!(defaults("L4", 22.0, 35, r#"-cc '{"cudagraph_capture_sizes":[1,48]}'"#).2, 48);
    assert_eq!(defaults("L4", 22.0, 35, r#"-cc '{"cudagraph_mode":"NONE"}'"#).2, 0);
}

#[test]
fn gpt_oss_captures_up_to_1024_unless_it_is_told_otherwise_in_a_form_that_the_release_obeys() {
    let limit = |minor, line| {
        let config = json!({ "model_type": "gpt_oss" });
        with(Some(config), line, minor, &rtx_4090(), |knobs, _| knobs.capture_limit)
    };
    assert_eq!([limit(19, ""), limit(19, "--max-num-seqs 8"), limit(10, "--cuda-graph-sizes 64")], [1024; 3]);
    assert_eq!(limit(35, "--max-num-batched-tokens 600"), 600);
    assert_eq!(limit(19, "--max-cudagraph-capture-size 64"), 64);
    assert_eq!(limit(10, "--cuda-graph-sizes 1 64"), 64);
    assert_eq!(limit(10, r#"--cuda-graph-sizes 1 256 -cc '{"cudagraph_capture_sizes":[1,64]}'"#), 64);
}

#[test]
fn what_logs_showed_outranks_the_defaults() {
    let facts = Facts {
        release: Some(Release(0, 35, 0)),
        seen: Seen {
            regime: Some(Regime::GraphsEstimated),
            signs: [Sign::Unchunked].into(),
            default_seqs: Some(100),
            default_share: Some(0.8),
            model_context: Some(9000),
            ..Seen::default()
        },
        ..Facts::default()
    };
    let knobs = Knobs::read(&Flags::default(), &facts, 4096);
    assert_eq!((knobs.seqs, knobs.batch, knobs.max_len, knobs.share), (100, 9000, 9000, 0.8));
}

/// The figures are those that vLLM 0.35.0 logged for Llama 3.1 8B on a simulated RTX 3090.
#[test]
fn measured_items_give_the_extensible_caches_two_figures() {
    let card = Card { total_gib: 23.56, ..rtx_4090() };
    let mut ledger = with(Some(llama_8b()), "", 35, &card, Ledger::estimate);
    (ledger[Part::CudaContext], ledger[Part::Weights], ledger[Part::Buffers]) =
        (measured(0.27), measured(14.96), measured(0.18));
    (ledger[Part::Compile], ledger[Part::Graphs], ledger[Part::LateBuffers]) =
        (measured(1.01), measured(0.31), measured(0.07));
    assert!((ledger.cache_figure(CacheFigure::First).likely - 7.41).abs() < 0.01);
    assert!((ledger.cache().likely - 5.75).abs() < 0.02);
    ledger[Part::Warmup] = measured(4.0);
    assert_eq!(ledger.reserve().likely.to_bits(), 3.0_f64.to_bits());
}

#[test]
fn a_neighbour_shrinks_only_the_caches_that_count_it() {
    let lost = |minor| {
        let cache = |others_gib| {
            with(Some(llama_8b()), "", minor, &Card { others_gib, ..rtx_4090() }, Ledger::estimate).cache()
        };
        (cache(0.0).likely - cache(2.0).likely).round() as i32
    };
    assert_eq!([8, 11, 27, 35].map(lost), [2, 0, 0, 2]);
}

#[test]
fn an_fp8_cache_costs_a_workspace_before_hopper() {
    let cost = |capability| {
        let card = Card { capability: Some(capability), ..rtx_4090() };
        let cache = |line| with(Some(llama_8b()), line, 35, &card, Ledger::estimate).cache().likely;
        cache("") - cache("--kv-cache-dtype fp8")
    };
    assert!((cost((8, 9)) - 0.73).abs() < 0.03);
    assert!(cost((9, 0)).abs() < 1e-9);
}

#[test]
fn the_encoder_is_profiled_with_the_largest_item() {
    let run = |name, line| {
        let run = with(Some(model_config(name)), line, 35, &rtx_4090(), encoder_run)?;
        Some((run.modality, run.item_tokens as u64, run.items as u64))
    };
    let video = Some((Modality::Video, 114_688, 1));
    assert_eq!(run("qwen2.5-vl-7b", ""), video);
    assert_eq!(run("qwen2.5-vl-7b", "--max-model-len auto"), video);
    assert_eq!(run("qwen2.5-vl-7b", r#"--limit-mm-per-prompt '{"image":1,"video":1}'"#), video);
    assert_eq!(run("qwen2.5-vl-7b", "--max-model-len 32768"), Some((Modality::Video, 32_768, 1)));
    assert_eq!(run("qwen2.5-vl-7b", "--limit-mm-per-prompt.video 0"), Some((Modality::Image, 16_384, 1)));
    assert_eq!(run("qwen2.5-vl-7b", "--mm-processor-kwargs.max_pixels 802816"), Some((Modality::Video, 7168, 1)));
    assert_eq!(run("qwen2.5-vl-7b", "--language-model-only"), None);
    assert_eq!(run("qwen3-vl-8b", ""), Some((Modality::Image, 16_384, 1)));
    assert_eq!(run("qwen3-vl-8b", "--limit-mm-per-prompt.image 0"), Some((Modality::Video, 12_288, 1)));
    assert_eq!(run("gemma-3-12b", ""), Some((Modality::Image, 256, 8)));
    assert_eq!(run("gemma-3-12b", "--limit-mm-per-prompt.image 1 --max-num-seqs 2"), Some((Modality::Image, 256, 2)));
}

#[test]
fn preloaded_weights_count_once() {
    let card = Card { others_gib: 15.5, ..rtx_4090() };
    let preloaded = with(Some(llama_8b()), "--load-format ipc_cache", 35, &card, Ledger::estimate);
    assert!((ledger(llama_8b(), "", 35).cache().likely - preloaded.cache().likely - 0.5).abs() < 0.05);
}

#[test]
fn an_offload_moves_no_more_than_the_layers() {
    let on_card = |line| (ledger(llama_8b(), line, 35).weights_on_card().likely * 100.0).round() as u64;
    assert_eq!(on_card("--cpu-offload-gb 4"), 1093);
    assert_eq!(on_card("--cpu-offload-gb 40"), 199);
    assert_eq!(on_card("--cpu-offload-gb 4 --quantization fp8"), 849);
    let most = with(Some(llama_8b()), "", 35, &rtx_4090(), offload).unwrap().most_gib;
    assert!((most - 13.0).abs() < 1e-9);
}

/// The figures are those that vLLM 0.35 logged on the simulated card.
#[test]
fn an_offload_is_rounded_up_to_whole_parameters() {
    let moved = |config, asked: f64| ledger(config, &format!("--cpu-offload-gb {asked}"), 35)[Part::Offloaded].gib;
    for (asked, logged) in [(4.0, 4.0), (8.0, 8.17)] {
        assert!((moved(model_config("qwen3-8b"), asked).likely - logged).abs() < 0.01, "{asked}");
    }
    // Llama's parameters move in another order, so the likely figure can be off by one of them.
    for (asked, logged) in [(2.5, 2.52), (3.5, 3.66), (4.0, 4.06), (7.5, 7.5), (8.0, 8.13)] {
        let moved = moved(llama_8b(), asked);
        assert!((moved.low..=moved.high).contains(&logged) && (moved.likely - logged).abs() < 0.12, "{moved:?}");
    }
}

#[test]
fn full_graphs_need_a_state_for_every_sequence() {
    let hybrid = |line| ledger(model_config("qwen3.5-9b"), line, 35);
    // Eight layers to a group, and pages of 576 tokens of 4 KiB.
    assert!((hybrid("--max-model-len 4096").needed_cache().likely - 256.0 * 18.0 / 1024.0).abs() < 1e-9);
    assert_eq!(hybrid("--enforce-eager")[Part::States].gib, Amount::ZERO);
    assert_eq!(hybrid("-cc.cudagraph_mode PIECEWISE")[Part::States].gib, Amount::ZERO);
}

#[test]
fn logs_alone_give_figures_that_follow_the_knobs_and_cut_nothing() {
    let facts = Facts {
        seen: Seen { weights_gib: Some(15.0), signs: [Sign::Multimodal].into(), ..Seen::default() },
        ..Facts::default()
    };
    let ledger = |line| Ledger::estimate(&Knobs::read(&Flags::parse(&words(line)), &facts, 4096), &facts);
    let typed = ledger("");
    assert!(!typed[Part::Card].is_known() && !typed[Part::Request].is_known());
    assert!(typed.peak().low + typed[Part::Request].gib.low == 0.0);
    assert!(ledger("--max-num-seqs 16")[Part::Sampler].gib.likely < typed[Part::Sampler].gib.likely / 8.0);
    assert!(ledger("--max-num-seqs 16")[Part::Graphs].gib.likely < typed[Part::Graphs].gib.likely / 2.0);
    assert!(ledger("--max-num-batched-tokens 512")[Part::Forward].gib.likely < typed[Part::Forward].gib.likely / 3.0);
    assert!(ledger("--max-model-len 16384")[Part::Encoder].gib.likely < typed[Part::Encoder].gib.likely / 6.0);
    assert_eq!(ledger("-tp 2 --cpu-offload-gb 2").weights_on_card(), Amount::exact(5.5));
}

fn amounts(ledger: &Ledger) -> Vec<Amount> {
    let items = ledger.items.values().map(|item| item.gib);
    items.chain([ledger.cache(), ledger.cache_figure(CacheFigure::First)]).collect()
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn every_range_is_in_order_whatever_the_config_and_the_flags(
        name in prop::sample::select(vec!["llama-3.1-8b", "qwen3-30b-a3b", "qwen3.5-9b", "gemma-3-12b", "qwen2.5-vl-7b"]),
        key in prop::sample::select(vec![
            "num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size",
            "sliding_window", "sliding_window_pattern", "full_attention_interval", "linear_conv_kernel_dim",
            "num_experts", "layer_types", "decoder_sparse_step", "num_kv_shared_layers", "quantization_config",
        ]),
        value in prop::sample::select(vec![json!(0), json!(0.5), json!(-1), json!(3), json!(9e9), json!("x"), json!([]), json!({})]),
        flag in prop::sample::select(vec![
            "-tp", "-pp", "-dp", "--max-num-seqs", "--max-num-batched-tokens", "--max-model-len", "--block-size",
            "--cpu-offload-gb", "--enable-lora --max-lora-rank", "--spec-method mtp --spec-tokens",
            "--mm-processor-kwargs.max_pixels", "--max-cudagraph-capture-size", "--decode-context-parallel-size",
        ]),
        count in prop::sample::select(vec![0, 1, 3, 64, u64::MAX]),
        minor in prop::sample::select(vec![6, 11, 20, 35]),
    ) {
        let mut config = model_config(name);
        (if config["text_config"].is_object() { &mut config["text_config"] } else { &mut config })[key] = value;
        for amount in amounts(&ledger(config, &format!("{flag} {count}"), minor)) {
            let rounding = 1e-9 * amount.likely.abs();
            prop_assert!(amount.low <= amount.likely + rounding && amount.likely <= amount.high + rounding, "{amount:?}");
        }
    }
}

#[test]
fn prefills_and_decodes_are_captured_up_to_their_own_limits() {
    let limits = |capability, minor, line| {
        let card = Card { total_gib: 178.0, capability: Some(capability), ..Card::default() };
        with(Some(llama_8b()), line, minor, &card, |knobs, _| (knobs.capture_limit, knobs.decode_capture_limit))
    };
    assert_eq!(
        [limits((10, 0), 36, ""), limits((10, 0), 27, ""), limits((12, 0), 36, "")],
        [(8192, 1024), (512, 512), (512, 512)]
    );
    assert_eq!(limits((10, 3), 36, "--max-cudagraph-capture-size 64"), (64, 64));
    assert_eq!(limits((10, 0), 36, "-cc.max_prefill_cudagraph_capture_tokens 64"), (1024, 1024));
    assert_eq!(limits((9, 0), 36, "-cc.max_decode_cudagraph_capture_requests 16"), (512, 16));
    assert_eq!(limits((10, 0), 36, "-cc.cudagraph_mode FULL_DECODE_ONLY --max-num-seqs 32"), (32, 32));
}

#[test]
fn an_offload_of_the_embeddings_moves_the_whole_table_or_nothing() {
    let moved = |minor, gib| {
        let line = format!("--cpu-offload-params embed_tokens --cpu-offload-gb {gib}");
        (ledger(llama_8b(), &line, minor).likely(Part::Offloaded) * 100.0).round() as u32
    };
    assert_eq!([moved(36, 8.0), moved(36, 1.0), moved(36, 0.9), moved(35, 8.0)], [98, 98, 0, 0]);
}

#[test]
fn a_lora_for_the_towers_brings_the_slots_from_0_36() {
    let has_slots = |minor, line| with(Some(llama_8b()), line, minor, &rtx_4090(), |knobs, _| knobs.lora.is_some());
    assert!(has_slots(36, "--enable-tower-connector-lora") && !has_slots(35, "--enable-tower-connector-lora"));
}
