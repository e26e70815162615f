//! Tells whether another process on the card is what costs this server something.

use crate::detect::{Cause, Diagnosis};
use crate::ladder::plan::Plan;
use crate::ladder::search::Search;
use crate::ladder::step::Effect;
use crate::ladder::{Climb, NEIGHBOUR_GIB};

impl Climb {
    /// Whether less would be given up on an empty card. `failure` is the log of a launch that is not yet taken in.
    pub fn would_gain_alone(&self, failure: Option<&Diagnosis>) -> bool {
        let mut shared = self.clone();
        if let Some(log) = failure {
            shared.record(log);
        }
        shared.proven = Plan::default();
        if shared.facts.others_gib() < NEIGHBOUR_GIB {
            return false;
        }
        let mut alone = shared.clone();
        alone.facts.card.iter_mut().for_each(|card| card.others_gib = 0.0);
        alone.facts.seen.others_gib = Some(0.0);
        alone.given_up().is_some_and(|less| Some(less) != shared.given_up())
    }

    /// Whether the server gives something up, and would give up less without its neighbour.
    pub fn is_degraded_by_neighbour(&self) -> bool {
        let changes = self.attempt().changes;
        let mut given_up = changes.iter().filter(|change| change.is_sacrifice()).peekable();
        given_up.peek().is_some()
            && (given_up.any(|change| change.cause == Cause::GpuBusy) || self.would_gain_alone(None))
    }

    /// The steps of the cheapest plan that fits. A length of `auto` says nothing, so the cache stands for it.
    fn given_up(&self) -> Option<(Plan, Option<f64>)> {
        let best = self.with_situation(|situation| Search::new(situation, true, |_| true).cheapest());
        let plan = best.plan.only(|rung| !self.ladder.rungs[rung].is_implied);
        let is_cut = plan.rungs().any(|rung| self.ladder.rungs[rung].about.effect == Effect::Shortens);
        let cache = is_cut.then(|| (best.prediction.ledger.cache().likely * 10.0).round());
        best.fits().then_some((plan, cache))
    }
}
