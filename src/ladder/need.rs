//! What a failure demands of the next launch.

use super::Facts;
use super::facts::NOMINAL_STATE_CACHE_GIB;
use super::gauge::TRACE_GIB;
use super::guess::Stage;
use super::setup::Setup;
use super::step::Plan;
use crate::detect::{Cause, Diagnosis, Figure, Sign};
use crate::vllm::Regime;

/// The chance of failing again that a step's size accepts.
const USUAL_RISK: f64 = 0.08;

#[derive(Clone, Debug)]
pub struct Need {
    pub cause: Cause,
    pub evidence: String,
    /// The plan of the launch that showed it.
    pub plan: Plan,
    pub kind: Kind,
    /// How many earlier launches failed for the same cause.
    pub repeats: usize,
    pub is_fragmented: bool,
    /// The plan of a later launch that got past this point.
    pub cleared_by: Option<Plan>,
    pub risk: f64,
    /// A guard asks for no step, and only keeps others from going too far.
    pub is_guard: bool,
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
    /// No launch has measured the cache, which must hold one request.
    ForeseenCache,
    /// These stages must fit, though no launch may have reached them.
    Foreseen(&'static [Stage]),
    Oom(Oom),
    /// A cause without figures, which only geometric moves can treat.
    Blind,
    /// These rungs must go at least this deep.
    Pinned(Vec<(usize, f64)>),
}

#[derive(Clone, Copy, Debug)]
pub struct Oom {
    /// Where the traceback points, and everywhere that this cause can strike.
    suspects: [&'static [Stage]; 2],
    pub tried: f64,
    /// What the failed allocation alone lacked.
    pub lacked: f64,
}

impl Oom {
    pub fn stages(&self, facts: &Facts) -> &'static [Stage] {
        self.suspects[usize::from(facts.seen.sites_mislead)]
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
            // With every stage a suspect, only a known card and known weights can tell them apart.
            _ if Stage::suspects(log, None) == Stage::ALL && !(facts.knows_weights() && facts.card.is_some()) => {
                return None;
            }
            _ if !Stage::suspects(log, None).is_empty() => {
                let tried = figure(Figure::TriedGib).unwrap_or(0.0);
                let wanted = figure(Figure::KvRequestedGib).unwrap_or(tried);
                let lacked = figure(Figure::FreeGib).map_or(0.0, |free| wanted - free).max(TRACE_GIB);
                Self::Oom(Oom { suspects: [log.site, None].map(|site| Stage::suspects(log, site)), tried, lacked })
            }
            _ => return None,
        })
    }

    /// The cache that a launch got, whether or not it was too small.
    pub fn of_cache(log: &Diagnosis, setup: &Setup, facts: &Facts) -> Self {
        let stated =
            facts.seen.curve.map_or(log.figure(Figure::KvAvailableGib), |curve| curve.available_gib(log, setup));
        // The extensible cache is stated in blocks, so its zero hides any shortfall.
        let stated = stated.filter(|gib| gib.abs() > 1e-9 || !log.shows(Sign::EmptyCache));
        let worker_overflow =
            || Some(log.figure(Figure::BudgetGib)? - log.figure(Figure::ProcessGib).filter(|_| facts.is_cpu())?);
        let nominal = log.figure(Figure::MambaBlocks).map(|_| NOMINAL_STATE_CACHE_GIB);
        let is_before_capture = setup.regime == Regime::Extensible
            && !log.shows(Sign::AfterWarmup)
            && log.figure(Figure::KvTokens).is_none();
        Self::Cache { gib: stated.or_else(worker_overflow).or(nominal), is_before_capture }
    }

    pub fn is_estimate(&self) -> bool {
        matches!(self, Self::ForeseenCache | Self::Foreseen(_))
    }
}

fn is_empty_or_mamba(log: &Diagnosis) -> bool {
    log.shows(Sign::EmptyCache)
        || [Figure::MambaBlocks, Figure::ProcessGib].iter().any(|figure| log.figure(*figure).is_some())
}

impl Need {
    pub fn new(cause: Cause, evidence: impl Into<String>, plan: Plan, kind: Kind) -> Self {
        Self {
            cause,
            evidence: evidence.into(),
            plan,
            kind,
            repeats: 0,
            is_fragmented: false,
            cleared_by: None,
            risk: USUAL_RISK,
            is_guard: false,
        }
    }

    /// Whether a smaller share leaves more room at the point where this failed.
    pub fn yields_to_share(&self, facts: &Facts) -> bool {
        let regime = facts.seen.regime.unwrap_or(Regime::GraphsEstimated);
        let stages = match self.kind {
            Kind::Oom(oom) if self.cause != Cause::RuntimeOom => oom.stages(facts),
            Kind::Foreseen(stages) => stages,
            _ => return self.cause != Cause::KvCapacity,
        };
        stages.iter().any(|stage| stage.follows_the_cache(regime))
    }
}
