//! The stages of a start, and the items that are alive in each. Only here do the regimes differ in their order.

use enum_map::Enum;
use strum::{EnumIter, IntoStaticStr};

use super::{Amount, Ledger, Part};
use crate::detect::Cause;
use crate::vllm::Regime;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enum, EnumIter, IntoStaticStr)]
pub enum Stage {
    /// vLLM compares its share with what is free.
    #[strum(serialize = "check of free memory")]
    FreeCheck,
    #[strum(serialize = "loading")]
    Load,
    #[strum(serialize = "media encoder")]
    Encoder,
    #[strum(serialize = "forward pass")]
    Forward,
    #[strum(serialize = "sampler")]
    Sampler,
    /// A capture that is thrown away, to estimate the graphs.
    #[strum(serialize = "trial capture")]
    TrialCapture,
    #[strum(serialize = "cache for one request")]
    Capacity,
    #[strum(serialize = "cache for the states")]
    States,
    #[strum(serialize = "cache for the target")]
    Target,
    #[strum(serialize = "allocating the cache")]
    Allocation,
    #[strum(serialize = "capturing graphs")]
    Capture,
    #[strum(serialize = "warm-up")]
    Warmup,
    #[strum(serialize = "serving")]
    Serve,
    /// Everything together must stay within the limit.
    #[strum(serialize = "budget")]
    Budget,
}

impl Stage {
    /// What a failure of this stage is called.
    pub fn cause(self) -> Cause {
        match self {
            Self::FreeCheck | Self::Budget => Cause::GpuBusy,
            Self::Load => Cause::Weights,
            Self::Encoder | Self::Forward | Self::Sampler => Cause::Activations,
            Self::Capacity | Self::States | Self::Target => Cause::KvCapacity,
            Self::Allocation => Cause::KvAllocation,
            Self::TrialCapture | Self::Capture => Cause::GraphCapture,
            Self::Warmup => Cause::Warmup,
            Self::Serve => Cause::RuntimeOom,
        }
    }

    /// Whether a larger cache helps it.
    pub fn needs_cache(self) -> bool {
        self.cause() == Cause::KvCapacity
    }

    /// The item that was larger than estimated, if this stage fails unforeseen.
    pub(super) fn item(self) -> Part {
        match self {
            Self::FreeCheck | Self::Allocation | Self::Budget => Part::CudaContext,
            Self::Load => Part::Weights,
            Self::Encoder => Part::Encoder,
            Self::Forward => Part::Forward,
            Self::Sampler => Part::Sampler,
            Self::TrialCapture | Self::Capture => Part::Graphs,
            Self::Capacity => Part::Request,
            Self::States => Part::States,
            Self::Target => Part::Target,
            Self::Warmup => Part::Warmup,
            Self::Serve => Part::Serving,
        }
    }
}

impl Ledger {
    /// Whether a start with these knobs goes through the stage.
    pub fn has(&self, stage: Stage) -> bool {
        match stage {
            Stage::FreeCheck => self.checks_free_memory,
            Stage::TrialCapture => {
                self.regime == Regime::GraphsEstimated && self.fixed_cache_gib.is_none() && self.has(Stage::Capture)
            }
            Stage::Encoder | Stage::Sampler | Stage::States | Stage::Target | Stage::Capture | Stage::Warmup => {
                self.gib(stage.item()).high > 0.0
            }
            Stage::Budget => self.limit.is_some(),
            Stage::Load | Stage::Forward | Stage::Capacity | Stage::Allocation | Stage::Serve => true,
        }
    }

    /// Whether the whole cache is allocated during the stage. The extensible one grows only after the warm-up.
    pub fn holds_cache(&self, stage: Stage) -> bool {
        match stage {
            Stage::Capture | Stage::Warmup => self.regime != Regime::Extensible,
            Stage::Allocation | Stage::Serve | Stage::Budget => true,
            _ => false,
        }
    }

    /// What the stage asks for, on top of what is already held.
    pub fn need(&self, stage: Stage) -> Amount {
        match stage {
            Stage::FreeCheck => self.requested(),
            Stage::Load => self.weights_on_card() + self.gib(Part::Quantizing),
            Stage::Forward => self.gib(Part::Forward).max(self.gib(Part::Compile)),
            Stage::Allocation => self.cache(),
            Stage::Budget => {
                let lasting = self.gib(Part::CudaContext) + self.weights_on_card() + self.buffers() + self.captured();
                lasting + self.cache() + self.transient()
            }
            _ => self.gib(stage.item()),
        }
    }

    /// What the stage has to spare, which is negative by as much as it lacks.
    pub fn headroom(&self, stage: Stage) -> Amount {
        let left = || {
            let cache = if self.holds_cache(stage) { self.cache() } else { Amount::ZERO };
            self.free() - self.weights_on_card() - self.buffers() - cache
        };
        let available = match stage {
            Stage::FreeCheck | Stage::Load => self.free(),
            Stage::Encoder | Stage::Forward | Stage::Sampler => left(),
            Stage::Capacity | Stage::States | Stage::Target => self.cache(),
            Stage::Allocation => return left(),
            Stage::TrialCapture | Stage::Capture => left() - self.gib(Part::LateBuffers),
            Stage::Warmup | Stage::Serve => left() - self.captured(),
            Stage::Budget => Amount::exact(self.limit.map_or(0.0, |limit| limit.gib)),
        };
        available - self.need(stage)
    }

    /// The headroom with every item at its low figure.
    pub(super) fn best_headroom(&self, stage: Stage) -> f64 {
        // No figure is an upper bound on a peak, so a cache that vLLM sizes may leave any amount beside it.
        let is_open = self.holds_cache(stage) && stage != Stage::Budget && self.fixed_cache_gib.is_none();
        let cache = if is_open { Some(0.0) } else { self.fixed_cache_gib };
        Self { fixed_cache_gib: cache, ..*self }.headroom(stage).high
    }
}
