//! The draft of speculative decoding: a head stored with the model, or a checkpoint of its own.

use serde_json::{Map, Value};

use super::Files;
use super::config::Config;
use super::layers::{self, Layer};
use super::matrices::{Builder, Role};
use super::quantization::Quantization;
use super::tensors::Stored;
use super::weights::Weights;
use crate::vllm::{Flags, flag};

/// What the flags ask of speculative decoding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Speculation {
    pub tokens: u64,
    /// The draft's own checkpoint.
    pub model: Option<String>,
    method: String,
}

impl Speculation {
    pub fn read(flags: &Flags) -> Option<Self> {
        let config: Map<String, Value> = flags.json(flag::SPECULATION);
        let text = |key, flag| config.get(key).and_then(Value::as_str).or(flags.text(flag));
        let (method, model) =
            (text("method", "spec-method"), text("model", "spec-model").or(flags.text("speculative-model")));
        let tokens = config.get("num_speculative_tokens").and_then(Value::as_u64).or(flags.count("spec-tokens"));
        Some(Self {
            tokens: tokens.unwrap_or(1).clamp(1, 1024),
            method: method.or(model)?.to_owned(),
            model: model
                .filter(|model| (Some(*model) != flags.model() || method == Some("draft_model")) && !is_lookup(model))
                .map(str::to_owned),
        })
    }
}

/// These methods guess from the text so far, and load nothing.
fn is_lookup(method: &str) -> bool {
    ["ngram", "[ngram]", "ngram_gpu", "suffix"].contains(&method)
}

pub(super) struct Draft {
    pub layers: Vec<Layer>,
    pub weights: Weights,
}

impl Draft {
    /// `None` if the flags ask for no draft that takes memory.
    pub fn read(target: &Config, files: &Files, flags: &Flags, value_bytes: f64) -> Result<Option<Self>, String> {
        let Some(speculation) = Speculation::read(flags).filter(|asked| !is_lookup(&asked.method)) else {
            return Ok(None);
        };
        let draft = match (&speculation.model, &files.draft) {
            (None, _) => Self::stored_head(target, files, value_bytes),
            (Some(_), Some(files)) => Self::checkpoint(&speculation, files, value_bytes),
            (Some(_), None) => Err("its config.json is not on this machine".into()),
        };
        draft.map(Some).map_err(|why| format!("the draft model cannot be sized: {why}"))
    }

    /// It shares the model's embeddings.
    fn stored_head(config: &Config, files: &Files, value_bytes: f64) -> Result<Self, String> {
        let layers = layers::read_draft(config)?;
        let quantization = Quantization::read(config)?;
        let is_quantized = quantization.is_some();
        let mut builder = Builder::new(config, quantization.as_ref().filter(|q| q.covers_draft), value_bytes)?;
        builder.add_layers(&layers, config.layers()?);
        builder.add_draft_input();
        let stored_bytes = match files.stored {
            Some(Stored::Tensors(tensors)) => Some(tensors.draft.bytes(value_bytes)),
            _ => None,
        };
        let weights =
            Weights { matrices: builder.matrices, layers: 1.0, stored_bytes, is_quantized, ..Weights::default() };
        Ok(Self { layers, weights })
    }

    /// A whole model has its own embeddings. A head such as EAGLE's shares the target's.
    fn checkpoint(speculation: &Speculation, files: &Files, value_bytes: f64) -> Result<Self, String> {
        let mut whole = files.config.clone();
        if whole["transformer_layer_config"].is_object() {
            whole = whole["transformer_layer_config"].take();
        }
        let config = Config::new(whole, &Flags::default());
        let layers = layers::read(&config)?;
        let is_head =
            layers.len() <= 2 || ["eagle", "dflash", "dspark", "mtp"].iter().any(|m| speculation.method.contains(m));
        let mut weights = Weights::read(&config, files, Ok(&layers), !config.has_tied_embeddings(), value_bytes)?;
        if is_head {
            weights.is_checked = false;
            if weights.stored_bytes.is_some() {
                weights.matrices.clear();
            }
            weights.matrices.retain(|matrix| matrix.role != Role::Embedding);
        }
        Ok(Self { layers, weights })
    }
}
