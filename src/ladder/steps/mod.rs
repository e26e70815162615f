//! One file for each step. To add one, write its file and add it to the list below.

pub mod budget;
mod media_limits;
mod offload;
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
}

use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::step::Step;

/// Something that is done for each kind of step, such as reading its limits.
pub trait ForStep {
    type Output;

    fn call<S: Step + Serialize + DeserializeOwned + JsonSchema + 'static>(self) -> Self::Output;
}

macro_rules! steps {
    ($($name:ident::$kind:ident,)*) => {
        $(pub mod $name;)*

        pub const NAMES: &[&str] = &[$(stringify!($name)),*];

        pub fn for_step<F: ForStep>(name: &str, work: F) -> Option<F::Output> {
            match name {
                $(stringify!($name) => Some(work.call::<$name::$kind>()),)*
                _ => None,
            }
        }
    };
}

steps! {
    wait::Wait,
    defragment::Defragment,
    fewer_jobs::FewerJobs,
    pin_memory::PinMemory,
    fit_media_item::FitMediaItem,
    lower_share::LowerShare,
    cap_context::CapContext,
    raise_share::RaiseShare,
    fp8_cache::Fp8Cache,
    fewer_seqs::FewerSeqs,
    smaller_batches::SmallerBatches,
    fewer_graphs::FewerGraphs,
    limit_media::LimitMedia,
    no_video::NoVideo,
    fewer_pixels::FewerPixels,
    take_margin::TakeMargin,
    eager::Eager,
    offload_experts::OffloadExperts,
    cpu_offload::CpuOffload,
    int8_cache::Int8Cache,
    narrow_states::NarrowStates,
    smaller_draft::SmallerDraft,
    fewer_loras::FewerLoras,
    context_parallel::ContextParallel,
    tensor_parallel::TensorParallel,
    quantize::Quantize,
    text_only::TextOnly,
    other_model::OtherModel,
    custom::Custom,
}

/// The steps that came after version 1 of the ladder file and of records. A custom step may have one of these names,
/// and their place in a built-in ladder does not change a record's key.
pub const LATER_NAMES: &[&str] = &[
    "fewer_jobs",
    "pin_memory",
    "fit_media_item",
    "no_video",
    "fewer_pixels",
    "take_margin",
    "offload_experts",
    "int8_cache",
    "narrow_states",
    "smaller_draft",
    "fewer_loras",
    "context_parallel",
];

/// The variables whose values steps need to know.
pub fn variables() -> impl Iterator<Item = &'static str> {
    defragment::VARIABLES.into_iter().chain([defragment::ROCM_VARIABLE, fewer_jobs::VARIABLE, pin_memory::VARIABLE])
}
