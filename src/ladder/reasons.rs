//! Says why each step was taken or passed over, from the same items that decided it.

use serde::Serialize;

use super::plan::{Plan, Reason, Reasons};
use super::situation::Situation;
use super::step::Effect;
use super::steps::budget;
use crate::detect::{Cause, Diagnosis};
use crate::memory::{Budget, Prediction, Slack, Source, Stage, host_reserve_gib};
use crate::text::thousands;

#[derive(Clone, Debug, Serialize)]
pub struct PassedOver {
    pub step: String,
    pub why: String,
}

pub fn evidence_of(log: &Diagnosis) -> String {
    log.evidence.as_ref().map_or_else(|| "vLLM gave no reason".into(), |evidence| evidence.text.clone())
}

/// For the moves that the search chose. One that was held keeps the reason that it has.
pub fn of_plan(situation: &Situation, plan: &Plan) -> Reasons {
    let is_new = |(rung, taken): &(usize, _)| situation.known.held.get(*rung) != Some(*taken);
    plan.iter().filter(is_new).map(|(rung, _)| (rung, of_step(situation, plan, rung))).collect()
}

/// The stage that would be short without the step is the reason for it.
fn of_step(situation: &Situation, plan: &Plan, rung: usize) -> Reason {
    let mut rest = plan.without(rung);
    situation.known.held.get(rung).into_iter().for_each(|held| rest.insert(rung, held.clone()));
    // A step that sizes the cache to what is wanted can hide what the others are for.
    let grows = |other: usize| other != rung && situation.known.ladder.rungs[other].about.effect == Effect::GrowsCache;
    let comparisons = [
        (plan.clone(), rest.only(|other| !grows(other) || other < rung)),
        (plan.only(|other| !grows(other)), rest.only(|other| !grows(other))),
    ];
    let short_without = |(plan, rest): &(Plan, Plan)| {
        let (with, without) = (situation.predict(plan), situation.predict(rest));
        let is_helped = |(stage, slack): &(Stage, Slack)| {
            let is_better = with.slack(*stage).is_none_or(|now| now.likely > slack.likely + 1e-6);
            slack.careful < 0.0 && (is_better || situation.is_trusted_for(rung, *stage))
        };
        let rank = |(stage, slack): &(Stage, Slack)| {
            (!situation.treats(rung, *stage), slack.likely >= 0.0, slack.failures == 0, *stage as usize)
        };
        let (stage, slack) = without.slacks().filter(is_helped).min_by_key(rank)?;
        Some((without, stage, slack))
    };
    let Some((without, stage, slack)) = comparisons.iter().find_map(short_without) else {
        let why = demanded(situation, &situation.predict(plan), rung);
        return Reason { cause: Cause::None, evidence: why.clone(), why };
    };
    let why = sentence(situation, &without, stage, slack);
    match situation.failure_in(stage) {
        Some((_, failed)) => Reason { cause: failed.log.cause, evidence: evidence_of(&failed.log), why },
        None if stage == Stage::Budget => Reason { cause: Cause::None, evidence: why.clone(), why },
        None => Reason { cause: stage.cause(), evidence: why.clone(), why },
    }
}

/// For a move that no stage calls for.
fn demanded(situation: &Situation, with: &Prediction, rung: usize) -> String {
    let ladder = situation.known.ladder;
    if ladder.rungs[rung].is_implied && ladder.demands.budget == Some(Budget::Needed) {
        let needed = budget::needed_gib(&ladder.demands, with).unwrap_or(with.ledger.needed_cache().likely);
        return format!("the budget is what is needed, which is {needed:.2} GiB of cache");
    }
    if let Some(gib) = with.ledger.limit_gib.filter(|_| ladder.rungs[rung].is_implied) {
        return limit(situation, gib);
    }
    match ladder.rungs[rung].about.effect {
        Effect::ShrinksCache => format!("the ladder file caps the share at {}", with.knobs.share),
        Effect::Frees if situation.has_failed_often() => {
            format!(
                "{} launches ran out of memory, so it is kept as a margin for the dearer steps",
                situation.failures()
            )
        }
        _ => {
            format!("with it the cache is about {:.2} GiB, which the other steps count on", with.ledger.cache().likely)
        }
    }
}

/// A stage's shortfall in figures.
pub fn sentence(situation: &Situation, prediction: &Prediction, stage: Stage, slack: Slack) -> String {
    let (ledger, knobs) = (&prediction.ledger, &prediction.knobs);
    let failure = situation.failure_in(stage).map(|(number, _)| format!(" (launch {number} fell short here)"));
    let failure = failure.unwrap_or_default();
    if stage == Stage::Load && !ledger.weights.is_known() {
        return format!(
            "nothing states the size of the weights, so we guess that they lack {:.2} GiB{failure}",
            -slack.likely
        );
    }
    if stage == Stage::Capacity && ledger.request.gib.high <= 0.0 {
        let margin = slack.likely - slack.careful;
        return format!(
            "about {:.2} GiB would be left for the cache, with a margin of error of {margin:.2}{failure}",
            slack.likely
        );
    }
    let (name, needed) = match stage {
        Stage::FreeCheck => (format!("a share of {} asks for", knobs.share), ledger.budget().likely),
        Stage::Load => ("the weights need".into(), ledger.weights.gib.likely),
        Stage::Encoder => ("the media encoder needs".into(), ledger.encoder.gib.likely),
        Stage::Forward => {
            let needed = ledger.forward.gib.max(ledger.compile.gib).likely;
            (format!("a pass over {} tokens needs", thousands(knobs.batch)), needed)
        }
        Stage::Sampler => (format!("the sampler for {} sequences needs", knobs.seqs), ledger.sampler.gib.likely),
        Stage::TrialCapture | Stage::Capture => ("the CUDA graphs need".into(), ledger.graphs.gib.likely),
        Stage::Capacity => {
            (format!("one request of {} tokens needs", thousands(knobs.context)), ledger.request.gib.likely)
        }
        Stage::States => (format!("the Mamba states of {} sequences need", knobs.seqs), ledger.states.gib.likely),
        Stage::Target => {
            let target = situation.known.ladder.demands.target.map(|target| target.to_string());
            (format!("the target of {} needs", target.unwrap_or_default()), ledger.target.gib.likely)
        }
        Stage::Allocation => ("the cache needs".into(), ledger.cache().likely),
        Stage::Warmup => ("the warm-up needs".into(), ledger.warmup.gib.likely),
        Stage::Serve => ("the heaviest requests need".into(), ledger.serving.gib.likely),
        Stage::Budget => ("the server would take".into(), ledger.footprint().likely),
    };
    let is_exact = stage == Stage::FreeCheck
        || stage.needs_cache() && !matches!(ledger.request.source, Source::Unknown | Source::Logs);
    let kind = if stage.needs_cache() { " of cache" } else { "" };
    let need = format!("{name} {}{needed:.2} GiB{kind}", if is_exact { "" } else { "about " });
    let left = needed + slack.likely;
    let have = match stage {
        _ if slack.likely >= -0.005 => {
            format!(
                "that is within {:.2} GiB of the limit, and the margin of error is {:.2}",
                slack.likely.abs(),
                slack.likely - slack.careful
            )
        }
        Stage::FreeCheck => format!("{left:.2} are free"),
        Stage::Budget => limit(situation, left),
        _ if left < 0.0 => format!("the rest alone overflows by {:.2}", -left),
        _ => format!("about {left:.2} are left for it"),
    };
    format!("{need}; {have}{failure}")
}

fn limit(situation: &Situation, gib: f64) -> String {
    let unified = situation.known.facts.card.as_ref().filter(|card| card.is_unified);
    let reserve = unified.map(|card| (host_reserve_gib(card.total_gib), card.total_gib - card.others_gib));
    match reserve.filter(|(reserve, free)| free - reserve <= gib + 0.01) {
        Some((reserve, _)) => {
            format!(
                "this memory is the host's too, which hangs if it runs out, so it keeps {reserve:.1} and {gib:.2} remain"
            )
        }
        None => format!("the budget is {gib:.2}"),
    }
}

/// The steps that are cheaper than the dearest one taken, and were not taken.
pub fn passed_over(situation: &Situation, plan: &Plan, is_dead_end: bool) -> Vec<PassedOver> {
    let known = situation.known;
    let end = if is_dead_end { known.ladder.rungs.len() } else { plan.rungs().next_back().unwrap_or(0) };
    let scope = known.scope(known.held);
    let typed = situation.predict(known.held);
    let tightest = |prediction: &Prediction| {
        let short = typed.slacks().filter(|(_, slack)| slack.likely < 0.0);
        short.filter_map(|(stage, _)| prediction.slack(stage)).map(|slack| slack.likely).fold(f64::INFINITY, f64::min)
    };
    let why = |index: usize| {
        let rung = &known.ladder.rungs[index];
        let moves = match known.moves(index, &scope) {
            _ if !typed.slacks().any(|(stage, slack)| slack.likely < 0.0 && situation.treats(index, stage)) => {
                return "it treats nothing that is short".into();
            }
            Err(why) => return why.into(),
            Ok(_) if rung.sizes_cache() => return "it would not make enough room to spare another step".into(),
            Ok(moves) => moves,
        };
        if plan.rungs().any(|other| known.ladder.rungs[other].clashes_with(rung)) {
            return "a dearer step takes its place".into();
        }
        let mut furthest = plan.clone();
        moves.last().into_iter().for_each(|last| furthest.take(known.ladder, index, last.clone()));
        match tightest(&situation.predict(&furthest)) - tightest(&situation.predict(plan)) {
            gib if gib < -0.005 => format!("it would cost {:.2} GiB more than it frees", -gib),
            gib if gib >= 0.005 => format!("the {gib:.2} GiB that it would free are not needed, or too few to matter"),
            _ => "it would free nothing where memory is short".into(),
        }
    };
    let is_listed = |index: &usize| {
        let rung = &known.ladder.rungs[*index];
        // At a dead end every step that could be used was, at its limit.
        let was_used = plan.has(*index) || is_dead_end && known.moves(*index, &scope).is_ok();
        let frees_memory =
            !rung.about.flags.is_empty() && rung.about.causes.iter().any(|cause| cause.is_device_memory());
        frees_memory && !was_used && !rung.is_implied
    };
    (0..end)
        .filter(is_listed)
        .map(|index| PassedOver { step: known.ladder.rungs[index].name().into(), why: why(index) })
        .collect()
}
