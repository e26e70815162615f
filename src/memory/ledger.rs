//! The named items of one GPU's memory, and what follows from them (`v1/worker/gpu_worker.py`).

use std::ops::{Index, IndexMut};

use enum_map::EnumMap;

use super::{Amount, Part};
use crate::vllm::Regime;

/// The extensible cache leaves the larger of these free, beside the transient peak (`measure_kv_cache_bytes`).
const RESERVE_FLOOR_GIB: f64 = 1.0;
const RESERVE_OF_PEAK: f64 = 0.75;

pub fn reserve_gib(peak_gib: f64) -> f64 {
    (peak_gib * RESERVE_OF_PEAK).max(RESERVE_FLOOR_GIB)
}

/// Where a figure comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// NVML, or the card that the user asked us to assume.
    Card,
    /// The checkpoint's weight files.
    Files,
    /// Arithmetic on the model's config and the flags.
    Computed,
    /// The table of assumptions, with that row's origin.
    Assumed(&'static str),
    /// What the logs state in passing, or imply.
    Logs,
    /// The log of this launch, counted from 1.
    Measured(u32),
    /// The OOM of this launch, which showed it to be at least so large.
    Raised(u32),
    /// Nothing tells it. The range is wide, and its low is zero.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Item {
    pub gib: Amount,
    pub source: Source,
}

impl Item {
    pub const NOTHING: Self = Self::new(Amount::ZERO, Source::Computed);

    pub const fn new(gib: Amount, source: Source) -> Self {
        Self { gib, source }
    }

    pub fn is_known(&self) -> bool {
        self.source != Source::Unknown
    }
}

/// The most that a server may take of the card.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limit {
    pub gib: f64,
    /// Whether it is what unified memory can spare, and not the user's budget.
    pub is_for_host: bool,
}

/// vLLM states the extensible cache twice: after profiling, and after the warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheFigure {
    First,
    Final,
}

/// Every method derives its figure from the fields alone, so an item may be overwritten with a measured value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ledger {
    pub regime: Regime,
    pub share: Amount,
    /// The size that the user fixed; zero where it is fixed in other terms.
    pub fixed_cache_gib: Option<f64>,
    /// V1 in 0.8 takes whatever else is on the card out of the share.
    pub charges_others: bool,
    /// Whether vLLM refuses to start with less free than its share.
    pub checks_free_memory: bool,
    /// Whether vLLM takes a compilation's peak out of the cache. Either way the memory must be free while it compiles.
    pub counts_compile: bool,
    pub limit: Option<Limit>,
    pub items: EnumMap<Part, Item>,
}

impl Index<Part> for Ledger {
    type Output = Item;

    fn index(&self, part: Part) -> &Item {
        &self.items[part]
    }
}

impl IndexMut<Part> for Ledger {
    fn index_mut(&mut self, part: Part) -> &mut Item {
        &mut self.items[part]
    }
}

impl Ledger {
    pub fn gib(&self, part: Part) -> Amount {
        self[part].gib
    }

    pub fn likely(&self, part: Part) -> f64 {
        self[part].gib.likely
    }

    pub fn knows_card_and_weights(&self) -> bool {
        self[Part::Card].is_known() && self[Part::Weights].is_known()
    }

    /// The share of the card, in GiB.
    pub fn requested(&self) -> Amount {
        self.share * self.gib(Part::Card)
    }

    /// What this process can really get.
    pub fn free(&self) -> Amount {
        self.gib(Part::Card) - self.gib(Part::Others) - self.gib(Part::CudaContext)
    }

    pub fn weights_on_card(&self) -> Amount {
        (self.gib(Part::Weights) - self.gib(Part::Offloaded)).max(Amount::ZERO)
    }

    /// An item's figure, with the weights less their offload.
    pub(super) fn net(&self, part: Part) -> Amount {
        if part == Part::Weights { self.weights_on_card() } else { self.gib(part) }
    }

    /// What stays on the card from the profiling run on, besides the weights.
    pub(super) fn buffers(&self) -> Amount {
        self.gib(Part::Buffers) + self.gib(Part::Unexplained)
    }

    /// What joins it once the graphs are captured.
    pub(super) fn captured(&self) -> Amount {
        self.gib(Part::Graphs) + self.gib(Part::LateBuffers)
    }

    /// The highest part of the profiling run, whose parts follow one another.
    pub fn peak(&self) -> Amount {
        let parts = [Part::Encoder, Part::Forward, Part::Sampler];
        parts
            .into_iter()
            .chain(self.counts_compile.then_some(Part::Compile))
            .map(|part| self.gib(part))
            .fold(Amount::ZERO, Amount::max)
    }

    /// The highest peak of the whole start, which the extensible cache keeps free.
    pub fn transient(&self) -> Amount {
        self.peak().max(self.gib(Part::Warmup)).max(self.gib(Part::Growth))
    }

    /// What the extensible cache leaves free beside the transient peak. vLLM calls it its margin.
    pub fn reserve(&self) -> Amount {
        match self.regime {
            Regime::Extensible => self.peak().max(self.gib(Part::Warmup)).map(reserve_gib),
            _ => Amount::ZERO,
        }
    }

    /// What vLLM takes out of its share besides the weights and the cache.
    pub fn working(&self) -> Amount {
        let has_graphs = self.gib(Part::Graphs).high > 0.0;
        self.buffers()
            + match self.regime {
                // The estimate is a trial capture, and some model runners skip it.
                Regime::GraphsEstimated if has_graphs => self.peak() + self.captured().or_nothing(),
                Regime::GraphsOutside | Regime::GraphsEstimated | Regime::Cpu => self.peak(),
                Regime::Extensible => self.transient() + self.captured(),
            }
    }

    /// The cache that the server ends up with. It is negative by as much as is missing for any.
    pub fn cache(&self) -> Amount {
        if let Some(gib) = self.fixed_cache_gib {
            return Amount::exact(gib);
        }
        let usable = match self.regime {
            Regime::Extensible => self.requested().min(self.free() - self.reserve()),
            _ if self.charges_others => self.requested() - self.gib(Part::Others) - self.gib(Part::CudaContext),
            _ => self.requested(),
        };
        usable - self.weights_on_card() - self.working()
    }

    /// One of vLLM's figures for the cache. The extensible cache's first ignores graphs, neighbours and the reserve.
    pub fn cache_figure(&self, figure: CacheFigure) -> Amount {
        match (self.regime, figure) {
            (Regime::Extensible, CacheFigure::First) => {
                self.requested() - self.weights_on_card() - self.buffers() - self.peak()
            }
            _ => self.cache(),
        }
    }

    /// The least cache that lets the server start.
    pub fn needed_cache(&self) -> Amount {
        self.gib(Part::Request).max(self.gib(Part::States)).max(self.gib(Part::Target))
    }

    /// The share that is likely to give a cache of this size.
    pub fn share_for(&self, cache_gib: f64) -> f64 {
        let charged =
            if self.charges_others { self.likely(Part::Others) + self.likely(Part::CudaContext) } else { 0.0 };
        (cache_gib + charged + self.weights_on_card().likely + self.working().likely) / self.likely(Part::Card)
    }
}
