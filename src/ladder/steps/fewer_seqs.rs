use crate::config::shape::{Field, Kind};
use crate::detect::Cause::{Activations, GraphCapture, KvCapacity, RuntimeOom, UnknownOom, Warmup};
use crate::ladder::step::{Move, Scope, Step, halvings, quarterings};
use crate::vllm::flag;

pub static STEP: Step = Step {
    name: "fewer_seqs",
    gives_up: "concurrency",
    causes: &[Activations, KvCapacity, GraphCapture, Warmup, RuntimeOom, UnknownOom],
    flags: &[flag::SEQS],
    limits: &[Field::scalar("min", Kind::Count(1, 65_536), "The fewest sequences").or("8")],
    moves,
    depth: Some(|setup, _| quarterings(setup.seqs as f64)),
    is_risky: false,
    ..Step::PLAIN
};

fn moves(scope: &Scope) -> Vec<Move> {
    let least = scope.limits.count("min").unwrap_or(1);
    let is_sure =
        scope.flags.has(flag::SEQS) || scope.facts.seen.default_seqs.is_some() || scope.facts.has_large_defaults().1;
    // Where the default may be the smaller one, stay at or below it.
    let start = if is_sure { scope.typed.seqs } else { scope.typed.seqs.min(257) };
    let counts = halvings(start, least).flat_map(|count| [count + count / 2, count]);
    let mut counts: Vec<u64> =
        counts.filter(|count| *count < start && (count.is_multiple_of(8) || *count == least)).collect();
    counts.sort_unstable_by(|a, b| b.cmp(a));
    counts.dedup();
    counts.into_iter().map(|count| Move::flag(flag::SEQS, count)).collect()
}
