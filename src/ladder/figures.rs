//! What a launch would take, by estimate.

use serde::Serialize;

use super::Layout;
use super::plan::Plan;
use super::situation::Situation;
use super::steps::{cap_context, offload};
use crate::detect::Figure;
use crate::memory::{Amount, Item, Ledger, Part, Prediction, Row, Source, Stage};
use crate::text::round;

/// The figures of `plan`, for the flags that the climb would launch with.
#[derive(Clone, Debug, Default, Serialize)]
pub struct PlanFigures {
    /// Per GPU, after any offload.
    pub weights_gib: Option<f64>,
    pub working_gib: Option<f64>,
    pub cache_gib: Option<f64>,
    pub kv_tokens: Option<u64>,
    pub context: Option<u64>,
    /// The cache that one request of the full context needs.
    pub kv_needed_gib: Option<f64>,
    pub share: f64,
    /// The context as it will be served, which under `auto` is what the cache holds.
    #[serde(skip)]
    pub served_context: Option<u64>,
    #[serde(skip)]
    pub typed_context: Option<u64>,
    /// How many requests of the served context the cache holds.
    #[serde(skip)]
    pub concurrency: Option<f64>,
    #[serde(skip)]
    pub seqs: u64,
    #[serde(skip)]
    pub speed_bound: Option<f64>,
    /// Whether a step costs a little speed.
    #[serde(skip)]
    pub is_slower: bool,
    /// The CUDA context, which lies outside the working memory.
    #[serde(skip)]
    pub cuda_context_gib: f64,
    /// What vLLM leaves free on the card, whatever its share.
    #[serde(skip)]
    pub reserve_gib: f64,
    #[serde(skip)]
    pub is_cache_fixed: bool,
    /// Whether the estimate leaves room for that request; `None` where a part of it is unknown.
    #[serde(skip)]
    pub has_room: Option<bool>,
    /// Why vLLM is expected to refuse the command before memory matters.
    #[serde(skip)]
    pub refusal: Option<String>,
    /// Why the model's weights or cache cannot be sized.
    #[serde(skip)]
    pub unsized_because: Option<String>,
}

impl PlanFigures {
    pub fn of(situation: &Situation, plan: &Plan) -> Self {
        let (facts, Prediction { knobs, ledger, headroom }) = (situation.facts, situation.predict(plan));
        let refusal = knobs.refusal(facts);
        let problem = facts
            .model()
            .and_then(|model| model.weights(&knobs.load()).and(model.request(knobs.max_len, &knobs.paging())).err());
        let weights =
            ledger[Part::Weights].is_known().then(|| Ledger::estimate(&knobs, facts).weights_on_card().likely);
        let is_sized = ledger.knows_card_and_weights() && refusal.is_none();
        let cache = match ledger.fixed_cache_gib {
            Some(gib) => (gib > 0.0).then_some(gib),
            None => is_sized.then(|| ledger.cache().likely.max(0.0)),
        };
        let context = knobs.profiled_len;
        let request = context.and_then(|tokens| situation.request_gib(tokens, plan));
        let tokens = (cache.zip(request.filter(|gib| *gib > 0.0)).zip(context))
            .map(|((cache, request), context)| (cache / request * context as f64 + 1e-6) as u64);
        // Under `auto` the cache need not hold the whole context.
        let has_room = |cache: f64| {
            cache >= ledger.needed_cache().likely && ledger.weights_on_card().likely + cache <= ledger.free().likely
        };
        // A stated cache is known even where the card and the weights are not.
        let held = cache.or(headroom[Stage::Capacity].map(|headroom| headroom.likely + ledger.likely(Part::Request)));
        let served_context = if knobs.knows_max_len {
            context
        } else {
            context.zip(held).and_then(|(most, gib)| longest_held(situation, plan, most, gib))
        };
        let served_gib = served_context.and_then(|tokens| situation.request_gib(tokens, plan)).filter(|gib| *gib > 0.0);
        Self {
            served_context,
            typed_context: situation.knobs(&Plan::default()).profiled_len,
            concurrency: held.zip(served_gib).map(|(cache, request)| cache / request),
            seqs: knobs.seqs,
            speed_bound: offload::speed_bound(&knobs, facts),
            is_slower: plan.rungs().any(|rung| situation.ladder.rungs[rung].about.is_slower),
            weights_gib: weights.map(|gib| round(gib, 3)),
            working_gib: weights.map(|_| round(ledger.working().likely, 2)),
            cache_gib: cache.map(|gib| round(gib, 2)),
            kv_tokens: tokens.map(|tokens| tokens / knobs.block_tokens * knobs.block_tokens),
            context,
            kv_needed_gib: request.map(|gib| round(gib.abs(), 2)),
            share: knobs.share,
            refusal,
            unsized_because: problem.map(str::to_owned),
            cuda_context_gib: ledger.likely(Part::CudaContext),
            reserve_gib: ledger.reserve().likely,
            is_cache_fixed: knobs.fixed_cache_gib.is_some(),
            has_room: cache.filter(|_| is_sized && request.is_some()).map(has_room),
        }
    }

    pub fn layout(&self, total_gib: f64, others_gib: f64) -> Option<Layout> {
        let (weights, working) = (self.weights_gib?, self.working_gib? + self.cuda_context_gib);
        Some(Layout::new(Some(total_gib), others_gib, Some(weights), working, self.cache_gib?))
    }
}

/// The longest round length, up to `most`, of which a cache holds one request.
fn longest_held(situation: &Situation, plan: &Plan, most: u64, cache_gib: f64) -> Option<u64> {
    let shorter = |tokens: &u64| Some(cap_context::round_down(tokens - 1)).filter(|tokens| *tokens > 0);
    let lengths: Vec<u64> = std::iter::successors(Some(most.clamp(1, 1 << 32)), shorter).collect();
    let is_too_long = |tokens: &u64| situation.request_gib(*tokens, plan).is_none_or(|gib| gib > cache_gib);
    lengths.get(lengths.partition_point(is_too_long)).copied()
}

/// The ledger of the last launch as its log corrects it, or before any launch that of this plan.
pub fn ledger_rows(situation: &Situation, plan: &Plan) -> Vec<Row> {
    let last = situation.launches.last();
    let Prediction { knobs, ledger, .. } = situation.predict(last.map_or(plan, |launch| &launch.plan));
    let stated = last.and_then(|launch| Some((launch.number, launch.log.figure(Figure::KvAvailableGib)?)));
    ledger.rows(&knobs, stated.map(|(number, gib)| Item::new(Amount::exact(gib), Source::Measured(number))))
}
