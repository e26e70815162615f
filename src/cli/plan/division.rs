//! Divides a card's free memory into budgets. Nothing here does I/O.

use crate::ladder::{Alternative, Climb, Sacrifice};
use crate::memory::Budget;

/// Budgets are whole multiples of this many GiB.
const GRAIN: f64 = 0.1;
/// Tried in this order. Offload would let any division hold, and so is left to a budget that the user gives.
const SACRIFICES: [Sacrifice; 3] = [Sacrifice::Nothing, Sacrifice::Context, Sacrifice::Other];

/// What one server asks of the card, in GiB.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    /// The least budget for each of [`SACRIFICES`].
    least: [f64; 3],
    /// What vLLM leaves free of the card under each of those budgets, whatever its share.
    reserve: [f64; 3],
    /// Whether it has a use for more than its least.
    grows: bool,
}

pub struct Division {
    pub budgets: Vec<f64>,
    /// By how much the budgets exceed the memory, where even the least ones do.
    pub missing_gib: Option<f64>,
}

impl Claim {
    pub fn fixed(gib: f64) -> Self {
        Self { least: [gib; 3], reserve: [0.0; 3], grows: false }
    }

    /// For a server that wants no more context than its target has.
    pub fn with_context_cut(self) -> Self {
        let cut = |[_, context, other]: [f64; 3]| [context, context, other];
        Self { least: cut(self.least), reserve: cut(self.reserve), ..self }
    }

    /// `None` if it does not fit even with all of `free_gib`.
    pub fn of(climb: &Climb, grows: bool, free_gib: f64) -> Option<Self> {
        let least = SACRIFICES.map(|allowed| least_budget(climb, allowed, free_gib).unwrap_or(f64::INFINITY));
        let under = |gib: f64| Alternative::within(climb, Budget::Gib(gib.min(free_gib)), 0.0);
        let reserve = least.map(|gib| under(gib).map_or(0.0, |plan| plan.figures.reserve_gib));
        least[2].is_finite().then_some(Self { least, reserve, grows })
    }
}

/// The least budget, up to `most`, under which the server is safe to start with no more costly sacrifice than this.
fn least_budget(climb: &Climb, allowed: Sacrifice, most: f64) -> Option<f64> {
    let is_enough = |grains: &u32| {
        let alternative = Alternative::within(climb, Budget::Gib(f64::from(*grains) * GRAIN), 0.0);
        alternative.is_ok_and(|alternative| {
            alternative.sacrifice <= allowed && (alternative.is_safe || allowed > Sacrifice::Nothing)
        })
    };
    let sizes: Vec<u32> = (1..=(most / GRAIN) as u32).collect();
    sizes.get(sizes.partition_point(|grains| !is_enough(grains))).map(|grains| f64::from(*grains) * GRAIN)
}

/// Takes the cheapest sacrifice under which all fit, and shares out the rest. At least `margin_gib` stay free.
pub fn divide(claims: &[Claim], free_gib: f64, margin_gib: f64) -> Division {
    let room = |level: usize| free_gib - claims.iter().map(|claim| claim.reserve[level]).fold(margin_gib, f64::max);
    let sum = |level: usize| claims.iter().map(|claim| claim.least[level]).sum::<f64>();
    let Some(level) = (0..SACRIFICES.len()).find(|level| sum(*level) <= room(*level) + 1e-6) else {
        let budgets = claims.iter().map(|claim| claim.least[2]).collect();
        return Division { budgets, missing_gib: Some(sum(2) - room(2)) };
    };
    // Where something is given up, the rest first makes whole those that lack least.
    let lack = |claim: &Claim| match level {
        0 if claim.grows => f64::INFINITY,
        0 => 0.0,
        _ => claim.least[level - 1] - claim.least[level],
    };
    let mut order: Vec<usize> = (0..claims.len()).collect();
    order.sort_by(|a, b| lack(&claims[*a]).total_cmp(&lack(&claims[*b])));
    let (mut budgets, mut rest) = (vec![0.0; claims.len()], room(level) - sum(level));
    for (done, index) in order.into_iter().enumerate() {
        let even = (rest.max(0.0) / (claims.len() - done) as f64 / GRAIN).floor() * GRAIN;
        let extra = lack(&claims[index]).min(even);
        (budgets[index], rest) = (claims[index].least[level] + extra, rest - extra);
    }
    Division { budgets, missing_gib: None }
}
