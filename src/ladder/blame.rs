//! Finds the step at fault when vLLM refuses a launch, or when a step did no good.

use super::plan::{Launched, Plan};
use super::situation::Ban;
use super::step::{Comparison, Effect};
use super::{Ladder, failures};
use crate::detect::{Diagnosis, Phase, Sign};
use crate::vllm::Flags;

/// The rung whose own flag the error names.
pub fn named(ladder: &Ladder, plan: &Plan, log: &Diagnosis) -> Option<usize> {
    let error = log.evidence.as_ref()?.text.replace('_', "-");
    // Errors that list the whole configuration name every flag.
    let is_about_flags = error.contains(": error: ");
    let found = plan.iter().rev().find(|(rung, taken)| match log.rejected_flag.as_deref() {
        Some(flag) => {
            ladder.rungs[*rung].about.flags.contains(&flag)
                || taken.env.contains_key(flag)
                || Flags::parse(&taken.args).has(flag)
        }
        None => {
            is_about_flags
                && taken.args.iter().any(|word| word.starts_with("--") && error.contains(&word.replace('_', "-")))
        }
    });
    found.map(|(rung, _)| rung)
}

/// Whether no flag of ours can have caused this error.
pub fn is_not_ours(log: &Diagnosis) -> bool {
    log.evidence.as_ref().is_some_and(|evidence| evidence.text.contains(": error: "))
        || log.phase >= Phase::EngineUp
        || log.shows(Sign::Surroundings)
        || failures::is_outside(log)
}

/// What two launches that died of the same error have in common. Process ids, addresses and sizes differ.
pub fn error_of(log: &Diagnosis) -> String {
    let text = log.evidence.as_ref().map_or("", |evidence| &evidence.text);
    let words = text.split(|letter: char| !letter.is_alphanumeric());
    let words: Vec<_> = words.filter(|word| !word.contains(|letter: char| letter.is_ascii_digit())).collect();
    format!("{}: {}", log.cause, words.join(" "))
}

/// The rungs taken between two failures whose logs show that they did no good, and how they show it.
pub fn useless(ladder: &Ladder, before: &Launched, after: &Launched) -> Vec<(usize, Ban, &'static str)> {
    let judge = |rung: usize| {
        let others = |launch: &Launched| launch.plan.without_cut(ladder).without(rung);
        let launches = Comparison { before: &before.log, after: &after.log, is_alone: others(before) == others(after) };
        let step = &ladder.rungs[rung];
        // A step with several moves may only have been too mild, and one may have been taken for a later stage.
        let is_telling = launches.after.cause == crate::detect::Cause::KvCapacity
            || step.about.effect == Effect::Unknown
            || step.about.flags.is_empty();
        let without_effect = step.step.is_useless(&launches).map(|why| (rung, Ban::NoEffect, why));
        let verdict = without_effect.or_else(|| Some((rung, Ban::Harmful, step.step.is_harmful(&launches)?)));
        verdict.filter(|_| step.treats(after.log.cause) && (is_telling || !launches.is_unchanged()))
    };
    after.plan.rungs().filter(|rung| !before.plan.has(*rung)).filter_map(judge).collect()
}
