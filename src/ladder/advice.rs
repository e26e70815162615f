//! Hints: what would spare a costly step, or make a command fit. None advises against the user's policy.

use super::plan::Plan;
use super::search::{Candidate, Found, search};
use super::situation::Situation;
use super::steps::{offload, spread};
use super::{Demands, Ladder, Loss, failures, hardware};
use crate::detect::{Cause, Diagnosis, Figure, Sign};
use crate::memory::{Card, Part, Stage, Target};
use crate::text::thousands;
use crate::vllm::{Feature, Flags, flag};

/// The advice for each failure that this log shows.
pub fn for_log(log: &Diagnosis, ladder: &Ladder) -> Vec<String> {
    let is_allowed = |(step, flag): &(&str, &str)| ladder.may_advise(step, flag);
    let known = failures::found_in(log).filter(|failure| failure.like_steps.iter().all(is_allowed));
    below_floor(log, ladder).into_iter().chain(known.map(failures::Failure::hint)).collect()
}

/// A floor other than our default is the user's own.
fn may_go_below_floor(ladder: &Ladder) -> bool {
    ladder.demands.context_floor() == Demands::DEFAULT_MIN_CONTEXT && ladder.may_advise("cap_context", flag::CONTEXT)
}

fn below_floor(log: &Diagnosis, ladder: &Ladder) -> Option<String> {
    let tokens = log.figures.count(Figure::EstimatedMaxLen).filter(|_| log.cause == Cause::KvCapacity)?;
    (tokens < Demands::DEFAULT_MIN_CONTEXT && may_go_below_floor(ladder)).then(|| {
        format!(
            "only a context below the usual floor fits these flags: if that will do, pass `--max-model-len {tokens}`"
        )
    })
}

/// The user's own setting that stands in the way, which the ladder may not raise.
pub fn users_ceiling(typed: &Flags, cause: Cause, log: &Diagnosis, demands: &Demands) -> Option<String> {
    let is_cache_fixed = typed.has(flag::CACHE_BYTES) || typed.has("num-gpu-blocks-override");
    let taken =
        log.figure(Figure::WeightsGib).zip(log.figure(Figure::TotalGib)).map(|(weights, total)| weights / total);
    let (name, setting) = match typed.float(flag::SHARE) {
        Some(share) if taken > Some(share) => {
            (flag::SHARE, format!("the weights alone take more than your `--{} {share}`", flag::SHARE))
        }
        _ if cause != Cause::KvCapacity => return None,
        _ if is_cache_fixed => (flag::CACHE_BYTES, "you fixed the cache size".into()),
        Some(share) if share < 0.9 => (flag::SHARE, format!("you set `--{} {share}`", flag::SHARE)),
        _ => return None,
    };
    let hint = format!("{setting}, and the ladder never raises your values: raise it if the memory is free");
    (!demands.keep.contains(name)).then_some(hint)
}

/// For a refusal. `furthest` is the plan that has every useful step at its limit.
pub(super) fn what_would_fit(situation: &Situation, furthest: &Candidate, log: &Diagnosis) -> Vec<String> {
    let (ladder, prediction, ledger) = (situation.ladder, &furthest.prediction, &furthest.prediction.ledger);
    let (demands, cause) = (&ladder.demands, furthest.cause_of_refusal(log));
    let is_within_card = |gib: &f64| !ledger[Part::Card].is_known() || *gib < ledger.free().likely;
    let budget_gib =
        demands.binding_budget_gib(ledger).map(|gib| gib + prediction.missing_gib()).filter(is_within_card);
    let mut hints = Vec::from_iter(budget_gib.map(|gib| format!("raise `--ladder-budget` above {gib:.1}GiB")));
    hints.extend(demands.target.and_then(|target| nearest_target(situation, furthest, target)));
    hints.extend(users_ceiling(situation.typed, cause, log, demands));
    let is_at_floor = prediction.knobs.max_len == demands.min_context && may_go_below_floor(ladder);
    let has_some_cache = prediction.missing_gib() < ledger.likely(Part::Request);
    if furthest.first_short_stage() == Some(Stage::Capacity) && is_at_floor && has_some_cache {
        let floor = thousands(demands.min_context);
        hints.push(format!("a context below the floor of {floor} may fit: lower `--ladder-min-context`"));
    }
    let is_cache_fixed = situation.knobs(&Plan::default()).fixed_cache_gib.is_some();
    if is_cache_fixed && cause == Cause::KvCapacity || situation.facts.shows(Sign::Cpu) {
        return hints;
    }
    if budget_gib.is_none() {
        hints.extend(hardware::hint(situation, demands.context_floor()));
    }
    let offload = prediction.knobs.offload_gib;
    if let Some(least) = demands.min_speed {
        hints.push(format!("no offload was counted that would leave under {}", offload::speed(least)));
    } else if let Some(free) = situation.facts.host_free_gib.filter(|_| offload > 0.0) {
        hints.push(format!("offload was counted up to {offload} GiB a GPU, with {free:.0} GiB of the host's RAM free"));
    }
    hints
}

/// The most requests at the target's length, and the longest at its count, that the furthest plan's cache would hold.
fn nearest_target(situation: &Situation, furthest: &Candidate, target: Target) -> Option<String> {
    let headroom = situation.predict(&furthest.plan).headroom[Stage::Target]?;
    let cache = headroom.likely - headroom.margin + furthest.prediction.ledger.likely(Part::Target);
    let plan = &furthest.plan;
    let requests = (cache / situation.request_gib(target.tokens, plan)?) as u64;
    let is_held =
        |tokens: &u64| situation.request_gib(*tokens, plan).is_some_and(|gib| gib * target.requests as f64 <= cache);
    let lengths: Vec<u64> = (1..target.tokens.min(1 << 24) / 256).map(|part| part * 256).collect();
    let longest = lengths.partition_point(is_held).checked_sub(1).map(|index| lengths[index]);
    let by_count = (1..target.requests).contains(&requests).then(|| format!("{requests}x{}", target.tokens));
    let nearest: Vec<_> =
        by_count.into_iter().chain(longest.map(|tokens| format!("{}x{tokens}", target.requests))).collect();
    (!nearest.is_empty())
        .then(|| format!("the nearest targets that would fit, with every step at its limit: {}", nearest.join(" and ")))
}

/// What would avoid a costly result: offload, or under a quarter of the context. `context` is the one served.
pub(super) fn way_out(situation: &Situation, plan: &Plan, context: Option<u64>) -> Vec<String> {
    let (typed, now) = (situation.knobs(&Plan::default()), situation.knobs(plan));
    let context = context.or(now.knows_max_len.then_some(now.max_len)).filter(|_| typed.knows_max_len);
    let is_short = context.is_some_and(|context| 4 * context < typed.max_len);
    let wanted = if is_short { typed.max_len } else { context.unwrap_or(now.max_len) };
    let is_costly = is_short || now.offload_gib > typed.offload_gib;
    let may_help = is_costly && typed.fixed_cache_gib.is_none() && !situation.facts.shows(Sign::Cpu);
    let more_memory = if !may_help {
        None
    } else if situation.ladder.demands.binding_budget_gib(&situation.predict(plan).ledger).is_some() {
        Some("a larger `--ladder-budget` would need fewer steps".into())
    } else {
        hardware::hint(situation, wanted)
    };
    [idle_gpus(situation, plan), vision_tower(situation, plan), more_memory].into_iter().flatten().collect()
}

/// Says so if the cache holds fewer full-length requests than the user asked for.
pub fn missed_concurrency(demands: &Demands, held: f64) -> Option<String> {
    let asked = demands.min_concurrency;
    (asked > 1.0 && held < asked).then(|| {
        format!("`--ladder-min-concurrency` asks for {asked} full-length requests, and the cache holds about {held:.1}; `--ladder-target` would insist")
    })
}

/// Cards that are only visible may be meant for another service, so a cheap step is taken before them.
fn idle_gpus(situation: &Situation, plan: &Plan) -> Option<String> {
    let scope = situation.scope(&Plan::default());
    let gpus = spread::most_gpus(&scope, None).ok().filter(|_| !situation.facts.are_gpus_allotted)?;
    let (_, costly) = situation.most_costly(plan)?;
    let gives_up = situation.ladder.rungs[costly].about.causes.contains(&Cause::KvCapacity);
    let is_spread = situation.knobs(plan).split != scope.knobs.split;
    let list = (0..gpus).map(|index| index.to_string()).collect::<Vec<_>>().join(",");
    let variable = if situation.facts.card().is_some_and(Card::is_amd) { "HIP" } else { "CUDA" };
    (gives_up && !is_spread && scope.steps.contains(&"allotted_gpus")).then(|| {
        format!(
            "{gpus} GPUs are idle here; to use them before anything is given up, set {variable}_VISIBLE_DEVICES={list}"
        )
    })
}

/// Says so if the sequences were cut only because of the vision tower.
fn vision_tower(situation: &Situation, plan: &Plan) -> Option<String> {
    let seqs = situation.knobs(&Plan::default()).seqs;
    if !situation.facts.is_multimodal()
        || !situation.facts.has(Feature::TextOnlyFlag)
        || !situation.ladder.may_advise("text_only", flag::TEXT_ONLY)
        || situation.knobs(plan).seqs >= seqs
    {
        return None;
    }
    let typed = situation.typed.with(&[format!("--{}", flag::TEXT_ONLY)]);
    let mut without_tower = situation.clone();
    without_tower.typed = &typed;
    let Found::Fits(best) = search(&without_tower, |_| true) else { return None };
    let more = best.prediction.knobs.seqs;
    (more > situation.knobs(plan).seqs).then(|| {
        format!(
            "the vision tower costs sequences: for text alone, `--{}` would free it and allow {more}",
            flag::TEXT_ONLY
        )
    })
}

/// Says so if a step that the record lacks would now spare its most costly one, or all of them.
pub(super) fn better_than_record(situation: &Situation, recorded: &Plan) -> Option<String> {
    let rungs = &situation.ladder.rungs;
    let (place, costly) =
        situation.most_costly(recorded).filter(|(_, rung)| rungs[*rung].about.loss > Loss::Nothing)?;
    let is_slow = rungs[costly].about.loss == Loss::MuchSpeed;
    if !is_slow && !situation.facts.are_gpus_allotted {
        return None;
    }
    let Found::Fits(best) = search(situation, |_| true) else { return None };
    let (new_place, instead) = situation.most_costly(&best.plan)?;
    let is_better =
        new_place < place && !recorded.has(instead) && (is_slow || rungs[instead].about.loss == Loss::Nothing);
    is_better.then(|| {
        let (instead, costly) = (rungs[instead].name(), rungs[costly].name());
        format!(
            "a better server is within reach: by estimate {instead} would spare {costly}; `--ladder-fresh` tries it"
        )
    })
}
