//! The memory that running the model takes: peaks, buffers and graphs.

use super::assumptions::{self as assume, Assumption};
use super::{Amount, Facts, Item, Knobs, Source};
use crate::model::{CacheType, EncoderBudget, EncoderRun, Widths};
use crate::text::GIB;
use crate::vllm::{Feature, Regime};

/// Prompt logprobs are computed for this many tokens at a time (`v1/worker/gpu/sample/prompt_logprob.py`).
const LOGPROB_CHUNK_TOKENS: f64 = 1024.0;
/// Latent attention expands at most this much context at a time (`determine_chunked_prefill_workspace_size`).
const MOST_EXPANDED_TOKENS: f64 = 65_536.0;
/// A peak keeps this part beside the workspaces, so that a launch can still show it to be larger.
const LEAST_OF_PEAK: f64 = 0.1;
/// The decode graphs' part of the nodes that a captured size has. A guess: a size has one graph for each kind of batch.
const DECODE_NODES: f64 = 0.5;
/// `config/compilation.py`, `prefill_cudagraph_capture_grid`.
const MOST_COARSE_SIZES: f64 = 54.0;
/// The length to assume for a model that we know nothing of.
const TYPICAL_CONTEXT: u64 = 131_072;

/// What the profiling run gives the vision tower; `None` if it does not run.
pub fn encoder_run(knobs: &Knobs, facts: &Facts) -> Option<EncoderRun> {
    let context = knobs.profiled_len.unwrap_or(TYPICAL_CONTEXT);
    let budget = EncoderBudget { limits: knobs.media, context, batch: knobs.batch, seqs: knobs.seqs };
    facts.vision().filter(|_| knobs.profiles_media)?.profiled(budget)
}

pub struct Profile<'a> {
    knobs: &'a Knobs,
    facts: &'a Facts,
    widths: Widths,
    /// A factor on all that follows from the widths, or `None` where they are the model's own.
    unknown_widths: Option<Assumption>,
    ranks: f64,
}

impl<'a> Profile<'a> {
    /// `weights_gib` scales a typical model where there is no config.
    pub fn new(knobs: &'a Knobs, facts: &'a Facts, weights_gib: f64) -> Self {
        let known = facts.model().and_then(|model| model.widths);
        Self {
            knobs,
            facts,
            widths: known.unwrap_or_else(|| Widths::typical(weights_gib)),
            unknown_widths: known.is_none().then_some(assume::UNKNOWN_WIDTHS),
            ranks: knobs.split.tensor as f64,
        }
    }

    pub fn encoder(&self) -> Item {
        let (knobs, facts) = (self.knobs, self.facts);
        let Some((run, vision)) = encoder_run(knobs, facts).zip(facts.vision()) else {
            let has_audio = facts.model().is_some_and(|model| model.has_audio) && knobs.media.audio != Some(0);
            return if has_audio && knobs.profiles_media { assume::AUDIO_ENCODER.item() } else { Item::NOTHING };
        };
        let values = assume::ENCODER_HIDDEN_COPIES.range * vision.hidden
            + assume::ENCODER_MLP_COPIES.range * (vision.mlp / self.ranks);
        let mut bytes = values * (run.items * run.item_tokens * vision.patches_per_token * self.widths.value_bytes);
        if vision.is_gated && !knobs.is_eager {
            bytes = bytes * assume::UNFUSED_ENCODER.range;
        }
        if !vision.is_sure || knobs.media.has_size_options {
            bytes = bytes * assume::UNSURE_ENCODER.range;
        } else if !facts.surely_has(Feature::VideoFillsContext) {
            // Rounding a video down to whole frames at most halves it.
            bytes.low /= 2.0;
        }
        let guessed = only_if(vision.is_guessed, assume::GUESSED_ENCODER.range);
        Item::new(self.above_workspaces(bytes) / GIB + guessed, assume::ENCODER_MLP_COPIES.source())
    }

    pub fn forward(&self) -> Item {
        let is_lasting = self.facts.has(Feature::LastingExpertWorkspace);
        let experts = if is_lasting { Amount::ZERO } else { self.expert_workspace() };
        self.item(self.pass(self.knobs.batch as f64) + experts + self.expanded_latent(), assume::HIDDEN_COPIES)
    }

    /// A multimodal model, or one that is split, looks up its embeddings outside the compiled kernels.
    pub fn compile(&self) -> Item {
        let (facts, widths) = (self.facts, &self.widths);
        let is_multimodal = facts.is_multimodal();
        if !self.is_compiled() || is_multimodal || self.ranks > 1.0 || !facts.has(Feature::CompileCopiesEmbeddings) {
            return Item::NOTHING;
        }
        let table = widths.vocabulary * widths.hidden * widths.value_bytes;
        self.item(self.above_workspaces(assume::COMPILE_COPY.range * table), assume::COMPILE_COPY)
    }

    pub fn sampler(&self) -> Item {
        let sampler = match self.facts.release {
            _ if !self.samples() => return Item::NOTHING,
            None => assume::SAMPLER,
            Some(_) if self.profiles_flashinfer_sampler() => assume::FULL_SAMPLER,
            Some(release) if release.has(Feature::V2Runner) => assume::V2_SAMPLER,
            Some(release) if release.has(Feature::SortlessSampler) => assume::SAMPLER,
            Some(_) => assume::SORTING_SAMPLER,
        };
        // The batch's hidden states are still alive.
        let hidden = self.knobs.batch as f64 * self.widths.hidden * self.widths.value_bytes;
        self.item(sampler.range * self.logits() + Amount::exact(hidden).or_nothing(), sampler)
    }

    pub fn buffers(&self) -> Item {
        let facts = self.facts;
        let (base, parallel) = if facts.is_data_center_card() {
            (assume::DATA_CENTER_OUTSIDE_TORCH, assume::DATA_CENTER_TENSOR_PARALLEL_BUFFERS)
        } else {
            (assume::OUTSIDE_TORCH, assume::TENSOR_PARALLEL_BUFFERS)
        };
        let fixed = base.range
            + only_if(self.ranks > 1.0, parallel.range)
            + only_if(facts.is_likely_unified(), assume::UNIFIED_HOST_GROWTH.range);
        let is_v2 = facts.surely_has(Feature::OnlyV2Runner);
        let penalties = assume::SAMPLER_STATE.range * self.logits();
        let penalties = if is_v2 { penalties } else { penalties.or_nothing() };
        let bytes = only_if(self.samples() && facts.has(Feature::V2Runner), penalties) + self.workspaces();
        Item::new(fixed + self.item(bytes, base).gib, base.source())
    }

    pub fn late_buffers(&self) -> Item {
        let knobs = self.knobs;
        if knobs.regime == Regime::Cpu {
            return Item::NOTHING;
        }
        let has_image_prefixes = self.facts.surely_has(Feature::OnlyV2Runner)
            && self.facts.model().is_some_and(|model| model.family == "gemma3" && model.is_multimodal)
            && knobs.media.image != Some(0);
        let changes_backend =
            (knobs.cache_type == CacheType::Fp8 || has_image_prefixes) && !self.facts.is_data_center_card();
        let backend = assume::FLASHINFER.range + only_if(knobs.capture_limit > 0, assume::FLASHINFER_GRAPHS.range);
        let leftover = assume::EAGER_LEFTOVER.range * (self.widths.vocabulary * knobs.seqs.min(256) as f64 / GIB);
        let leaves_segments = self.profiles_flashinfer_sampler() && !self.facts.has(Feature::PromptInEverySlot);
        let leftover = only_if(knobs.is_eager && self.samples() && leaves_segments, leftover);
        Item::new(
            assume::LATE_KERNELS.range + only_if(changes_backend, backend) + leftover,
            assume::LATE_KERNELS.source(),
        )
    }

    pub fn graphs(&self) -> Item {
        let limit = self.knobs.capture_limit as f64;
        if self.knobs.capture_limit == 0 {
            return Item::NOTHING;
        }
        let sizes = match () {
            () if self.knobs.has_only_decode_graphs => DECODE_NODES * captured_sizes(limit),
            () if self.knobs.has_coarse_captures => captured_sizes(limit).min(MOST_COARSE_SIZES),
            () => captured_sizes(limit),
        };
        let nodes = if self.facts.has(Feature::V2Runner) { assume::V2_GRAPH_NODES } else { assume::GRAPH_NODES };
        let layers = self.widths.layers / self.knobs.split.pipeline as f64;
        let bytes = nodes.range * (sizes * layers * GIB / 1024.0) + assume::GRAPH_POOL.range * self.pass(limit);
        Item::new(assume::GRAPH_BASE.range + self.item(bytes, nodes).gib, nodes.source())
    }

    /// V1 runs the sampler again after capture. The extensible cache also runs its heaviest steps, with attention.
    pub fn warmup(&self) -> Item {
        let knobs = self.knobs;
        if knobs.is_v0 {
            return Item::NOTHING;
        }
        let pass = self.pass(knobs.batch as f64);
        let states =
            assume::STATE_WARMUP.range * self.states() + only_if(self.facts.has(Feature::PromptInEverySlot), pass);
        let sparse = only_if(self.widths.has_indexer, assume::SPARSE_PREFILL.range * GIB);
        let attention = only_if(knobs.regime == Regime::Extensible, states.max(sparse));
        let step = self.item(pass.max(attention), assume::HIDDEN_COPIES);
        Item { gib: step.gib.max(self.sampler().gib), ..step }
    }

    /// The heavier of a full batch, and of the longest prompt with its logprobs (`run_kv_cache_sizing_warmup`).
    pub fn growth(&self) -> Item {
        let knobs = self.knobs;
        if knobs.regime != Regime::Extensible {
            return Item::NOTHING;
        }
        let factor = if self.is_compiled() { assume::COMPILED_WARMUP_STEP } else { assume::WARMUP_STEP };
        let step = |tokens: u64| factor.range * self.pass(tokens as f64);
        let prompt = knobs.batch.min(knobs.profiled_len.unwrap_or(u64::MAX));
        let logits = (prompt as f64).min(LOGPROB_CHUNK_TOKENS) * self.widths.vocabulary * self.widths.value_bytes;
        // Gathering them from the ranks takes a second copy.
        let logits = Amount::exact(logits * self.ranks.min(2.0)).or_nothing();
        let logits = only_if(knobs.allows_logprobs && self.samples(), logits);
        self.item(step(knobs.batch).max(step(prompt) + logits), factor)
    }

    /// The bytes alive in a forward pass over `tokens`.
    fn pass(&self, tokens: f64) -> Amount {
        let widths = &self.widths;
        let copies = if self.is_compiled() { assume::COMPILED_HIDDEN_COPIES } else { assume::HIDDEN_COPIES };
        let values = copies.range * widths.hidden + assume::MLP_VALUES.range * (widths.mlp / self.ranks);
        values * (tokens * widths.value_bytes)
    }

    /// The bytes that the first forward pass allocates and keeps.
    fn workspaces(&self) -> Amount {
        let keeps_states = self.facts.surely_has(Feature::OnlyV2Runner) && self.widths.has_gated_delta;
        only_if(self.facts.has(Feature::LastingExpertWorkspace), self.expert_workspace())
            + only_if(keeps_states, assume::STATE_BUFFERS.range * self.states())
            + self.indexer_workspace()
    }

    /// vLLM counts a peak from what stays allocated, so one that comes before the workspaces exist overlaps them.
    fn above_workspaces(&self, early_peak: Amount) -> Amount {
        let workspaces = self.workspaces();
        (early_peak - Amount { low: workspaces.likely, ..workspaces }).max(early_peak.or_nothing() * LEAST_OF_PEAK)
    }

    /// Two buffers, each the larger of an expert's input and its inner values, for every expert of every token.
    fn expert_workspace(&self) -> Amount {
        let (widths, inner) = (&self.widths, self.widths.expert_width / self.ranks);
        let values = widths.active_experts * (widths.expert_input.max(2.0 * inner) + widths.expert_input.max(inner));
        assume::EXPERT_WORKSPACE.range * (values * self.knobs.batch as f64 * widths.value_bytes)
    }

    fn expanded_latent(&self) -> Amount {
        let tokens = (8.0 * self.length()).max(4.0 * self.knobs.seqs as f64 * self.knobs.block_tokens as f64);
        let values = tokens.min(MOST_EXPANDED_TOKENS) * self.widths.expanded_latent / self.ranks;
        assume::LATENT_WORKSPACE.range * (values * self.widths.value_bytes)
    }

    /// `get_max_prefill_buffer_size`: some times the length, at 576 values of 16 bits.
    fn indexer_workspace(&self) -> Amount {
        let times = if self.length() > 262_144.0 { 2.0 } else { 5.0 };
        only_if(self.widths.has_indexer, assume::LATENT_WORKSPACE.range * (times * self.length() * 1152.0))
    }

    /// The bytes of one layer's Mamba states, for all sequences.
    fn states(&self) -> f64 {
        self.widths.state_bytes * self.knobs.seqs as f64 / self.ranks
    }

    fn length(&self) -> f64 {
        self.knobs.profiled_len.unwrap_or(TYPICAL_CONTEXT) as f64
    }

    fn logits(&self) -> f64 {
        self.knobs.seqs.min(self.knobs.batch) as f64 * self.widths.vocabulary
    }

    fn is_compiled(&self) -> bool {
        !self.knobs.is_eager && !self.knobs.is_v0
    }

    /// FlashInfer needs compute capability 8.0.
    fn profiles_flashinfer_sampler(&self) -> bool {
        let capability = self.facts.card().and_then(|card| card.capability);
        self.facts.surely_has(Feature::FullSamplerProfile) && capability.is_none_or(|(major, _)| major >= 8)
    }

    fn samples(&self) -> bool {
        self.facts.model().is_none_or(|model| !model.pools)
    }

    fn item(&self, bytes: Amount, main: Assumption) -> Item {
        match self.unknown_widths {
            Some(factor) => Item::new(bytes * factor.range / GIB, factor.source()),
            None if bytes == Amount::ZERO => Item::new(bytes, Source::Computed),
            None => Item::new(bytes / GIB, main.source()),
        }
    }
}

/// vLLM captures 1, 2 and 4, then every 8 up to 256, then every 16.
fn captured_sizes(limit: f64) -> f64 {
    limit.min(3.0) + (limit.min(256.0) / 8.0).floor() + ((limit - 256.0).max(0.0) / 16.0).floor()
}

fn only_if(applies: bool, amount: Amount) -> Amount {
    if applies { amount } else { Amount::ZERO }
}
