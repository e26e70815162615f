//! What one launch's log says about the stages: which it passed, where it failed, and the cache that it measured.

use std::borrow::Cow;

use super::ledger::reserve_gib;
use super::policy::PRINTED_GIB;
use super::{CacheFigure, Facts, Knobs, Stage};
use crate::detect::{Cause, Diagnosis, Figure, Phase, Sign, Site};
use crate::vllm::Regime;

#[derive(Clone, Debug)]
pub struct Observed<'a> {
    /// Counted from 1.
    pub number: u32,
    pub knobs: Knobs,
    /// As they were during this launch.
    pub facts: Cow<'a, Facts>,
    pub log: &'a Diagnosis,
    /// Whether its failure has since been treated in a way that the ledger has no item for.
    pub is_cured: bool,
}

/// What one log says of one stage.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Passed,
    /// The log states the cache, which the ledger then agrees with.
    Measured,
    Failed {
        lacked_gib: f64,
        tried_gib: f64,
        is_cache_stated: bool,
    },
}

impl Outcome {
    /// The launch's headroom, given its estimate.
    pub fn bound(self, estimate: f64) -> f64 {
        match self {
            Self::Passed => estimate.max(0.0),
            Self::Measured => estimate,
            Self::Failed { lacked_gib, .. } => estimate.min(-lacked_gib),
        }
    }

    pub fn is_cache_stated(self) -> bool {
        matches!(self, Self::Measured | Self::Failed { is_cache_stated: true, .. })
    }
}

impl Observed<'_> {
    fn is_extensible(&self) -> bool {
        self.knobs.regime == Regime::Extensible
    }

    fn is_up(&self) -> bool {
        self.log.phase == Phase::Serving || self.log.phase == Phase::EngineUp && self.log.cause == Cause::None
    }

    fn is_warm(&self) -> bool {
        let has_grown = self.log.shows(Sign::AfterWarmup) || self.log.cache_tokens().is_some();
        self.is_up() || self.is_extensible() && has_grown
    }

    fn failed_in_trial(&self) -> bool {
        let is_before_sizing = self.knobs.regime == Regime::GraphsEstimated
            && self.log.shows(Sign::LogsProgress)
            && !self.log.has_cache_figure();
        self.log.cause == Cause::GraphCapture && (self.log.shows(Sign::TrialCapture) || is_before_sizing)
    }

    pub(super) fn passed(&self, stage: Stage) -> bool {
        let (log, cause) = (self.log, self.log.cause);
        let was_capturing = cause == Cause::Warmup || cause == Cause::GraphCapture && !self.failed_in_trial();
        let is_sized = self.is_up()
            || was_capturing
            || log.has_cache_figure()
            || matches!(cause, Cause::KvCapacity | Cause::KvAllocation);
        let is_profiled = is_sized || cause == Cause::GraphCapture;
        let site = log.site.filter(|_| cause == Cause::Activations);
        let is_allocated = self.is_up() || !self.is_extensible() && was_capturing;
        match stage {
            Stage::FreeCheck => log.phase >= Phase::Weights,
            Stage::Load => is_profiled || log.figure(Figure::WeightsGib).is_some() || cause == Cause::Activations,
            Stage::Encoder | Stage::Forward => is_profiled || site == Some(Site::Sampler),
            Stage::Sampler => is_profiled,
            Stage::TrialCapture => is_sized,
            Stage::Capacity | Stage::States => {
                is_allocated || cause != Cause::KvCapacity && log.cache_tokens().is_some()
            }
            Stage::Allocation => is_allocated,
            Stage::Capture | Stage::Warmup => self.is_warm(),
            Stage::Target | Stage::Serve | Stage::Budget => false,
        }
    }

    /// The stages in which it may have failed.
    pub(super) fn suspects(&self) -> &'static [Stage] {
        use Stage::{Allocation, Capture, Encoder, Forward, Load, Sampler, TrialCapture, Warmup};
        let log = self.log;
        match (log.cause, log.phase) {
            (Cause::GpuBusy, _) if log.figure(Figure::KvRequestedGib).is_some() => &[Allocation],
            // No setting helps where even the CUDA context does not fit, or a neighbour spoiled the measurement.
            (Cause::GpuBusy, _) if log.shows(Sign::CudaOom) || log.shows(Sign::ProfilingRace) => &[],
            (Cause::GpuBusy, _) => &[Stage::FreeCheck],
            (Cause::Weights, _) => &[Load],
            // A quiet log has the loader's progress bar, and nothing of the later phases.
            (Cause::UnknownOom, Phase::Weights) if log.shows(Sign::LogsProgress) => &[Load],
            (Cause::Activations, _) => match log.site {
                Some(Site::MediaEncoder) => &[Encoder],
                Some(Site::Model) => &[Forward],
                Some(Site::Sampler) => &[Sampler],
                None => &[Encoder, Forward, Sampler],
            },
            (Cause::KvCapacity, _) if log.shows(Sign::MissedTarget) => &[Stage::Target],
            (Cause::KvCapacity, _) if self.state_blocks().is_some() => &[Stage::States],
            (Cause::KvCapacity, _) => &[Stage::Capacity],
            (Cause::KvAllocation, _) => &[Allocation],
            (Cause::GraphCapture, _) if self.failed_in_trial() => &[TrialCapture],
            (Cause::GraphCapture, _) => &[Capture],
            (Cause::Warmup, _) => &[Warmup],
            (Cause::RuntimeOom, _) => &[Stage::Serve],
            (Cause::UnknownOom, Phase::Profiling) => &[Encoder, Forward, Sampler, TrialCapture],
            // The extensible cache takes only what it has found free.
            (Cause::UnknownOom, phase) if phase >= Phase::KvSizing && self.is_extensible() => &[Capture, Warmup],
            (Cause::UnknownOom, phase) if phase >= Phase::KvSizing => &[Allocation, Capture, Warmup],
            (Cause::UnknownOom, _) if self.is_extensible() => &[Load, Encoder, Forward, Sampler, Capture, Warmup],
            (Cause::UnknownOom, _) => &[Load, Encoder, Forward, Sampler, Allocation, Capture, Warmup],
            (Cause::HostMemory | Cause::FlagRejected | Cause::Hang | Cause::Other | Cause::None, _) => &[],
        }
    }

    /// The blocks of a cache that had too few for the Mamba states.
    pub(super) fn state_blocks(&self) -> Option<f64> {
        // The bare assertion says only that there are fewer blocks than sequences, so the bracket is halved.
        let halved = self.log.shows(Sign::TooFewStates).then_some(self.knobs.seqs as f64 / 2.0);
        self.log.figure(Figure::MambaBlocks).or(halved)
    }

    /// What was free once the CUDA context existed.
    pub(super) fn free_at_start(&self) -> Option<f64> {
        let was_checked = self.suspects() == [Stage::FreeCheck];
        self.log.figure(Figure::FreeGib).filter(|_| was_checked).or(self.log.figure(Figure::StartFreeGib))
    }

    /// Which of vLLM's two figures the log's last one is.
    pub(super) fn cache_figure(&self) -> CacheFigure {
        if self.is_extensible() && !self.is_warm() { CacheFigure::First } else { CacheFigure::Final }
    }

    /// That figure in GiB, which is negative by as much as is missing for any cache.
    pub(super) fn cache_gib(&self) -> Option<f64> {
        let figure = |figure| self.log.figure(figure);
        if let Some(fixed) = self.knobs.fixed_cache_gib.filter(|gib| *gib > 0.0) {
            return Some(fixed);
        }
        let stated = figure(Figure::KvAvailableGib).or(figure(Figure::KvRequestedGib));
        match stated {
            Some(0.0) if self.log.shows(Sign::AfterWarmup) => {
                // The line says 0 for any shortfall, but has the figures that vLLM subtracted.
                let free = figure(Figure::WarmFreeGib)? + figure(Figure::CommittedGib).unwrap_or(0.0);
                let transient = figure(Figure::ActivationsGib)?;
                Some(free - transient - reserve_gib(transient)).filter(|gib| *gib < PRINTED_GIB)
            }
            None if self.log.cause == Cause::KvCapacity => {
                Some(figure(Figure::BudgetGib)? - figure(Figure::ProcessGib)?)
            }
            _ => stated,
        }
    }

    /// Whether the log says that nothing was left for the cache, and not by how much.
    pub(super) fn has_empty_cache(&self) -> bool {
        self.log.shows(Sign::EmptyCache) && self.cache_gib().is_none()
    }

    /// A length, and how many requests of it the cache holds.
    pub(super) fn requests_held(&self) -> Option<(u64, f64)> {
        let log = self.log;
        let longest = log.figures.count(Figure::EstimatedMaxLen).map(|tokens| (tokens, 1.0));
        let context = log.context().or(self.knobs.knows_max_len.then_some(self.knobs.max_len));
        longest.or_else(|| Some((context?, log.cache_tokens()? / context? as f64)))
    }
}
