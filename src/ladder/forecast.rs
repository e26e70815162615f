//! What a launch would take, by estimate.

use serde::Serialize;

use super::usage::{self, CONTEXT_GIB, Point};
use super::{Climb, Layout, beliefs, foresight};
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
        let (weights, working) = (self.weights_gib?, self.working_gib? + CONTEXT_GIB);
        Some(Layout::new(Some(total_gib), others_gib, Some(weights), working, self.cache_gib?))
    }
}

impl Climb {
    pub fn forecast(&self) -> Forecast {
        let (ground, facts) = (self.ground(), &self.facts);
        let point = ground.point(self.plan());
        let Point { setup, usage } = &point;
        let weights = facts.weights_gib().map(|_| usage.weights.max(0.0));
        let guess = beliefs::typical(facts);
        let refusal = foresight::refusal(ground);
        let estimated =
            weights.and(facts.card.as_ref()).filter(|_| refusal.is_none()).map(|_| guess.cache(&point).max(0.0));
        let cache = setup.fixed_cache_gib.map_or(estimated, |gib| (gib > 0.0).then_some(gib));
        let context = if setup.knows_context { Some(setup.context) } else { facts.model_context() };
        let request = context.and_then(|tokens| usage::request_gib(tokens as f64, setup, facts));
        let block = ground.typed.count("block-size").unwrap_or(16).max(1);
        let tokens = cache
            .zip(request)
            .zip(context)
            .map(|((cache, request), context)| (cache / request * context as f64 + 1e-6) as u64);
        let fits_card = |weights: f64| weights + cache.unwrap_or(0.0) <= facts.total_gib() - facts.others_gib();
        Forecast {
            weights_gib: weights.map(|gib| round(gib, 3)),
            working_gib: weights.map(|_| round(guess.working(&point), 2)),
            cache_gib: cache.map(|gib| round(gib, 2)),
            kv_tokens: tokens.map(|tokens| tokens / block * block),
            context,
            kv_needed_gib: request.map(|gib| round(gib, 2)),
            share: setup.share,
            refusal,
            is_cache_fixed: setup.fixed_cache_gib.is_some(),
            has_room: estimated
                .and(cache)
                .zip(request)
                .zip(weights)
                .map(|((cache, request), weights)| cache >= request && fits_card(weights)),
        }
    }

    /// The share in force, where it is known and the cache follows from it.
    pub fn share(&self) -> Option<f64> {
        let flags = self.ground().flags(self.plan().iter().flatten());
        flags.float(flag::SHARE).or(self.facts.default_share(&flags)).filter(|_| !flags.has(flag::CACHE_BYTES))
    }
}
