//! What the user asks of the server besides starting.

use std::fmt;

use serde::Serialize;

use crate::text::thousands;

/// The host keeps this part of unified memory, within these bounds in GiB. It is a guess: a hang costs a reboot.
const HOST_RESERVE: (f64, f64, f64) = (0.1, 1.5, 12.0);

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
