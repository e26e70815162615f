//! Adds up the tensors listed in safetensors headers.

use std::borrow::Cow;
use std::collections::HashMap;

use serde::Deserialize;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stored {
    /// Values that are converted to the serving dtype on load, whatever their width on disk.
    pub float_values: f64,
    pub other_bytes: f64,
    /// The part that only some configurations load, such as a vision tower.
    pub optional_share: f64,
    /// Whether only the index's total is known, which says nothing of widths or of what is loaded.
    pub is_by_index: bool,
}

impl Stored {
    pub fn by_index(bytes: f64) -> Self {
        Self { float_values: 0.0, other_bytes: bytes, optional_share: 0.5, is_by_index: true }
    }
}

#[derive(Deserialize)]
struct Tensor<'a> {
    #[serde(default, borrow)]
    dtype: Cow<'a, str>,
    #[serde(default)]
    data_offsets: [u64; 2],
}

#[derive(Default)]
pub struct Tally {
    stored: Stored,
    bytes: f64,
    optional_bytes: f64,
}

impl Tally {
    /// `layers` tells the model's own layers from a draft head stored after them.
    pub fn add_header(&mut self, header: &[u8], layers: Option<u64>) -> Result<(), serde_json::Error> {
        let tensors: HashMap<Cow<str>, Tensor> = serde_json::from_slice(header)?;
        for (name, tensor) in tensors.iter().filter(|(name, _)| is_loaded(name, layers)) {
            let bytes = tensor.data_offsets[1].saturating_sub(tensor.data_offsets[0]) as f64;
            match &*tensor.dtype {
                "F32" => self.stored.float_values += bytes / 4.0,
                "F16" | "BF16" => self.stored.float_values += bytes / 2.0,
                _ => self.stored.other_bytes += bytes,
            }
            self.bytes += bytes;
            if ["vis", "audio", "talker", "token2wav"].iter().any(|part| name.contains(part)) {
                self.optional_bytes += bytes;
            }
        }
        Ok(())
    }

    pub fn total(&self) -> Stored {
        Stored { optional_share: self.optional_bytes / self.bytes.max(1.0), ..self.stored }
    }
}

fn is_loaded(name: &str, layers: Option<u64>) -> bool {
    let layer = name.strip_prefix("model.layers.").and_then(|rest| rest.split('.').next()?.parse::<u64>().ok());
    let is_draft = name.contains("mtp.") || layer.zip(layers).is_some_and(|(layer, layers)| layer >= layers);
    // GPT-2 stores its causal masks beside the weights.
    !is_draft && !name.ends_with(".attn.bias")
}
