//! The settings that decide memory, read from the flags with vLLM's defaults filled in.

use serde_json::{Map, Value};

use super::Facts;
use crate::detect::Sign;
use crate::model::{self, CacheType, Load, Lora, MediaLimits, Paging, Speculation, Split};
use crate::text::{GIB, thousands};
use crate::vllm::{Context, Feature, Flags, Regime, flag, number};

const DEFAULT_CAPTURE_LIMIT: u64 = 512;
/// It holds however few the sequences are (`model_executor/models/config.py`, `GptOssForCausalLMConfig`).
const GPT_OSS_CAPTURE_LIMIT: u64 = 1024;
/// On compute capability 10 (`platforms/cuda.py`, `get_cudagraph_capture_defaults`).
const WIDE_CAPTURE_LIMIT: u64 = 8192;
/// V0 turns chunked prefill on by itself above this length.
pub const V0_CHUNKS_ABOVE: u64 = 32_768;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Knobs {
    pub regime: Regime,
    pub is_v0: bool,
    pub share: f64,
    /// Otherwise it is the default of a release that we do not know.
    pub knows_share: bool,
    /// The size that the user fixed; zero where it is fixed in other terms.
    pub fixed_cache_gib: Option<f64>,
    /// The length that must fit. For `auto` and for an unknown length that is the floor.
    pub max_len: u64,
    pub knows_max_len: bool,
    /// The length that the profiling run sees, which under `auto` is the model's own.
    pub profiled_len: Option<u64>,
    pub cache_type: CacheType,
    pub block_tokens: u64,
    pub seqs: u64,
    pub batch: u64,
    pub is_chunked: bool,
    /// The largest captured batch; zero without graphs.
    pub capture_limit: u64,
    /// The largest captured decode step, in tokens.
    pub decode_capture_limit: u64,
    /// Whether the captured sizes lie further apart as they grow.
    pub has_coarse_captures: bool,
    /// Whether whole decode steps are captured, and not only the pieces between attention layers.
    pub has_full_graphs: bool,
    /// Whether nothing else is captured.
    pub has_only_decode_graphs: bool,
    pub is_eager: bool,
    pub media: MediaLimits,
    pub profiles_media: bool,
    /// Of the layers, which every token reads over the bus.
    pub offload_gib: f64,
    pub offloads_experts_only: bool,
    /// The amount allowed, where only the input embeddings may move.
    pub embeddings_offload_gib: f64,
    pub split: Split,
    /// The bytes for each weight, where 16-bit weights are quantized on load.
    pub quantized_bytes: Option<f64>,
    pub lora: Option<Lora>,
    /// Zero without speculative decoding.
    pub draft_tokens: u64,
    /// The width of a Mamba state's values, where the flags set it.
    pub state_bytes: Option<f64>,
    /// The earlier Mamba states that a request keeps for prefix caching.
    pub prefix_states: u64,
    pub frees_windows: bool,
    pub batches_in_flight: u64,
    /// Whether prompt logprobs may be asked for, which the extensible cache keeps room for.
    pub allows_logprobs: bool,
}

impl Knobs {
    /// `min_context` is the floor that stands for a length which vLLM will choose.
    pub fn read(flags: &Flags, facts: &Facts, min_context: u64) -> Self {
        let model = facts.model();
        let regime = facts.regime(flags);
        let is_v0 = facts.shows(Sign::V0Engine) || !facts.has(Feature::V1Engine);
        let (profiled_len, knows_max_len) = match (flags.context(), facts.model_context()) {
            (Context::Tokens(tokens), _) => (Some(tokens), true),
            (Context::Unset, default) => (default, default.is_some()),
            (Context::Auto, default) => (default, false),
        };
        let max_len = profiled_len.map_or(min_context, |full| if knows_max_len { full } else { full.min(min_context) });
        let length = profiled_len.unwrap_or(max_len);
        let is_chunked = !facts.shows(Sign::Unchunked)
            && flags.switch(flag::CHUNKED_PREFILL).unwrap_or_else(|| chunks_by_default(flags, facts, is_v0, length));
        let split = Split {
            tensor: flags.size(flag::TENSOR_PARALLEL),
            pipeline: flags.size(flag::PIPELINE_PARALLEL),
            data: flags.size(flag::DATA_PARALLEL),
            decode_context: flags.size(flag::DECODE_CONTEXT_PARALLEL),
        };
        let (default_seqs, default_batch) = batch_defaults(flags, facts, is_v0, split);
        let seqs = flags.count(flag::SEQS).unwrap_or(default_seqs);
        let batch =
            flags.count(flag::BATCH).unwrap_or(if is_chunked { default_batch } else { length.max(default_batch) });
        let draft_tokens = Speculation::read(flags).map_or(0, |speculation| speculation.tokens);
        let is_eager = flags.is_on(flag::EAGER);
        let graph_mode = graph_mode(flags);
        let has_graphs = !is_eager && regime != Regime::Cpu && graph_mode != "none";
        let captures =
            if has_graphs { Captures::read(flags, facts, seqs, batch, draft_tokens) } else { Captures::default() };
        let has_only_decode_graphs = graph_mode == "full_decode_only";
        let asked_offload_gib = flags.float(flag::OFFLOAD).unwrap_or(0.0).max(0.0);
        let offloaded = flags.values(flag::OFFLOADED_PARAMETERS);
        let (offload_gib, embeddings_offload_gib) =
            if offloaded == [model::EMBEDDINGS] { (0.0, asked_offload_gib) } else { (asked_offload_gib, 0.0) };
        let share = flags.float(flag::SHARE).or(default_share(facts, regime));
        let is_async = flags.switch("async-scheduling").unwrap_or(true) && facts.has(Feature::AsyncBatchInFlight);
        Self {
            regime,
            is_v0,
            share: share.unwrap_or(0.9),
            knows_share: share.is_some(),
            fixed_cache_gib: fixed_cache_gib(flags, facts),
            max_len,
            knows_max_len,
            profiled_len,
            cache_type: match flags.text(flag::CACHE_DTYPE).unwrap_or("auto") {
                "auto" if model.is_some_and(|model| model.has_fp8_cache) => CacheType::Fp8,
                name => CacheType::parse(name),
            },
            block_tokens: (flags.count("block-size").filter(|tokens| *tokens > 0))
                .unwrap_or(if facts.surely_has(Feature::LargeBlocks) { 64 } else { 16 }),
            seqs: if flags.has(flag::SEQS) { seqs } else { seqs.min(batch) },
            batch,
            is_chunked,
            capture_limit: if has_only_decode_graphs { captures.decode } else { captures.prefill.max(captures.decode) },
            decode_capture_limit: captures.decode,
            has_coarse_captures: captures.is_coarse,
            has_full_graphs: has_graphs && graph_mode != "piecewise",
            has_only_decode_graphs,
            is_eager,
            media: media_limits(flags, is_v0),
            profiles_media: !flags.is_on("skip-mm-profiling"),
            offload_gib,
            offloads_experts_only: offloaded == ["experts"],
            embeddings_offload_gib,
            split,
            quantized_bytes: (flags.text(flag::QUANTIZATION).and_then(model::bytes_on_load))
                .filter(|_| !model.is_some_and(|model| model.is_quantized)),
            lora: lora(flags, facts),
            draft_tokens,
            state_bytes: model::state_bytes(flags),
            prefix_states: prefix_states(flags, facts),
            frees_windows: !is_v0 && facts.has(Feature::HybridCache) && !flags.is_on("disable-hybrid-kv-cache-manager"),
            batches_in_flight: if facts.has(Feature::AsyncBatchInFlight) { split.pipeline } else { 1 }
                + u64::from(is_async),
            allows_logprobs: flags.text("max-logprobs") != Some("0"),
        }
    }

    /// A setting of the user's that vLLM is expected to refuse.
    pub fn refusal(&self, facts: &Facts) -> Option<String> {
        if !(0.0..=1.0).contains(&self.share) {
            return Some(format!("a share of {} is not between 0 and 1", self.share));
        }
        let (model, ranks) = (facts.model()?, self.split.tensor);
        if !model.heads.is_multiple_of(ranks) {
            return Some(format!(
                "a tensor parallel size of {ranks} does not divide the model's {} heads",
                model.heads
            ));
        }
        let limit = Some(model.length?.limit).filter(|limit| self.max_len > *limit)?;
        Some(format!("a context of {} is above the model's {}", thousands(self.max_len), thousands(limit)))
    }

    /// The part of a checkpoint's size that one GPU holds before offload, for when no model tells it.
    pub fn weight_share(&self) -> f64 {
        // About an eighth of the weights are embeddings, which stay at 16 bits.
        let quantized = self.quantized_bytes.map_or(1.0, |bytes| 0.13 + 0.87 * bytes / 2.0);
        quantized / self.split.gpus() as f64
    }

    pub fn load(&self) -> Load {
        Load {
            split: self.split,
            quantized_bytes: self.quantized_bytes,
            lora: self.lora,
            has_draft: self.draft_tokens > 0,
            media: self.media,
        }
    }

    pub fn paging(&self) -> Paging {
        Paging {
            split: self.split,
            cache_type: self.cache_type,
            block_tokens: self.block_tokens,
            in_flight_tokens: self.batch.saturating_mul(self.batches_in_flight),
            draft_tokens: self.draft_tokens,
            state_bytes: self.state_bytes,
            prefix_states: self.prefix_states,
            frees_windows: self.frees_windows,
        }
    }
}

/// `engine/arg_utils.py`, `_set_default_args_v0`.
fn chunks_by_default(flags: &Flags, facts: &Facts, is_v0: bool, length: u64) -> bool {
    let model = facts.model();
    if !is_v0 {
        return !model.is_some_and(|model| model.is_bidirectional);
    }
    let is_model_excepted = model
        .is_some_and(|model| model.is_multimodal || model.pools || model.has_latent_attention || model.has_window());
    let has_extras = flags.is_on("enable-lora") || Speculation::read(flags).is_some() || flags.has("speculative-model");
    length > V0_CHUNKS_ABOVE && !is_model_excepted && !has_extras
}

fn default_share(facts: &Facts, regime: Regime) -> Option<f64> {
    let by_release = facts.release.map(|release| release.default_share(regime));
    if regime == Regime::Extensible { Some(1.0) } else { facts.seen.default_share.or(by_release) }
}

fn prefix_states(flags: &Flags, facts: &Facts) -> u64 {
    let is_on = flags.switch("enable-prefix-caching").unwrap_or(facts.has(Feature::HybridPrefixCaching));
    u64::from(is_on) * (1 + u64::from(facts.has(Feature::PrefillCheckpoints)))
}

fn fixed_cache_gib(flags: &Flags, facts: &Facts) -> Option<f64> {
    let is_fixed_on_cpu = facts.is_cpu() && (facts.has_cpu_cache_variable || !facts.has(Feature::CpuShare));
    let fixed_otherwise = (is_fixed_on_cpu || flags.has("num-gpu-blocks-override")).then_some(0.0);
    fixed_otherwise.or(flags.count(flag::CACHE_BYTES).map(|bytes| bytes as f64 / GIB))
}

/// The sequences and the batched tokens (`engine/arg_utils.py`, `get_batch_defaults`).
fn batch_defaults(flags: &Flags, facts: &Facts, is_v0: bool, split: Split) -> (u64, u64) {
    let is_large = !is_v0 && facts.seen.default_batch.map_or(facts.has_large_defaults(), |batch| batch >= 8192);
    let (seqs, batch) = match () {
        () if facts.is_cpu() => (128 * split.gpus(), 2048 * split.gpus()),
        () if !is_large => (256, 2048),
        () if facts.is_at_least(160.0) && facts.has(Feature::HugeCardDefaults) => (1024, 16_384),
        () => (1024, 8192),
    };
    let factor = if flags.text("performance-mode") == Some("throughput") { 2 } else { 1 };
    (facts.seen.default_seqs.unwrap_or(seqs * factor), facts.seen.default_batch.unwrap_or(batch * factor))
}

fn lora(flags: &Flags, facts: &Facts) -> Option<Lora> {
    let is_implied = flags.is_on("enable-tower-connector-lora") && facts.has(Feature::TowerLoraImpliesLora);
    flags.switch("enable-lora").unwrap_or(is_implied).then(|| Lora {
        slots: flags.size("max-loras"),
        rank: flags.count(flag::LORA_RANK).unwrap_or(16),
        is_fully_sharded: flags.is_on("fully-sharded-loras"),
    })
}

/// The largest captured steps, in tokens (`config/vllm.py`, `_split_cudagraph_capture_sizes`).
#[derive(Default)]
struct Captures {
    prefill: u64,
    decode: u64,
    is_coarse: bool,
}

impl Captures {
    fn read(flags: &Flags, facts: &Facts, seqs: u64, batch: u64, draft_tokens: u64) -> Self {
        let (config, width) = (flags.json(flag::COMPILATION), draft_tokens.saturating_add(1));
        let prefill =
            largest_of(&config, &["max_prefill_cudagraph_capture_tokens", "prefill_cudagraph_capture_token_sizes"]);
        let requests =
            largest_of(&config, &["max_decode_cudagraph_capture_requests", "decode_cudagraph_capture_request_sizes"]);
        let stated = shared_capture_limit(flags, facts, &config);
        let is_wide = stated.is_none()
            && facts.has(Feature::SplitCaptureLimits)
            && facts.card().and_then(|card| card.capability).is_some_and(|(major, _)| major == 10);
        let default = match () {
            () if is_wide => WIDE_CAPTURE_LIMIT,
            () if facts.is_gpt_oss() && prefill.or(requests).is_none() => GPT_OSS_CAPTURE_LIMIT,
            () => seqs.saturating_mul(width).saturating_mul(2).min(DEFAULT_CAPTURE_LIMIT),
        };
        let shared = stated.unwrap_or(default.min(batch));
        let decode = requests.map_or(shared, |requests| requests.saturating_mul(width).min(batch));
        Self {
            prefill: prefill.map_or(shared, |tokens| tokens.min(batch)),
            decode: decode.min(seqs.saturating_mul(width)),
            is_coarse: is_wide || prefill.is_some(),
        }
    }
}

/// Each key holds a size or a list of them.
fn largest_of(config: &Map<String, Value>, keys: &[&str]) -> Option<u64> {
    let largest = |value: &Value| value.as_u64().or_else(|| value.as_array()?.iter().filter_map(Value::as_u64).max());
    keys.iter().filter_map(|key| largest(config.get(*key)?)).max()
}

/// The one limit for prefills and decodes that the flags set, in any of its spellings.
fn shared_capture_limit(flags: &Flags, facts: &Facts, config: &Map<String, Value>) -> Option<u64> {
    let names = [flag::MAX_CAPTURE, flag::CAPTURE_SIZES, flag::OLD_CAPTURE_SIZES];
    let listed = names.into_iter().flat_map(|name| flags.values(name)).filter_map(|word| number::integer(word)).max();
    let configured = largest_of(config, &["cudagraph_capture_sizes", "max_cudagraph_capture_size"]);
    if !facts.raises_lone_graph_size() {
        return listed.max(configured);
    }
    let is_list = flags.values(flag::OLD_CAPTURE_SIZES).len() > 1;
    configured.or(listed.filter(|size| is_list || *size >= GPT_OSS_CAPTURE_LIMIT))
}

/// In lower case, and empty for the default.
fn graph_mode(flags: &Flags) -> String {
    let mode = flags.json(flag::COMPILATION).remove("cudagraph_mode").unwrap_or_default();
    let by_number = match mode.as_u64().or(flags.count("optimization-level")) {
        Some(0) => "none",
        Some(1) => "piecewise",
        _ => "",
    };
    mode.as_str().unwrap_or(by_number).to_lowercase()
}

fn media_limits(flags: &Flags, is_v0: bool) -> MediaLimits {
    if flags.is_on(flag::TEXT_ONLY) {
        return MediaLimits::NONE_ALLOWED;
    }
    let limits = flags.media_limits();
    let count =
        |name| limits.get(name).and_then(|limit| limit.as_u64().or(limit["count"].as_u64())).or(is_v0.then_some(1));
    let processor = Value::Object(flags.json(flag::MEDIA_PROCESSOR));
    MediaLimits {
        image: count("image"),
        video: count("video"),
        audio: count("audio"),
        has_size_options: limits.values().any(Value::is_object)
            || processor.as_object().is_some_and(|keys| keys.keys().any(|key| key != "max_pixels")),
        max_pixels: processor["max_pixels"].as_u64().or(processor["size"]["longest_edge"].as_u64()),
    }
}
