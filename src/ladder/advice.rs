//! What would spare a costly step, or make a command fit.

use super::plan::Plan;
use super::search::{Candidate, Found, search};
use super::situation::Situation;
use super::steps::offload;
use super::steps::spread::{self, Spread};
use super::{Demands, Ladder, Loss};
use crate::detect::{Cause, Diagnosis, Figure, Sign};
use crate::memory::policy::NEIGHBOUR_GIB;
use crate::memory::{Budget, Card, Part, Stage};
use crate::text::thousands;
use crate::vllm::{Feature, Flags, flag};

/// Checkpoints as a part of their 16-bit size. Their embeddings, and a scale for each group of weights, stay wide.
const FORMATS: [(&str, f64); 2] = [("an 8-bit (FP8)", 0.55), ("a 4-bit (AWQ, GPTQ or NVFP4)", 0.32)];
/// The part of a card that weights and cache can count on.
const USABLE: f64 = 0.92;
/// The default of `--ladder-min-context`.
const USUAL_FLOOR: u64 = 4096;

/// The user's own setting that stands in the way, which the ladder may not raise.
pub fn users_ceiling(typed: &Flags, cause: Cause, log: &Diagnosis) -> Option<String> {
    let is_cache_fixed = typed.has(flag::CACHE_BYTES) || typed.has("num-gpu-blocks-override");
    let taken =
        log.figure(Figure::WeightsGib).zip(log.figure(Figure::TotalGib)).map(|(weights, total)| weights / total);
    let setting = match typed.float(flag::SHARE) {
        Some(share) if taken > Some(share) => {
            format!("the weights alone take more than your `--{} {share}`", flag::SHARE)
        }
        _ if cause != Cause::KvCapacity => return None,
        _ if is_cache_fixed => "you fixed the cache size".into(),
        Some(share) if share < 0.9 => format!("you set `--{} {share}`", flag::SHARE),
        _ => return None,
    };
    Some(format!("{setting}, and the ladder never raises your values: raise it if the memory is free"))
}

fn short_stage(utmost: &Candidate) -> Option<Stage> {
    utmost.prediction.stages().find(|(_, headroom)| headroom.likely < 0.0).map(|(stage, _)| stage)
}

/// The log's cause, or before any launch that of the first stage that is short.
pub(super) fn cause_of_refusal(utmost: &Candidate, log: &Diagnosis) -> Cause {
    if log.cause == Cause::None { short_stage(utmost).map_or(Cause::None, Stage::cause) } else { log.cause }
}

pub(super) fn what_would_fit(
    situation: &Situation,
    utmost: &Candidate,
    log: &Diagnosis,
    is_over_budget: bool,
) -> Vec<String> {
    let ledger = &utmost.prediction.ledger;
    let demands = &situation.ladder.demands;
    let (short, cause) = (short_stage(utmost), cause_of_refusal(utmost, log));
    let mut hints = Vec::from_iter(users_ceiling(situation.typed, cause, log));
    // A higher floor is the user's own.
    let is_at_floor = utmost.prediction.knobs.max_len == demands.min_context && demands.min_context == USUAL_FLOOR;
    if short == Some(Stage::Capacity) && is_at_floor && utmost.prediction.missing_gib() < ledger.likely(Part::Request) {
        let floor = thousands(demands.min_context);
        hints.push(format!("a context below the floor of {floor} may fit: lower `--ladder-min-context`"));
    }
    let is_cache_fixed = situation.knobs(&Plan::default()).fixed_cache_gib.is_some();
    if is_cache_fixed && cause == Cause::KvCapacity || situation.facts.shows(Sign::Cpu) {
        return hints;
    }
    // A refusal for the budget names the budget that would do.
    if !is_over_budget {
        hints.extend(other_hardware(situation, demands.context_floor()));
    }
    let offload = utmost.prediction.knobs.offload_gib;
    if let Some(least) = demands.min_speed {
        hints.push(format!("no offload was counted that would leave under {}", offload::speed(least)));
    } else if let Some(free) = situation.facts.host_free_gib.filter(|_| offload > 0.0) {
        hints.push(format!("offload was counted up to {offload} GiB a GPU, with {free:.0} GiB of the host's RAM free"));
    }
    hints
}

/// What would avoid a costly result: offload, or under a quarter of the context. `context` is the one served.
pub(super) fn way_out(situation: &Situation, plan: &Plan, context: Option<u64>) -> Vec<String> {
    let (typed, now) = (situation.knobs(&Plan::default()), situation.knobs(plan));
    let context = context.or(now.knows_max_len.then_some(now.max_len)).filter(|_| typed.knows_max_len);
    let is_short = context.is_some_and(|context| 4 * context < typed.max_len);
    let wanted = if is_short { typed.max_len } else { context.unwrap_or(now.max_len) };
    let is_costly = is_short || now.offload_gib > typed.offload_gib;
    let may_help = is_costly && typed.fixed_cache_gib.is_none() && !situation.facts.shows(Sign::Cpu);
    let hardware = if may_help { other_hardware(situation, wanted) } else { vec![] };
    let hints = idle_gpus(situation, plan).into_iter().chain(vision_tower(situation, plan)).chain(hardware);
    within_policy(hints.collect(), situation.ladder)
}

/// Leaves out the hints that would change a flag which the user keeps, or whose step they skip.
pub fn within_policy(mut hints: Vec<String>, ladder: &Ladder) -> Vec<String> {
    let skipped = [
        ("text_only", flag::TEXT_ONLY),
        ("smaller_batches", flag::BATCH),
        ("fewer_seqs", flag::SEQS),
        ("fewer_pixels", "mm-processor-kwargs"),
    ];
    let skipped = skipped.into_iter().filter(|(step, _)| ladder.ruled_out.contains(*step)).map(|(_, flag)| flag);
    for name in ladder.demands.keep.iter().map(String::as_str).chain(skipped) {
        hints.retain(|hint| !hint.contains(&format!("--{name}")));
    }
    hints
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

/// What would serve the user's own flags at this length without any step: a card, more of them, or a smaller checkpoint.
fn other_hardware(situation: &Situation, context: u64) -> Vec<String> {
    let typed = situation.predict(&Plan::default());
    if situation.ladder.demands.budget.is_some_and(|budget| budget != Budget::Needed) {
        return vec!["a larger `--ladder-budget` would need fewer steps".into()];
    }
    let (ledger, ladder) = (&typed.ledger, situation.ladder);
    let is_allowed = |step: &str, flag: &str| !ladder.ruled_out.contains(step) && !ladder.demands.keep.contains(flag);
    let may_quantize = is_allowed("quantize", flag::QUANTIZATION) && !situation.facts.is_quantized(situation.typed);
    let may_spread = is_allowed("tensor_parallel", flag::TENSOR_PARALLEL);
    if !ledger.knows_card_and_weights() {
        let smaller = "a quantized checkpoint (FP8 halves the weights; AWQ, GPTQ or NVFP4 leave under a third)";
        let ways = [may_quantize.then_some(smaller), Some(if may_spread { "more GPUs" } else { "a larger card" })];
        return vec![format!("use {}", ways.into_iter().flatten().collect::<Vec<_>>().join(", or "))];
    }
    let context = context.min(typed.knobs.max_len);
    let cache = situation.request_gib(context, &Plan::default()).unwrap_or(0.0).max(ledger.likely(Part::Target));
    let (weights, working) = (ledger.likely(Part::Weights), ledger.working().likely);
    let room = USABLE * ledger.likely(Part::Card) - working;
    let ranks = typed.knobs.split.tensor * typed.knobs.split.pipeline;
    let card = ((weights + working + cache) / USABLE).ceil();
    let card = (card > ledger.likely(Part::Card)).then(|| format!("a card of {card} GiB"));
    let times = (1..=8).map(|power| 1_u64 << power).find(|times| (weights + cache) / *times as f64 <= room);
    let gpus = times.filter(|_| card.is_some() && may_spread).map(|times| {
        let (gpus, has_stages) = (times * ranks, typed.knobs.split.pipeline > 1);
        let Spread { tensor, pipeline } = Spread::over(gpus, situation.facts);
        let stages = if pipeline > 1 || has_stages {
            format!(" --{} {pipeline}", flag::PIPELINE_PARALLEL)
        } else {
            String::new()
        };
        format!("{} such GPUs (`--{} {tensor}{stages}`)", gpus * typed.knobs.split.data, flag::TENSOR_PARALLEL)
    });
    let free_room = room - situation.facts.others_gib();
    let smaller = FORMATS.iter().find(|(_, part)| may_quantize && weights * part + cache <= free_room);
    let smaller = smaller.map(|(name, part)| {
        format!("{name} quantized checkpoint of about {:.0} GiB", (weights * part * ranks as f64).ceil())
    });
    let alone =
        (card.is_none() && situation.facts.others_gib() >= NEIGHBOUR_GIB).then(|| "this card to itself".to_owned());
    let ways: Vec<_> = [alone, card, gpus, smaller].into_iter().flatten().collect();
    let hint = format!("{} tokens would need no sacrifice with {}", thousands(context), ways.join(", or "));
    Vec::from_iter((!ways.is_empty()).then_some(hint))
}
