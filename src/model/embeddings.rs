//! Whether the input embeddings can stay in the host's RAM (`model_loader/utils.py`, `maybe_offload_embeddings`).

use super::config::Config;
use super::{Files, Stored};

/// What nearly every model calls its table, and so the name that `--cpu-offload-params` gets.
pub const EMBEDDINGS: &str = "embed_tokens";

/// The starts of the families whose table has another name in vLLM.
const OTHERWISE_NAMED: [&str; 9] =
    ["bailing", "bloom", "chatglm", "falcon", "gpt2", "gpt_bigcode", "gpt_oss", "gptj", "internlm2"];

/// The values in the table, or why it must stay on the card.
pub fn movable_values(config: &Config, files: &Files) -> Result<f64, &'static str> {
    // `transformers` ties them by default, except in the families that say otherwise.
    let is_untied =
        config.stated_tie().map_or(config.is_checked() && !config.has_tied_embeddings(), |is_tied| !is_tied);
    if !is_untied {
        Err("its embeddings are also its output layer, which every token reads whole")
    } else if config.is_bidirectional() || OTHERWISE_NAMED.iter().any(|family| config.family.starts_with(family)) {
        Err("vLLM has another name for this model's embeddings")
    } else if matches!(files.stored, Some(Stored::Gguf(_))) {
        Err("a GGUF file's embeddings are quantized")
    } else {
        let sizes = config.vocabulary().ok().zip(config.hidden().ok());
        sizes.map(|(rows, width)| rows * width).ok_or("the config does not tell the size of the embeddings")
    }
}
