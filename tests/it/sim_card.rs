//! The real vLLM's CUDA path, on a simulated card: `scripts/test-sim-card.sh` runs these, and CI those in `core_set`.
//!
//! The models have their real widths and few layers. Each ladder has one step, which shows that this step is the cure.

mod card;
mod cures;
mod further_steps;
mod hangs;
mod sharing;

use serde_json::Value;

use card::{Card, NEW, OLD, Rescue};

const LLAMA: &str = "llama-3.1-8b";
/// With 8 layers the weights take 5.2 GiB, and a request of this length needs 4 GiB of cache.
const LONG: &str = "--max-model-len 131072 --enforce-eager";
/// Qwen2.5-VL sizes the video that it profiles by this length.
const LONG_VIDEO: &str = "--max-model-len 128000 --enforce-eager";
const SHORT: &str = "--max-model-len 4096 --enforce-eager";

#[track_caller]
fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

impl Rescue {
    #[track_caller]
    fn before(&self, figure: &str) -> f64 {
        number(&self.failure["figures"][figure])
    }

    #[track_caller]
    fn after(&self, figure: &str) -> f64 {
        number(&self.start["figures"][figure])
    }

    /// What PyTorch held beside the weights when it ran out, and what it then asked for.
    #[track_caller]
    fn wanted_beside_weights(&self) -> f64 {
        self.before("allocated_gib") + self.before("tried_gib") - self.before("weights_gib")
    }

    /// The context was cut, and not far below what the cache holds.
    #[track_caller]
    fn assert_context_fits_the_cache(&self) {
        let (context, tokens) = (number(&self.ready["context"]), self.after("kv_tokens"));
        assert!(context < self.before("max_seq_len") && (tokens / 2.0..=tokens).contains(&context), "{}", self.ready);
    }
}

mod core_set {
    use super::*;

    #[test]
    #[ignore = "needs a real vLLM: run scripts/test-sim-card.sh"]
    fn a_command_that_works_is_launched_unchanged_and_nvml_shows_its_memory() {
        let card = Card::new(NEW, "--gib 12", LLAMA, 2);
        let idle = card.by_nvml(0);
        assert!((number(&idle["total_gib"]) - 12.0).abs() < 0.01 && idle["free_gib"] == idle["total_gib"], "{idle}");

        let running = card.serve(SHORT);
        let launches = card.rig.events("launch");
        assert!(launches.len() == 1 && card.is_as_typed(&launches[0], SHORT), "{}", card.rig.told());
        let (figures, busy) = (card.diagnosis()["figures"].take(), card.by_nvml(0));
        let logged = number(&figures["weights_gib"]) + number(&figures["kv_available_gib"]);
        // The rest is the CUDA context, kernel code and what PyTorch keeps for activations.
        assert!((0.3..2.0).contains(&(12.0 - number(&busy["free_gib"]) - logged)), "{busy} against {figures}");
        assert_eq!(running.stop(), 0);
        assert_eq!(card.by_nvml(0), idle);
    }

    #[test]
    #[ignore = "needs a real vLLM: run scripts/test-sim-card.sh"]
    fn cap_context_cures_a_small_cache_on_two_cards() {
        let card = Card::new(NEW, "--gib 6.5 --count 2", LLAMA, 8);
        let rescue = card.rescue(&format!("{LONG} --tensor-parallel-size 2"), "kv_capacity", "cap_context");
        rescue.assert_context_fits_the_cache();
        assert!(rescue.free_gib.len() == 2 && rescue.free_gib.iter().all(|free| *free < 3.0), "{:?}", rescue.free_gib);
    }

    #[test]
    #[ignore = "needs a real vLLM: run scripts/test-sim-card.sh"]
    fn fp8_cache_cures_a_small_cache_and_keeps_the_context() {
        let rescue = Card::new(NEW, "--gib 11", LLAMA, 8).rescue(LONG, "kv_capacity", "fp8_cache");
        assert!(rescue.ready["context"] == 131_072 && rescue.after("kv_tokens") >= 131_072.0);
        assert!(rescue.after("kv_available_gib") < rescue.before("kv_needed_gib"));
    }

    #[test]
    #[ignore = "needs a real vLLM: run scripts/test-sim-card.sh"]
    fn fewer_seqs_cures_the_sampler_in_profiling() {
        let flags = format!("{SHORT} --max-num-seqs 4096 --max-num-batched-tokens 4096");
        let rescue = Card::new(NEW, "--gib 8", LLAMA, 2).rescue(&flags, "activations", "fewer_seqs");
        assert!(rescue.after("activations_gib") < rescue.wanted_beside_weights() - 1.0);
    }

    #[test]
    #[ignore = "needs a real vLLM: run scripts/test-sim-card.sh"]
    fn eager_cures_graph_capture() {
        // Two layers launch few kernels, so each is made large enough for the graphs to fill the card.
        let card = Card::new(NEW, "--gib 6.5 --graph-node-kib 2048", LLAMA, 2);
        let rescue = card.rescue("--max-model-len 4096", "graph_capture", "eager");
        assert!(rescue.free_gib[0] + rescue.after("kv_available_gib") > 2.0);
    }

    #[test]
    #[ignore = "needs a real vLLM: run scripts/test-sim-card.sh"]
    fn cpu_offload_cures_weights_that_exceed_the_card() {
        // Sixteen layers weigh 8.46 GiB.
        let rescue = Card::new(NEW, "--gib 8", LLAMA, 16).rescue(SHORT, "weights", "cpu_offload");
        assert!(rescue.after("weights_gib") < 7.0);
        assert!((rescue.after("weights_gib") + rescue.after("offloaded_gib") - 8.46).abs() < 0.2);
    }

    #[test]
    #[ignore = "needs a real vLLM: run scripts/test-sim-card.sh"]
    fn lower_share_cures_a_neighbour_on_the_old_release() {
        let card = Card::new(OLD, "--gib 8", LLAMA, 2);
        let watcher = card.another_rig();
        let neighbour = card.hold(&watcher, 2);
        assert!(card.by_nvml(0)["holders"].to_string().contains(&neighbour.child.id().to_string()));
        let rescue = card.rescue(SHORT, "gpu_busy", "lower_share");
        assert!(rescue.after("kv_available_gib") > 0.5);
    }
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn cap_context_cures_a_small_cache() {
    Card::new(NEW, "--gib 11", LLAMA, 8).rescue(LONG, "kv_capacity", "cap_context").assert_context_fits_the_cache();
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn cap_context_cures_a_small_cache_on_the_old_release() {
    Card::new(OLD, "--gib 10", LLAMA, 8).rescue(LONG, "kv_capacity", "cap_context").assert_context_fits_the_cache();
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn lower_share_cures_graph_capture_on_the_old_release() {
    let card = Card::new(OLD, "--gib 10 --graph-node-kib 1280", LLAMA, 2);
    let rescue = card.rescue("--max-model-len 4096 --gpu-memory-utilization 0.95", "graph_capture", "lower_share");
    assert!(rescue.after("kv_tokens") < rescue.before("kv_tokens"));
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn fewer_seqs_cures_the_warm_up_on_the_old_release() {
    let flags = format!("{SHORT} --max-num-seqs 1024 --kv-cache-memory-bytes 4294967296");
    let rescue = Card::new(OLD, "--gib 10", LLAMA, 2).rescue(&flags, "warmup", "fewer_seqs");
    assert!(rescue.after("kv_tokens") >= rescue.before("kv_tokens"));
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn lower_share_cures_a_fixed_cache_that_exceeds_the_card() {
    let flags = format!("{SHORT} --kv-cache-memory-bytes 8000000000");
    let rescue = Card::new(NEW, "--gib 8", LLAMA, 2).rescue(&flags, "kv_allocation", "lower_share");
    assert!(rescue.after("kv_available_gib") < rescue.before("kv_available_gib") - 2.0);
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn text_only_cures_the_vision_encoder() {
    let card = Card::new(NEW, "--gib 8", "qwen2.5-vl-7b", 2);
    let rescue = card.rescue(LONG_VIDEO, "activations", "text_only");
    assert!(rescue.after("activations_gib") < rescue.wanted_beside_weights() - 1.0);
}

#[test]
#[ignore = "needs a real vLLM: run scripts/test-sim-card.sh all"]
fn fewer_seqs_cures_too_few_mamba_blocks() {
    let flags = "--max-model-len 4096 --language-model-only --kv-cache-memory-bytes 268435456";
    let rescue = Card::new(NEW, "", "qwen3.5-9b", 4).rescue(flags, "kv_capacity", "fewer_seqs");
    let seqs = crate::value_of(&rescue.args, "--max-num-seqs");
    assert!((rescue.before("mamba_blocks") / 4.0..=rescue.before("mamba_blocks")).contains(&seqs), "{seqs}");
}
