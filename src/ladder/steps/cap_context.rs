use crate::detect::Cause::{Activations, KvCapacity, UnknownOom};
use crate::ladder::step::{Effect, Move, Scope, Step, quarterings};
use crate::vllm::{Context, flag};

pub static STEP: Step = Step {
    name: "cap_context",
    gives_up: "long prompts",
    // It helps the profiling run only where that follows the context, which the memory model knows.
    causes: &[KvCapacity, Activations, UnknownOom],
    flags: &[flag::CONTEXT],
    effect: Effect::Exact,
    moves,
    depth: Some(|setup, _| {
        if setup.knows_context { quarterings(setup.context as f64) } else { quarterings(setup.context as f64) - 1.0 }
    }),
    is_risky: false,
    ..Step::PLAIN
};

/// The round length at or below `tokens`.
pub fn round_down(tokens: u64) -> u64 {
    let grain = match tokens {
        ..16_384 => 64,
        16_384..262_144 => 256,
        _ => tokens.next_power_of_two() / 256,
    };
    tokens / grain * grain
}

fn moves(scope: &Scope) -> Vec<Move> {
    let floor = scope.min_context;
    let lengths = match scope.flags.context() {
        Context::Auto => vec![],
        // Anything above the floor might also be above the model's own limit.
        _ if !scope.typed.knows_context => vec![floor],
        _ => {
            let shorter = |tokens: &u64| (*tokens > floor).then(|| round_down(tokens - 1).max(floor));
            std::iter::successors(Some(scope.typed.context.min(1 << 32)), shorter).skip(1).collect()
        }
    };
    lengths.into_iter().map(|tokens| Move::flag(flag::CONTEXT, tokens)).collect()
}
