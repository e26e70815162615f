//! What a launch would take, by estimate.

use serde::Serialize;

use super::{Climb, Layout};
use crate::memory::{self, Deployment, Item, Knobs, Ledger};
use crate::text::{round, thousands};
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
    #[serde(skip)]
    pub is_cache_fixed: bool,
    /// Whether the estimate leaves room for that request; `None` where a part of it is unknown.
    #[serde(skip)]
    pub has_room: Option<bool>,
    /// Why vLLM is expected to refuse the command before memory matters.
    #[serde(skip)]
    pub refusal: Option<String>,
}

impl Forecast {
    pub fn layout(&self, total_gib: f64, others_gib: f64) -> Option<Layout> {
        let (weights, working) = (self.weights_gib?, self.working_gib? + self.context_gib);
        Some(Layout::new(Some(total_gib), others_gib, Some(weights), working, self.cache_gib?))
    }
}

impl Climb {
    pub fn forecast(&self) -> Forecast {
        let facts = &self.facts;
        let deployment = Deployment {
            release: facts.release,
            card: facts.card.as_ref(),
            model: facts.model.as_ref(),
            has_cpu_cache_variable: facts.has_cpu_cache_variable,
            ..Deployment::default()
        };
        let flags = self.ground().flags(self.plan().iter().flatten());
        let knobs = Knobs::read(&flags, &deployment, self.ground().ladder.min_context);
        let ledger = Ledger::estimate(&knobs, &deployment);
        let refusal = refusal(&knobs, &deployment);
        let weights = known(ledger.weights);
        let estimated =
            weights.and(known(ledger.card)).filter(|_| refusal.is_none()).map(|_| ledger.cache().likely.max(0.0));
        let cache = knobs.fixed_cache_gib.map_or(estimated, |gib| (gib > 0.0).then_some(gib));
        let context = knobs.profiled_context;
        let request = context.and_then(|tokens| known(memory::request(tokens, &knobs, &deployment)));
        let tokens = (cache.zip(request.filter(|gib| *gib > 0.0)).zip(context))
            .map(|((cache, request), context)| (cache / request * context as f64 + 1e-6) as u64);
        let fits_card = |weights: f64| weights + cache.unwrap_or(0.0) <= ledger.free().likely;
        let has_room = |cache: f64, request: f64| cache > 0.0 && cache >= request.max(ledger.states.gib.likely);
        Forecast {
            weights_gib: weights.map(|gib| round(gib, 3)),
            working_gib: weights.map(|_| round(ledger.working().likely, 2)),
            cache_gib: cache.map(|gib| round(gib, 2)),
            kv_tokens: tokens.map(|tokens| tokens / knobs.block_tokens * knobs.block_tokens),
            context,
            kv_needed_gib: request.map(|gib| round(gib, 2)),
            share: knobs.share,
            refusal,
            context_gib: ledger.context.gib.likely,
            is_cache_fixed: knobs.fixed_cache_gib.is_some(),
            has_room: (estimated.and(cache).zip(request).zip(weights))
                .map(|((cache, request), weights)| has_room(cache, request) && fits_card(weights)),
        }
    }

    /// The share in force, where it is known and the cache follows from it.
    pub fn share(&self) -> Option<f64> {
        let flags = self.ground().flags(self.plan().iter().flatten());
        flags.float(flag::SHARE).or(self.facts.default_share(&flags)).filter(|_| !flags.has(flag::CACHE_BYTES))
    }
}

fn known(item: Item) -> Option<f64> {
    item.is_known().then_some(item.gib.likely)
}

/// A setting of the user's that vLLM is expected to refuse.
fn refusal(knobs: &Knobs, deployment: &Deployment) -> Option<String> {
    if !(0.0..=1.0).contains(&knobs.share) {
        return Some(format!("a share of {} is not between 0 and 1", knobs.share));
    }
    let (model, ranks) = (deployment.model?, knobs.split.tensor);
    if !model.heads.is_multiple_of(ranks) {
        return Some(format!("a tensor parallel size of {ranks} does not divide the model's {} heads", model.heads));
    }
    let limit = Some(model.length?.limit).filter(|limit| knobs.context > *limit)?;
    Some(format!("a context of {} is above the model's {}", thousands(knobs.context), thousands(limit)))
}
