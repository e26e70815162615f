//! The ledger's items by name.

use enum_map::Enum;
use strum::{EnumIter, IntoStaticStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enum, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Part {
    Card,
    #[strum(serialize = "other processes")]
    Others,
    /// With the communicators. They exist before vLLM measures, and so lie outside what it requests.
    #[strum(serialize = "CUDA context")]
    CudaContext,
    /// Before any offload.
    Weights,
    Offloaded,
    /// Memory outside torch, and buffers that stay, as of the profiling run.
    Buffers,
    /// What stays from after the profiling run: more kernels, and the workspace that an fp8 cache's backend brings.
    #[strum(serialize = "later buffers")]
    LateBuffers,
    /// What quantizing on load holds beside the finished weights.
    Quantizing,
    #[strum(serialize = "media encoder")]
    Encoder,
    #[strum(serialize = "forward pass")]
    Forward,
    /// What a first compilation takes. A relaunch that finds its compiled code does without it.
    #[strum(serialize = "compilation")]
    Compile,
    Sampler,
    Graphs,
    /// The peak of the warm-up's real steps, which unlike the profiling run use attention.
    #[strum(serialize = "warm-up")]
    Warmup,
    /// How far torch's reserved memory grows in the heaviest of those steps. Only the extensible cache measures it.
    #[strum(serialize = "torch's growth")]
    Growth,
    /// What a stated cache leaves over when all other items are at their likely figures. It may be negative.
    Unexplained,
    /// What requests take at their peak.
    #[strum(serialize = "requests")]
    Serving,
    /// The cache for one request of [`super::Knobs::max_len`] tokens.
    #[strum(serialize = "one request")]
    Request,
    /// The cache that full graphs need for the Mamba states of all sequences. It overlaps the request's.
    #[strum(serialize = "Mamba states")]
    States,
    /// The cache for all the requests of the user's target.
    Target,
}

impl Part {
    /// What vLLM takes out of its share besides the weights and the cache.
    pub const WORKING: [Self; 9] = [
        Self::Buffers,
        Self::LateBuffers,
        Self::Encoder,
        Self::Forward,
        Self::Compile,
        Self::Sampler,
        Self::Graphs,
        Self::Warmup,
        Self::Growth,
    ];

    /// Whether it is something that the cache must hold.
    pub fn is_in_cache(self) -> bool {
        matches!(self, Self::Request | Self::States | Self::Target)
    }

    pub fn name(self) -> &'static str {
        self.into()
    }
}
