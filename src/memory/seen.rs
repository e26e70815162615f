//! What the logs of launches add to the facts.

use std::collections::BTreeSet;

use super::{Facts, Knobs};
use crate::detect::{Cause, Diagnosis, Figure, Sign, Site};
use crate::model::{Modality, Vision};
use crate::vllm::{Context, Flags, Regime, flag};

/// An offload moves whole parameters, so it can pass its size by this part of the weights, as in Mixtral's experts.
const LARGEST_PARAMETER: f64 = 0.021;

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

/// All that left one GPU when more was asked for.
#[derive(Clone, Copy, Debug, Default)]
pub struct MostOffload {
    pub of_all_gib: Option<f64>,
    pub of_experts_gib: Option<f64>,
}

impl MostOffload {
    pub fn gib(&self, knobs: &Knobs) -> Option<f64> {
        if knobs.offloads_experts_only { self.of_experts_gib } else { self.of_all_gib }
    }

    fn raise_to(&mut self, knobs: &Knobs, gib: f64) {
        let most = if knobs.offloads_experts_only { &mut self.of_experts_gib } else { &mut self.of_all_gib };
        *most = Some(gib.max(most.unwrap_or(0.0)));
    }
}

impl Facts {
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
        // The extensible cache skips the check of free memory, so a launch that failed it did not use that cache.
        let was_checked = log.cause == Cause::GpuBusy && log.figure(Figure::Share).is_some();
        if was_checked && seen.regime == Some(Regime::Extensible) && !flags.has(flag::CACHE_BYTES) {
            seen.regime = Some(Regime::GraphsEstimated);
        }
        // A launch may change engine, as when fp8 makes an old release fall back.
        seen.signs.retain(|sign| log.version.is_none() || ![Sign::V0Engine, Sign::Unchunked].contains(sign));
        seen.signs.extend(&log.signs);
        if log.site == Some(Site::MediaEncoder) {
            seen.signs.insert(Sign::Multimodal);
        }
        seen.total_gib = log.figure(Figure::TotalGib).filter(|total| *total > 0.0).or(seen.total_gib);
        seen.others_gib = others.or(seen.others_gib);
        seen.learn_defaults(log, flags);
        seen.learn_media(log);
        let knobs = Knobs::read(flags, self, 1);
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
        // The typical tower is Qwen2's own, and the later ones have its cap on pixels.
        let is_typical = log.shows(Sign::Qwen2) || log.shows(Sign::Qwen3Vision);
        if let Some((budget, items)) = run.filter(|_| self.vision.is_none() && !is_typical) {
            self.vision = Some(Vision::logged(modality, (budget / items.max(1.0)).max(1.0)));
        }
    }

    fn learn_weights(&mut self, log: &Diagnosis, knobs: &Knobs) {
        self.failed_loading |= log.cause == Cause::Weights;
        let is_ram_short = log.cause == Cause::HostMemory
            && ![Sign::SharedMemory, Sign::SwapSpace, Sign::BuildKilled].iter().any(|sign| log.shows(*sign));
        let asked_gib = knobs.offload_gib + knobs.embeddings_offload_gib;
        if is_ram_short && asked_gib > 0.0 {
            self.offload_too_large_gib = Some(asked_gib);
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
