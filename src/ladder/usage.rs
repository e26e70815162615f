//! Predicts the memory that a setup takes on one GPU, in GiB.

use super::Facts;
use super::setup::Setup;
use crate::detect::{Diagnosis, Figure};
use crate::text::GIB;
use crate::vllm::Regime;

/// The CUDA context, which exists before vLLM measures anything.
pub const CONTEXT_GIB: f64 = 0.45;
/// What the extensible cache leaves free.
const EXTENSIBLE_MARGIN_GIB: f64 = 1.0;
/// Buffers of cuBLAS, attention back ends and the like, which stay after the profiling run.
const BUFFERS_GIB: f64 = 0.2;
/// The cache per token of an 8B model, for when no figure is known.
const TYPICAL_GIB_PER_TOKEN: f64 = 1.0 / 8192.0;
const TYPICAL_GRAPHS_GIB: f64 = 0.9;

/// The cache that one request needs, as vLLM measured it under one setup. Hybrid models have a fixed part.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CacheCurve {
    fixed: f64,
    per_token: f64,
    was_compressed: bool,
    tensor_parallel: u64,
}

impl CacheCurve {
    pub fn from_log(log: &Diagnosis, setup: &Setup, earlier: Option<Self>) -> Option<Self> {
        let available = log.figure(Figure::KvAvailableGib).filter(|gib| *gib > 0.0);
        let failed = log.figure(Figure::KvNeededGib).filter(|gib| *gib > 0.0).zip(log.figure(Figure::MaxSeqLen));
        let estimate = log.figure(Figure::EstimatedMaxLen).filter(|tokens| *tokens > 0.0);
        let (fixed, per_token) = match (failed, available.zip(estimate)) {
            (Some((needed, length)), Some((available, fits))) => {
                let slope = (needed - available) / (length - fits).max(1.0);
                let fixed = available - slope * fits;
                // The figures have two decimals, so a small fixed part is only their rounding.
                let is_real = needed - available > 0.1 && fixed > 0.02 + 0.03 * available;
                if is_real { (fixed, slope) } else { (0.0, available / fits) }
            }
            (Some((needed, length)), None) => (0.0, needed / length.max(1.0)),
            (None, _) if earlier.is_some() => return None,
            (None, _) => {
                let tokens = log.cache_tokens().or(estimate).or(log.figure(Figure::FittedLen))?;
                (0.0, available.map_or(TYPICAL_GIB_PER_TOKEN, |gib| gib / tokens.max(1.0)))
            }
        };
        Some(Self {
            fixed,
            per_token,
            was_compressed: setup.is_cache_compressed,
            tensor_parallel: setup.tensor_parallel,
        })
    }

    fn gib(&self, tokens: f64, setup: &Setup) -> f64 {
        let width = |is_compressed| if is_compressed { 0.5 } else { 1.0 };
        let per_token = self.per_token * width(setup.is_cache_compressed) / width(self.was_compressed);
        (self.fixed + per_token * tokens) * self.tensor_parallel as f64 / setup.tensor_parallel as f64
    }

    /// The cache that a log reports. A length that fits is more exact than a figure rounded to 0.01 GiB.
    pub fn available_gib(&self, log: &Diagnosis, setup: &Setup) -> Option<f64> {
        let stated = log.figure(Figure::KvAvailableGib);
        let tokens = log
            .figure(Figure::EstimatedMaxLen)
            .or(log.cache_tokens())
            .or(log.figure(Figure::FittedFromLen).and(log.figure(Figure::FittedLen)));
        let by_tokens = tokens.map(|tokens| self.gib(tokens, setup));
        by_tokens.filter(|gib| stated.is_none_or(|stated| (stated - gib).abs() < 0.011)).or(stated)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// What the share lets vLLM fill.
    pub budget: f64,
    pub weights: f64,
    pub forward: f64,
    pub sampler: f64,
    pub media: f64,
    pub graphs: f64,
    /// The cache for one request of the full context.
    pub request: f64,
}

impl Usage {
    pub fn of(setup: &Setup, facts: &Facts) -> Self {
        let total = facts.total_gib();
        let really_free = total - facts.others_gib() - CONTEXT_GIB - EXTENSIBLE_MARGIN_GIB;
        let model = facts.checkpoint.as_ref().map(|model| &model.architecture).filter(|model| model.hidden > 0.0);
        let whole = facts.weights_gib().unwrap_or(total * 0.8 / setup.weight_share().max(0.25));
        let on_gpu = whole * setup.weight_share();
        let offloaded = if facts.offload_frees_memory() && !setup.quantizes { setup.offload_gib } else { 0.0 };
        let ranks = setup.tensor_parallel as f64;
        // A few live copies of the hidden state and of the MLP's output, at 16 bits.
        let token_bytes =
            model.map_or(135e3 * (whole / 15.0 / ranks).sqrt(), |model| 12.0 * model.hidden + 6.0 * model.mlp / ranks);
        // The sampler sorts the logits, which takes several 32-bit copies.
        let sequence_bytes =
            26.0 * model.map_or(0.0, |model| model.vocabulary).max(if model.is_some() { 1.0 } else { 140e3 });
        Self {
            budget: if setup.regime == Regime::Extensible {
                really_free.min(setup.share * total)
            } else {
                setup.share * total
            },
            weights: on_gpu - offloaded,
            forward: setup.batch as f64 * token_bytes / GIB,
            sampler: setup.seqs as f64 * sequence_bytes / GIB,
            media: match setup.media_limit {
                _ if !facts.is_multimodal() => 0.0,
                Some(0) => 0.0,
                Some(items @ ..8) => 0.7 + 1.3 * items as f64 / 8.0,
                _ => 2.0,
            },
            graphs: facts.seen.graphs_gib.unwrap_or(TYPICAL_GRAPHS_GIB) * setup.graph_share(),
            request: request_gib(setup.context as f64, setup, facts).unwrap_or(0.0),
        }
    }

    /// What vLLM takes out of the budget besides the weights, before it sizes the cache.
    pub fn working(&self, regime: Regime) -> f64 {
        let graphs = if regime == Regime::GraphsOutside { 0.0 } else { self.graphs };
        BUFFERS_GIB + self.forward + self.sampler + self.media + graphs
    }
}

/// `None` where neither a log nor the checkpoint tells.
pub fn request_gib(tokens: f64, setup: &Setup, facts: &Facts) -> Option<f64> {
    let by_checkpoint = || {
        let shape = facts.checkpoint.as_ref()?.cache?;
        Some(shape.gib(tokens, setup.batch as f64, setup.tensor_parallel as f64, setup.is_cache_compressed))
    };
    facts.seen.curve.map(|curve| curve.gib(tokens, setup)).or_else(by_checkpoint)
}

/// A stand-in for the cache of a request at the floor, so that no context is ever cut on a guess.
pub fn typical_request_gib(tokens: u64) -> f64 {
    tokens as f64 * TYPICAL_GIB_PER_TOKEN
}
