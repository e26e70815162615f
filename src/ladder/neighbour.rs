//! Tells whether another process on the card is what costs this server something.

use super::plan::Plan;
use super::search::{Found, search};
use super::situation::Situation;
use super::step::Effect;
use super::{Change, Climb};
use crate::detect::{Cause, Diagnosis};
use crate::memory::policy::NEIGHBOUR_GIB;

impl Climb {
    /// Whether the first launch would be different on an empty card.
    pub fn is_held_back_by_neighbour(&self) -> bool {
        let words = |climb: &Self| climb.peek_first().map(|attempt| attempt.command.words().to_vec());
        self.facts.others_gib() >= NEIGHBOUR_GIB && words(&self.alone()) != words(self)
    }

    /// Whether less would be given up on an empty card. `failure` is the log of a launch that is not yet taken in.
    pub fn would_gain_alone(&self, failure: Option<&Diagnosis>) -> bool {
        let shared = self.afresh(failure);
        shared.facts.others_gib() >= NEIGHBOUR_GIB
            && given_up(&shared.alone().situation()).is_some_and(|less| Some(less) != given_up(&shared.situation()))
    }

    /// Whether the server gives something up, and would give up less without its neighbour.
    pub fn is_degraded_by_neighbour(&self) -> bool {
        let given_up: Vec<_> = self.attempt().changes.into_iter().filter(Change::is_sacrifice).collect();
        !given_up.is_empty()
            && (given_up.iter().any(|change| change.cause == Cause::GpuBusy) || self.would_gain_alone(None))
    }

    /// Whether the changes in force are owed, at least in part, to another process on the card.
    pub fn is_owed_to_neighbour(&self) -> bool {
        let has_neighbour = self.facts.others_gib().max(self.neighbour_gib()) >= NEIGHBOUR_GIB;
        let changes = self.attempt().changes;
        changes.iter().any(|change| !change.is_asked_for() && (has_neighbour || change.cause == Cause::GpuBusy))
    }

    fn alone(&self) -> Self {
        let mut alone = self.clone();
        alone.facts = self.facts.with_others(0.0);
        alone
    }
}

/// The steps of the best plan that fits. A length of `auto` says nothing, so the cache stands for it.
fn given_up(situation: &Situation) -> Option<(Plan, Option<f64>)> {
    // Flags that failed beside the neighbour count as impossible, though they may fit without it.
    let (Found::Fits(best) | Found::Unlikely(best) | Found::Impossible(best)) = search(situation, |_| true);
    let rungs = &situation.ladder.rungs;
    let plan = best.plan.only(|rung| !rungs[rung].is_implied);
    let is_cut = plan.rungs().any(|rung| rungs[rung].about.effect == Effect::Shortens);
    let cache = is_cut.then(|| (best.prediction.ledger.cache().likely * 10.0).round());
    best.prediction.is_likely_to_start().then_some((plan, cache))
}
