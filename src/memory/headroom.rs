//! How much each stage has to spare under some knobs, and the margin that a plan keeps there.

use enum_map::{EnumMap, enum_map};
use strum::IntoEnumIterator;

use super::policy::{EPSILON, MARGIN_FLOOR_GIB, MARGIN_GROWTH, OF_FAILED_ALLOCATION};
use super::{Knobs, Ledger, Part, Stage};
use crate::text::round;

/// GiB to spare in one stage.
#[derive(Clone, Copy, Debug)]
pub struct Headroom {
    /// With every item at its low figure. Only this one may cut before a launch, or refuse.
    pub best: f64,
    pub likely: f64,
    pub margin: f64,
    /// The launch from which it is reckoned.
    pub reference: Option<u32>,
    pub has_failed: bool,
    /// Whether it follows from a cache that vLLM stated under the same items.
    pub is_measured: bool,
}

impl Headroom {
    /// How far it falls short of its margin.
    pub fn shortfall(self) -> f64 {
        (self.margin - self.likely).max(0.0)
    }

    pub fn is_short(self) -> bool {
        self.shortfall() > EPSILON
    }
}

#[derive(Clone, Debug)]
pub struct Prediction {
    pub knobs: Knobs,
    pub ledger: Ledger,
    /// `None` for a stage that such a start does not have, or of which too little is known to act on it.
    pub headroom: EnumMap<Stage, Option<Headroom>>,
}

impl Prediction {
    /// In the order of a start.
    pub fn stages(&self) -> impl Iterator<Item = (Stage, Headroom)> {
        self.headroom.iter().filter_map(|(stage, headroom)| Some((stage, (*headroom)?)))
    }

    /// The most that any stage is likely to lack.
    pub fn missing_gib(&self) -> f64 {
        self.stages().map(|(_, headroom)| -headroom.likely).fold(0.0, f64::max)
    }

    pub fn is_likely_to_start(&self) -> bool {
        self.missing_gib() <= EPSILON
    }

    pub fn is_sure_to_fail(&self) -> bool {
        self.stages().any(|(_, headroom)| headroom.best < -EPSILON)
    }
}

/// `tried_gib` is the allocation that failed last, and `floor_gib` what the stage's figure varies by in any case.
pub(super) fn margin(error_gib: f64, tried_gib: f64, floor_gib: f64, failures: usize) -> f64 {
    let first = error_gib.max(OF_FAILED_ALLOCATION * tried_gib).max(floor_gib);
    // It is rounded as it is printed, except for a fixed cache, where one block may be less than a hundredth.
    let first = if floor_gib > 0.0 { round(first, 2) } else { first };
    first * MARGIN_GROWTH.powf(failures.saturating_sub(1) as f64)
}

pub(super) fn floor_gib(ledger: &Ledger, stage: Stage) -> f64 {
    let context = ledger.gib(Part::CudaContext);
    match stage {
        // Nothing that is measured enters a cache whose size is fixed.
        _ if stage.needs_cache() && ledger.fixed_cache_gib.is_some() => 0.0,
        // A cache that fills the card hides the context's error, which the smaller one under a budget does not.
        Stage::Budget => MARGIN_FLOOR_GIB.max(context.high - context.likely),
        _ => MARGIN_FLOOR_GIB,
    }
}

/// What each stage loses when one item at a time is at its high figure.
pub(super) struct Errors(EnumMap<Part, EnumMap<Stage, f64>>);

impl Errors {
    pub fn of(ledger: &Ledger) -> Self {
        let likely = enum_map! { stage => ledger.headroom(stage).likely };
        let losses = |part: Part| {
            // The weights' row has the error of the offload in it.
            let gib = ledger.net(part);
            // The ranges of an unknown card and weights say nothing, and would drown all others.
            let is_unbounded = matches!(part, Part::Card | Part::Weights) && !ledger[part].is_known();
            if is_unbounded || part == Part::Offloaded || gib.high - gib.likely < EPSILON {
                return EnumMap::default();
            }
            let mut varied = *ledger;
            varied[part].gib.likely += gib.high - gib.likely;
            enum_map! { stage => (likely[stage] - varied.headroom(stage).likely).max(0.0) }
        };
        Self(EnumMap::from_fn(losses))
    }

    /// The items are taken to err independently, so their errors add as squares.
    pub fn sum(&self, stage: Stage, counts: impl Fn(Part) -> bool) -> f64 {
        Part::iter().filter(|part| counts(*part)).map(|part| self.0[part][stage].powi(2)).sum::<f64>().sqrt()
    }
}
