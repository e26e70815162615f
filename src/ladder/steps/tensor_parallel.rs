use crate::config::shape::{Field, Kind};
use crate::detect::Cause::{Activations, GraphCapture, KvCapacity, UnknownOom, Warmup, Weights};
use crate::ladder::step::{Effect, Move, Scope, Step};
use crate::vllm::flag;

pub static STEP: Step = Step {
    name: "tensor_parallel",
    gives_up: "other GPUs",
    causes: &[Weights, Activations, KvCapacity, GraphCapture, Warmup, UnknownOom],
    flags: &[flag::TENSOR_PARALLEL],
    limits: &[Field::scalar(
        "max",
        Kind::Count(2, 64),
        "The most GPUs; also the number to assume where NVML cannot count them",
    )],
    effect: Effect::Exact,
    moves,
    depth: Some(|setup, _| (setup.tensor_parallel as f64).log2()),
    ..Step::PLAIN
};

fn moves(scope: &Scope) -> Vec<Move> {
    // A size that the user gave is a ceiling, like any other value.
    if scope.flags.has(flag::TENSOR_PARALLEL) || scope.facts.is_cpu() {
        return vec![];
    }
    let most = [scope.limits.count("max"), scope.facts.idle_gpus.map(|idle| idle / scope.flags.ranks())]
        .into_iter()
        .flatten()
        .min();
    let model =
        scope.facts.checkpoint.as_ref().map(|model| (model.architecture.heads, model.architecture.kv_heads as u64));
    let divides = |size: &u64| match model.filter(|(heads, kv_heads)| heads * kv_heads > 0) {
        Some((heads, kv_heads)) => {
            heads.is_multiple_of(*size) && (kv_heads.is_multiple_of(*size) || size.is_multiple_of(kv_heads))
        }
        None => size.is_power_of_two(),
    };
    (2..=most.unwrap_or(0)).filter(divides).map(|size| Move::flag(flag::TENSOR_PARALLEL, size)).collect()
}
