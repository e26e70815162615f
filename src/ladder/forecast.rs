//! Where the memory goes, by estimate or by vLLM's own figures.

use serde::Serialize;

use super::usage::{self, CONTEXT_GIB, Point};
use super::{Climb, Facts, beliefs};
use crate::detect::{Cause, Diagnosis, Figure};
use crate::text::round;
use crate::vllm::flag;

/// Where one GPU's memory goes, in GiB.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[allow(clippy::struct_field_names, reason = "these are JSON fields")]
pub struct Layout {
    pub total_gib: f64,
    pub others_gib: f64,
    pub weights_gib: f64,
    pub working_gib: f64,
    pub cache_gib: f64,
    pub spare_gib: f64,
}

impl Layout {
    fn new(total: f64, others: f64, weights: f64, working: f64, cache: f64) -> Self {
        let spare = total - others - weights - working - cache;
        let [total_gib, others_gib, weights_gib, working_gib, cache_gib, spare_gib] =
            [total, others, weights, working, cache, spare].map(|gib| round(gib.max(0.0), 2));
        Self { total_gib, others_gib, weights_gib, working_gib, cache_gib, spare_gib }
    }

    /// From vLLM's own figures. Without a total the bar shows only what the log states.
    pub fn measured(log: &Diagnosis, facts: &Facts, share: Option<f64>) -> Option<Self> {
        let total = log.figure(Figure::TotalGib).or(facts.known_total_gib());
        let others = log.others_gib().unwrap_or(facts.others_gib());
        let held = total.zip(log.figure(Figure::FreeGib)).map(|(total, free)| total - free - others);
        let weights = match log.figure(Figure::WeightsGib) {
            Some(weights) => weights,
            None if log.cause == Cause::Weights => held?,
            None => held.map(|_| 0.0)?,
        };
        let is_allocated = !matches!(log.cause, Cause::KvAllocation | Cause::GpuBusy) || held.is_none();
        let cache = log.figure(Figure::KvAvailableGib).filter(|_| is_allocated).unwrap_or(0.0).max(0.0);
        let cache = held.map_or(cache, |held| if cache > held - weights { 0.0 } else { cache });
        let stated = [Figure::ActivationsGib, Figure::GraphsGib].iter().filter_map(|figure| log.figure(*figure)).sum();
        let budget = total.zip(share).filter(|(_, share)| *share < 1.0).map(|(total, share)| total * share);
        let working = held.or(budget).map_or(stated, |used| (used - weights - cache).max(0.0));
        Some(Self::new(total.unwrap_or(others + weights + working + cache), others, weights, working, cache))
    }
}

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
}

impl Forecast {
    pub fn layout(&self, total_gib: f64, others_gib: f64) -> Option<Layout> {
        Some(Layout::new(total_gib, others_gib, self.weights_gib?, self.working_gib? + CONTEXT_GIB, self.cache_gib?))
    }
}

impl Climb {
    pub fn forecast(&self) -> Forecast {
        let (ground, facts) = (self.ground(), &self.facts);
        let point = ground.point(self.plan());
        let Point { setup, usage } = &point;
        let weights = facts.weights_gib().map(|_| usage.weights.max(0.0));
        let guess = beliefs::typical(facts);
        let estimated = weights.and(facts.card.as_ref()).map(|_| guess.cache(&point).max(0.0));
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
        flags.float(flag::SHARE).or(self.facts.default_share(&flags))
    }
}
