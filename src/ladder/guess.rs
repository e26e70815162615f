//! One guess at what no config file shows, and the memory that it predicts at each stage of a start.

use super::Facts;
use super::setup::Setup;
use super::usage::Point;
use crate::detect::{Cause, Diagnosis, Phase, Sign, Site};
use crate::vllm::Regime;

/// Where a start can run out of memory, in the order that it gets there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Weights,
    Encoder,
    Forward,
    Sampler,
    TrialCapture,
    Allocation,
    Tuning,
    Capture,
    WarmSampler,
}

use Stage::{Allocation, Capture, Encoder, Forward, Sampler, TrialCapture, Tuning, WarmSampler, Weights};

impl Stage {
    pub const ALL: &[Self] =
        &[Weights, Encoder, Forward, Sampler, TrialCapture, Allocation, Tuning, Capture, WarmSampler];
    pub const PROFILING: &[Self] = &[Encoder, Forward, Sampler];
    pub const WARMUP: &[Self] = &[Tuning, WarmSampler];

    /// The stages at which an OOM may have struck; none if the log does not place it. `site` narrows them down.
    pub fn suspects(log: &Diagnosis, site: Option<Site>) -> &'static [Self] {
        match (log.cause, site) {
            (Cause::Weights, _) => &[Weights],
            (Cause::Activations | Cause::RuntimeOom, Some(Site::MediaEncoder)) => &[Encoder],
            (Cause::Activations | Cause::RuntimeOom, Some(Site::Model)) => &[Forward],
            (Cause::Activations | Cause::RuntimeOom, Some(Site::Sampler)) => &[Sampler],
            (Cause::Activations | Cause::RuntimeOom, None) => Self::PROFILING,
            (Cause::KvAllocation, _) => &[Allocation],
            (Cause::GraphCapture, _) if log.shows(Sign::TrialCapture) => &[TrialCapture],
            (Cause::GraphCapture, _) => &[Capture],
            (Cause::Warmup, Some(Site::Sampler)) => &[WarmSampler],
            (Cause::Warmup, Some(_)) => &[Tuning],
            (Cause::Warmup, None) => Self::WARMUP,
            // Words that we do not know leave the cause open, but the last marker still rules out most stages.
            (Cause::UnknownOom, _) if log.shows(Sign::Reworded) => match log.phase {
                Phase::Weights => &[Weights],
                Phase::Profiling => &[Encoder, Forward, Sampler, TrialCapture],
                Phase::KvSizing | Phase::KvAllocation => &[Allocation, Tuning, Capture],
                Phase::GraphCapture | Phase::Warmup => &[Tuning, Capture, WarmSampler],
                _ => Self::ALL,
            },
            _ => &[],
        }
    }

    /// The stages that a launch is known to have got through.
    pub fn passed(log: &Diagnosis, facts: &Facts, setup: &Setup) -> Vec<Self> {
        let reached = match log.cause {
            Cause::KvCapacity | Cause::None | Cause::RuntimeOom if log.phase >= Phase::FinalSizing => None,
            Cause::KvCapacity | Cause::None => Some(&Allocation),
            _ => Self::suspects(log, facts.site_of(log)).first().or(Some(&Weights)),
        };
        let has_trial = setup.regime == Regime::GraphsEstimated && setup.fixed_cache_gib.is_none();
        let is_passed =
            |stage: &&Self| reached.is_none_or(|reached| *stage < reached) && (has_trial || **stage != TrialCapture);
        Self::ALL.iter().filter(is_passed).copied().collect()
    }

    /// Whether the cache is in memory by then, so that a smaller share leaves more room.
    pub fn follows_the_cache(self, regime: Regime) -> bool {
        self == Allocation || self > Allocation && regime != Regime::Extensible
    }
}

/// Amounts are in GiB. The other fields scale the figures of [`super::usage::Usage`].
#[derive(Clone, Copy, Debug)]
pub struct Guess {
    pub total_gib: f64,
    /// The CUDA context, which exists before vLLM measures anything.
    pub context_gib: f64,
    /// Buffers of cuBLAS, attention back ends and the like, which stay after the profiling run.
    pub buffers_gib: f64,
    /// Kernel warm-up and autotuning, at a batch of 2,048 tokens.
    pub tuning_gib: f64,
    pub weights: f64,
    pub forward: f64,
    pub sampler: f64,
    pub media: f64,
    pub graphs: f64,
    /// vLLM's estimate of the graphs, as a part of their real size.
    pub graph_estimate: f64,
    /// On the cache of one request, where nothing tells its size.
    pub request: f64,
}

impl Guess {
    pub fn weights_gib(&self, point: &Point) -> f64 {
        (point.usage.weights + point.usage.offloaded) * self.weights - point.usage.offloaded
    }

    /// What a stage takes while it runs.
    pub fn part(&self, stage: Stage, point: &Point) -> f64 {
        let (setup, usage) = (&point.setup, &point.usage);
        match stage {
            Weights => self.weights_gib(point),
            Encoder => usage.media * self.media,
            Forward => usage.forward * self.forward,
            WarmSampler if setup.is_v0 => 0.0,
            Sampler | WarmSampler => usage.sampler * self.sampler,
            TrialCapture | Capture => usage.graphs * self.graphs,
            Allocation => self.cache(point),
            Tuning if setup.is_eager => self.part(Forward, point),
            Tuning => self.part(Forward, point).max(self.tuning_gib * (setup.batch.min(8192) as f64 / 2048.0).sqrt()),
        }
    }

    /// The parts of the profiling run follow one another, and each leaves a little behind.
    fn profile(&self, largest: f64, point: &Point) -> f64 {
        0.9 * largest + 0.1 * Stage::PROFILING.iter().map(|stage| self.part(*stage, point)).sum::<f64>()
    }

    fn peak(&self, point: &Point) -> f64 {
        self.profile(Stage::PROFILING.iter().map(|stage| self.part(*stage, point)).fold(0.0, f64::max), point)
    }

    /// What vLLM takes out of the budget besides the weights, before it sizes the cache.
    pub fn working(&self, point: &Point) -> f64 {
        let graphs = match point.setup.regime {
            Regime::GraphsEstimated => self.graph_estimate,
            Regime::Extensible => 1.0,
            Regime::GraphsOutside | Regime::Cpu => 0.0,
        };
        self.buffers_gib + self.peak(point) + graphs * self.part(Capture, point)
    }

    fn free(&self, point: &Point) -> f64 {
        let nccl = if point.setup.tensor_parallel > 1 { self.context_gib * 0.6 } else { 0.0 };
        self.total_gib - point.usage.others - self.context_gib - nccl
    }

    /// The cache that a server ends up with.
    pub fn cache(&self, point: &Point) -> f64 {
        let (setup, free) = (&point.setup, self.free(point));
        let budget = match setup.share * self.total_gib {
            asked if setup.regime == Regime::Extensible => asked.min(free - (0.75 * self.peak(point)).max(1.0)),
            asked if setup.charges_others => asked - (self.total_gib - free),
            asked => asked,
        };
        setup.fixed_cache_gib.unwrap_or(budget - self.weights_gib(point) - self.working(point))
    }

    /// The extensible cache's first estimate, which ignores graphs and neighbours.
    pub fn cache_before_capture(&self, point: &Point) -> f64 {
        point.setup.share * self.total_gib - self.weights_gib(point) - self.buffers_gib - self.peak(point)
    }

    /// What is left of the card at the tightest of these stages.
    pub fn spare(&self, stages: &[Stage], point: &Point) -> f64 {
        let loaded = self.free(point) - self.weights_gib(point);
        let spare = |stage: &Stage| {
            let cache = if stage.follows_the_cache(point.setup.regime) { self.cache(point) } else { 0.0 };
            let running = match stage {
                Weights => return loaded,
                Encoder | Forward | Sampler => self.profile(self.part(*stage, point), point),
                Allocation => 0.0,
                TrialCapture | Tuning | Capture => self.part(*stage, point),
                WarmSampler => self.part(Capture, point) + self.part(WarmSampler, point),
            };
            loaded - self.buffers_gib - point.usage.fragmented - cache - running
        };
        stages.iter().map(spare).fold(f64::INFINITY, f64::min)
    }
}
