//! One file for each step. To add one, write its file and add it to the list below. The cures of known failures are
//! steps too, and come from their table.

pub mod budget;
mod media_limits;
pub mod offload;
pub mod spread;
pub mod target;
#[cfg(test)]
mod tests;

/// What every step's file needs.
mod prelude {
    pub use schemars::JsonSchema;
    pub use serde::{Deserialize, Serialize};

    pub use crate::detect::Cause::{
        Activations, GpuBusy, GraphCapture, KvAllocation, KvCapacity, RuntimeOom, UnknownOom, Warmup, Weights,
    };
    pub use crate::ladder::Loss;
    pub use crate::ladder::step::{About, Comparison, Cure, Effect, Move, Moves, Room, Scope, Step, halvings, unless};
    pub use crate::memory::{Knobs, Part};
    pub use crate::vllm::{Feature, flag};

    /// The failures of a start that fewer bytes of weights on each card can cure.
    pub const CURED_BY_SMALLER_WEIGHTS: &[crate::detect::Cause] =
        &[Weights, Activations, KvCapacity, GraphCapture, Warmup, UnknownOom];
}

use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::failures::{self, KnownCure};
use super::step::Step;

/// Something that is done for each kind of step, such as reading its limits.
pub trait ForStep {
    type Output;

    fn call<S: Step + Serialize + DeserializeOwned + JsonSchema + 'static>(self) -> Self::Output;

    fn call_for_cure(self, cure: KnownCure) -> Self::Output;
}

macro_rules! steps {
    ($($name:ident::$kind:ident,)*) => {
        $(pub mod $name;)*

        const IN_FILES: &[&str] = &[$(stringify!($name)),*];

        pub fn for_step<F: ForStep>(name: &str, work: F) -> Option<F::Output> {
            match name {
                $(stringify!($name) => Some(work.call::<$name::$kind>()),)*
                _ => KnownCure::named(name).map(|cure| work.call_for_cure(cure)),
            }
        }
    };
}

// In their usual order, which is where `--ladder-allow` puts them.
steps! {
    wait::Wait,
    defragment::Defragment,
    fit_media_item::FitMediaItem,
    allotted_gpus::AllottedGpus,
    lower_share::LowerShare,
    cap_context::CapContext,
    raise_share::RaiseShare,
    context_parallel::ContextParallel,
    fp8_cache::Fp8Cache,
    int8_cache::Int8Cache,
    narrow_states::NarrowStates,
    smaller_batches::SmallerBatches,
    fewer_seqs::FewerSeqs,
    fewer_loras::FewerLoras,
    decode_graphs_only::DecodeGraphsOnly,
    fewer_graphs::FewerGraphs,
    limit_media::LimitMedia,
    no_video::NoVideo,
    fewer_pixels::FewerPixels,
    take_margin::TakeMargin,
    smaller_draft::SmallerDraft,
    offload_embeddings::OffloadEmbeddings,
    eager::Eager,
    tensor_parallel::TensorParallel,
    pipeline_parallel::PipelineParallel,
    quantize::Quantize,
    text_only::TextOnly,
    offload_experts::OffloadExperts,
    cpu_offload::CpuOffload,
    other_model::OtherModel,
    custom::Custom,
}

/// Every step in its usual order, in which the cures come first.
pub const NAMES: &[&str] = &{
    let mut names = [""; failures::CURES.len() + IN_FILES.len()];
    let (cures, others) = names.split_at_mut(failures::CURES.len());
    cures.copy_from_slice(&failures::CURES);
    others.copy_from_slice(IN_FILES);
    names
};

/// The variables whose values steps need to know.
pub fn variables() -> impl Iterator<Item = &'static str> {
    defragment::VARIABLES.into_iter().chain([defragment::ROCM_VARIABLE]).chain(failures::variables())
}
