//! What is known about the deployment: from the host beforehand, and from each launch's log.

use std::collections::{BTreeMap, BTreeSet};

use super::Demands;
use crate::detect::{Cause, Diagnosis, Figure, Sign, Site};
use crate::memory::{Card, Deployment, Knobs, LARGEST_PARAMETER, MostOffload};
use crate::model::{Modality, Model, Vision};
use crate::vllm::{Context, Flags, Regime, Release, flag};

/// Less than this on a card is a desktop or a driver, not a neighbour.
pub const NEIGHBOUR_GIB: f64 = 1.0;

#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub release: Option<Release>,
    pub card: Option<Card>,
    /// How many GPUs, from the first visible one on, the command could be spread over.
    pub idle_gpus: Option<u64>,
    /// Whether they were plainly given to this server, and are not merely visible.
    pub are_gpus_allotted: bool,
    pub is_wsl: bool,
    /// The inputs that we do not understand. With any, the figures are estimates, and nothing is cut before a launch.
    pub doubts: Vec<String>,
    pub host_free_gib: Option<f64>,
    pub model: Option<Model>,
    /// The weights that the model's name implies. Only advice may rest on them.
    pub named_weights_gib: Option<f64>,
    /// The user's values of the variables that steps set.
    pub variables: BTreeMap<String, String>,
    /// Whether a variable fixes the CPU backend's cache size.
    pub has_cpu_cache_variable: bool,
    /// The cache that the flags of a record had when it was made.
    pub recorded_kv_tokens: Option<u64>,
    /// The release that it was made on.
    pub recorded_version: Option<String>,
    /// Whether vLLM may get flags that we do not see, from a wrapper or an unread config file.
    pub may_hide_flags: bool,
    /// The steps that have spoiled this model's answers.
    pub spoiling_steps: BTreeSet<String>,
    pub seen: Seen,
}

/// Learnt from logs, which outrank the host's figures and our estimates.
#[derive(Clone, Debug, Default)]
pub struct Seen {
    pub regime: Option<Regime>,
    pub signs: BTreeSet<Sign>,
    pub total_gib: Option<f64>,
    pub others_gib: Option<f64>,
    pub default_share: Option<f64>,
    pub default_seqs: Option<u64>,
    pub default_batch: Option<u64>,
    pub model_context: Option<u64>,
    /// Over all GPUs, with nothing offloaded or quantized by us.
    pub weights_gib: Option<f64>,
    pub vision: Option<Vision>,
    /// The largest media item, where it must fit one batch.
    pub media_item_tokens: Option<u64>,
    /// An offload that the host could not hold.
    pub offload_too_large_gib: Option<f64>,
    pub most_offload: MostOffload,
    pub refuses_auto: bool,
    /// Whether the weights themselves did not fit.
    pub failed_loading: bool,
}

impl Facts {
    pub fn shows(&self, sign: Sign) -> bool {
        self.seen.signs.contains(&sign)
    }

    /// For a launch with these flags.
    pub fn deployment(&self, flags: &Flags, demands: Option<&Demands>) -> Deployment<'_> {
        let seen = &self.seen;
        let is_fixed = seen.regime == Some(Regime::Extensible) && flags.has(flag::CACHE_BYTES);
        Deployment {
            release: self.release,
            card: self.card.as_ref(),
            model: self.model.as_ref(),
            has_cpu_cache_variable: self.has_cpu_cache_variable,
            typed_ranks: None,
            target: demands.and_then(|demands| demands.target),
            budget: demands.and_then(|demands| demands.budget),
            regime: if is_fixed { Some(Regime::GraphsEstimated) } else { seen.regime },
            is_v0: self.shows(Sign::V0Engine),
            is_cpu: seen.regime == Some(Regime::Cpu),
            is_unchunked: self.shows(Sign::Unchunked),
            is_multimodal: self.shows(Sign::Multimodal),
            logs_gpt_oss: self.shows(Sign::GptOss),
            logged_vision: seen.vision,
            default_seqs: seen.default_seqs,
            default_batch: seen.default_batch,
            default_share: seen.default_share,
            model_context: seen.model_context,
            total_gib: seen.total_gib,
            others_gib: seen.others_gib.map(|_| self.others_gib()),
            weights_gib: seen.weights_gib.or(self.named_weights_gib),
            most_offload: seen.most_offload,
        }
    }

    /// The share that vLLM takes when it is given none, where that is known.
    pub fn default_share(&self, flags: &Flags) -> Option<f64> {
        let knobs = Knobs::read(flags, &self.deployment(flags, None), 1);
        (knobs.knows_share && !flags.has(flag::SHARE)).then_some(knobs.share)
    }

    /// As CUDA or NVML stated it.
    pub fn total_gib(&self) -> Option<f64> {
        self.seen.total_gib.or(self.card.as_ref().map(|card| card.total_gib))
    }

    /// NVML does not see every neighbour that vLLM does, and a neighbour may have grown since the last log.
    pub fn others_gib(&self) -> f64 {
        self.seen.others_gib.unwrap_or(0.0).max(self.card.as_ref().map_or(0.0, |card| card.others_gib))
    }

    pub fn model_context(&self) -> Option<u64> {
        self.seen.model_context.or_else(|| Some(self.model.as_ref()?.length?.default))
    }

    pub fn is_unified(&self) -> bool {
        self.card.as_ref().is_some_and(|card| card.is_unified)
    }

    pub fn is_multimodal(&self) -> bool {
        self.shows(Sign::Multimodal) || self.model.as_ref().is_some_and(|model| model.is_multimodal)
    }

    pub fn is_quantized(&self, flags: &Flags) -> bool {
        flags.has(flag::QUANTIZATION) || self.model.as_ref().is_some_and(|model| model.is_quantized)
    }

    /// Whether the number of sequences and batched tokens that vLLM takes by default is sure.
    pub fn knows_batch_defaults(&self) -> bool {
        self.seen.default_batch.is_some() || self.card.is_some() || self.shows(Sign::V0Engine) || self.shows(Sign::Cpu)
    }

    /// What other processes held during the launch of this log, where the log shows it better than NVML.
    pub fn others_in(&self, log: &Diagnosis) -> Option<f64> {
        // The CPU backend's check comes after loading, so what it finds in use is mostly vLLM's own.
        let others = log.others_gib().filter(|_| log.figure(Figure::KvRequestedGib).is_none());
        others.filter(|gib| *gib > 0.3 || log.cause == Cause::GpuBusy || self.card.is_none())
    }

    /// Takes in the log of a launch that ran with `flags`.
    pub fn learn(&mut self, log: &Diagnosis, flags: &Flags) {
        self.release = log.release().or(self.release);
        let (others, regime) = (self.others_in(log), log.regime(self.release, flags));
        let seen = &mut self.seen;
        // A fixed cache turns the extensible one off, for this launch alone.
        seen.regime = regime.filter(|regime| *regime == Regime::Cpu || !flags.has(flag::CACHE_BYTES)).or(seen.regime);
        let was_checked = log.cause == Cause::GpuBusy && log.figure(Figure::Share).is_some();
        if was_checked && seen.regime == Some(Regime::Extensible) && !flags.has(flag::CACHE_BYTES) {
            seen.regime = Some(Regime::GraphsEstimated);
        }
        // A launch may change engine, as when fp8 makes an old release fall back.
        seen.signs.retain(|sign| log.version.is_none() || ![Sign::V0Engine, Sign::Unchunked].contains(sign));
        seen.signs.extend(log.signs.iter().chain((log.site == Some(Site::MediaEncoder)).then_some(&Sign::Multimodal)));
        seen.total_gib = log.figure(Figure::TotalGib).filter(|total| *total > 0.0).or(seen.total_gib);
        seen.others_gib = others.or(seen.others_gib);
        seen.learn_defaults(log, flags);
        seen.learn_media(log);
        let knobs = Knobs::read(flags, &self.deployment(flags, None), 1);
        self.seen.learn_weights(log, &knobs);
    }

    /// Another checkpoint has taken the place of the user's.
    pub fn forget_model(&mut self) {
        let seen = &mut self.seen;
        (self.model, self.named_weights_gib) = (None, None);
        (seen.model_context, seen.weights_gib, seen.vision) = (None, None, None);
        seen.most_offload = MostOffload::default();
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
        let names_length = log.evidence.as_ref().is_some_and(|evidence| evidence.text.contains(flag::CONTEXT));
        self.refuses_auto |= log.cause == Cause::FlagRejected && names_length && flags.context() == Context::Auto;
    }

    fn learn_media(&mut self, log: &Diagnosis) {
        self.media_item_tokens = log.figures.count(Figure::MediaItemTokens).or(self.media_item_tokens);
        let run = log.figure(Figure::EncoderTokens).zip(log.figure(Figure::EncoderItems));
        let modality = if log.shows(Sign::ProfiledVideo) { Modality::Video } else { Modality::Image };
        // The typical tower is Qwen2's own.
        if let Some((budget, items)) = run.filter(|_| self.vision.is_none() && !log.shows(Sign::Qwen2)) {
            self.vision = Some(Vision::logged(modality, (budget / items.max(1.0)).max(1.0)));
        }
    }

    fn learn_weights(&mut self, log: &Diagnosis, knobs: &Knobs) {
        self.failed_loading |= log.cause == Cause::Weights;
        let is_ram_short = log.cause == Cause::HostMemory
            && ![Sign::SharedMemory, Sign::SwapSpace, Sign::BuildKilled].iter().any(|sign| log.shows(*sign));
        if is_ram_short && knobs.offload_gib > 0.0 {
            self.offload_too_large_gib = Some(knobs.offload_gib);
        }
        let Some(loaded) = log.figure(Figure::WeightsGib).filter(|_| knobs.regime != Regime::Cpu) else { return };
        let offloaded = log.figure(Figure::OffloadedGib).unwrap_or(knobs.offload_gib);
        let whole = (loaded + offloaded) / knobs.weight_share();
        // More offload than there are layers makes the weights look larger than they are.
        let excess = (whole - self.weights_gib.unwrap_or(whole)) * knobs.weight_share();
        let moved = offloaded - excess.max(0.0);
        let rounding = (LARGEST_PARAMETER * (loaded + offloaded)).max(0.5);
        if moved > 0.3 && moved < knobs.offload_gib - rounding {
            self.most_offload.raise_to(knobs, moved);
        }
        self.weights_gib = Some(self.weights_gib.map_or(whole, |earlier| earlier.min(whole)));
    }
}
