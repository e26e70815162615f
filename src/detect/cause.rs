//! The vocabulary of a diagnosis.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, IntoStaticStr, VariantNames};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, IntoStaticStr, VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    GpuBusy,
    Weights,
    Activations,
    KvCapacity,
    KvAllocation,
    GraphCapture,
    Warmup,
    RuntimeOom,
    UnknownOom,
    HostMemory,
    FlagRejected,
    Hang,
    Other,
    #[default]
    None,
}

impl Cause {
    /// The causes that a step can treat.
    pub const DEVICE_MEMORY: [Self; 9] = [
        Self::GpuBusy,
        Self::Weights,
        Self::Activations,
        Self::KvCapacity,
        Self::KvAllocation,
        Self::GraphCapture,
        Self::Warmup,
        Self::RuntimeOom,
        Self::UnknownOom,
    ];

    pub fn is_device_memory(self) -> bool {
        Self::DEVICE_MEMORY.contains(&self)
    }

    pub fn is_memory(self) -> bool {
        self.is_device_memory() || self == Self::HostMemory
    }

    pub fn meaning(self) -> &'static str {
        match self {
            Self::GpuBusy => "another process holds memory that vLLM asked for",
            Self::Weights => "the weights did not fit",
            Self::Activations => "the profiling run did not fit",
            Self::KvCapacity => "the KV cache is too small",
            Self::KvAllocation => "allocating the KV cache failed",
            Self::GraphCapture => "capturing CUDA graphs did not fit",
            Self::Warmup => "the warm-up did not fit",
            Self::RuntimeOom => "the GPU ran out of memory while serving",
            Self::UnknownOom => "the GPU ran out of memory, and nothing shows where",
            Self::HostMemory => "host memory ran out",
            Self::FlagRejected => "vLLM refused a memory setting",
            Self::Hang => "it stopped making progress",
            Self::Other => "not a memory failure",
            Self::None => "no failure in this log",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Phase {
    #[default]
    Starting,
    Arguments,
    Device,
    Weights,
    Profiling,
    KvSizing,
    KvAllocation,
    GraphCapture,
    Warmup,
    FinalSizing,
    EngineUp,
    Serving,
}

impl Phase {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Arguments => "reading its configuration",
            Self::Device => "opening the device",
            Self::Weights => "loading weights",
            Self::Profiling => "profiling",
            Self::KvSizing => "sizing the KV cache",
            Self::KvAllocation => "allocating the KV cache",
            Self::GraphCapture => "capturing graphs",
            Self::Warmup => "warming up",
            Self::FinalSizing => "extending the KV cache",
            Self::EngineUp => "starting the API server",
            Self::Serving => "serving",
        }
    }

    /// What running out of memory in this phase is called.
    pub fn oom_cause(self) -> Cause {
        match self {
            Self::Starting | Self::Arguments => Cause::UnknownOom,
            Self::Device => Cause::GpuBusy,
            Self::Weights => Cause::Weights,
            Self::Profiling => Cause::Activations,
            Self::KvSizing | Self::KvAllocation | Self::FinalSizing => Cause::KvAllocation,
            Self::GraphCapture => Cause::GraphCapture,
            Self::Warmup | Self::EngineUp => Cause::Warmup,
            Self::Serving => Cause::RuntimeOom,
        }
    }
}

/// The part of a forward pass in which memory ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Site {
    Model,
    Sampler,
    MediaEncoder,
}

/// Something that a log shows about a launch, besides its phase and figures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Sign {
    /// It has phase markers, which vLLM leaves out above the INFO level.
    LogsProgress,
    Cpu,
    CudaOom,
    V0Engine,
    FellBackToV0,
    Extensible,
    NotExtensible,
    GraphsEstimated,
    GraphsNotEstimated,
    AfterWarmup,
    TrialCapture,
    Multimodal,
    /// The largest media item, with which the encoder was profiled, is a video.
    ProfiledVideo,
    /// The Qwen2 or 2.5 family, with or without vision.
    Qwen2,
    /// A later Qwen with vision, whose processor takes `max_pixels` too.
    Qwen3Vision,
    GptOss,
    Unquantized,
    /// vLLM pins no host memory, as under WSL2.
    CannotPin,
    Wsl,
    NeedsPinning,
    /// The host killed the compiler of a kernel.
    BuildKilled,
    /// The cache has fewer blocks than the Mamba states of a captured batch need.
    TooFewStates,
    /// The server would have started, but with less than the user's target.
    MissedTarget,
    /// The only errors are lines that point at an earlier one.
    LostError,
    PromptLogprobs,
    /// The media encoder attends with plain SDPA, whose memory grows with the square of the pixels.
    QuadraticEncoder,
    WakingUp,
    OffloadSkipped,
    Unchunked,
    EmptyCache,
    FixedCache,
    /// In words that only a cache sized by the share has.
    CacheTooSmall,
    ProfilingRace,
    NcclOom,
    SharedMemory,
    SwapSpace,
    Killed,
    KilledByKernel,
    PortTaken,
    /// The disk, the network or a file failed, which no flag of ours can cause.
    Surroundings,
    /// Several ranks have begun to connect.
    SeveralRanks,
    LoadedCompileCache,
    LoadsDraft,
    /// vLLM has logged that the Hub is out of reach, and may have gone on.
    HubUnreachable,
    Segfault,
    /// The host has every file of the checkpoint. No log shows this or the next.
    CachedWhole,
    HubCacheUnwritable,
    FlashInferWorkspace,
    AboutToListen,
    Preempted,
    ShuttingDown,
}
