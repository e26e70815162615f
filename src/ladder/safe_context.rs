//! Fits the context of a plan for which a launch that would start is to be ended.

use super::plan::Plan;
use super::search::NOISE_GIB;
use super::situation::Situation;
use super::step::{Effect, Move};
use crate::memory::{JITTER_GIB, Prediction, Stage};
use crate::vllm::Context;

/// A miss here costs two launches, its own and the way back, so a cut leaves room for this part of another request.
const SPARE_REQUESTS: f64 = 0.05;
/// Where a peak grows with the context, it may grow by this part more than we reckon.
const DOUBT_OF_GROWTH: f64 = 0.25;
/// The lengths are searched in this many ranges, the longest first.
const RANGES: usize = 16;

/// `plan` with the longest context at which it is as sure to start as `running` is; `None` if it is at no length.
pub fn fit(situation: &Situation, plan: &Plan, running: &Plan) -> Option<Plan> {
    let (known, now) = (situation.known, situation.predict(running));
    let cut = known.ladder.rungs.iter().position(|rung| rung.about.effect == Effect::Shortens);
    let Some(cut) = cut.filter(|_| plan.over(known.typed).context() != Context::Auto) else {
        return is_safe(&situation.predict(plan), &now, 0.0).then(|| plan.clone());
    };
    let whole = plan.without(cut);
    let next = situation.predict(&whole);
    let has_same_steps = whole == running.without(cut);
    let is_only_longer = has_same_steps && next.ledger.working() == now.ledger.working();
    let is_held = next.slack(Stage::Capacity).is_some_and(|slack| slack.likely >= JITTER_GIB);
    if is_only_longer && is_held || is_safe(&next, &now, 0.0) {
        return Some(whole);
    }
    let with = |length: &Move| {
        let mut plan = whole.clone();
        plan.insert(cut, length.clone());
        plan
    };
    let spare_requests = SPARE_REQUESTS + (known.ladder.demands.min_concurrency - 1.0).max(0.0);
    let lengths = known.moves(cut, &known.scope(&Plan::default())).ok()?;
    let fits = |length: &Move| {
        let next = situation.predict(&with(length));
        let growth = if has_same_steps { (next.ledger.peak().likely - now.ledger.peak().likely).max(0.0) } else { 0.0 };
        is_safe(&next, &now, spare_requests * next.ledger.request.gib.likely + DOUBT_OF_GROWTH * growth)
    };
    // A shorter context can take more memory, where more videos of its length fill a batch. So no bisection alone.
    let mut ranges = lengths.chunks(lengths.len().div_ceil(RANGES).max(1));
    let range = ranges.find(|range| range.last().is_some_and(fits))?;
    range.get(range.partition_point(|length| !fits(length))).map(with)
}

fn is_safe(next: &Prediction, now: &Prediction, spare_cache_gib: f64) -> bool {
    let running = |stage| now.slack(stage).map_or(0.0, |slack| slack.likely);
    next.slacks().all(|(stage, slack)| match stage {
        Stage::Capacity => slack.careful >= spare_cache_gib - NOISE_GIB,
        _ if stage.needs_cache() => slack.careful.max(slack.likely - JITTER_GIB) >= -NOISE_GIB,
        Stage::Encoder | Stage::Forward if running(stage) > 0.0 => slack.likely >= DOUBT_OF_GROWTH * running(stage),
        // A risk that the running launch has as well is no reason to keep it.
        _ => slack.likely >= running(stage).min(0.0) - NOISE_GIB,
    })
}
