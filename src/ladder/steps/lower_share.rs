use crate::config::shape::{Field, Kind};
use crate::detect::Cause::{GpuBusy, GraphCapture, KvAllocation, RuntimeOom, UnknownOom, Warmup};
use crate::ladder::need::Need;
use crate::ladder::step::{Effect, Move, Scope, Step};
use crate::vllm::flag;

pub static STEP: Step = Step {
    name: "lower_share",
    gives_up: "some cache",
    causes: &[GpuBusy, KvAllocation, GraphCapture, Warmup, RuntimeOom, UnknownOom],
    flags: &[flag::SHARE, flag::CACHE_BYTES],
    limits: &[
        Field::scalar("min", Kind::Positive(1.0), "The lowest share").or("0.05"),
        Field::scalar("max", Kind::Positive(1.0), "A cap on the share that holds from the first launch on"),
    ],
    effect: Effect::Trades,
    moves,
    depth: Some(|setup, _| {
        -setup.share * 20.0 - setup.fixed_cache_gib.filter(|gib| *gib > 0.0).map_or(0.0, |gib| gib.log2() * 4.0)
    }),
    helps: Need::yields_to_share,
    is_mandatory: |scope| scope.limits.number("max").is_some_and(|cap| cap < scope.typed.share),
    check: |limits| match limits.number("min").zip(limits.number("max")) {
        Some((min, max)) if min > max => Err("`min` is above `max`".into()),
        _ => Ok(()),
    },
    is_risky: false,
    ..Step::PLAIN
};

fn moves(scope: &Scope) -> Vec<Move> {
    let (lowest, cap) = (scope.limits.number("min").unwrap_or(0.0), scope.limits.number("max").unwrap_or(1.0));
    let shares = (1..100).rev().map(|percent| f64::from(percent) / 100.0);
    let shares = shares.filter(|share| (lowest..=cap).contains(share) && *share < scope.typed.share - 1e-9);
    let Some(bytes) = scope.flags.count(flag::CACHE_BYTES) else {
        return shares.map(|share| Move::flag(flag::SHARE, share)).collect();
    };
    // With a fixed cache the share matters only to the free-memory check; after that the size itself must go down.
    let free = (scope.facts.total_gib() - scope.facts.others_gib() - 0.8) / scope.facts.total_gib();
    let is_checked = !scope.facts.is_cpu() && scope.facts.known_total_gib().is_some() && scope.facts.others_gib() > 0.0;
    let needs_share = is_checked && free < scope.typed.share || cap < scope.typed.share;
    let share =
        shares.filter(|_| needs_share && !scope.keep.contains(flag::SHARE)).find(|share| *share <= free || !is_checked);
    let share = share.map(|share| Move::flag(flag::SHARE, share));
    let sizes = (2..50).rev().map(|part| (bytes / 50 * part) >> 20 << 20).filter(|size| *size > 0);
    let smaller = sizes.map(|size| share.clone().unwrap_or_default().and(Move::flag(flag::CACHE_BYTES, size)));
    share.clone().into_iter().chain(smaller).collect()
}
