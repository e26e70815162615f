//! What is known before the flags are read: from the host, and from logs, which outrank it.

use super::Knobs;
use super::goal::{self, Budget, Target};
use crate::model::{Model, Vision};
use crate::vllm::{Feature, Regime, Release};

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

/// Every field may be left at its default.
#[derive(Clone, Copy, Debug, Default)]
pub struct Deployment<'a> {
    pub release: Option<Release>,
    pub card: Option<&'a Card>,
    pub model: Option<&'a Model>,
    /// Whether a variable fixes the CPU backend's cache size.
    pub has_cpu_cache_variable: bool,
    /// The GPUs over which the user spread the weights. Unknown weights are taken to suit that many.
    pub typed_ranks: Option<u64>,
    pub target: Option<Target>,
    pub budget: Option<Budget>,

    // The rest is what logs have shown.
    pub regime: Option<Regime>,
    pub is_v0: bool,
    pub is_cpu: bool,
    pub is_unchunked: bool,
    pub is_multimodal: bool,
    pub logs_gpt_oss: bool,
    pub logged_vision: Option<Vision>,
    pub default_seqs: Option<u64>,
    pub default_batch: Option<u64>,
    pub default_share: Option<f64>,
    pub model_context: Option<u64>,
    pub total_gib: Option<f64>,
    pub others_gib: Option<f64>,
    /// One GPU's weights, with what was offloaded, over [`Knobs::weight_share`]. Used where no model tells them.
    pub weights_gib: Option<f64>,
    pub most_offload: MostOffload,
}

impl Deployment<'_> {
    /// An unknown release counts as recent.
    pub fn has(&self, feature: Feature) -> bool {
        Release::or_newest(self.release).has(feature)
    }

    pub fn surely_has(&self, feature: Feature) -> bool {
        self.release.is_some_and(|release| release.has(feature))
    }

    pub fn known_total_gib(&self) -> Option<f64> {
        self.total_gib.or(self.card.map(|card| card.total_gib))
    }

    /// The length that vLLM takes when it is given none.
    pub fn default_context(&self) -> Option<u64> {
        self.model_context.or_else(|| Some(self.model?.length?.default))
    }

    /// The model's vision tower, or a typical one where only a log says that there is one.
    pub fn vision(&self) -> Option<Vision> {
        let own = self.model.and_then(|model| model.vision);
        let is_sure = |vision: &Vision| vision.is_sure || vision.max_pixels().is_some();
        own.filter(is_sure).or(self.logged_vision).or(own).or(self.is_multimodal.then_some(Vision::TYPICAL))
    }

    pub(super) fn is_gpt_oss(&self) -> bool {
        self.model.map_or(self.logs_gpt_oss, |model| model.family == "gpt_oss")
    }

    /// Whether vLLM raises a lone `--cuda-graph-sizes` to its own limit. A list in the compilation config holds.
    pub fn raises_lone_graph_size(&self) -> bool {
        self.is_gpt_oss() && !self.has(Feature::MaxCaptureFlag)
    }

    /// The most that the server may take of a card of this size.
    pub fn limit_gib(&self, card_gib: f64) -> Option<f64> {
        let unified = self.card.filter(|card| card.is_unified);
        let spared = unified.map(|card| card.total_gib - card.others_gib - goal::host_reserve_gib(card.total_gib));
        self.budget.and_then(|budget| budget.gib(card_gib)).into_iter().chain(spared).reduce(f64::min)
    }

    pub fn offload_frees_memory(&self) -> bool {
        self.regime != Some(Regime::Cpu) && !self.card.is_some_and(|card| card.is_unified)
    }

    /// Whether vLLM gives this card its larger defaults.
    pub fn has_large_defaults(&self) -> bool {
        let is_excepted = self.card.is_some_and(|card| card.name.contains("A100") || card.is_unified);
        self.is_at_least(70.0) && !is_excepted && self.has(Feature::LargeCardDefaults)
    }

    pub(super) fn is_at_least(&self, gib: f64) -> bool {
        self.known_total_gib().is_some_and(|total| total >= gib)
    }

    /// Hopper and the large Blackwell cards. Of a card known only by its size, it is a likelihood.
    pub(super) fn is_data_center_card(&self) -> bool {
        match self.card.and_then(|card| card.capability) {
            Some((major, _)) => (9..=10).contains(&major),
            None => self.is_at_least(70.0),
        }
    }

    /// No card with memory of its own has the 128 GB of a GB10, so that size tells of one too.
    pub(super) fn is_likely_unified(&self) -> bool {
        self.card.is_some_and(|card| card.is_unified) || self.is_at_least(115.0) && !self.is_at_least(125.0)
    }
}

/// An offload moves whole parameters, so it can pass its size by this part of the weights, as in Mixtral's experts.
pub const LARGEST_PARAMETER: f64 = 0.021;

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

    pub fn raise_to(&mut self, knobs: &Knobs, gib: f64) {
        let gib = gib.max(self.gib(knobs).unwrap_or(0.0));
        if knobs.offloads_experts_only {
            self.of_experts_gib = Some(gib);
        } else {
            self.of_all_gib = Some(gib);
        }
    }
}
