//! Memory arithmetic from a checkpoint's description. What cannot be sized is `None`. Nothing here does I/O.

mod architecture;
mod cache;
#[allow(dead_code)]
pub mod tensors;
mod weights;

use serde_json::Value;

pub use architecture::Architecture;
pub use cache::CacheShape;
pub use weights::Weights;

use crate::vllm::{Flags, flag};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Checkpoint {
    pub architecture: Architecture,
    pub weights: Option<Weights>,
    pub cache: Option<CacheShape>,
    /// Whether it is served to generate text, rather than embeddings or scores.
    pub generates_text: bool,
}

impl Checkpoint {
    /// Takes the weights from the model, which reads the files.
    pub fn of(files: crate::model::Files, model: &crate::model::Model, flags: &Flags) -> Self {
        let mut checkpoint = Self::new(files.config, None, files.is_sentence_model, flags);
        let is_from_files = model.are_weights_from_files();
        let is_as_stored = model.is_quantized || !flags.has(flag::QUANTIZATION);
        let gib = model.weights(&crate::model::Load::default()).ok();
        let gib = gib.filter(|_| checkpoint.weights.is_some() || is_from_files && is_as_stored);
        checkpoint.weights = gib.map(|gib| Weights { gib: gib.likely, least_gib: gib.low, is_from_files });
        checkpoint
    }

    /// `stored` is what the weight files say, where they are on disk.
    pub fn new(mut config: Value, stored: Option<tensors::Stored>, is_sentence_model: bool, flags: &Flags) -> Self {
        crate::json::merge(&mut config, Value::Object(flags.json("hf-overrides")));
        let architecture = Architecture::read(&config, flags);
        // These load something else than the checkpoint's tensors, or spread them in ways that we do not follow.
        let loads_otherwise = flags.has(flag::QUANTIZATION) && !architecture.is_quantized
            || flags
                .text("load-format")
                .is_some_and(|format| ["bitsandbytes", "gguf", "sharded_state"].contains(&format))
            || flags.count("offload-group-size").is_some_and(|size| size > 0)
            || flags.size(flag::DATA_PARALLEL) * flags.size("prefill-context-parallel-size") > 1
                && architecture.experts > 0
            || flags.is_on("mm-encoder-only");
        Self {
            weights: Weights::of(&architecture, stored).filter(|_| !loads_otherwise),
            cache: CacheShape::of(&architecture, flags),
            generates_text: architecture.is_generative && !is_sentence_model && !flags.asks_for_pooling(),
            architecture,
        }
    }
}

#[cfg(test)]
mod tests;
