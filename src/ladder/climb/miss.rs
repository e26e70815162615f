//! Tells when a launch that would start is not what the user asked for.

use super::Climb;
use crate::detect::{Cause, Diagnosis, Evidence, Figure, Phase, Sign};
use crate::text::thousands;
use crate::vllm::Context;

impl Climb {
    /// Turns a length that vLLM fitted below the floor, or a cache that misses the target, into the failure that it is.
    pub(super) fn miss(&self, log: &Diagnosis) -> Option<Diagnosis> {
        let mut failure =
            Diagnosis { cause: Cause::KvCapacity, phase: log.phase.min(Phase::FinalSizing), ..log.clone() };
        let text = if let Some((fitted, floor)) = self.fitted_below_floor(log) {
            failure.figures.set(Figure::EstimatedMaxLen, fitted as f64);
            format!("vLLM fitted a context of {} tokens, below the floor of {}", thousands(fitted), thousands(floor))
        } else {
            failure.signs.insert(Sign::MissedTarget);
            self.missed_target(log)?
        };
        Some(Diagnosis { evidence: Some(Evidence::without_line(text)), ..failure })
    }

    fn fitted_below_floor(&self, log: &Diagnosis) -> Option<(u64, u64)> {
        let demands = &self.ladder.demands;
        let is_ours = self.typed().flags().context() != Context::Auto;
        let floor = if is_ours { demands.context_floor() } else { demands.target?.tokens };
        let floor = floor.min(self.facts.model_context().unwrap_or(u64::MAX));
        let fitted = log.figures.count(Figure::FittedLen).filter(|_| self.flags().context() == Context::Auto)?;
        (fitted < floor).then_some((fitted, floor))
    }

    fn missed_target(&self, log: &Diagnosis) -> Option<String> {
        let target = self.ladder.demands.target?;
        if let Some(context) = log.context().filter(|context| *context < target.tokens) {
            return Some(format!("the context is {} tokens, and the target is {target}", thousands(context)));
        }
        let held = self.requests_held(log).filter(|held| *held < target.requests as f64 - 1e-6)?;
        Some(format!(
            "the cache holds {:.2} such requests at once, and the target is {target}",
            (held * 100.0).floor() / 100.0
        ))
    }

    /// How many requests of the target's length the cache of this launch holds, once its log states the cache.
    pub fn requests_held(&self, log: &Diagnosis) -> Option<f64> {
        let (target, cache_tokens) = self.ladder.demands.target.zip(log.cache_tokens())?;
        let by_ledger = self.informed_by(log)?.situation().requests_held(&self.plan);
        // A quiet log and an unread model leave the ledger without a size in bytes.
        by_ledger.or(Some(cache_tokens / target.tokens as f64))
    }
}
