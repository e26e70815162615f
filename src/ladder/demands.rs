//! The user's terms, which hold whichever steps are taken.

use std::collections::BTreeSet;

use crate::memory::{Budget, Ledger, Part, Prediction, Target};
use crate::vllm::flag;

#[derive(Clone, Debug)]
pub struct Demands {
    pub min_context: u64,
    pub min_concurrency: f64,
    pub keep: BTreeSet<String>,
    pub target: Option<Target>,
    pub budget: Option<Budget>,
    /// The fewest tokens a second to which an offload may bound one request.
    pub min_speed: Option<f64>,
}

impl Demands {
    pub const DEFAULT_MIN_CONTEXT: u64 = 4096;

    /// The shortest context that a step may set.
    pub fn context_floor(&self) -> u64 {
        self.min_context.max(self.target.map_or(0, |target| target.tokens))
    }

    pub fn seqs_floor(&self) -> u64 {
        self.target.map_or(1, |target| target.requests)
    }

    /// The user's budget, where it leaves less than the card does.
    pub fn binding_budget_gib(&self, ledger: &Ledger) -> Option<f64> {
        let limit = self.budget.and(ledger.limit)?;
        (!limit.is_for_host && limit.gib < ledger.free().likely).then_some(limit.gib)
    }

    /// The cache that `--ladder-budget needed` stands for, where that is the budget and a request's size is known.
    pub fn needed_gib(&self, prediction: &Prediction) -> Option<f64> {
        let Prediction { knobs, ledger, .. } = prediction;
        let request = ledger.likely(Part::Request);
        if self.budget != Some(Budget::Needed) || !ledger[Part::Request].is_known() || request <= 0.0 {
            return None;
        }
        let request = match self.target {
            // A context that is longer than the whole target is cut to fit its cache.
            Some(_) if knobs.max_len > self.context_floor() && !self.keep.contains(flag::CONTEXT) => 0.0,
            // Under `auto` the ledger's request is only the shortest that we accept.
            None if !knobs.knows_max_len => request * knobs.profiled_len? as f64 / knobs.max_len as f64,
            _ => request,
        };
        Some(request.max(ledger.likely(Part::Target)).max(ledger.likely(Part::States)))
    }
}
