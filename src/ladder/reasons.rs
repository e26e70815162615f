//! Says why each step was taken or passed over, from the same items that decided it.

use serde::Serialize;

use super::plan::{Plan, Reason, Reasons};
use super::situation::Situation;
use super::step::Effect;
use crate::detect::{Cause, Diagnosis};
use crate::memory::policy::{EPSILON, PRINTED_GIB};
use crate::memory::{Budget, Headroom, Part, Prediction, Source, Stage, host_reserve_gib};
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
    let is_new = |(rung, taken): &(usize, _)| situation.held.get(*rung) != Some(*taken);
    plan.iter().filter(is_new).map(|(rung, _)| (rung, of_step(situation, plan, rung))).collect()
}

/// The stage that would be short without the step is the reason for it.
fn of_step(situation: &Situation, plan: &Plan, rung: usize) -> Reason {
    let mut rest = plan.without(rung);
    situation.held.get(rung).into_iter().for_each(|held| rest.insert(rung, held.clone()));
    // A step that sizes the cache to what is wanted can hide what the others are for.
    let grows = |other: usize| other != rung && situation.ladder.rungs[other].about.effect == Effect::GrowsCache;
    let comparisons = [
        (plan.clone(), rest.only(|other| !grows(other) || other < rung)),
        (plan.only(|other| !grows(other)), rest.only(|other| !grows(other))),
    ];
    let short_without = |(plan, rest): &(Plan, Plan)| {
        let (with, without) = (situation.predict(plan), situation.predict(rest));
        let is_helped = |(stage, headroom): &(Stage, Headroom)| {
            let is_better = with.headroom[*stage]
                .is_none_or(|now| now.likely - now.margin > headroom.likely - headroom.margin + EPSILON);
            headroom.is_short() && (is_better || situation.is_trusted_for(rung, *stage))
        };
        let rank = |(stage, headroom): &(Stage, Headroom)| {
            (!situation.treats(rung, *stage), headroom.likely >= 0.0, !headroom.has_failed, *stage as usize)
        };
        let (stage, headroom) = without.stages().filter(is_helped).min_by_key(rank)?;
        Some((without, stage, headroom))
    };
    let Some((without, stage, headroom)) = comparisons.iter().find_map(short_without) else {
        let why = demanded(situation, &situation.predict(plan), rung);
        return Reason { cause: Cause::None, evidence: why.clone(), why };
    };
    let why = sentence(situation, &without, stage, headroom);
    match situation.failure_in(stage) {
        Some(failed) => Reason { cause: failed.log.cause, evidence: evidence_of(&failed.log), why },
        None if stage == Stage::Budget => Reason { cause: Cause::None, evidence: why.clone(), why },
        None => Reason { cause: stage.cause(), evidence: why.clone(), why },
    }
}

/// For a move that no stage calls for.
fn demanded(situation: &Situation, with: &Prediction, rung: usize) -> String {
    let ladder = situation.ladder;
    if ladder.rungs[rung].is_implied && ladder.demands.budget == Some(Budget::Needed) {
        let needed = ladder.demands.needed_gib(with).unwrap_or(with.ledger.needed_cache().likely);
        return format!("the budget is what is needed, which is {needed:.2} GiB of cache");
    }
    if let Some(most) = with.ledger.limit.filter(|_| ladder.rungs[rung].is_implied) {
        return limit(with, most.gib);
    }
    match ladder.rungs[rung].about.effect {
        Effect::ShrinksCache => format!("the ladder file caps the share at {}", with.knobs.share),
        _ => {
            format!("with it the cache is about {:.2} GiB, which the other steps count on", with.ledger.cache().likely)
        }
    }
}

/// A stage's shortfall in figures.
fn sentence(situation: &Situation, prediction: &Prediction, stage: Stage, headroom: Headroom) -> String {
    let (ledger, knobs) = (&prediction.ledger, &prediction.knobs);
    let failure = situation.failure_in(stage).map(|launch| format!(" (launch {} fell short here)", launch.number));
    let failure = failure.unwrap_or_default();
    if stage == Stage::Load && !ledger[Part::Weights].is_known() {
        return format!(
            "nothing states the size of the weights, so we guess that they lack {:.2} GiB{failure}",
            headroom.shortfall()
        );
    }
    if stage == Stage::Capacity && ledger.gib(Part::Request).high <= 0.0 {
        return format!("the cache would lack about {:.2} GiB to exist at all{failure}", headroom.shortfall());
    }
    let name = match stage {
        Stage::FreeCheck => format!("a share of {} asks for", knobs.share),
        Stage::Load => "the weights need".into(),
        Stage::Encoder => "the media encoder needs".into(),
        Stage::Forward => format!("a pass over {} tokens needs", thousands(knobs.batch)),
        Stage::Sampler => format!("the sampler for {} sequences needs", knobs.seqs),
        Stage::TrialCapture | Stage::Capture => "the CUDA graphs need".into(),
        Stage::Capacity => format!("one request of {} tokens needs", thousands(knobs.max_len)),
        Stage::States => format!("the Mamba states of {} sequences need", knobs.seqs),
        Stage::Target => {
            let target = situation.ladder.demands.target.map(|target| target.to_string());
            format!("the target of {} needs", target.unwrap_or_default())
        }
        Stage::Allocation => "the cache needs".into(),
        Stage::Warmup => "the warm-up needs".into(),
        Stage::Serve => "the heaviest requests need".into(),
        Stage::Budget => "the server would take".into(),
    };
    let is_exact = stage == Stage::FreeCheck
        || stage.needs_cache() && !matches!(ledger[Part::Request].source, Source::Unknown | Source::Logs);
    let (about, kind) = (if is_exact { "" } else { "about " }, if stage.needs_cache() { " of cache" } else { "" });
    let needed = ledger.need(stage).likely;
    let left = needed + headroom.likely;
    let have = match stage {
        _ if headroom.likely >= -PRINTED_GIB / 2.0 => {
            let (spare, margin) = (headroom.likely.abs(), headroom.margin);
            format!("that leaves {spare:.2} GiB, and the margin for errors in our estimate is {margin:.2}")
        }
        Stage::FreeCheck => format!("{left:.2} are free"),
        Stage::Budget => limit(prediction, left),
        _ if left < 0.0 => format!("the card is already {:.2} GiB short without that", -left),
        _ => format!("about {left:.2} GiB are left for it"),
    };
    format!("{name} {about}{needed:.2} GiB{kind}; {have}{failure}")
}

fn limit(prediction: &Prediction, gib: f64) -> String {
    if !prediction.ledger.limit.is_some_and(|limit| limit.is_for_host) {
        return format!("the budget is {gib:.2}");
    }
    let reserve = host_reserve_gib(prediction.ledger.likely(Part::Card));
    format!("this memory is the host's too, which hangs if it runs out, so it keeps {reserve:.1} and {gib:.2} remain")
}

/// The steps that are cheaper than the most costly one taken, and were not taken.
pub fn passed_over(situation: &Situation, plan: &Plan, is_dead_end: bool) -> Vec<PassedOver> {
    let end = if is_dead_end { situation.ladder.rungs.len() } else { plan.rungs().next_back().unwrap_or(0) };
    let scope = situation.scope(&situation.held);
    let typed = situation.predict(&situation.held);
    let tightest = |prediction: &Prediction| {
        let short = typed.stages().filter(|(_, headroom)| headroom.likely < 0.0);
        short
            .filter_map(|(stage, _)| prediction.headroom[stage])
            .map(|headroom| headroom.likely)
            .fold(f64::INFINITY, f64::min)
    };
    let why = |index: usize| {
        let rung = &situation.ladder.rungs[index];
        let moves = match situation.moves(index, &scope) {
            _ if !typed.stages().any(|(stage, headroom)| headroom.likely < 0.0 && situation.treats(index, stage)) => {
                return "it treats nothing that is short".into();
            }
            Err(why) => return why.into(),
            Ok(_) if rung.sizes_cache() => return "it would not make enough room to spare another step".into(),
            Ok(moves) => moves,
        };
        if plan.rungs().any(|other| situation.ladder.rungs[other].clashes_with(rung)) {
            return "a more costly step takes its place".into();
        }
        let mut furthest = plan.clone();
        moves.last().into_iter().for_each(|last| furthest.take(situation.ladder, index, last.clone()));
        match tightest(&situation.predict(&furthest)) - tightest(&situation.predict(plan)) {
            gib if gib < -0.005 => format!("it would cost {:.2} GiB more than it frees", -gib),
            gib if gib >= 0.005 => format!("the {gib:.2} GiB that it would free are not needed, or too few to matter"),
            _ => "it would free nothing where memory is short".into(),
        }
    };
    let is_listed = |index: &usize| {
        let rung = &situation.ladder.rungs[*index];
        // At a dead end every step that could be used was, at its limit.
        let was_used = plan.has(*index) || is_dead_end && situation.moves(*index, &scope).is_ok();
        let frees_memory =
            !rung.about.flags.is_empty() && rung.about.causes.iter().any(|cause| cause.is_device_memory());
        frees_memory && !was_used && !rung.is_implied
    };
    (0..end)
        .filter(is_listed)
        .map(|index| PassedOver { step: situation.ladder.rungs[index].name().into(), why: why(index) })
        .collect()
}
