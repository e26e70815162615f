//! The memory that a setup usually takes on one GPU, in GiB. A [`super::guess::Guess`] says how far off that is.

use super::Facts;
use super::setup::Setup;
use crate::detect::{Diagnosis, Figure};
use crate::text::GIB;

/// The usual CUDA context.
pub const CONTEXT_GIB: f64 = 0.45;
/// The cache per token of an 8B model, for when no figure is known.
const TYPICAL_GIB_PER_TOKEN: f64 = 1.0 / 8192.0;
const TYPICAL_GRAPHS_GIB: f64 = 0.9;
const TYPICAL_ENCODER_GIB: f64 = 3.0;

/// The cache that one request needs, as vLLM measured it under one setup. Hybrid models have a fixed part.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CacheCurve {
    fixed: f64,
    per_token: f64,
    was_compressed: bool,
    tensor_parallel: u64,
    /// Otherwise it is right in tokens only.
    pub is_sure: bool,
}

impl CacheCurve {
    pub fn from_log(log: &Diagnosis, setup: &Setup, earlier: Option<Self>, by_checkpoint: Option<f64>) -> Option<Self> {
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
                (0.0, available.map(|gib| gib / tokens.max(1.0)).or(by_checkpoint).unwrap_or(TYPICAL_GIB_PER_TOKEN))
            }
        };
        Some(Self {
            fixed,
            per_token,
            was_compressed: setup.is_cache_compressed,
            tensor_parallel: setup.tensor_parallel,
            is_sure: failed.is_some() || available.or(by_checkpoint).is_some(),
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
    pub others: f64,
    /// Held by the allocator and of no use.
    pub fragmented: f64,
    /// On the card, after `offloaded` has left it.
    pub weights: f64,
    pub offloaded: f64,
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

        let model = facts.checkpoint.as_ref().map(|model| &model.architecture).filter(|model| model.hidden > 0.0);
        let known = facts.weights_gib().filter(|_| facts.knows_weights());
        let whole = known.unwrap_or(total * 0.8 * setup.typed_ranks as f64);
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
            others: facts.others_gib(),
            fragmented: if setup.is_defragmented { 0.0 } else { facts.seen.fragmented_gib },
            weights: on_gpu - offloaded,
            offloaded,
            forward: setup.batch as f64 * token_bytes / GIB,
            sampler: setup.seqs as f64 * sequence_bytes / GIB,
            media: match setup.media_limit {
                _ if !facts.is_multimodal() => 0.0,
                Some(0) => 0.0,
                Some(items @ ..8) => TYPICAL_ENCODER_GIB * (0.35 + 0.65 * items as f64 / 8.0),
                _ => TYPICAL_ENCODER_GIB,
            },
            graphs: facts.seen.graphs_gib.unwrap_or(TYPICAL_GRAPHS_GIB) * setup.graph_share(),
            request: request_gib(setup.context as f64, setup, facts).unwrap_or(0.0),
        }
    }
}

/// A setup with its usual usage.
pub struct Point {
    pub setup: Setup,
    pub usage: Usage,
}

impl Point {
    pub fn new(setup: Setup, facts: &Facts) -> Self {
        Self { usage: Usage::of(&setup, facts), setup }
    }
}

/// `None` where neither a log nor the checkpoint tells.
pub fn request_gib(tokens: f64, setup: &Setup, facts: &Facts) -> Option<f64> {
    facts.seen.curve.map(|curve| curve.gib(tokens, setup)).or_else(|| request_by_checkpoint(tokens, setup, facts))
}

pub fn request_by_checkpoint(tokens: f64, setup: &Setup, facts: &Facts) -> Option<f64> {
    let shape = facts.checkpoint.as_ref()?.cache?;
    Some(shape.gib(tokens, setup.batch as f64, setup.tensor_parallel as f64, setup.is_cache_compressed))
}

/// A stand-in for the cache of a request at the floor, so that no context is ever cut on a guess.
pub fn typical_request_gib(tokens: u64) -> f64 {
    tokens as f64 * TYPICAL_GIB_PER_TOKEN
}
