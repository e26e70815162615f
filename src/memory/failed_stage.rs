//! Decides in which stage a launch failed, where its log leaves a choice.

use super::corrections::Corrections;
use super::{JITTER_GIB, Observed, Stage};
use crate::detect::Cause;

/// Of the suspects for the launch at `index`, the one with the least to spare.
pub fn likeliest(launches: &[Observed], index: usize, corrections: &Corrections) -> Option<Stage> {
    let (earlier, launch, later) = (&launches[..index], &launches[index], &launches[index + 1..]);
    let ledger = corrections.ledger(&launch.knobs, &launch.deployment);
    let spare = |stage: Stage| ledger.spare(stage).likely;
    let has_passed_with_less = |stage: Stage| {
        let theirs = |other: &Observed| corrections.ledger(&other.knobs, &other.deployment).spare(stage).likely;
        earlier.iter().any(|other| other.passed(stage) && theirs(other) <= spare(stage) + JITTER_GIB)
    };
    let repeats = earlier.iter().filter(|other| other.log.cause == launch.log.cause).count();
    let suspects = launch.suspects(repeats.max(usize::from(rules_out_a_smaller_cache(later))));
    let possible =
        |stages: &[Stage]| -> Vec<Stage> { stages.iter().copied().filter(|stage| ledger.has(*stage)).collect() };
    let open = |stages: &[Stage]| -> Vec<Stage> {
        possible(stages).into_iter().filter(|stage| !has_passed_with_less(*stage)).collect()
    };
    // What a launch has shown outranks the order in which repeats move the blame.
    let mut choices = [suspects, launch.suspects(0)].into_iter().map(open).chain([possible(suspects)]);
    let Some(stages) = choices.find(|stages| !stages.is_empty()) else { return suspects.first().copied() };
    // The first stage that is short is the one that a start would not get past.
    let first_short = Stage::ALL.into_iter().find(|stage| stages.contains(stage) && spare(*stage) < 0.0);
    first_short.or(stages.into_iter().min_by(|a, b| spare(*a).total_cmp(&spare(*b))))
}

/// Whether the launches after an OOM that nothing places show that making room beside the cache was the wrong cure:
/// two more have failed, and the cache has ended up too small.
fn rules_out_a_smaller_cache(later: &[Observed]) -> bool {
    let causes = later.iter().map(|launch| launch.log.cause);
    let failures = causes.filter(|cause| matches!(cause, Cause::KvCapacity | Cause::UnknownOom));
    failures.skip(1).any(|cause| cause == Cause::KvCapacity)
}
