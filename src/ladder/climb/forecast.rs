//! What a launch would take, by estimate.

use serde::Serialize;

use crate::detect::{Figure, Sign};
use crate::ladder::plan::Plan;
use crate::ladder::{Climb, Layout, PassedOver, advice, reasons};
use crate::memory::{Amount, Item, Prediction, Row, Source};
use crate::text::round;
use crate::vllm::flag;

/// The figures of `plan`, for the flags that the climb would launch with.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Forecast {
    /// Per GPU, after any offload.
    pub weights_gib: Option<f64>,
    pub working_gib: Option<f64>,
    pub cache_gib: Option<f64>,
    pub kv_tokens: Option<u64>,
    pub context: Option<u64>,
    /// The cache that one request of the full context needs.
    pub kv_needed_gib: Option<f64>,
    pub share: f64,
    /// The CUDA context, which lies outside the working memory.
    #[serde(skip)]
    pub context_gib: f64,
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

impl Forecast {
    pub fn layout(&self, total_gib: f64, others_gib: f64) -> Option<Layout> {
        let (weights, working) = (self.weights_gib?, self.working_gib? + self.context_gib);
        Some(Layout::new(Some(total_gib), others_gib, Some(weights), working, self.cache_gib?))
    }
}

impl Climb {
    pub fn forecast(&self) -> Forecast {
        self.with_situation(|situation| {
            let Prediction { knobs, ledger, .. } = situation.predict(&self.plan);
            let refusal = knobs.refusal(&situation.known.deployment(&self.flags()));
            let problem = self.facts.model.as_ref().and_then(|model| {
                model.weights(&knobs.load()).and(model.request(knobs.context, &knobs.paging())).err()
            });
            let weights = known(ledger.weights);
            let estimated =
                weights.and(known(ledger.card)).filter(|_| refusal.is_none()).map(|_| ledger.cache().likely.max(0.0));
            let cache = knobs.fixed_cache_gib.map_or(estimated, |gib| (gib > 0.0).then_some(gib));
            let context = knobs.profiled_context;
            let request = context.and_then(|tokens| situation.request_gib(tokens, &self.plan));
            let tokens = (cache.zip(request.filter(|gib| *gib > 0.0)).zip(context))
                .map(|((cache, request), context)| (cache / request * context as f64 + 1e-6) as u64);
            let fits_card = |weights: f64| weights + cache.unwrap_or(0.0) <= ledger.free().likely;
            let has_room = |cache: f64, request: f64| cache >= request.max(ledger.needed_cache().likely);
            Forecast {
                weights_gib: weights.map(|gib| round(gib, 3)),
                working_gib: weights.map(|_| round(ledger.working().likely, 2)),
                cache_gib: cache.map(|gib| round(gib, 2)),
                kv_tokens: tokens.map(|tokens| tokens / knobs.block_tokens * knobs.block_tokens),
                context,
                kv_needed_gib: request.map(|gib| round(gib.abs(), 2)),
                share: knobs.share,
                refusal,
                unsized_because: problem.map(str::to_owned),
                context_gib: ledger.context.gib.likely,
                reserve_gib: ledger.reserve().likely,
                is_cache_fixed: knobs.fixed_cache_gib.is_some(),
                has_room: (estimated.and(cache).zip(request).zip(weights))
                    .map(|((cache, request), weights)| has_room(cache, request) && fits_card(weights)),
            }
        })
    }

    /// The ledger of the last launch as its log corrects it, or before any launch that of the first.
    pub fn ledger(&self) -> Vec<Row> {
        self.with_situation(|situation| {
            let last = situation.launches.last();
            let Prediction { knobs, ledger, .. } =
                situation.predict(last.map_or(&self.plan, |(_, launch)| &launch.plan));
            let stated = last.and_then(|(number, launch)| Some((*number, launch.log.figure(Figure::KvAvailableGib)?)));
            ledger.rows(&knobs, stated.map(|(number, gib)| Item::new(Amount::exact(gib), Source::Measured(number))))
        })
    }

    pub fn passed_over(&self, is_dead_end: bool) -> Vec<PassedOver> {
        self.with_situation(|situation| reasons::passed_over(situation, &self.plan, is_dead_end))
    }

    /// What would avoid a dear result: offload, or under a quarter of the context. `context` is the one served.
    pub fn way_out(&self, context: Option<u64>) -> Vec<String> {
        self.with_situation(|situation| {
            let (typed, now) = (situation.known.knobs(&Plan::default()), situation.known.knobs(&self.plan));
            let context = context.or(now.knows_context.then_some(now.context)).filter(|_| typed.knows_context);
            let is_short = context.is_some_and(|context| 4 * context < typed.context);
            let wanted = if is_short { typed.context } else { context.unwrap_or(now.context) };
            let is_dear = is_short || now.offload_gib > typed.offload_gib;
            if is_dear && typed.fixed_cache_gib.is_none() && !self.facts.shows(Sign::Cpu) {
                advice::other_hardware(situation, wanted)
            } else {
                vec![]
            }
        })
    }

    /// The share in force, where it is known and the cache follows from it.
    pub fn share(&self) -> Option<f64> {
        let flags = self.flags();
        flags.float(flag::SHARE).or(self.facts.default_share(&flags)).filter(|_| !flags.has(flag::CACHE_BYTES))
    }

    /// How many sequences may run at once.
    pub fn seqs(&self) -> u64 {
        self.with_situation(|situation| situation.known.knobs(&self.plan).seqs)
    }
}

fn known(item: Item) -> Option<f64> {
    item.is_known().then_some(item.gib.likely)
}
