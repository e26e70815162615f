//! Adds up the tensors listed in safetensors headers.

use std::borrow::Cow;
use std::collections::HashMap;

use serde::Deserialize;
use serde_json::Value;

use super::config::Config;
use crate::vllm::Flags;

/// What the weight files on disk say.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stored {
    Tensors(Tensors),
    /// The bytes that an index states, which says nothing of widths or of what is loaded.
    Index(f64),
    /// The bytes of a GGUF file, whose tensors stay as they are stored.
    Gguf(f64),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Size {
    /// Values that are converted to the serving dtype on load, whatever their width on disk.
    float_values: f64,
    other_bytes: f64,
}

impl Size {
    pub(super) fn bytes(self, value_bytes: f64) -> f64 {
        self.float_values * value_bytes + self.other_bytes
    }

    /// Whether most of it is quantized already.
    pub(super) fn is_packed(self) -> bool {
        self.other_bytes > self.float_values
    }
}

/// The tensors by what decides whether, and where, they are loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tensors {
    pub(super) language: Size,
    pub(super) output_table: Size,
    pub(super) vision: Size,
    pub(super) audio: Size,
    pub(super) draft: Size,
    pub(super) ngram_tables: Size,
    layers: Option<usize>,
}

#[derive(Deserialize)]
struct Tensor<'a> {
    #[serde(default, borrow)]
    dtype: Cow<'a, str>,
    #[serde(default)]
    data_offsets: [u64; 2],
}

impl Tensors {
    /// The config tells the model's own layers from a draft head stored after them.
    pub fn new(config: &Value) -> Self {
        Self { layers: Config::new(config.clone(), &Flags::default()).layers().ok(), ..Self::default() }
    }

    pub fn add_header(&mut self, header: &[u8]) -> Result<(), serde_json::Error> {
        // `__metadata__` may be null.
        let tensors: HashMap<Cow<str>, Option<Tensor>> = serde_json::from_slice(header)?;
        for (name, tensor) in &tensors {
            let Some(tensor) = tensor else { continue };
            let bytes = tensor.data_offsets[1].saturating_sub(tensor.data_offsets[0]) as f64;
            let Some(size) = self.sum_for(name) else { continue };
            match &*tensor.dtype {
                "F32" => size.float_values += bytes / 4.0,
                "F16" | "BF16" => size.float_values += bytes / 2.0,
                _ => size.other_bytes += bytes,
            }
        }
        Ok(())
    }

    /// The sum that a tensor of this name adds to; `None` for one that is never loaded.
    fn sum_for(&mut self, name: &str) -> Option<&mut Size> {
        let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
        let layer = name.split_once("layers.").and_then(|(_, rest)| rest.split('.').next()?.parse::<usize>().ok());
        Some(match () {
            // GPT-2 stores its causal masks, and Qwen's omni models a voice that vLLM does not load.
            () if name.ends_with(".attn.bias") || has(&["talker", "token2wav", "code2wav"]) => return None,
            () if has(&["vision", "visual"]) => &mut self.vision,
            () if has(&["audio", "whisper"]) => &mut self.audio,
            () if has(&["ngram_embedding.", "engram.embed"]) => &mut self.ngram_tables,
            () if has(&["mtp."]) || layer.zip(self.layers).is_some_and(|(layer, own)| layer >= own) => &mut self.draft,
            () if has(&["lm_head."]) => &mut self.output_table,
            () => &mut self.language,
        })
    }
}
