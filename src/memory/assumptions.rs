//! Every figure that we assume, for 16-bit models. `profile.rs` and `estimate.rs` say what each is multiplied by.
//!
//! A low figure can cut a command, so it is at most half of any that was seen. A high one is about the ninth decile.
//! `scripts/assumptions.py` recomputes the measured ones from the starts in `tests/fixtures/memory`.

use super::{Amount, Item, Source};

const REAL: &str = "real starts";
const SIMULATED: &str = "vLLM on a simulated card";
const BOTH: &str = "real starts and a simulated card";
const SOURCE: &str = "vLLM's source";
const GUESS: &str = "guess";

#[derive(Clone, Copy, Debug)]
pub struct Assumption {
    pub range: Amount,
    pub origin: &'static str,
}

impl Assumption {
    pub fn source(self) -> Source {
        Source::Assumed(self.origin)
    }

    pub fn item(self) -> Item {
        Item::new(self.range, self.source())
    }
}

const fn row(low: f64, likely: f64, high: f64, origin: &'static str) -> Assumption {
    Assumption { range: Amount::new(low, likely, high), origin }
}

// GiB outside the budget.
/// The CUDA context grows with the card's multiprocessors, and so roughly with its size. But a small card may have
/// the chip of a larger one, as the V100 of 16 GB has.
pub const SMALL_CARD_CONTEXT: Assumption = row(0.04, 0.15, 0.45, GUESS);
pub const CONTEXT: Assumption = row(0.05, 0.3, 0.5, BOTH);
pub const LARGE_CARD_CONTEXT: Assumption = row(0.125, 0.51, 0.62, REAL);
pub const COMMUNICATORS: Assumption = row(0.0, 0.5, 0.9, BOTH);
pub const DATA_CENTER_COMMUNICATORS: Assumption = row(0.0, 1.05, 1.55, REAL);

// GiB that stay from the profiling run on.
pub const OUTSIDE_TORCH: Assumption = row(0.0, 0.08, 0.25, BOTH);
pub const DATA_CENTER_OUTSIDE_TORCH: Assumption = row(0.0, 0.25, 0.45, REAL);
pub const TENSOR_PARALLEL_BUFFERS: Assumption = row(0.0, 0.1, 0.5, REAL);
/// NCCL's buffers for NVLink.
pub const DATA_CENTER_TENSOR_PARALLEL_BUFFERS: Assumption = row(0.0, 1.85, 2.1, REAL);
/// On unified memory, vLLM counts whatever the host takes while it loads.
pub const UNIFIED_HOST_GROWTH: Assumption = row(0.0, 2.5, 4.4, REAL);

// GiB that stay from the warm-up on.
pub const LATE_KERNELS: Assumption = row(0.0, 0.1, 0.3, SIMULATED);
/// FlashInfer's workspaces. Except on data-centre cards, an fp8 cache or Gemma 3's images bring in that backend.
pub const FLASHINFER: Assumption = row(0.0, 0.41, 0.45, SIMULATED);
pub const FLASHINFER_GRAPHS: Assumption = row(0.0, 0.31, 0.35, SIMULATED);

// Bytes for each logit: one sequence and one word of the vocabulary.
/// Whether FlashInfer is installed decides between a sampler's low and likely figures.
pub const SORTING_SAMPLER: Assumption = row(4.0, 37.5, 40.0, REAL);
pub const SAMPLER: Assumption = row(2.5, 14.8, 15.0, REAL);
pub const FULL_SAMPLER: Assumption = row(3.0, 14.2, 14.6, SIMULATED);
pub const V2_SAMPLER: Assumption = row(2.5, 8.0, 14.0, REAL);
/// The V2 runner's counts for penalties, which stay.
pub const SAMPLER_STATE: Assumption = row(1.75, 4.0, 4.4, BOTH);
/// What an eager warm-up leaves in segments that torch cannot give back, up to 256 sequences. It was seen on 0.35.
pub const EAGER_LEFTOVER: Assumption = row(0.0, 7.5, 8.1, SIMULATED);

// Values alive for each batched token.
/// Copies of the hidden state, beside the MLP's own values.
pub const HIDDEN_COPIES: Assumption = row(0.5, 4.0, 5.5, BOTH);
pub const COMPILED_HIDDEN_COPIES: Assumption = row(0.5, 3.1, 4.5, BOTH);
/// A factor on the MLP's values. Compiled and quantized kernels fuse some away.
pub const MLP_VALUES: Assumption = row(0.3, 1.0, 1.1, BOTH);
/// A factor on the experts' workspace, which some kernels do without.
pub const EXPERT_WORKSPACE: Assumption = row(0.0, 1.0, 1.3, BOTH);
/// A factor on the embedding table, which a first compilation copies.
pub const COMPILE_COPY: Assumption = row(0.0, 1.03, 1.06, BOTH);
/// A factor on the workspaces of latent attention and its indexer.
pub const LATENT_WORKSPACE: Assumption = row(0.0, 1.0, 1.3, SOURCE);

// The media encoder: values alive for each patch.
pub const ENCODER_HIDDEN_COPIES: Assumption = row(2.0, 5.5, 6.5, BOTH);
pub const ENCODER_MLP_COPIES: Assumption = row(0.8, 2.25, 2.75, BOTH);
/// A factor for a gated tower, whose fused kernels are turned off when the language model is compiled.
pub const UNFUSED_ENCODER: Assumption = row(1.0, 1.17, 1.2, BOTH);
/// A factor for a tower whose largest item we take from its family.
pub const UNSURE_ENCODER: Assumption = row(0.0, 1.0, 1.3, GUESS);
/// GiB more for a tower of which we know little. One large image takes 2.4 in Qwen2.5-VL.
pub const GUESSED_ENCODER: Assumption = row(0.0, 0.0, 4.0, GUESS);
/// GiB.
pub const AUDIO_ENCODER: Assumption = row(0.0, 0.3, 1.0, GUESS);

// Graphs.
/// MiB for each layer and captured size, which the driver holds.
pub const GRAPH_NODES: Assumption = row(0.0, 0.44, 1.0, REAL);
pub const V2_GRAPH_NODES: Assumption = row(0.0, 0.22, 0.48, BOTH);
/// A factor on the forward pass of the largest captured batch, for the graphs' pool.
pub const GRAPH_POOL: Assumption = row(0.25, 1.2, 2.0, SIMULATED);
/// GiB for having any.
pub const GRAPH_BASE: Assumption = row(0.0, 0.05, 0.15, BOTH);

// The warm-up.
/// A factor on the forward pass, for what torch reserves in a real step.
pub const WARMUP_STEP: Assumption = row(1.0, 1.29, 1.35, SIMULATED);
pub const COMPILED_WARMUP_STEP: Assumption = row(1.0, 1.13, 1.3, SIMULATED);
/// Copies of one layer's Mamba state for each sequence: those that Gated DeltaNet keeps, and the warm-up's.
pub const STATE_BUFFERS: Assumption = row(0.0, 1.0, 1.1, SIMULATED);
pub const STATE_WARMUP: Assumption = row(0.0, 2.5, 2.7, SIMULATED);
/// GiB for a prefill with sparse attention. Only one model's starts show it.
pub const SPARSE_PREFILL: Assumption = row(0.0, 3.0, 5.0, GUESS);

/// A factor on the start's own peak, for what requests take.
pub const REQUESTS: Assumption = row(0.0, 1.0, 1.5, GUESS);

// Without a model or a card.
pub const UNKNOWN_CARD: Assumption = row(0.0, 24.0, 192.0, GUESS);
/// The weights as a part of the card.
pub const UNKNOWN_WEIGHTS: Assumption = row(0.0, 0.7, 1.0, GUESS);
/// KiB of 16-bit cache for each token. The likely figure is an 8B model's.
pub const UNKNOWN_TOKEN: Assumption = row(0.0, 128.0, 320.0, GUESS);
/// A factor on what follows from a typical model's dimensions.
pub const UNKNOWN_WIDTHS: Assumption = row(0.0, 1.0, 1.8, GUESS);
