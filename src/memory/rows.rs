//! The ledger and the stages as rows for a person to check.

use serde::Serialize;
use strum::IntoEnumIterator;

use super::{Amount, Item, Knobs, Ledger, Part, Prediction, Source};
use crate::text::{round, thousands};

#[derive(Clone, Debug, Serialize)]
pub struct Row {
    pub item: &'static str,
    /// `None` where nothing tells it.
    #[serde(flatten)]
    pub gib: Option<Amount>,
    pub source: String,
}

impl Row {
    fn new(name: &'static str, item: Item, detail: Option<String>) -> Self {
        let source = match item.source {
            Source::Card => "the card".into(),
            Source::Files => "the checkpoint's files".into(),
            Source::Computed => "computed".into(),
            Source::Assumed(origin) => format!("assumed ({origin})"),
            Source::Logs => "stated or implied by the log".into(),
            Source::Measured(launch) => format!("measured, launch {launch}"),
            Source::Raised(launch) => format!("raised by the OOM of launch {launch}"),
            Source::Unknown => "unknown".into(),
        };
        Self {
            item: name,
            gib: item.is_known().then(|| item.gib.map(|gib| round(gib, 2))),
            source: [source].into_iter().chain(detail).collect::<Vec<_>>().join(": "),
        }
    }
}

impl Ledger {
    /// `measured_cache` is vLLM's own figure, where a log has it.
    pub fn rows(&self, knobs: &Knobs, measured_cache: Option<Item>) -> Vec<Row> {
        let row = |part: Part| {
            let detail = match part {
                Part::Offloaded => Some("not among the weights above".into()),
                Part::Compile if !self.counts_compile => Some("not taken from the cache".into()),
                Part::Forward => Some(format!("{} tokens", thousands(knobs.batch))),
                Part::Sampler | Part::States => Some(format!("{} sequences", thousands(knobs.seqs))),
                Part::Graphs => Some(format!("batches of up to {}", knobs.capture_limit)),
                Part::Request => Some(format!("{} tokens", thousands(knobs.max_len))),
                _ => None,
            };
            let item = Item { gib: self.net(part), ..self[part] };
            let is_shown = match part {
                Part::Others => true,
                Part::Serving => matches!(item.source, Source::Raised(_)),
                _ => item.gib.high.max(-item.gib.low) >= 0.005,
            };
            is_shown.then(|| Row::new(part.name(), item, detail))
        };
        let reserve = Item::new(self.reserve(), Source::Computed);
        let reserve = (reserve.gib.high > 0.0).then(|| Row::new("vLLM's margin", reserve, None));
        let (is_sized, detail) = match self.fixed_cache_gib {
            Some(gib) => (gib > 0.0, "fixed".into()),
            None => (self.knows_card_and_weights(), format!("what a share of {} leaves", knobs.share)),
        };
        let cache = Item::new(self.cache(), if is_sized { Source::Computed } else { Source::Unknown });
        let cache = Row::new("cache", measured_cache.unwrap_or(cache), Some(detail));
        let (inside, beside): (Vec<_>, Vec<_>) = Part::iter().partition(|part| part.is_in_cache());
        beside.into_iter().map(row).chain([reserve, Some(cache)]).chain(inside.into_iter().map(row)).flatten().collect()
    }
}

/// A stage's figures, as they decided a plan.
#[derive(Clone, Debug, Serialize)]
pub struct StageRow {
    pub stage: &'static str,
    /// With the flags as they were typed; `None` if that start has no such stage.
    pub typed_headroom_gib: Option<f64>,
    pub headroom_gib: f64,
    pub margin_gib: f64,
    /// The launch from which the headroom is reckoned.
    pub reference: Option<u32>,
}

impl Prediction {
    pub fn stage_rows(&self, typed: &Self) -> Vec<StageRow> {
        let rows = self.stages().map(|(stage, headroom)| StageRow {
            stage: stage.into(),
            typed_headroom_gib: typed.headroom[stage].map(|typed| round(typed.likely, 2)),
            headroom_gib: round(headroom.likely, 2),
            margin_gib: round(headroom.margin, 2),
            reference: headroom.reference,
        });
        rows.collect()
    }
}
