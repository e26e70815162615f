//! The settings in force for a set of flags, with vLLM's defaults filled in.

use super::Facts;
use super::steps::{fewer_graphs, limit_media};
use crate::detect::Sign;
use crate::text::GIB;
use crate::vllm::{Context, Flags, Regime, flag};

const DEFAULT_CAPTURE_LIMIT: u64 = 512;
/// V0 turns chunked prefill on by itself above this length.
const V0_CHUNKS_ABOVE: u64 = 32_768;

#[derive(Clone, Debug, PartialEq)]
pub struct Setup {
    pub regime: Regime,
    pub is_v0: bool,
    /// V1 in 0.8 takes whatever else is on the card out of the share.
    pub charges_others: bool,
    pub is_defragmented: bool,
    pub share: f64,
    /// The size that the user fixed; zero where it is fixed in other terms.
    pub fixed_cache_gib: Option<f64>,
    /// The length that must fit. For `auto` and for an unknown length that is the floor.
    pub context: u64,
    pub knows_context: bool,
    pub is_cache_compressed: bool,
    pub seqs: u64,
    pub batch: u64,
    pub is_chunked: bool,
    /// The largest captured batch; zero without graphs.
    pub capture_limit: u64,
    pub is_eager: bool,
    /// The largest number of items of one modality; `None` for a text model or no limit.
    pub media_limit: Option<u64>,
    pub offload_gib: f64,
    pub tensor_parallel: u64,
    pub pipeline_parallel: u64,
    /// The GPUs over which the user spread the weights.
    pub typed_ranks: u64,
    /// Whether 16-bit weights are being quantized on load.
    pub quantizes: bool,
}

impl Setup {
    pub fn read(flags: &Flags, typed: &Flags, facts: &Facts, min_context: u64) -> Self {
        let context = match flags.context() {
            Context::Tokens(tokens) => Some(tokens),
            Context::Unset => facts.model_context(),
            Context::Auto => None,
        };
        let length = context.unwrap_or(min_context.min(facts.model_context().unwrap_or(u64::MAX)));
        let is_v0 = facts.is_v0();
        let is_chunked = flags.switch("enable-chunked-prefill").unwrap_or(if is_v0 {
            length > V0_CHUNKS_ABOVE
        } else {
            !facts.shows(Sign::Unchunked)
        });
        let (default_seqs, default_batch) = defaults(flags, facts);
        let seqs = flags.count(flag::SEQS).unwrap_or(default_seqs);
        let is_eager = flags.is_on(flag::EAGER);
        let has_graphs = !is_eager && !facts.is_cpu() && !fewer_graphs::are_off(flags);
        let regime = facts.regime(flags);
        let has_fixed_cpu_cache = facts.shows(Sign::Cpu) && (facts.has_cpu_cache_variable || !facts.since(20));
        let fixed_otherwise = (has_fixed_cpu_cache || flags.has("num-gpu-blocks-override")).then_some(0.0);
        Self {
            regime,
            is_v0,
            charges_others: !is_v0 && !facts.since(9),
            is_defragmented: false,
            share: flags.float(flag::SHARE).or(facts.default_share(flags)).unwrap_or(0.9),
            fixed_cache_gib: fixed_otherwise.or(flags.count(flag::CACHE_BYTES).map(|bytes| bytes as f64 / GIB)),
            context: length,
            knows_context: context.is_some(),
            is_cache_compressed: flags.has_compressed_cache(),
            seqs,
            batch: flags.count(flag::BATCH).unwrap_or(if is_chunked { default_batch } else { length.max(2048) }),
            is_chunked,
            capture_limit: match fewer_graphs::limit(flags) {
                _ if !has_graphs => 0,
                Some(limit) => limit,
                None => seqs.saturating_mul(2).min(DEFAULT_CAPTURE_LIMIT),
            },
            is_eager,
            media_limit: limit_media::limit(flags),
            offload_gib: flags.float(flag::OFFLOAD).unwrap_or(0.0).max(0.0),
            tensor_parallel: flags.size(flag::TENSOR_PARALLEL),
            pipeline_parallel: flags.size(flag::PIPELINE_PARALLEL),
            typed_ranks: typed.size(flag::TENSOR_PARALLEL) * typed.size(flag::PIPELINE_PARALLEL),
            quantizes: flags.has(flag::QUANTIZATION) && !typed.has(flag::QUANTIZATION),
        }
    }

    /// The part of the checkpoint's size that one GPU holds, before offload.
    pub fn weight_share(&self) -> f64 {
        // Embeddings stay at 16 bits.
        let quantized = if self.quantizes { 0.57 } else { 1.0 };
        quantized / (self.tensor_parallel * self.pipeline_parallel) as f64
    }

    /// Graph memory as a part of what the default capture sizes take. The smallest graphs still cost something.
    pub fn graph_share(&self) -> f64 {
        if self.capture_limit == 0 {
            0.0
        } else {
            0.15 + 0.85 * self.capture_limit as f64 / DEFAULT_CAPTURE_LIMIT as f64
        }
    }
}

fn defaults(flags: &Flags, facts: &Facts) -> (u64, u64) {
    let (seqs, batch) = match facts.has_large_defaults().0 {
        true if facts.total_gib() >= 160.0 && facts.since(30) => (1024, 16_384),
        true => (1024, 8192),
        false if facts.shows(Sign::Cpu) => (128, 2048),
        false => (256, 2048),
    };
    let factor = if flags.text("performance-mode") == Some("throughput") { 2 } else { 1 };
    (facts.seen.default_seqs.unwrap_or(seqs * factor), facts.seen.default_batch.unwrap_or(batch * factor))
}
