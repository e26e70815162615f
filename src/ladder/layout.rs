//! Where one GPU's memory goes.

use serde::Serialize;

use crate::detect::{Cause, Diagnosis, Figure, Phase, Sign};
use crate::memory::Facts;
use crate::text::round;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[allow(clippy::struct_field_names, reason = "these are JSON fields")]
pub struct Layout {
    /// `None` where neither the log nor NVML states it.
    pub total_gib: Option<f64>,
    pub others_gib: f64,
    /// `None` where the log does not tell them from the rest, which then all counts as working memory.
    pub weights_gib: Option<f64>,
    pub working_gib: f64,
    pub cache_gib: f64,
    pub spare_gib: Option<f64>,
}

impl Layout {
    pub(super) fn new(total: Option<f64>, others: f64, weights: Option<f64>, working: f64, cache: f64) -> Self {
        let tidy = |gib: f64| round(gib.max(0.0), 2);
        Self {
            total_gib: total.map(tidy),
            others_gib: tidy(others),
            weights_gib: weights.map(tidy),
            working_gib: tidy(working),
            cache_gib: tidy(cache),
            spare_gib: total.map(|total| tidy(total - others - weights.unwrap_or(0.0) - working - cache)),
        }
    }

    /// From vLLM's own figures; `None` where they are too few to compare.
    pub fn measured(log: &Diagnosis, facts: &Facts, share: Option<f64>) -> Option<Self> {
        let total = log.figure(Figure::TotalGib).or(facts.total_gib());
        let others = log.others_gib().unwrap_or(facts.others_gib());
        let held = total.zip(log.figure(Figure::FreeGib)).map(|(total, free)| total - free - others);
        let weights = match log.figure(Figure::WeightsGib) {
            Some(weights) => Some(weights),
            None if log.cause == Cause::Weights => Some(held?),
            None => held.map(|_| (log.phase == Phase::Device).then_some(0.0))?,
        };
        let beside_weights = |used: f64| (used - weights.unwrap_or(0.0)).max(0.0);
        let sized = log.figure(Figure::KvAvailableGib).unwrap_or(0.0).max(0.0);
        let cache = match (held.map(beside_weights), log.cause) {
            // It was being allocated, layer by layer.
            (Some(room), Cause::KvAllocation) if log.shows(Sign::CudaOom) => sized.min(room),
            (Some(_), Cause::KvAllocation | Cause::GpuBusy) => 0.0,
            (Some(room), _) if sized > room => 0.0,
            _ => sized,
        };
        let stated = [Figure::ActivationsGib, Figure::GraphsGib].iter().filter_map(|figure| log.figure(*figure)).sum();
        // The extensible cache may stop short of its budget, at what is really free.
        let fills_budget = !log.shows(Sign::Extensible);
        let budget =
            total.zip(share).filter(|(_, share)| *share < 1.0 && fills_budget).map(|(total, share)| total * share);
        // Without a cache figure, nothing shows that the budget was used up.
        let budget = budget.filter(|_| log.figure(Figure::KvAvailableGib).is_some());
        let working = held.or(budget).map_or(stated, |used| (beside_weights(used) - cache).max(0.0));
        // A peak is counted beside the cache, and may use memory that is not lasting.
        let room = total.map_or(working, |total| (total - others - weights.unwrap_or(0.0) - cache).max(0.0));
        let working = working.min(room);
        (total.is_some() || working + cache > 0.0).then(|| Self::new(total, others, weights, working, cache))
    }
}
