//! The steps for media, embeddings, experts, adapters, drafts and the cache's margin and layout, each as the only one in its ladder.

#![expect(clippy::float_cmp, reason = "counts of tokens are exact")]

use serde_json::json;

use super::card::{Card, NEW};
use super::{LLAMA, LONG, LONG_VIDEO, Rescue, SHORT, number};
use crate::value_of;

impl Rescue {
    /// The encoder's peak fell by a GiB or more, and no weight left the card.
    #[track_caller]
    fn assert_encoder_shrank(&self) {
        assert!(self.after("activations_gib") < self.wanted_beside_weights() - 1.0);
        assert!((self.after("weights_gib") - self.before("weights_gib")).abs() < 0.05);
    }

    /// One request of the length as typed fits now, in less cache than it needed before.
    #[track_caller]
    fn assert_context_is_kept_in_less_cache(&self) {
        let context = self.before("max_seq_len");
        assert!(number(&self.ready["context"]) == context && self.after("kv_tokens") >= context, "{}", self.start);
        assert!(self.after("kv_available_gib") < self.before("kv_needed_gib"));
    }
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn cap_context_cures_the_video_of_qwen2_5_vl() {
    let rescue = Card::new(NEW, "--gib 9", "qwen2.5-vl-7b", 2).rescue(LONG_VIDEO, "activations", "cap_context");
    rescue.assert_encoder_shrank();
    assert!((16_384.0..128_000.0).contains(&value_of(&rescue.args, "--max-model-len")), "{}", rescue.args);
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn no_video_cures_qwen2_5_vl_and_keeps_the_context() {
    let rescue = Card::new(NEW, "--gib 9", "qwen2.5-vl-7b", 2).rescue(LONG_VIDEO, "activations", "no_video");
    rescue.assert_encoder_shrank();
    assert_eq!(rescue.ready["context"], 128_000);
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn fewer_pixels_leaves_qwen3_vl_room_for_a_cache() {
    let rescue = Card::new(NEW, "--gib 7.5", "qwen3-vl-8b", 4).rescue(SHORT, "kv_capacity", "fewer_pixels");
    assert!(rescue.ready["context"] == 4096 && rescue.after("kv_tokens") >= 4096.0);
    assert!((rescue.after("weights_gib") - rescue.before("weights_gib")).abs() < 0.05);
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn smaller_batches_cure_the_images_of_gemma_3() {
    let flags = format!("{SHORT} --max-num-batched-tokens 16384");
    let rescue = Card::new(NEW, "--gib 10", "gemma-3-12b", 6).rescue(&flags, "activations", "smaller_batches");
    rescue.assert_encoder_shrank();
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn take_margin_cures_a_small_cache_and_bears_load() {
    const CONTEXT: usize = 36_864;
    let card = Card::new(NEW, "--gib 8", LLAMA, 8);
    card.rig.write("ladder.yaml", "steps: [take_margin]");
    let running = card.serve(&format!("--max-model-len {CONTEXT} --enforce-eager --ladder-config ladder.yaml"));
    let complete = |prompts: Vec<Vec<usize>>| {
        let tokens = prompts.iter().map(|prompt| prompt.len() + 4).sum::<usize>();
        let request = json!({ "prompt": prompts, "max_tokens": 4, "ignore_eos": true });
        let (status, answer) = card.rig.post("/v1/completions", &request.to_string()).unwrap();
        let is_whole = status == 200 && answer.contains(&format!(r#""total_tokens":{tokens}"#));
        assert!(is_whole, "{answer}\n{}{}", card.rig.read("stdout"), card.rig.told());
    };
    // Each prompt repeats a token of its own, so that none is served from another's cache.
    complete(vec![vec![1; CONTEXT - 4]]);
    complete((2..10).map(|token| vec![token; CONTEXT / 4]).collect());
    complete((10..266).map(|token| vec![token; 8]).collect());
    let free_gib = number(&card.by_nvml(0)["free_gib"]);
    assert_eq!(running.stop(), 0);

    println!("{}{free_gib:.2} GiB were free after the load.", card.rig.told());
    assert_eq!(card.rig.steps(), ["take_margin"]);
    let failures = card.rig.events("failed");
    assert!(failures.len() == 1 && failures[0]["cause"] == "kv_capacity", "{failures:?}");
    assert!(free_gib < 1.0, "vLLM's own margin is still free");
}

/// `take_margin` relies on this for a model whose cache we cannot size.
#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn auto_fits_the_context_to_a_fixed_cache() {
    let card = Card::new(NEW, "--gib 8", LLAMA, 8);
    let running = card.serve("--max-model-len auto --kv-cache-memory-bytes 256M --enforce-eager");
    let context = number(&card.rig.events("ready")[0]["context"]);
    assert_eq!(running.stop(), 0);
    // A token takes 32 KiB in eight layers.
    assert!((7000.0..=8192.0).contains(&context), "{context}");
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn offload_experts_cures_weights_that_exceed_the_card() {
    // Six layers weigh 8.13 GiB.
    let rescue = Card::new(NEW, "--gib 8", "qwen3-30b-a3b", 6).rescue(SHORT, "weights", "offload_experts");
    assert!(rescue.args.contains("--cpu-offload-params experts") && rescue.after("weights_gib") < 7.0);
    assert!((rescue.after("weights_gib") + rescue.after("offloaded_gib") - 8.13).abs() < 0.2);
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn offload_embeddings_cures_a_small_cache_and_keeps_the_graphs() {
    // Two layers weigh 2.77 GiB, of which the input embeddings are 0.98. A request takes 1 GiB.
    let rescue =
        Card::new(NEW, "--gib 5.6", LLAMA, 2).rescue("--max-model-len 131072", "kv_capacity", "offload_embeddings");
    assert!((rescue.before("weights_gib") - rescue.after("weights_gib") - 0.98).abs() < 0.02, "{}", rescue.start);
    assert!(rescue.ready["context"] == 131_072 && rescue.after("graphs_gib") > 0.0, "{}", rescue.start);
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn int8_cache_cures_a_small_cache_and_keeps_the_context() {
    let rescue = Card::new(NEW, "--gib 11", LLAMA, 8).rescue(LONG, "kv_capacity", "int8_cache");
    rescue.assert_context_is_kept_in_less_cache();
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn narrow_states_cure_a_small_cache_of_a_hybrid() {
    // With so short a context the states take most of a request's cache.
    let flags = "--max-model-len 1024 --enforce-eager --language-model-only --kv-cache-memory-bytes 22000000";
    let rescue = Card::new(NEW, "", "qwen3.5-9b", 4).rescue(flags, "kv_capacity", "narrow_states");
    assert!(rescue.ready["context"] == 1024 && rescue.after("kv_tokens") >= 1024.0, "{}", rescue.start);
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn fewer_loras_cure_slots_that_exceed_the_card() {
    let flags = format!("{SHORT} --enable-lora --max-loras 48 --max-lora-rank 256");
    let rescue = Card::new(NEW, "--gib 6", LLAMA, 2).rescue(&flags, "weights", "fewer_loras");
    // Two layers weigh 2.77 GiB, and a slot of this rank 0.08.
    let slots = value_of(&rescue.args, "--max-loras");
    assert!((rescue.after("weights_gib") - 2.77 - slots * 0.08).abs() < 0.3, "{slots} slots: {}", rescue.start);
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn smaller_draft_drops_a_draft_that_exceeds_the_card() {
    // The draft is the model under another name, and weighs 5.2 GiB too.
    let draft = json!({ "method": "draft_model", "model": "./model", "num_speculative_tokens": 4 });
    let flags = format!("{SHORT} --speculative-config {draft}");
    let rescue = Card::new(NEW, "--gib 9", LLAMA, 8).rescue(&flags, "weights", "smaller_draft");
    assert!(rescue.args.contains("--speculative-config None") && rescue.after("weights_gib") < 5.4, "{}", rescue.args);
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn context_parallel_divides_a_cache_that_two_cards_both_hold() {
    // With one KV head, both cards hold the whole 128 MiB of a request.
    let heads = json!({ "num_key_value_heads": 1 });
    let flags = format!("{LONG} --tensor-parallel-size 2 --hf-overrides {heads} --kv-cache-memory-bytes 100000000");
    let rescue = Card::new(NEW, "--count 2", LLAMA, 2).rescue(&flags, "kv_capacity", "context_parallel");
    rescue.assert_context_is_kept_in_less_cache();
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn fit_media_item_cures_a_batch_that_is_smaller_than_an_image() {
    let flags = format!("{SHORT} --disable-chunked-mm-input");
    let rescue = Card::new(NEW, "", "qwen3-vl-8b", 4).rescue(&flags, "flag_rejected", "fit_media_item");
    assert_eq!(value_of(&rescue.args, "--max-num-batched-tokens"), rescue.before("media_item_tokens"));
}
