//! The named items of one GPU's memory, and what follows from them (`v1/worker/gpu_worker.py`).

use super::Amount;
use crate::vllm::Regime;

/// The extensible cache leaves the larger of these free, beside the transient peak (`measure_kv_cache_bytes`).
const MARGIN_FLOOR_GIB: f64 = 1.0;
const MARGIN_OF_PEAK: f64 = 0.75;

pub fn margin_gib(peak_gib: f64) -> f64 {
    (peak_gib * MARGIN_OF_PEAK).max(MARGIN_FLOOR_GIB)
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
    /// An earlier launch's log, carried over to other settings.
    Logs,
    /// The log of this launch, counted from 1.
    Measured(u32),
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

/// Every method derives its figure from the fields alone, so a field may be overwritten with a measured value.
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
    /// The most that this server may take of the card: the user's budget, or what unified memory can spare.
    pub limit_gib: Option<f64>,

    pub card: Item,
    pub others: Item,
    /// The CUDA context and the communicators, which exist before vLLM measures and so lie outside its budget.
    pub context: Item,
    /// On the card, after `offloaded` has left it.
    pub weights: Item,
    pub offloaded: Item,
    /// Memory outside torch, and buffers that stay, as of the profiling run.
    pub buffers: Item,
    /// What stays from after the profiling run: more kernels, and the workspace that an fp8 cache's backend brings.
    pub late_buffers: Item,

    // The parts of the profiling run, which follow one another.
    pub encoder: Item,
    pub forward: Item,
    /// What a first compilation takes. A relaunch that finds its compiled code does without it.
    pub compile: Item,
    pub sampler: Item,

    pub graphs: Item,
    /// The peak of the warm-up's real steps, which unlike the profiling run use attention.
    pub warmup: Item,
    /// How far torch's reserved memory grows in the heaviest of those steps. Only the extensible cache measures it.
    pub growth: Item,

    /// The cache for one request of [`super::Knobs::context`] tokens.
    pub request: Item,
    /// The cache that full graphs need for the Mamba states of all sequences. It overlaps `request`.
    pub states: Item,
    /// The cache for all the requests of the user's target.
    pub target: Item,
    /// What requests take at their peak. It is the start's own peak until an OOM shows otherwise.
    pub serving: Item,
}

impl Ledger {
    pub fn budget(&self) -> Amount {
        self.share * self.card.gib
    }

    /// What this process can really get.
    pub fn free(&self) -> Amount {
        self.card.gib - self.others.gib - self.context.gib
    }

    pub fn peak(&self) -> Amount {
        self.encoder.gib.max(self.forward.gib).max(self.compile.gib).max(self.sampler.gib)
    }

    /// The highest peak of the whole start, which the extensible cache keeps free.
    pub fn transient(&self) -> Amount {
        self.peak().max(self.warmup.gib).max(self.growth.gib)
    }

    /// What the extensible cache leaves free beside the transient peak.
    pub fn reserve(&self) -> Amount {
        let allocated = self.peak().max(self.warmup.gib);
        match self.regime {
            Regime::Extensible => allocated.map(margin_gib),
            _ => Amount::ZERO,
        }
    }

    /// What vLLM takes out of its budget besides the weights and the cache.
    pub fn working(&self) -> Amount {
        let later = self.graphs.gib + self.late_buffers.gib;
        self.buffers.gib
            + match self.regime {
                // The estimate is a trial capture, and some model runners skip it.
                Regime::GraphsEstimated if self.graphs.gib.high > 0.0 => self.peak() + later.or_nothing(),
                Regime::GraphsOutside | Regime::GraphsEstimated | Regime::Cpu => self.peak(),
                Regime::Extensible => self.transient() + later,
            }
    }

    /// The cache that the server ends up with. It is negative by as much as is missing for any.
    pub fn cache(&self) -> Amount {
        let budget = match self.regime {
            Regime::Extensible => self.budget().min(self.free() - self.reserve()),
            _ if self.charges_others => self.budget() - self.others.gib - self.context.gib,
            _ => self.budget(),
        };
        self.fixed_cache_gib.map_or(budget - self.weights.gib - self.working(), Amount::exact)
    }

    /// The figure of `Available KV cache memory`. The extensible cache's ignores graphs, neighbours and the reserve.
    pub fn first_cache(&self) -> Amount {
        match self.regime {
            Regime::Extensible => self.budget() - self.weights.gib - self.buffers.gib - self.peak(),
            _ => self.cache(),
        }
    }

    /// The least cache that lets the server start.
    pub fn needed_cache(&self) -> Amount {
        self.request.gib.max(self.states.gib).max(self.target.gib)
    }
}
