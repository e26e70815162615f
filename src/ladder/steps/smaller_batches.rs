use crate::config::shape::{Field, Kind};
use crate::detect::Cause::{Activations, KvCapacity, RuntimeOom, UnknownOom, Warmup};
use crate::ladder::step::{Move, Scope, Step, halvings, quarterings};
use crate::vllm::flag;

pub static STEP: Step = Step {
    name: "smaller_batches",
    gives_up: "prefill speed",
    causes: &[Activations, KvCapacity, Warmup, RuntimeOom, UnknownOom],
    flags: &[flag::BATCH],
    limits: &[Field::scalar("min", Kind::Count(1, 1 << 24), "The fewest tokens in a batch").or("1024")],
    moves,
    depth: Some(|setup, _| quarterings(setup.batch as f64)),
    ..Step::PLAIN
};

fn moves(scope: &Scope) -> Vec<Move> {
    let (typed, facts) = (scope.typed, scope.facts);
    // V0 stops chunking when the context is cut to 32K, and unchunked a batch must hold a whole request.
    let may_be_unchunked = !typed.is_chunked || typed.is_v0 && !scope.flags.is_on("enable-chunked-prefill");
    if may_be_unchunked && !typed.knows_context {
        return vec![];
    }
    let least =
        scope.limits.count("min").unwrap_or(1).max(typed.seqs).max(if may_be_unchunked { typed.context } else { 0 });
    let is_sure = scope.flags.has(flag::BATCH) || facts.has_large_defaults().1;
    let start = if is_sure { typed.batch } else { typed.batch.min(2049) };
    halvings(start, least).map(|tokens| Move::flag(flag::BATCH, tokens)).collect()
}
