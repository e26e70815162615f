//! What is known about the deployment: from the host beforehand, and from each launch's log.

use std::collections::{BTreeMap, BTreeSet};

use super::setup::Setup;
use super::usage::CacheCurve;
use crate::detect::{Cause, Diagnosis, Figure, Sign, Site};
pub use crate::memory::Card;
use crate::model::Model;
use crate::sizing::Checkpoint;
use crate::vllm::{Context, Flags, Regime, Release, flag};

#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub release: Option<Release>,
    pub card: Option<Card>,
    /// How many whole GPUs, from the first visible one on, are as free as the first.
    pub idle_gpus: Option<u64>,
    pub host_free_gib: Option<f64>,
    pub checkpoint: Option<Checkpoint>,
    pub model: Option<Model>,
    /// The user's allocator variables, by name.
    pub allocator: BTreeMap<String, String>,
    /// Whether a variable fixes the CPU backend's cache size.
    pub has_cpu_cache_variable: bool,
    /// The cache that the flags of a record had when it was made.
    pub recorded_kv_tokens: Option<u64>,
    /// The release that it was made on.
    pub recorded_version: Option<String>,
    pub seen: Seen,
}

/// Learnt from logs, which outrank the host's figures and our estimates.
#[derive(Clone, Debug, Default)]
pub struct Seen {
    pub regime: Option<Regime>,
    pub signs: BTreeSet<Sign>,
    pub total_gib: Option<f64>,
    /// Worked back from the weights and the cache, where no line states the total.
    pub implied_total_gib: Option<f64>,
    pub others_gib: Option<f64>,
    pub default_share: Option<f64>,
    pub default_seqs: Option<u64>,
    pub default_batch: Option<u64>,
    pub model_context: Option<u64>,
    /// Over all GPUs, with nothing offloaded or quantized by us.
    pub weights_gib: Option<f64>,
    /// The most that one GPU has held of them.
    pub loaded_gib: Option<f64>,
    pub graphs_gib: Option<f64>,
    pub curve: Option<CacheCurve>,
    /// The cache that one Mamba sequence takes.
    pub state_gib: Option<f64>,
    /// An offload that the host could not hold.
    pub offload_too_large_gib: Option<f64>,
    /// An offload beyond which nothing more left the card.
    pub most_offload_gib: Option<f64>,
    /// What the allocator held without using it, where that caused an OOM.
    pub fragmented_gib: f64,
    /// Whether an allocation stayed as large when the part that its traceback named was made smaller.
    pub sites_mislead: bool,
    pub refuses_auto: bool,
}

impl Facts {
    pub fn shows(&self, sign: Sign) -> bool {
        self.seen.signs.contains(&sign)
    }

    pub fn known_regime(&self, flags: &Flags) -> Option<Regime> {
        self.seen.regime.or_else(|| Some(self.release?.regime(flags)))
    }

    pub fn regime(&self, flags: &Flags) -> Regime {
        self.known_regime(flags).unwrap_or(Regime::GraphsEstimated)
    }

    pub fn is_cpu(&self) -> bool {
        self.seen.regime == Some(Regime::Cpu)
    }

    pub fn default_share(&self, flags: &Flags) -> Option<f64> {
        let regime = self.regime(flags);
        let by_release = || self.release.map(|release| release.default_share(regime));
        if regime == Regime::Extensible { Some(1.0) } else { self.seen.default_share.or_else(by_release) }
    }

    /// As CUDA or NVML stated it.
    pub fn known_total_gib(&self) -> Option<f64> {
        self.seen.total_gib.or(self.card.as_ref().map(|card| card.total_gib))
    }

    pub fn total_gib(&self) -> f64 {
        let by_weights = self.seen.loaded_gib.map_or(0.0, |gib| gib / 0.7);
        self.known_total_gib().or(self.seen.implied_total_gib).unwrap_or(by_weights.max(24.0))
    }

    pub fn others_gib(&self) -> f64 {
        self.seen.others_gib.or(self.card.as_ref().map(|card| card.others_gib)).unwrap_or(0.0)
    }

    /// Unknown releases count as recent.
    pub fn since(&self, minor: u32) -> bool {
        self.release.is_none_or(|release| release.since(minor))
    }

    pub fn model_context(&self) -> Option<u64> {
        self.seen.model_context.or_else(|| self.checkpoint.as_ref()?.architecture.context)
    }

    pub fn weights_gib(&self) -> Option<f64> {
        self.seen.weights_gib.or_else(|| Some(self.checkpoint.as_ref()?.weights?.gib))
    }

    /// A test plugin can raise CUDA's errors on the CPU backend, whose weights then say nothing of the card.
    pub fn knows_weights(&self) -> bool {
        self.weights_gib().is_some() && (self.is_cpu() || !self.shows(Sign::Cpu))
    }

    pub fn is_v0(&self) -> bool {
        self.shows(Sign::V0Engine) || !self.since(8)
    }

    pub fn site_of(&self, log: &Diagnosis) -> Option<Site> {
        log.site.filter(|_| !self.seen.sites_mislead)
    }

    pub fn is_multimodal(&self) -> bool {
        self.shows(Sign::Multimodal) || self.checkpoint.as_ref().is_some_and(|model| model.architecture.is_multimodal)
    }

    pub fn generates_text(&self, flags: &Flags) -> bool {
        let by_log = || self.shows(Sign::Generative) && !self.shows(Sign::Unchunked) && !flags.asks_for_pooling();
        self.checkpoint.as_ref().map_or_else(by_log, |model| model.generates_text)
    }

    pub fn offload_frees_memory(&self) -> bool {
        !self.is_cpu() && !self.card.as_ref().is_some_and(|card| card.is_unified)
    }

    /// Whether vLLM gives this card its larger defaults, and whether that is sure.
    pub fn has_large_defaults(&self) -> (bool, bool) {
        match (self.seen.default_batch, &self.card) {
            _ if self.is_v0() || self.shows(Sign::Cpu) => (false, true),
            (Some(batch), _) => (batch >= 8192, true),
            (None, Some(card)) => {
                (card.total_gib >= 70.0 && !card.name.contains("A100") && !card.is_unified, self.since(9))
            }
            (None, None) => (self.total_gib() >= 70.0, false),
        }
    }

    /// Takes in the log of a launch that ran with `flags`, which came to `setup`.
    pub fn learn(&mut self, log: &Diagnosis, flags: &Flags, setup: &Setup) {
        self.release = log.release().or(self.release);
        let stated_total = log.figure(Figure::TotalGib).filter(|total| *total > 0.0);
        let others =
            log.others_gib().filter(|others| *others > 0.3 || log.cause == Cause::GpuBusy || self.card.is_none());
        let per_token = super::usage::request_by_checkpoint(1.0, setup, self);
        let seen = &mut self.seen;
        seen.regime = log.regime(self.release, flags).or(seen.regime);
        // A launch may change engine, as when fp8 makes an old release fall back.
        seen.signs.retain(|sign| log.version.is_none() || ![Sign::V0Engine, Sign::Unchunked].contains(sign));
        seen.signs.extend(log.signs.iter().chain((log.site == Some(Site::MediaEncoder)).then_some(&Sign::Multimodal)));
        seen.total_gib = stated_total.or(seen.total_gib);
        seen.others_gib = others.or(seen.others_gib);
        seen.graphs_gib =
            log.figure(Figure::GraphsGib).map(|gib| gib / setup.graph_share().max(0.1)).or(seen.graphs_gib);
        seen.learn_defaults(log, flags);
        seen.learn_cache(log, setup, per_token);
        if log.is_fragmented() && !setup.is_defragmented {
            seen.fragmented_gib = log.figure(Figure::ReservedUnallocatedGib).unwrap_or(0.0);
        }
        if let Some(loaded) = log.figure(Figure::WeightsGib).filter(|_| seen.regime != Some(Regime::Cpu)) {
            let offloaded = log.figure(Figure::OffloadedGib).unwrap_or(setup.offload_gib);
            if offloaded > 0.0 && offloaded < setup.offload_gib - 0.5 {
                seen.most_offload_gib = Some(offloaded.ceil());
            }
            seen.loaded_gib = Some(loaded.max(seen.loaded_gib.unwrap_or(0.0)));
            // More offload than there are layers makes the weights look larger than they are.
            let whole = (loaded + offloaded) / setup.weight_share();
            seen.weights_gib = Some(seen.weights_gib.map_or(whole, |earlier| earlier.min(whole)));
            let cache = log.figure(Figure::KvFirstGib).or(log.figure(Figure::KvAvailableGib));
            if setup.fixed_cache_gib.is_none() && (cache.is_some() || seen.implied_total_gib.is_none()) {
                let cache = cache.or(log.shows(Sign::EmptyCache).then_some(0.0));
                seen.implied_total_gib = cache.map(|cache| ((loaded + cache + 1.5) / setup.share).max(2.0));
            }
        }
    }

    /// Another checkpoint has taken the place of the user's.
    pub fn forget_model(&mut self) {
        (self.checkpoint, self.model) = (None, None);
        let seen = &mut self.seen;
        (seen.model_context, seen.weights_gib, seen.curve, seen.state_gib) = (None, None, None, None);
    }
}

impl Seen {
    fn learn_defaults(&mut self, log: &Diagnosis, flags: &Flags) {
        let unless_set = |flag, figure| log.figures.count(figure).filter(|_| !flags.has(flag));
        self.default_seqs = self.default_seqs.or(unless_set(flag::SEQS, Figure::Seqs));
        self.default_batch =
            self.default_batch.or(unless_set(flag::BATCH, Figure::BatchTokens).filter(|_| !flags.has(flag::SEQS)));
        self.default_share = self.default_share.or(log.figure(Figure::Share).filter(|_| !flags.has(flag::SHARE)));
        if !matches!(flags.context(), Context::Tokens(_)) {
            // The extensible cache fits twice, the second time from the first answer.
            let stated = log.figures.count(Figure::FittedFromLen).max(log.figures.count(Figure::MaxSeqLen));
            self.model_context = self.model_context.or(stated);
        }
    }

    fn learn_cache(&mut self, log: &Diagnosis, setup: &Setup, per_token: Option<f64>) {
        if let Some(curve) = CacheCurve::from_log(log, setup, self.curve, per_token) {
            self.curve = Some(curve);
        }
        if let Some(blocks) = log.figure(Figure::MambaBlocks) {
            let cache = self.curve.map_or(log.figure(Figure::KvAvailableGib), |curve| curve.available_gib(log, setup));
            self.state_gib = Some(cache.unwrap_or(NOMINAL_STATE_CACHE_GIB) / blocks.max(1.0));
        }
    }
}

/// Stands in for a Mamba cache whose size the log does not state. Only its ratio to the block count matters.
pub const NOMINAL_STATE_CACHE_GIB: f64 = 40.0;
