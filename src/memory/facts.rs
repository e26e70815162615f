//! What is known of a deployment besides its flags: from the host beforehand, and from logs, which outrank it.

use std::collections::{BTreeMap, BTreeSet};

use super::Knobs;
use super::seen::Seen;
use crate::detect::Sign;
use crate::model::{Model, Vision};
use crate::vllm::{Feature, Flags, Regime, Release, flag};

/// The tightest of the GPUs that vLLM will use.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Card {
    pub name: String,
    pub total_gib: f64,
    pub others_gib: f64,
    pub capability: Option<(u32, u32)>,
    /// Whether it shares the host's RAM.
    pub is_unified: bool,
}

impl Card {
    pub fn is_amd(&self) -> bool {
        ["AMD", "Radeon", "Instinct"].iter().any(|word| self.name.contains(word))
    }
}

/// Every field may be left at its default.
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
    /// The GPUs over which the user spread the weights. Unknown weights are taken to suit that many.
    pub typed_ranks: Option<u64>,
    pub seen: Seen,
}

impl Facts {
    pub fn card(&self) -> Option<&Card> {
        self.card.as_ref()
    }

    pub fn model(&self) -> Option<&Model> {
        self.model.as_ref()
    }

    pub fn shows(&self, sign: Sign) -> bool {
        self.seen.signs.contains(&sign)
    }

    /// An unknown release counts as recent.
    pub fn has(&self, feature: Feature) -> bool {
        Release::or_newest(self.release).has(feature)
    }

    pub fn surely_has(&self, feature: Feature) -> bool {
        self.release.is_some_and(|release| release.has(feature))
    }

    pub fn is_cpu(&self) -> bool {
        self.seen.regime == Some(Regime::Cpu)
    }

    pub(super) fn regime(&self, flags: &Flags) -> Regime {
        match self.seen.regime {
            Some(Regime::Extensible) if flags.has(flag::CACHE_BYTES) => Regime::GraphsEstimated,
            Some(regime) => regime,
            None => self.release.map_or(Regime::GraphsEstimated, |release| release.regime(flags)),
        }
    }

    /// The share that vLLM takes when it is given none, where that is known.
    pub fn default_share(&self, flags: &Flags) -> Option<f64> {
        let knobs = Knobs::read(flags, self, 1);
        (knobs.knows_share && !flags.has(flag::SHARE)).then_some(knobs.share)
    }

    /// As CUDA or NVML stated it.
    pub fn total_gib(&self) -> Option<f64> {
        self.seen.total_gib.or(self.card().map(|card| card.total_gib))
    }

    /// NVML does not see every neighbour that vLLM does, and a neighbour may have grown since the last log.
    pub fn others_gib(&self) -> f64 {
        self.seen.others_gib.unwrap_or(0.0).max(self.card().map_or(0.0, |card| card.others_gib))
    }

    /// The same deployment beside other processes that hold this much.
    pub fn with_others(&self, gib: f64) -> Self {
        let mut facts = self.clone();
        facts.card.iter_mut().for_each(|card| card.others_gib = gib);
        facts.seen.others_gib = Some(gib);
        facts
    }

    /// The length that vLLM takes when it is given none.
    pub fn model_context(&self) -> Option<u64> {
        self.seen.model_context.or_else(|| Some(self.model()?.length?.default))
    }

    /// Over all GPUs, for when no config tells them.
    pub fn unsized_weights_gib(&self) -> Option<f64> {
        self.seen.weights_gib.or(self.named_weights_gib)
    }

    pub fn is_unified(&self) -> bool {
        self.card().is_some_and(|card| card.is_unified)
    }

    pub fn is_multimodal(&self) -> bool {
        self.shows(Sign::Multimodal) || self.model().is_some_and(|model| model.is_multimodal)
    }

    pub fn is_quantized(&self, flags: &Flags) -> bool {
        flags.has(flag::QUANTIZATION) || self.model().is_some_and(|model| model.is_quantized)
    }

    /// Whether `vllm preload` holds the weights.
    pub fn is_preloaded(&self) -> bool {
        self.model().is_some_and(|model| model.is_preloaded)
    }

    /// Whether the number of sequences and batched tokens that vLLM takes by default is sure.
    pub fn knows_batch_defaults(&self) -> bool {
        self.seen.default_batch.is_some() || self.card.is_some() || self.shows(Sign::V0Engine) || self.shows(Sign::Cpu)
    }

    /// The model's vision tower, or a typical one where only a log says that there is one.
    pub fn vision(&self) -> Option<Vision> {
        let own = self.model().and_then(|model| model.vision);
        let is_sure = |vision: &Vision| vision.is_sure || vision.max_pixels().is_some();
        own.filter(is_sure).or(self.seen.vision).or(own).or(self.shows(Sign::Multimodal).then_some(Vision::TYPICAL))
    }

    pub(super) fn is_gpt_oss(&self) -> bool {
        self.model().map_or(self.shows(Sign::GptOss), |model| model.family == "gpt_oss")
    }

    /// Whether vLLM raises a lone `--cuda-graph-sizes` to its own limit. A list in the compilation config holds.
    pub fn raises_lone_graph_size(&self) -> bool {
        self.is_gpt_oss() && !self.has(Feature::MaxCaptureFlag)
    }

    pub fn offload_frees_memory(&self) -> bool {
        !self.is_cpu() && !self.is_unified()
    }

    /// Whether vLLM gives this card its larger defaults.
    pub(super) fn has_large_defaults(&self) -> bool {
        let is_excepted = self.card().is_some_and(|card| card.name.contains("A100") || card.is_unified);
        self.is_at_least(70.0) && !is_excepted && self.has(Feature::LargeCardDefaults)
    }

    pub(super) fn is_at_least(&self, gib: f64) -> bool {
        self.total_gib().is_some_and(|total| total >= gib)
    }

    /// Hopper and the large Blackwell cards. Of a card known only by its size, it is a likelihood.
    pub(super) fn is_data_center_card(&self) -> bool {
        match self.card().and_then(|card| card.capability) {
            Some((major, _)) => (9..=10).contains(&major),
            None => self.is_at_least(70.0),
        }
    }

    pub fn may_be_hopper(&self) -> bool {
        let is_other =
            self.card().is_some_and(|card| card.is_amd() || card.capability.is_some_and(|(major, _)| major != 9));
        self.is_data_center_card() && !is_other
    }

    /// No card with memory of its own has the 128 GB of a GB10, so that size tells of one too.
    pub(super) fn is_likely_unified(&self) -> bool {
        self.is_unified() || self.is_at_least(115.0) && !self.is_at_least(125.0)
    }
}
