use crate::config::shape::{Field, Kind};
use crate::detect::Cause;
use crate::ladder::step::{Effect, Move, Scope, Step};
use crate::ladder::usage::CONTEXT_GIB;
use crate::vllm::flag;

pub static STEP: Step = Step {
    name: "raise_share",
    gives_up: "headroom",
    causes: &[Cause::KvCapacity],
    flags: &[flag::SHARE],
    limits: &[Field::scalar("max", Kind::Positive(1.0), "The highest share").or("0.95")],
    effect: Effect::Trades,
    moves,
    depth: Some(|setup, _| setup.share * 20.0),
    is_risky: false,
    ..Step::PLAIN
};

fn moves(scope: &Scope) -> Vec<Move> {
    let facts = scope.facts;
    // Until a release or a log rules it out, the default may be 1.0, which 0.95 would lower.
    let knows_default = facts.known_regime(scope.flags).is_some() || facts.seen.curve.is_some();
    if scope.flags.has(flag::SHARE) || scope.typed.fixed_cache_gib.is_some() || !knows_default {
        return vec![];
    }
    let outside = if scope.typed.charges_others { 0.0 } else { facts.others_gib() + CONTEXT_GIB };
    let free = 1.0 - outside / facts.total_gib();
    let highest = scope.limits.number("max").unwrap_or(0.0).min(free);
    let lowest = facts.default_share(scope.flags).unwrap_or(0.92);
    let shares = (1..=100).map(|percent| f64::from(percent) / 100.0);
    shares
        .filter(|share| *share > lowest + 1e-9 && *share <= highest)
        .map(|share| Move::flag(flag::SHARE, share))
        .collect()
}
