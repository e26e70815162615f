use crate::config::shape::{Field, Kind};
use crate::detect::Cause::{Activations, GraphCapture, KvCapacity, UnknownOom, Warmup, Weights};
use crate::ladder::step::{Effect, Move, Scope, Step};
use crate::vllm::flag;

/// Pinned memory is handed out in powers of two, and a copy exists while it is being pinned.
const HOST_GIB_PER_GIB: f64 = 2.0;
/// What the server's own processes take from the host, per GPU.
const HOST_RESERVE_GIB: f64 = 3.0;

pub static STEP: Step = Step {
    name: "cpu_offload",
    gives_up: "much speed",
    causes: &[Weights, Activations, KvCapacity, GraphCapture, Warmup, UnknownOom],
    flags: &[flag::OFFLOAD],
    limits: &[Field::scalar("max_gib", Kind::Size, "The most to offload for each GPU")],
    effect: Effect::Exact,
    moves,
    depth: Some(|setup, facts| (setup.offload_gib + facts.total_gib() / 4.0).log2()),
    helps: |_, facts| facts.offload_frees_memory(),
    // Weights that are quantized on load stay on the GPU.
    excludes: &["quantize"],
    ..Step::PLAIN
};

fn moves(scope: &Scope) -> Vec<Move> {
    let (flags, facts) = (scope.flags, scope.facts);
    let prefetches = flags.text("offload-backend") == Some("prefetch")
        || flags.count("offload-group-size").is_some_and(|size| size > 0);
    let quantizes_on_load = flags.has(flag::QUANTIZATION)
        && facts.checkpoint.as_ref().is_some_and(|model| !model.architecture.is_quantized);
    if prefetches || quantizes_on_load && facts.since(17) {
        return vec![];
    }
    // Under Ray the ranks may be on other hosts, of which we know nothing; this one stands for them.
    let ranks_here =
        if flags.uses_ray() { flags.ranks().min(facts.idle_gpus.unwrap_or(8).max(1)) } else { flags.ranks() } as f64;
    let resident = facts.checkpoint.as_ref().map_or(0.0, |model| model.architecture.embeddings_gib());
    let in_layers = facts.weights_gib().map(|gib| (gib - resident) * scope.typed.weight_share() + 0.5);
    let most = [
        scope.limits.number("max_gib"),
        facts.host_free_gib.map(|free| (free / ranks_here - HOST_RESERVE_GIB) / HOST_GIB_PER_GIB),
        facts.seen.offload_too_large_gib.map(|gib| gib * 0.75),
        facts.seen.most_offload_gib,
        // Weights that small are not what filled the card.
        in_layers.filter(|gib| facts.knows_weights() && *gib > facts.total_gib() / 4.0),
    ];
    let most = most.into_iter().flatten().fold(2048.0, f64::min);
    let amounts = std::iter::successors(Some(0.5), |gib| Some(gib + if *gib < 16.0 { 0.5 } else { 1.0 }));
    amounts
        .take_while(|gib| *gib <= most)
        .filter(|gib| *gib > scope.typed.offload_gib)
        .map(|gib| Move::flag(flag::OFFLOAD, gib))
        .collect()
}
