//! The stages of a start, and the items that are alive in each. Only here do the regimes differ in their order.

use super::part::Part;
use super::{Amount, Ledger};
use crate::detect::Cause;
use crate::vllm::Regime;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// vLLM compares its share with what is free.
    FreeCheck,
    Load,
    Encoder,
    Forward,
    Sampler,
    /// A capture that is thrown away, to estimate the graphs.
    TrialCapture,
    /// The cache must hold one request.
    Capacity,
    /// It must hold a Mamba state for every sequence.
    States,
    /// It must hold the user's target.
    Target,
    Allocation,
    Capture,
    Warmup,
    Serve,
    /// Everything together must stay within the user's budget.
    Budget,
}

impl Stage {
    pub const ALL: [Self; 14] = [
        Self::FreeCheck,
        Self::Load,
        Self::Encoder,
        Self::Forward,
        Self::Sampler,
        Self::TrialCapture,
        Self::Capacity,
        Self::States,
        Self::Target,
        Self::Allocation,
        Self::Capture,
        Self::Warmup,
        Self::Serve,
        Self::Budget,
    ];

    /// The stages that a larger cache helps.
    pub const NEED_CACHE: [Self; 3] = [Self::Capacity, Self::States, Self::Target];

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

    pub fn needs_cache(self) -> bool {
        Self::NEED_CACHE.contains(&self)
    }

    /// The items that were larger than estimated, if this stage fails unforeseen.
    pub(super) fn culprits(self) -> &'static [Part] {
        match self {
            Self::FreeCheck | Self::Allocation | Self::Budget => &[Part::Context],
            Self::Load => &[Part::Weights],
            Self::Encoder => &[Part::Encoder],
            Self::Forward => &[Part::Forward],
            Self::Sampler => &[Part::Sampler],
            Self::TrialCapture | Self::Capture => &[Part::Graphs],
            Self::Capacity | Self::States | Self::Target => Part::BESIDE_THE_CACHE,
            Self::Warmup => &[Part::Warmup],
            Self::Serve => &[Part::Serving],
        }
    }
}

impl Ledger {
    /// Whether a start with these knobs goes through the stage.
    pub fn has(&self, stage: Stage) -> bool {
        match stage {
            Stage::FreeCheck => self.checks_free_memory,
            Stage::Encoder => self.encoder.gib.high > 0.0,
            Stage::Sampler => self.sampler.gib.high > 0.0,
            Stage::TrialCapture => {
                self.regime == Regime::GraphsEstimated && self.fixed_cache_gib.is_none() && self.has(Stage::Capture)
            }
            Stage::States => self.states.gib.high > 0.0,
            Stage::Target => self.target.gib.high > 0.0,
            Stage::Capture => self.graphs.gib.high > 0.0,
            Stage::Warmup => self.warmup.gib.high > 0.0,
            Stage::Budget => self.limit_gib.is_some(),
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

    /// What the stage leaves over, which is negative by as much as it lacks.
    pub fn spare(&self, stage: Stage) -> Amount {
        let cache = if self.holds_cache(stage) { self.cache() } else { Amount::ZERO };
        let left = self.free() - self.weights.gib - self.buffers.gib - cache;
        let captured = left - self.graphs.gib - self.late_buffers.gib;
        match stage {
            Stage::FreeCheck => self.free() - self.budget(),
            Stage::Load => self.free() - self.weights.gib,
            Stage::Encoder => left - self.encoder.gib,
            Stage::Forward => left - self.forward.gib.max(self.compile.gib),
            Stage::Sampler => left - self.sampler.gib,
            Stage::Capacity => self.cache() - self.request.gib,
            Stage::States => self.cache() - self.states.gib,
            Stage::Target => self.cache() - self.target.gib,
            Stage::Allocation => left,
            Stage::TrialCapture | Stage::Capture => captured,
            Stage::Warmup => captured - self.warmup.gib,
            Stage::Serve => captured - self.serving.gib,
            Stage::Budget => Amount::exact(self.limit_gib.unwrap_or_default()) - self.footprint(),
        }
    }

    /// The most that the server holds of the card.
    pub fn footprint(&self) -> Amount {
        let lasting = self.context.gib + self.weights.gib + self.buffers.gib + self.late_buffers.gib + self.graphs.gib;
        lasting + self.cache() + self.transient()
    }

    /// The share that is likely to give a cache of this size.
    pub fn share_for(&self, cache_gib: f64) -> f64 {
        let charged = if self.charges_others { self.others.gib.likely + self.context.gib.likely } else { 0.0 };
        (cache_gib + charged + self.weights.gib.likely + self.working().likely) / self.card.gib.likely
    }
}
