use crate::config::shape::{Field, Kind};
use crate::detect::Cause::{Activations, GraphCapture, KvCapacity, UnknownOom, Warmup, Weights};
use crate::ladder::step::{Effect, Move, Scope, Step};
use crate::vllm::flag;

pub static STEP: Step = Step {
    name: "quantize",
    gives_up: "accuracy",
    causes: &[Weights, Activations, KvCapacity, GraphCapture, Warmup, UnknownOom],
    flags: &[flag::QUANTIZATION],
    limits: &[Field::scalar(
        "method",
        Kind::Text,
        "The value of `--quantization`; by default this release's name for fp8",
    )],
    effect: Effect::Exact,
    moves,
    // Up to 0.14 the 16-bit weights are loaded whole first.
    helps: |need, facts| need.cause != Weights || facts.since(15),
    ..Step::PLAIN
};

fn moves(scope: &Scope) -> Vec<Move> {
    let facts = scope.facts;
    let is_quantized = scope.flags.has(flag::QUANTIZATION)
        || facts.checkpoint.as_ref().is_some_and(|model| model.architecture.is_quantized);
    let least_capability = if facts.since(20) { (7, 5) } else { (8, 0) };
    let is_supported =
        facts.card.as_ref().and_then(|card| card.capability).is_none_or(|capability| capability >= least_capability);
    if is_quantized || !is_supported || facts.is_cpu() || scope.typed.offload_gib > 0.0 {
        return vec![];
    }
    let fp8 = if facts.release.is_some_and(|release| release.since(32)) { "fp8_per_tensor" } else { "fp8" };
    vec![Move::flag(flag::QUANTIZATION, scope.limits.text("method").unwrap_or(fp8))]
}
