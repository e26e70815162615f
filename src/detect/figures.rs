//! The numbers that a log states.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, Serializer};
use strum::{EnumString, IntoStaticStr};

use crate::text::{self, GIB};

/// Each name is also a capture group in the message table and a JSON field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, EnumString, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Figure {
    MaxSeqLen,
    EstimatedMaxLen,
    FittedLen,
    FittedFromLen,
    KvTokens,
    Concurrency,
    KvNeededGib,
    KvAvailableGib,
    KvFirstGib,
    KvRequestedGib,
    MambaBlocks,
    FreeGib,
    /// Free once the CUDA context exists, before any weight is loaded.
    StartFreeGib,
    /// Free after capture and warm-up, before the extensible cache grows.
    WarmFreeGib,
    /// What the extensible cache already holds by then.
    CommittedGib,
    TotalGib,
    TriedGib,
    ReservedUnallocatedGib,
    ProcessGib,
    AllocatedGib,
    BudgetGib,
    Share,
    WeightsGib,
    /// The weights, and what else stays after profiling.
    ConsumedGib,
    ActivationsGib,
    GraphsGib,
    OffloadedGib,
    BatchTokens,
    Seqs,
    /// The media encoder's budget, and the number of items that the profiling run fills it with.
    EncoderTokens,
    EncoderItems,
    /// The largest image or video, where it must fit one batch.
    MediaItemTokens,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Figures(BTreeMap<Figure, f64>);

impl Figures {
    pub fn get(&self, figure: Figure) -> Option<f64> {
        self.0.get(&figure).copied()
    }

    pub fn count(&self, figure: Figure) -> Option<u64> {
        self.get(figure).filter(|value| *value >= 1.0).map(|value| value as u64)
    }

    pub fn set(&mut self, figure: Figure, value: f64) {
        self.0.insert(figure, value);
    }

    /// Takes a number such as `23,296`, `-1.23` or `752.00MiB`.
    pub(super) fn read(&mut self, figure: Figure, text: &str) {
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let scale = match unit {
            "bytes" | "B" => 1.0 / GIB,
            "KiB" => 1024.0 / GIB,
            "MiB" => 1.0 / 1024.0,
            "TiB" => 1024.0,
            _ => 1.0,
        };
        if let Some(value) = number.replace(',', "").parse::<f64>().ok().filter(|value| value.abs() < 1e15) {
            self.set(figure, text::round(value * scale, 4));
        }
    }

    /// Under WSL2 the driver reports a process's memory as a huge number.
    pub(super) fn drop_impossible(&mut self) {
        if self.get(Figure::ProcessGib).zip(self.get(Figure::TotalGib)).is_some_and(|(own, total)| own > 16.0 * total) {
            self.0.remove(&Figure::ProcessGib);
        }
    }

    pub(super) fn overlay(&mut self, newer: &Self) {
        self.0.extend(&newer.0);
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static str, f64)> {
        self.0.iter().map(|(figure, value)| (figure.into(), *value))
    }
}

impl Serialize for Figures {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter().map(|(name, value)| {
            let is_count = !name.ends_with("_gib") && !["share", "concurrency"].contains(&name);
            (name, if is_count { serde_json::Value::from(value as u64) } else { value.into() })
        }))
    }
}
