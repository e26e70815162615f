//! The ledger as rows for a person to check.

use serde::Serialize;

use super::part::Part;
use super::{Amount, Item, Knobs, Ledger, Source};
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
                Part::Forward => Some(format!("{} tokens", thousands(knobs.batch))),
                Part::Sampler | Part::States => Some(format!("{} sequences", thousands(knobs.seqs))),
                Part::Graphs => Some(format!("batches of up to {}", knobs.capture_limit)),
                Part::Request => Some(format!("{} tokens", thousands(knobs.context))),
                _ => None,
            };
            let is_shown = self.item(part).gib.high >= 0.005 || part == Part::Others;
            is_shown.then(|| Row::new(part.name(), self.item(part), detail))
        };
        let derived =
            |name, gib: Amount| (gib.high > 0.0).then(|| Row::new(name, Item::new(gib, Source::Computed), None));
        let is_sized = self.card.is_known() && self.weights.is_known() && self.fixed_cache_gib != Some(0.0);
        let source = if is_sized || self.fixed_cache_gib > Some(0.0) { Source::Computed } else { Source::Unknown };
        let detail = match self.fixed_cache_gib {
            Some(_) => "fixed".into(),
            None => format!("what a share of {} leaves", knobs.share),
        };
        let cache = Row::new("cache", measured_cache.unwrap_or(Item::new(self.cache(), source)), Some(detail));
        (Part::BESIDE_THE_CACHE.iter().copied().map(row))
            .chain([derived("vLLM's margin", self.reserve()), derived("offloaded", self.offloaded.gib), Some(cache)])
            .chain([Part::Request, Part::States, Part::Target].map(row))
            .flatten()
            .collect()
    }
}
