//! The needs that no launch has shown yet, from the card and the checkpoint.

use super::NEIGHBOUR_GIB;
use super::beliefs::{self, Beliefs};
use super::ground::Ground;
use super::guess::Stage;
use super::need::{Kind, Need};
use super::usage::{self, CONTEXT_GIB};
use crate::detect::{Cause, Sign};
use crate::text::thousands;
use crate::vllm::{Regime, flag};

/// Room beside the share costs cache, so without a failure to show the need it is kept only where that is likely.
const RISK_BESIDE_A_NEIGHBOUR: f64 = 0.3;
const RISK_OF_A_GUARD: f64 = 0.4;

/// The share, where vLLM is certain to refuse it.
pub fn busy_card(ground: Ground) -> Option<Need> {
    let (card, setup) = (ground.facts.card.as_ref()?, ground.setup([]));
    let (free, wanted) = (card.total_gib - card.others_gib, setup.share * card.total_gib);
    let is_checked = ground.facts.release?.checks_free_memory(setup.regime);
    // Every process loses more than this to its CUDA context before vLLM looks.
    let is_certain = is_checked && free - 0.1 < wanted && setup.share <= 1.0 && !card.is_unified;
    let evidence = format!(
        "{free:.2} of {:.2} GiB are free, and a share of {} asks for {wanted:.2} GiB",
        card.total_gib, setup.share
    );
    is_certain.then(|| {
        Need::new(
            Cause::GpuBusy,
            evidence,
            vec![None; ground.ladder.rungs.len()],
            Kind::Free { gib: free - 1.3 * CONTEXT_GIB - if setup.tensor_parallel > 1 { CONTEXT_GIB } else { 0.0 } },
        )
    })
}

/// A setting of the user's that vLLM is expected to refuse, and that no step should paper over.
pub fn refusal(ground: Ground) -> Option<String> {
    let (setup, model) = (ground.setup([]), ground.facts.checkpoint.as_ref().map(|model| &model.architecture));
    if !(0.0..=1.0).contains(&setup.share) {
        return Some(format!("a share of {} is not between 0 and 1", setup.share));
    }
    let (heads, ranks) = (model?.heads, setup.tensor_parallel);
    if !heads.is_multiple_of(ranks) {
        return Some(format!("a tensor parallel size of {ranks} does not divide the model's {heads} heads"));
    }
    let limit = model?.context.filter(|limit| setup.context > *limit && ground.typed.has(flag::CONTEXT))?;
    Some(format!("a context of {} is above the model's {}", thousands(setup.context), thousands(limit)))
}

/// Every stage that can be sized, given the needs that launches have `shown`.
pub fn needs(ground: Ground, beliefs: &Beliefs, shown: &[Need]) -> Vec<Need> {
    let facts = ground.facts;
    let knows_card =
        facts.known_total_gib().is_some() || beliefs.has_evidence && facts.seen.implied_total_gib.is_some();
    let awaits_refusal = shown.iter().all(|need| need.cause == Cause::GpuBusy) && refusal(ground).is_some();
    if !knows_card || facts.shows(Sign::Cpu) || awaits_refusal {
        return vec![];
    }
    let is_measured = shown.iter().any(|need| matches!(need.kind, Kind::Cache { .. }));
    let mut needs = if facts.knows_weights() { inside_the_share(ground) } else { vec![] };
    needs.retain(|need| !(is_measured && matches!(need.kind, Kind::ForeseenCache)));
    let setup = ground.setup([]);
    let is_bound_by_weights = setup.regime == Regime::Extensible || setup.fixed_cache_gib.is_some();
    if facts.knows_weights() || beliefs.has_evidence || !is_bound_by_weights {
        needs.extend(beside_the_share(ground, shown));
    }
    needs
}

fn foreseen(ground: Ground, cause: Cause, evidence: impl Into<String>, kind: Kind) -> Need {
    Need::new(cause, evidence, vec![None; ground.ladder.rungs.len()], kind)
}

fn inside_the_share(ground: Ground) -> Vec<Need> {
    let (facts, point) = (ground.facts, ground.point(&vec![]));
    let (setup, usage) = (&point.setup, &point.usage);
    let room = facts.total_gib() - facts.others_gib();
    let weights = format!("the weights take {:.1} GiB a GPU, and {room:.1} GiB are free", usage.weights);
    let request = match usage::request_gib(setup.context as f64, setup, facts) {
        Some(gib) => format!("one request of {} tokens needs {gib:.1} GiB of cache", thousands(setup.context)),
        None => "the cache needs room".into(),
    };
    let cache = match beliefs::typical(facts).cache(&point) {
        left if left >= 0.05 => format!("{request}, and about {left:.1} GiB are left for it"),
        _ => format!("{weights}; with working memory, a share of {} leaves no cache", setup.share),
    };
    let is_cache_sizable = setup.fixed_cache_gib.is_none_or(|gib| gib > 0.0 && usage.request > 0.0);
    let profiling = "the profiling run needs room beside the weights";
    let needs = [
        Some(foreseen(ground, Cause::Weights, weights, Kind::Foreseen(&[Stage::Weights]))),
        Some(foreseen(ground, Cause::Activations, profiling, Kind::Foreseen(Stage::PROFILING))),
        is_cache_sizable.then(|| foreseen(ground, Cause::KvCapacity, cache, Kind::ForeseenCache)),
    ];
    needs.into_iter().flatten().collect()
}

/// What comes after the cache. These may lower the share only where something else already has.
fn beside_the_share(ground: Ground, shown: &[Need]) -> impl Iterator<Item = Need> {
    let (facts, setup) = (ground.facts, ground.setup([]));
    let overflowed = |need: &Need| matches!(need.kind, Kind::Oom(_)) && need.yields_to_share(facts);
    let is_crowded = facts.others_gib() >= NEIGHBOUR_GIB || shown.iter().any(|need| need.cause == Cause::GpuBusy);
    let (risk, is_guard) = match () {
        () if shown.iter().any(overflowed) => (None, false),
        () if is_crowded || setup.regime == Regime::Extensible || setup.fixed_cache_gib.is_some() => {
            (Some(RISK_BESIDE_A_NEIGHBOUR), false)
        }
        () => (Some(RISK_OF_A_GUARD), true),
    };
    let stages: [(_, &[_], _); 3] = [
        (Cause::KvAllocation, &[Stage::Allocation], "the cache needs room beside the weights and other processes"),
        (Cause::GraphCapture, &[Stage::Capture], "CUDA graphs need room beside the cache"),
        (Cause::Warmup, Stage::WARMUP, "the warm-up needs room beside the cache"),
    ];
    stages.into_iter().map(move |(cause, stages, evidence)| {
        let need = foreseen(ground, cause, evidence, Kind::Foreseen(stages));
        Need { risk: risk.unwrap_or(need.risk), is_guard, ..need }
    })
}
