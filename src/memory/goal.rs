//! What the user asks of the server besides starting.

use std::fmt;

use serde::Serialize;

use super::policy::HOST_RESERVE;
use super::{Facts, Limit};
use crate::text::thousands;

#[derive(Clone, Copy, Debug, Default)]
pub struct Goal {
    pub target: Option<Target>,
    pub budget: Option<Budget>,
}

impl Goal {
    /// The tighter of the budget and what unified memory can spare, on a card of this size.
    pub(super) fn limit(self, facts: &Facts, card_gib: f64) -> Option<Limit> {
        let budget = self.budget.and_then(|budget| budget.gib(card_gib)).map(|gib| Limit { gib, is_for_host: false });
        let spared = facts.card().filter(|card| card.is_unified).map(|card| Limit {
            gib: card.total_gib - card.others_gib - host_reserve_gib(card.total_gib),
            is_for_host: true,
        });
        budget.into_iter().chain(spared).min_by(|a, b| a.gib.total_cmp(&b.gib))
    }
}

/// Requests that the cache must hold at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Target {
    pub requests: u64,
    pub tokens: u64,
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let noun = if self.requests == 1 { "request" } else { "requests" };
        write!(f, "{} {noun} of {} tokens", thousands(self.requests), thousands(self.tokens))
    }
}

/// The most that a server may take of each card.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Budget {
    Gib(f64),
    /// A part of the card, from 0 to 1.
    Share(f64),
    /// Whatever the target, or one request of the full context, calls for.
    Needed,
}

impl Budget {
    pub fn gib(self, card_gib: f64) -> Option<f64> {
        match self {
            Self::Gib(gib) => Some(gib),
            Self::Share(share) => Some(share * card_gib),
            Self::Needed => None,
        }
    }
}

/// What a server leaves free of memory that it shares with the host.
pub fn host_reserve_gib(total_gib: f64) -> f64 {
    let (part, least, most) = HOST_RESERVE;
    (part * total_gib).clamp(least, most)
}
