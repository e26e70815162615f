//! The margins that a search keeps, and the bounds that they put on the cache.

use enum_map::EnumMap;

use super::step::Room;
use crate::memory::{Headroom, Part, Prediction, Stage};
use crate::vllm::Flags;

/// How much of each stage's margin a plan must keep.
#[derive(Clone, Copy)]
pub enum Margins {
    /// The steps are chosen by the likely figures, so only a stage that has failed keeps its margin.
    Choosing,
    /// Nothing fits otherwise.
    Dropped,
    /// The steps are sized with every margin, up to these limits.
    Sizing(EnumMap<Stage, f64>),
}

impl Margins {
    /// For sizing the steps of a plan that has them all at their limits. A margin takes at most `part` of what they leave.
    pub fn within(furthest: &Prediction, part: f64) -> Self {
        let most = |headroom: Headroom| headroom.likely.min(part * headroom.likely);
        Self::Sizing(furthest.headroom.map(|_, headroom| headroom.map_or(f64::INFINITY, most)))
    }

    pub fn apply(self, stage: Stage, headroom: Headroom) -> Headroom {
        let margin = match self {
            Self::Choosing if headroom.has_failed => headroom.margin,
            Self::Choosing | Self::Dropped => 0.0,
            Self::Sizing(most) => headroom.margin.min(most[stage]),
        };
        Headroom { margin, ..headroom }
    }
}

/// The bounds for a step that sizes the cache, and `treats` these stages.
pub fn room<'a>(
    flags: &'a Flags,
    prediction: &'a Prediction,
    margins: Margins,
    treats: impl Fn(Stage) -> bool,
) -> Room<'a> {
    let (ledger, cache) = (&prediction.ledger, prediction.ledger.cache().likely);
    let stages = || prediction.stages().map(|(stage, headroom)| (stage, margins.apply(stage, headroom)));
    let is_beside = |stage: Stage| ledger.holds_cache(stage) && stage != Stage::Budget;
    let spare = |counts: &dyn Fn(Stage) -> bool| {
        let counted = stages().filter(|(stage, _)| counts(*stage));
        counted.map(|(_, headroom)| headroom.likely - headroom.margin).fold(f64::INFINITY, f64::min)
    };
    let (least, most) = ((cache - spare(&Stage::needs_cache)).max(0.0), cache + spare(&is_beside));
    // At its limit such a step leaves as much to the stages on one side of the cache as to those on the other.
    let middle = f64::midpoint(least, most);
    let (wanted_gib, most) = match margins {
        Margins::Sizing(_) => (least, most),
        Margins::Choosing => (middle.max(least), middle.min(most)),
        // A cache that is too small is sure to fail. A whole percent of the card covers the share's rounding.
        Margins::Dropped => (middle.max(least), middle.max(least + 0.01 * ledger.likely(Part::Card))),
    };
    let budget_gib =
        prediction.headroom[Stage::Budget].map_or(f64::INFINITY, |budget| cache + budget.likely - budget.margin);
    let is_helped = |stage: Stage| treats(stage) && (stage == Stage::FreeCheck || is_beside(stage));
    let is_short = stages().any(|(stage, headroom)| is_helped(stage) && headroom.is_short());
    Room { flags, prediction, most_gib: most.min(budget_gib), budget_gib, wanted_gib, is_short }
}

/// Raises the limit on the cache, if need be, to what the server must have to start.
pub fn with_one_request(mut room: Room) -> Room {
    let prediction = room.prediction;
    let margins = prediction.stages().filter(|(stage, _)| stage.needs_cache()).map(|(_, headroom)| headroom.margin);
    let needed_gib = prediction.ledger.needed_cache().likely + margins.fold(0.0, f64::max);
    room.budget_gib = room.budget_gib.max(needed_gib);
    room
}
