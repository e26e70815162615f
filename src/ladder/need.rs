//! What a failure demands of the next launch, and how well a setup meets that.

use super::Facts;
use super::facts::NOMINAL_STATE_CACHE_GIB;
use super::setup::Setup;
use super::step::Plan;
use super::usage::{self, CONTEXT_GIB, Usage};
use crate::detect::{Cause, Diagnosis, Figure, Sign, Site};
use crate::vllm::Regime;

/// The least change that counts as one.
const TRACE_GIB: f64 = 0.005;

/// How far to trust the guessed parts of a prediction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outlook {
    /// Sizes a step, so that the next launch very likely gets past this failure.
    Careful,
    /// Chooses the steps, so that a dear one is not taken while a cheap one might do.
    Hopeful,
    /// Decides whether anything is left to try.
    Desperate,
}

impl Outlook {
    fn pick(self, careful: f64, hopeful: f64, desperate: f64) -> f64 {
        match self {
            Self::Careful => careful,
            Self::Hopeful => hopeful,
            Self::Desperate => desperate,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Need {
    pub cause: Cause,
    pub evidence: String,
    /// The plan of the launch that showed it.
    pub plan: Plan,
    pub kind: Kind,
    /// How many earlier launches failed for the same cause.
    pub repeats: i32,
    pub is_fragmented: bool,
    /// The plan of a later launch that got past this point.
    pub cleared_by: Option<Plan>,
}

#[derive(Clone, Debug)]
pub enum Kind {
    /// The share may ask for no more than this.
    Free {
        gib: f64,
    },
    /// The cache had this much, and must hold one request.
    Cache {
        gib: Option<f64>,
        is_before_capture: bool,
    },
    /// A cache that a later launch has measured anew; all that is left of it is "do better than then".
    OlderCache,
    /// The same as `Cache`, by arithmetic alone.
    EstimatedCache,
    /// The weights are larger than the card, by arithmetic alone.
    EstimatedWeights,
    Oom(Oom),
    /// A cause without figures, which only geometric moves can treat.
    Blind,
    /// These rungs must go at least this deep.
    Pinned(Vec<(usize, f64)>),
}

#[derive(Clone, Copy, Debug)]
pub struct Oom {
    site: Option<Site>,
    tried: f64,
    /// What the failed allocation alone lacked.
    lacked: f64,
    is_trial_capture: bool,
}

/// A setup with its predicted usage.
pub struct Point {
    pub setup: Setup,
    pub usage: Usage,
}

impl Point {
    pub fn new(setup: Setup, facts: &Facts) -> Self {
        Self { usage: Usage::of(&setup, facts), setup }
    }

    /// What the weights, working memory and cache fill together.
    fn committed(&self) -> f64 {
        self.setup.fixed_cache_gib.map_or(self.usage.budget, |cache| cache + self.usage.weights)
    }
}

impl Kind {
    /// `None` where the log offers nothing that a change of flags could treat.
    pub fn of_failure(log: &Diagnosis, setup: &Setup, facts: &Facts) -> Option<Self> {
        let figure = |figure| log.figure(figure);
        Some(match log.cause {
            Cause::GpuBusy if log.shows(Sign::ProfilingRace) || log.shows(Sign::CudaOom) => return None,
            Cause::GpuBusy => {
                match (figure(Figure::FreeGib), figure(Figure::KvRequestedGib).zip(figure(Figure::BudgetGib))) {
                    // On a CPU the late check counts what the worker holds by then as gone.
                    (Some(free), Some((cache, budget))) => Self::Free { gib: free + budget - cache },
                    (Some(free), None) => Self::Free { gib: free },
                    (None, _) => Self::Blind,
                }
            }
            Cause::KvCapacity => match Self::of_cache(log, setup, facts) {
                Self::Cache { gib, .. } if (gib.is_none() || facts.seen.curve.is_none()) && !is_empty_or_mamba(log) => {
                    Self::Blind
                }
                cache => cache,
            },
            cause if cause.is_device_memory() => {
                let tried = figure(Figure::TriedGib).unwrap_or(0.0);
                let wanted = figure(Figure::KvRequestedGib).unwrap_or(tried);
                let lacked = figure(Figure::FreeGib).map_or(0.0, |free| wanted - free).max(TRACE_GIB);
                Self::Oom(Oom { site: log.site, tried, lacked, is_trial_capture: log.shows(Sign::TrialCapture) })
            }
            _ => return None,
        })
    }

    /// The cache that a launch got, whether or not it was too small.
    pub fn of_cache(log: &Diagnosis, setup: &Setup, facts: &Facts) -> Self {
        let stated =
            facts.seen.curve.map_or(log.figure(Figure::KvAvailableGib), |curve| curve.available_gib(log, setup));
        let worker_overflow =
            || Some(log.figure(Figure::BudgetGib)? - log.figure(Figure::ProcessGib).filter(|_| facts.is_cpu())?);
        let states = log.figure(Figure::MambaBlocks).map(|_| NOMINAL_STATE_CACHE_GIB);
        let is_before_capture = setup.regime == Regime::Extensible
            && !log.shows(Sign::AfterWarmup)
            && log.figure(Figure::KvTokens).is_none();
        Self::Cache { gib: stated.or_else(worker_overflow).or(states), is_before_capture }
    }

    pub fn is_estimate(&self) -> bool {
        matches!(self, Self::EstimatedCache | Self::EstimatedWeights)
    }
}

fn is_empty_or_mamba(log: &Diagnosis) -> bool {
    log.shows(Sign::EmptyCache)
        || [Figure::MambaBlocks, Figure::ProcessGib].iter().any(|figure| log.figure(*figure).is_some())
}

impl Need {
    pub fn new(cause: Cause, evidence: impl Into<String>, plan: Plan, kind: Kind) -> Self {
        Self { cause, evidence: evidence.into(), plan, kind, repeats: 0, is_fragmented: false, cleared_by: None }
    }

    /// Whether a smaller share leaves more room at the point where this failed.
    pub fn yields_to_share(&self, regime: Regime) -> bool {
        match (&self.kind, self.cause) {
            (Kind::Oom(oom), Cause::GraphCapture | Cause::Warmup) => {
                !oom.is_trial_capture && regime != Regime::Extensible
            }
            (_, cause) => !matches!(cause, Cause::Weights | Cause::Activations | Cause::KvCapacity),
        }
    }
}

/// Judges setups against one need.
pub struct Gauge<'a> {
    pub need: &'a Need,
    pub facts: &'a Facts,
    pub min_context: u64,
    pub failed: Point,
    pub cleared: Option<Point>,
}

impl Gauge<'_> {
    /// The GiB to spare at `next`; negative where the need is not met. `requests` is how many must fit the cache.
    pub fn slack(&self, next: &Point, outlook: Outlook, requests: f64) -> f64 {
        match self.need.kind {
            Kind::Free { gib } => self.free_slack(gib, next, outlook),
            Kind::Cache { gib, is_before_capture } => {
                let room = self.cache_room(gib, is_before_capture, next, outlook);
                // The cache differs a little from one launch to the next, unless its size is fixed.
                let has_margin = outlook == Outlook::Careful && next.setup.fixed_cache_gib.is_none();
                let room = if has_margin { room - 0.015 * room.abs() - 0.03 } else { room + 1e-9 };
                room - self.cache_demand(next, requests)
            }
            Kind::OlderCache => {
                let slack = |point| {
                    self.cache_room(Some(0.0), false, point, Outlook::Desperate) - self.cache_demand(point, 1.0)
                };
                // Only the sign matters: a newer measurement says by how much.
                if slack(next) > slack(&self.failed) { f64::INFINITY } else { -TRACE_GIB }
            }
            Kind::EstimatedCache => self.estimated_cache_room(next, outlook) - self.cache_demand(next, requests),
            Kind::EstimatedWeights => self.weights_room() - self.least_weights(next),
            Kind::Oom(oom) => self.oom_slack(oom, next, outlook),
            Kind::Blind | Kind::Pinned(_) => -1.0,
        }
    }

    fn free_slack(&self, free: f64, next: &Point, outlook: Outlook) -> f64 {
        let margin = match next.setup.regime {
            Regime::GraphsOutside => 0.25 + next.usage.graphs / 2.0,
            Regime::Cpu => 0.02 * self.facts.total_gib(),
            Regime::GraphsEstimated | Regime::Extensible => 0.3,
        };
        free - next.setup.share * self.facts.total_gib() - outlook.pick(margin, 0.0, 0.0)
    }

    fn cache_room(&self, measured: Option<f64>, is_before_capture: bool, next: &Point, outlook: Outlook) -> f64 {
        let (then, now) = (&self.failed, next);
        let unstated = -outlook.pick(1.0, 0.25, 0.0) * 2_f64.powi(self.need.repeats);
        let mut room = measured.unwrap_or(unstated);
        if let Some((then, now)) = then.setup.fixed_cache_gib.zip(now.setup.fixed_cache_gib) {
            return measured.unwrap_or(0.0) + now - then;
        }
        if is_before_capture {
            let withheld = then.setup.share * self.facts.total_gib() - then.usage.budget;
            room -= (withheld + then.usage.graphs) * outlook.pick(1.1, 0.7, 0.0);
        }
        let saved = then.usage.working(then.setup.regime) - now.usage.working(now.setup.regime);
        let trust = if saved > 0.0 { outlook.pick(0.7, 1.3, 4.0) } else { outlook.pick(1.4, 1.0, 0.25) };
        room + now.usage.budget - then.usage.budget + then.usage.weights - now.usage.weights + saved * trust
    }

    fn cache_demand(&self, next: &Point, requests: f64) -> f64 {
        let guess = || usage::typical_request_gib(self.min_context.min(next.setup.context));
        let request = if next.usage.request > 0.0 { next.usage.request } else { guess() };
        // Mamba's check belongs to graph capture.
        let states = self.facts.seen.state_gib.filter(|_| next.setup.capture_limit > 0);
        (request * requests).max(states.map_or(0.0, |gib| gib * next.setup.seqs as f64))
    }

    pub fn estimated_cache_room(&self, next: &Point, outlook: Outlook) -> f64 {
        let regime = next.setup.regime;
        let ranks = next.setup.tensor_parallel as f64;
        match (next.setup.fixed_cache_gib, outlook) {
            (Some(fixed), _) => fixed,
            // Layers that every GPU holds whole, and NCCL's buffers, come on top of an even split.
            (None, Outlook::Careful) => {
                next.usage.budget - next.usage.weights - next.usage.working(regime) - 0.2 * ranks.log2()
            }
            // An unknown release may take the whole card.
            (None, _)
                if self.facts.release.is_none() && self.facts.seen.regime.is_none() && next.setup.share >= 0.9 =>
            {
                self.weights_room() - self.least_weights(next)
            }
            (None, _) => next.usage.budget - self.least_weights(next),
        }
    }

    fn weights_room(&self) -> f64 {
        self.facts.total_gib() - self.facts.others_gib()
    }

    fn least_weights(&self, next: &Point) -> f64 {
        let sized = self
            .facts
            .checkpoint
            .as_ref()
            .and_then(|model| model.weights)
            .filter(|_| self.facts.seen.weights_gib.is_none());
        next.usage.weights - sized.map_or(0.0, |weights| (weights.gib - weights.least_gib) * next.setup.weight_share())
    }

    fn oom_slack(&self, oom: Oom, next: &Point, outlook: Outlook) -> f64 {
        if self.need.cause == Cause::GraphCapture
            && next.setup.capture_limit == 0
            && self.failed.setup.capture_limit > 0
        {
            return f64::INFINITY;
        }
        let (scales, culprit) = self.culprits(oom, outlook);
        let relief = |point: &Point| self.held(&self.failed, scales) - self.held(point, scales);
        let (least, aim) = self.gap(oom, culprit);
        let gap = match &self.cleared {
            // Once the weights have loaded, the cache says exactly how much offload it takes.
            Some(_) if self.need.cause == Cause::Weights && next.setup.fixed_cache_gib.is_none() => TRACE_GIB,
            Some(cleared) => (relief(cleared) - 1e-9).min(aim * 1.5).max(TRACE_GIB),
            None => outlook.pick(aim, least, least),
        };
        relief(next) - if outlook == Outlook::Desperate { TRACE_GIB } else { gap }
    }

    /// What is held where the allocation failed, with `scales` on the forward pass, sampler, media and graphs.
    fn held(&self, point: &Point, scales: [f64; 4]) -> f64 {
        let base = if self.need.yields_to_share(point.setup.regime) { point.committed() } else { point.usage.weights };
        // Up to 0.14 the 16-bit weights are loaded whole before they are quantized.
        let loads_whole = self.need.cause == Cause::Weights && point.setup.quantizes && !self.facts.since(15);
        let base = if loads_whole { self.failed.usage.weights } else { base };
        base + parts(point).iter().zip(scales).map(|(part, scale)| part * scale).sum::<f64>()
    }

    /// Scales each part that may have failed up to the size that the failure proves, and returns the largest.
    fn culprits(&self, oom: Oom, outlook: Outlook) -> ([f64; 4], f64) {
        // A second failure of the same kind means that the traceback misled us.
        let site = oom.site.filter(|_| self.need.repeats == 0 && outlook != Outlook::Desperate);
        let at = |wanted| site.is_none_or(|site| site == wanted);
        let (forward, sampler) = (at(Site::Model), at(Site::Sampler));
        let suspects = match self.need.cause {
            Cause::Activations => [forward, sampler, at(Site::MediaEncoder), false],
            Cause::GraphCapture => [false, false, false, true],
            Cause::Warmup => [forward, sampler, false, !sampler || site.is_none()],
            Cause::RuntimeOom => [forward, sampler, at(Site::MediaEncoder), false],
            _ => [false; 4],
        };
        let room =
            self.facts.weights_gib().filter(|_| self.need.cause == Cause::Activations && !self.facts.shows(Sign::Cpu));
        let room = room.map_or(0.0, |_| self.weights_room() - CONTEXT_GIB - self.failed.usage.weights);
        let proven = room.max(2.0 * oom.tried);
        let parts = parts(&self.failed);
        let scale = |index: usize| match parts[index] {
            size if suspects[index] && size > 0.0 => (proven / size).max(1.0),
            // Graphs stay in memory while the sampler warms up.
            _ => f64::from(index == 3 && self.need.cause == Cause::Warmup),
        };
        let scales = [0, 1, 2, 3].map(scale);
        (scales, (0..4).filter(|index| suspects[*index]).map(|index| parts[index] * scales[index]).fold(0.0, f64::max))
    }

    /// The relief that might do, and the relief to aim for.
    fn gap(&self, oom: Oom, culprit: f64) -> (f64, f64) {
        let (failed, total) = (&self.failed, self.facts.total_gib());
        let growth = 2_f64.powi(self.need.repeats);
        let least = if self.need.repeats == 0 { oom.lacked.max(0.25 * culprit) } else { oom.lacked };
        let aim = match self.need.cause {
            Cause::Weights => {
                let overflow =
                    self.facts.weights_gib().map(|_| failed.usage.weights + CONTEXT_GIB - self.weights_room());
                let besides =
                    failed.setup.fixed_cache_gib.map_or(0.5, |cache| cache + failed.usage.working(failed.setup.regime));
                match overflow.filter(|overflow| *overflow > -0.5) {
                    Some(overflow) => overflow.max(0.0) + besides * growth,
                    None => failed.setup.offload_gib + total / 4.0,
                }
            }
            Cause::KvAllocation if self.facts.is_cpu() => oom.lacked + 0.02 * total * growth,
            Cause::KvAllocation => {
                let overflow = failed.committed() + CONTEXT_GIB - self.weights_room();
                oom.lacked.max(overflow) + (failed.usage.graphs + 0.5) * growth
            }
            _ if self.need.yields_to_share(failed.setup.regime) => (oom.lacked + (0.75 * culprit).max(0.75)) * growth,
            _ => 0.6 * culprit * growth.sqrt(),
        };
        (least, aim.max(oom.lacked + 0.1))
    }
}

fn parts(point: &Point) -> [f64; 4] {
    [point.usage.forward, point.usage.sampler, point.usage.media, point.usage.graphs]
}
