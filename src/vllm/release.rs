//! What differs between vLLM's releases.

use serde::Serialize;

use super::{Flags, flag};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub u32, pub u32, pub u32);

impl std::fmt::Display for Release {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

/// How vLLM accounts for memory, which decides what cures what.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Regime {
    /// CUDA graphs come on top of the share.
    GraphsOutside,
    /// An estimate of the graphs is taken out of the share.
    GraphsEstimated,
    /// The cache takes what is really free after capture and warm-up.
    Extensible,
    /// The CPU backend, where the share is one of RAM.
    Cpu,
}

/// Something that vLLM does from one release on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    /// The V1 engine is the default.
    V1Engine,
    /// `--limit-mm-per-prompt` takes JSON, and not only `image=2,video=0`.
    JsonMediaLimits,
    /// Start-up is refused when less is free than the share asks for. Before, V1 charged other processes to the share.
    FreeMemoryCheck,
    /// Cards of 70 GiB or more, but not the A100, get larger batches by default.
    LargeCardDefaults,
    /// `--cuda-graph-sizes`.
    GraphSizesFlag,
    /// Layers with a sliding window keep only their window, beside layers that keep everything.
    HybridCache,
    /// Experts can be quantized to fp8 on load below compute capability 8.9.
    Fp8ExpertsOnAmpere,
    /// `--kv-cache-memory-bytes`.
    CacheBytesFlag,
    /// `--decode-context-parallel-size`.
    DecodeContextParallel,
    /// An fp8 cache stays on the V1 engine on every card. Before, only Hopper did.
    Fp8CacheOnV1,
    /// A media tower is not loaded when all its modalities have a limit of 0.
    SkipsUnusedTowers,
    /// Whole decode steps are captured by default, so `FULL_DECODE_ONLY` keeps their speed.
    FullDecodeGraphs,
    /// `--max-cudagraph-capture-size`.
    MaxCaptureFlag,
    /// A first compilation times its kernels on a copy of the embedding table.
    CompileCopiesEmbeddings,
    /// With `consolidated*.safetensors` present, `params.json` and those files are taken by default.
    PrefersMistralFormat,
    /// The Marlin kernels, and so checkpoints of fp8 or 4 bits, work from compute capability 7.5 instead of 8.0.
    MarlinOnTuring,
    /// The experts' workspace stays allocated between passes.
    LastingExpertWorkspace,
    /// Nemotron-H keeps its recurrent states at 32 bits, or as its config says.
    WideNemotronStates,
    /// `--mamba-ssm-cache-dtype float16`.
    Float16States,
    /// `VLLM_ENGINE_READY_TIMEOUT_S`. Before, the limit was fixed.
    EngineReadyTimeout,
    /// `--cpu-offload-params`, and an offload that works without pinned memory.
    SelectiveOffload,
    /// `--kv-cache-dtype int8_per_token_head`.
    PerTokenHeadCache,
    /// `--mamba-ssm-cache-dtype bfloat16`.
    Bfloat16States,
    /// `VLLM_WSL2_ENABLE_PIN_MEMORY`.
    PinningUnderWsl,
    /// Quantizing on load no longer needs room for all the 16-bit weights first.
    QuantizesByLayer,
    /// Weights that are quantized on load are not offloaded.
    OffloadSkipsQuantized,
    /// `--language-model-only`.
    TextOnlyFlag,
    /// The sampler no longer sorts the logits.
    SortlessSampler,
    /// Expandable segments may be used with sleep mode.
    ExpandableWithSleep,
    /// A model whose cache has several groups of layers may be offloaded.
    OffloadWithHybridCache,
    /// An fp8 cache no longer ruins GLM-4.7-Flash's answers.
    SoundFp8CacheForGlmFlash,
    /// An fp8 cache no longer ruins the answers to long prompts on Hopper.
    SoundFp8CacheOnHopper,
    /// An estimate of the graphs comes out of the share, whose default is 0.92.
    GraphEstimate,
    /// `--max-model-len auto` exists from 0.14, but up to 0.17 the API server never learns the fitted length.
    SoundAutoLength,
    /// The CPU backend sizes its cache by the share.
    CpuShare,
    /// Quantizing to fp8 on load works from compute capability 7.5 instead of 8.0.
    Fp8WeightsOnTuring,
    /// ModelOpt's fp8 checkpoints work from compute capability 8.0 instead of 8.9.
    ModelOptFp8OnAmpere,
    /// One more batch is in flight, which a sliding window must also hold.
    AsyncBatchInFlight,
    /// The V2 model runner is the default for most models.
    V2Runner,
    /// Cards of 160 GiB or more get 16,384 batched tokens by default.
    HugeCardDefaults,
    /// YaRN no longer multiplies the model's length.
    UnscaledYarn,
    /// N-gram tables stay in the host's RAM.
    HostTables,
    /// Prefix caching is on by default for models with Mamba layers.
    HybridPrefixCaching,
    /// fp8 on load is called `fp8_per_tensor`.
    Fp8PerTensorName,
    /// The weights that `vllm preload` holds come off the budget.
    PreloadInBudget,
    /// A cache block holds 64 tokens by default instead of 16.
    LargeBlocks,
    /// The cache takes what is free after the warm-up.
    ExtensibleCache,
    /// Prefix caching keeps one more Mamba state of each request, from the middle of its prefill.
    PrefillCheckpoints,
    /// The older model runner is gone.
    OnlyV2Runner,
    /// The profiling run samples with every option on.
    FullSamplerProfile,
    /// Qwen2 and 2.5 VL profile a video of the whole context, and not only of the full-size frames that fit in it.
    VideoFillsContext,
    /// The Marlin kernel pads fp8 matrices to its tiles, where it used to refuse them.
    PaddedFp8Marlin,
    /// The graphs of prefills and of decodes have a limit each, and far higher ones on the B200's family.
    SplitCaptureLimits,
    /// `--cpu-offload-params` can name the input embeddings.
    EmbeddingOffload,
    /// A compilation's peak is left out of vLLM's measurements, except on the Transformers backend.
    UncountedCompile,
    /// A rope of the type `proportional` no longer multiplies the model's length.
    UnscaledProportionalRope,
    /// `--enable-tower-connector-lora` turns LoRA on.
    TowerLoraImpliesLora,
    /// The warm-up has a full batch with a prompt in every slot, and an eager one leaves no segments behind.
    PromptInEverySlot,
}

impl Feature {
    /// Not every release was read, so a feature may be a little older than this says.
    const fn first_release(self) -> Release {
        let (minor, patch) = match self {
            Self::V1Engine | Self::JsonMediaLimits => (8, 0),
            Self::FreeMemoryCheck | Self::LargeCardDefaults | Self::GraphSizesFlag | Self::Fp8ExpertsOnAmpere => (9, 0),
            Self::HybridCache => (9, 1),
            Self::CacheBytesFlag | Self::DecodeContextParallel => (10, 2),
            Self::Fp8CacheOnV1 | Self::SkipsUnusedTowers | Self::FullDecodeGraphs => (11, 0),
            Self::MaxCaptureFlag => (11, 1),
            Self::CompileCopiesEmbeddings | Self::PrefersMistralFormat | Self::MarlinOnTuring => (12, 0),
            Self::LastingExpertWorkspace | Self::WideNemotronStates => (13, 0),
            Self::Float16States | Self::EngineReadyTimeout => (14, 0),
            Self::QuantizesByLayer => (15, 0),
            Self::OffloadSkipsQuantized | Self::TextOnlyFlag | Self::SortlessSampler | Self::SelectiveOffload => {
                (17, 0)
            }
            Self::ExpandableWithSleep => (18, 0),
            Self::SoundFp8CacheForGlmFlash | Self::OffloadWithHybridCache => (19, 0),
            Self::SoundFp8CacheOnHopper => (19, 1),
            Self::GraphEstimate
            | Self::SoundAutoLength
            | Self::CpuShare
            | Self::Fp8WeightsOnTuring
            | Self::PerTokenHeadCache => (20, 0),
            Self::ModelOptFp8OnAmpere => (21, 0),
            Self::Bfloat16States => (23, 0),
            Self::AsyncBatchInFlight | Self::PinningUnderWsl => (27, 0),
            Self::V2Runner => (28, 0),
            Self::HugeCardDefaults | Self::UnscaledYarn | Self::HostTables | Self::HybridPrefixCaching => (30, 0),
            Self::Fp8PerTensorName | Self::PreloadInBudget => (32, 0),
            Self::LargeBlocks => (33, 0),
            Self::ExtensibleCache | Self::PrefillCheckpoints | Self::OnlyV2Runner | Self::FullSamplerProfile => (34, 0),
            Self::VideoFillsContext | Self::PaddedFp8Marlin | Self::SplitCaptureLimits => (35, 0),
            Self::EmbeddingOffload
            | Self::UncountedCompile
            | Self::UnscaledProportionalRope
            | Self::TowerLoraImpliesLora
            | Self::PromptInEverySlot => (36, 0),
        };
        Release(0, minor, patch)
    }
}

impl Release {
    /// The oldest release whose source was read.
    pub const OLDEST: Self = Self(0, 6, 0);
    /// The newest release whose source was read. A test holds it to `newest.txt`, which the scripts and the tests read.
    pub const NEWEST: Self = Self(0, 36, 0);

    /// An unknown release counts as recent.
    pub fn or_newest(release: Option<Self>) -> Self {
        release.unwrap_or(Self::NEWEST)
    }

    pub fn has(self, feature: Feature) -> bool {
        self >= feature.first_release()
    }

    /// Reads `0.10.2`, `0.6.6.post1` or `0.35.0rc1+cu130`. Builds without tags call themselves 0.1 and are unknown.
    pub fn parse(version: &str) -> Option<Self> {
        let mut parts = version.split('.').map(|part| {
            let digits = part.find(|c: char| !c.is_ascii_digit()).unwrap_or(part.len());
            part[..digits].parse().ok()
        });
        let release = Self(parts.next()??, parts.next()??, parts.next().flatten().unwrap_or(0));
        (release >= Self(0, 2, 0)).then_some(release)
    }

    /// The regime to expect on a GPU until a log shows the real one.
    pub fn regime(self, flags: &Flags) -> Regime {
        let extensible_is_off = flags.has(flag::CACHE_BYTES)
            || flags.has("num-gpu-blocks-override")
            || flags.is_on("enable-elastic-ep")
            || flags.switch("enable-extensible-kv-cache") == Some(false);
        if self.has(Feature::ExtensibleCache) && !extensible_is_off {
            Regime::Extensible
        } else if self.has(Feature::GraphEstimate) {
            Regime::GraphsEstimated
        } else {
            Regime::GraphsOutside
        }
    }

    pub fn default_share(self, regime: Regime) -> f64 {
        match regime {
            Regime::Extensible => 1.0,
            _ if self.has(Feature::GraphEstimate) => 0.92,
            _ => 0.9,
        }
    }
}
