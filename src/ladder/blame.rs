//! Finds the step at fault when vLLM refuses a launch, or when a step changed nothing.

use super::Ladder;
use super::step::Plan;
use super::steps::{cap_context, cpu_offload, fp8_cache};
use crate::detect::{Cause, Diagnosis, Figure, Sign};
use crate::vllm::Flags;

/// A launch, and what its log showed.
#[derive(Clone, Debug)]
pub struct Launched {
    pub plan: Plan,
    pub log: Diagnosis,
}

/// The rung whose own flag the error names.
pub fn named(ladder: &Ladder, plan: &Plan, log: &Diagnosis) -> Option<usize> {
    let error = log.evidence.as_ref()?.text.replace('_', "-");
    // Errors that list the whole configuration name every flag.
    let is_about_flags = error.contains(": error: ");
    (0..plan.len()).rev().find(|index| {
        let Some(taken) = &plan[*index] else { return false };
        match log.rejected_flag.as_deref() {
            Some(flag) => {
                ladder.rungs[*index].step.flags.contains(&flag)
                    || taken.env.contains_key(flag)
                    || Flags::parse(&taken.args).has(flag)
            }
            None => {
                is_about_flags
                    && taken.args.iter().any(|word| word.starts_with("--") && error.contains(&word.replace('_', "-")))
            }
        }
    })
}

/// The likeliest rung to have caused an error that names none: the dearest risky one, newest first.
pub fn suspect(
    ladder: &Ladder,
    plan: &Plan,
    earlier: Option<&Plan>,
    is_cleared: impl Fn(usize) -> bool,
) -> Option<usize> {
    let suspects = (0..plan.len())
        .filter(|index| plan[*index].is_some() && ladder.rungs[*index].step.is_risky && !is_cleared(*index));
    suspects.max_by_key(|index| (earlier.is_none_or(|earlier| earlier[*index].is_none()), *index))
}

/// The rungs taken between two launches whose logs show that they had no effect.
pub fn useless(ladder: &Ladder, before: &Launched, after: &Launched) -> Vec<usize> {
    let stated = |figure| before.log.figure(figure).zip(after.log.figure(figure));
    let is_same = |figure| stated(figure).is_some_and(|(before, after)| (before - after).abs() < 0.004);
    let per_token = |log: &Diagnosis| Some(log.figure(Figure::KvNeededGib)? / log.figure(Figure::MaxSeqLen)?);
    let is_same_failure = before.log.cause == after.log.cause;
    let is_useless = |index: usize| {
        let rung = &ladder.rungs[index];
        let is_new = before.plan[index].is_none();

        let is_for_this = is_new && is_same_failure && rung.treats(after.log.cause);
        if rung.is(&cpu_offload::STEP) && rung.causes.is_none() {
            after.log.shows(Sign::OffloadSkipped) || is_new && is_same(Figure::WeightsGib)
        } else if rung.is(&fp8_cache::STEP) {
            let same_length = is_same(Figure::MaxSeqLen);
            is_for_this
                && same_length
                && per_token(&before.log)
                    .zip(per_token(&after.log))
                    .is_some_and(|(before, after)| after > 0.95 * before)
        } else if after.log.cause == Cause::KvCapacity {
            is_for_this
                && !rung.is(&cap_context::STEP)
                && after.log.figure(Figure::MambaBlocks).is_none()
                && is_same(Figure::KvAvailableGib)
                && after.log.figure(Figure::KvAvailableGib).is_some_and(|gib| gib.abs() > 1e-9)
                && is_same_demand(before, after)
        } else {
            is_for_this
                && rung.step.depth.is_none()
                && [Figure::TriedGib, Figure::FreeGib, Figure::ReservedUnallocatedGib].into_iter().all(is_same)
        }
    };
    (0..after.plan.len()).filter(|index| after.plan[*index].is_some() && is_useless(*index)).collect()
}

/// A step such as tensor parallelism can leave a fixed cache as it was and still lower the demand on it.
fn is_same_demand(before: &Launched, after: &Launched) -> bool {
    before.log.figure(Figure::EstimatedMaxLen) == after.log.figure(Figure::EstimatedMaxLen)
}
