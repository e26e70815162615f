use crate::config::shape::{Field, Kind};
use crate::detect::Cause;
use crate::ladder::step::{Effect, Move, Scope, Step};
use crate::vllm::flag;

pub static STEP: Step = Step {
    name: "fp8_cache",
    gives_up: "a little accuracy",
    causes: &[Cause::KvCapacity, Cause::UnknownOom],
    flags: &[flag::CACHE_DTYPE],
    limits: &[Field::scalar("dtype", Kind::Text, "The 8-bit cache type").or("fp8")],
    effect: Effect::Exact,
    moves,
    check: |limits| match limits.text("dtype") {
        Some(dtype) if !dtype.starts_with("fp8") => {
            Err(format!("`{dtype}` is not an fp8 type, such as `fp8` or `fp8_e5m2`"))
        }
        _ => Ok(()),
    },
    ..Step::PLAIN
};

fn moves(scope: &Scope) -> Vec<Move> {
    let facts = scope.facts;
    let model = facts.checkpoint.as_ref().map(|model| &model.architecture);
    let is_supported = facts.card.as_ref().and_then(|card| card.capability).is_none_or(|capability| match capability {
        // Elsewhere 0.8 to 0.10 fall back to the V0 engine, which is another server than the user asked for.
        _ if !facts.since(11) && facts.since(8) => capability.0 == 9,
        // Latent attention needs the Triton back end, which has fp8 from 8.9.
        _ if model.is_some_and(|model| model.latent.is_some()) => capability >= (8, 9),
        _ => capability >= (8, 0),
    });
    let is_compressed = scope.typed.is_cache_compressed || model.is_some_and(|model| model.has_fp8_cache);
    let counts_blocks = scope.flags.has("num-gpu-blocks-override");
    let dtype = scope.limits.text("dtype").filter(|_| is_supported && !is_compressed && !counts_blocks);
    dtype.map(|dtype| Move::flag(flag::CACHE_DTYPE, dtype)).into_iter().collect()
}
