use std::collections::BTreeMap;

use crate::detect::Cause::{Activations, GraphCapture, KvAllocation, RuntimeOom, Warmup, Weights};
use crate::ladder::step::{Effect, Move, Scope, Step};
use crate::vllm::flag;

/// torch up to 2.9 reads only the first name, and vLLM 0.35 prefers the second.
pub const VARIABLES: [&str; 2] = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"];
pub const ROCM_VARIABLE: &str = "PYTORCH_HIP_ALLOC_CONF";

pub static STEP: Step = Step {
    name: "defragment",
    gives_up: "custom all-reduce, under tensor parallelism",
    causes: &[Weights, Activations, KvAllocation, GraphCapture, Warmup, RuntimeOom],
    effect: Effect::Unknown,
    moves,
    helps: |need, _| need.is_fragmented,
    excludes: &["tensor_parallel"],
    ..Step::PLAIN
};

pub fn is_set_by(env: &BTreeMap<String, String>) -> bool {
    env.get(VARIABLES[0]).is_some_and(|options| options.contains("expandable_segments:True"))
}

fn moves(scope: &Scope) -> Vec<Move> {
    let users =
        [VARIABLES[1], VARIABLES[0], ROCM_VARIABLE].into_iter().filter_map(|name| scope.facts.allocator.get(name));
    let mut options: Vec<&str> = Vec::new();
    for value in users.map(|value| value.trim()).filter(|value| !value.is_empty()) {
        if !options.contains(&value) {
            options.push(value);
        }
    }
    let is_users_choice =
        options.iter().any(|options| options.contains("expandable_segments") || options.contains("cudaMallocAsync"));
    let is_refused =
        scope.flags.has("kv-transfer-config") || scope.flags.is_on("enable-sleep-mode") && !scope.facts.since(18);
    if is_users_choice || is_refused {
        return vec![];
    }
    options.push("expandable_segments:True");
    let env = VARIABLES.map(|name| (name.to_owned(), options.join(","))).into();
    // vLLM's own all-reduce cannot share memory that was mapped this way.
    let is_parallel = scope.flags.size(flag::TENSOR_PARALLEL) > 1 && !scope.flags.is_on("disable-custom-all-reduce");
    vec![Move { env, ..if is_parallel { Move::switch("disable-custom-all-reduce") } else { Move::default() } }]
}
