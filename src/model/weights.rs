//! The weights that one GPU holds.

use super::config::Config;
use super::layers::Layer;
use super::matrices::{Builder, Matrix, Role};
use super::quantization::{self, Quantization};
use super::{Files, MediaLimits, Split, Stored};
use crate::amount::Amount;
use crate::text::GIB;

/// The range around a sum from the config. Real starts lie within it: see `docs/assumptions.md`.
const CHECKED: Amount = Amount::new(0.98, 1.0, 1.02);
const UNCHECKED: Amount = Amount::new(0.5, 1.0, 1.15);
/// Checkpoints do not always list what they left at 16 bits.
const QUANTIZED: Amount = Amount::new(1.0, 1.0, 1.04);
const FROM_FILES: Amount = Amount::new(0.98, 1.0, 1.01);
/// A family that we do not know may load only part of its files.
const UNCHECKED_FILES: Amount = Amount::new(0.7, 1.0, 1.03);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lora {
    pub slots: u64,
    pub rank: u64,
    pub is_fully_sharded: bool,
}

/// The settings that decide what is loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    pub split: Split,
    /// The bytes for each weight of the layers, where 16-bit ones are quantized on load.
    pub quantized_bytes: Option<f64>,
    pub lora: Option<Lora>,
    pub has_draft: bool,
    /// A tower is not loaded if these allow none of its modalities.
    pub media: MediaLimits,
}

/// What `--cpu-offload-gb` can move, for one GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Offload {
    pub most_gib: f64,
    /// The largest parameter. Whole ones are moved, so the amount asked for can be passed by up to this.
    pub step_gib: f64,
    /// The host's RAM for each GiB moved. It is never below 1.
    pub pinned_per_gib: Amount,
}

/// One checkpoint's language model or draft.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Weights {
    /// Empty where only the files tell the size.
    pub matrices: Vec<Matrix>,
    pub layers: f64,
    pub stored_bytes: Option<f64>,
    pub is_checked: bool,
    pub is_quantized: bool,
}

impl Weights {
    /// Either the config or the files are enough.
    pub fn read(
        config: &Config,
        files: &Files,
        layers: Result<&[Layer], &String>,
        has_output_table: bool,
        value_bytes: f64,
    ) -> Result<Self, String> {
        let derive = || {
            let quantization = Quantization::read(config)?;
            let mut builder = Builder::new(config, quantization.as_ref(), value_bytes)?;
            builder.add_layers(layers?, 0);
            builder.add_embeddings(has_output_table)?;
            Ok(builder.matrices)
        };
        let matrices: Result<_, String> = derive();
        let stored_bytes = match files.stored {
            Some(Stored::Tensors(tensors)) => {
                let output_table = if has_output_table { tensors.output_table.bytes(value_bytes) } else { 0.0 };
                Some(tensors.language.bytes(value_bytes) + output_table)
            }
            Some(Stored::Gguf(bytes)) => Some(bytes),
            Some(Stored::Index(_)) | None => None,
        };
        let stored_bytes = stored_bytes.filter(|bytes| *bytes > 0.0);
        Ok(Self {
            matrices: if stored_bytes.is_some() { matrices.unwrap_or_default() } else { matrices? },
            layers: layers.map_or(1, <[Layer]>::len) as f64,
            stored_bytes,
            is_checked: config.is_checked(),
            is_quantized: quantization::stated(config).is_some(),
        })
    }

    pub fn gib(&self, load: &Load) -> Amount {
        let derived = self.derived(load);
        let Some(stored) = self.stored_bytes else {
            let range = if self.is_checked { CHECKED } else { UNCHECKED };
            return derived * range * if self.is_quantized { QUANTIZED } else { Amount::exact(1.0) } / GIB;
        };
        let ranks = (load.split.tensor * load.split.pipeline) as f64;
        if self.matrices.is_empty() {
            let share = load.quantized_bytes.map_or(1.0, |bytes| bytes / 2.0) / ranks;
            let spread = Amount::new(1.0 / load.split.data as f64, 1.0, 1.0);
            return UNCHECKED_FILES * spread * (stored * share / GIB);
        }
        // The files give the total, and the config how it is divided.
        let ratio = self.stored_ratio();
        let rotary = self.sum(load, |matrix| if matrix.role == Role::Rotary { matrix.bytes } else { 0.0 });
        let likely = (derived.likely - rotary) * ratio + rotary;
        let least = self.sum(load, |matrix| if matrix.role == Role::Rotary { 0.0 } else { matrix.stored_bytes });
        let least = (likely - rotary).min(least * ratio).min(derived.likely);
        Amount::new(least, likely, likely) * if self.is_checked { FROM_FILES } else { UNCHECKED_FILES } / GIB
    }

    /// The files' size over the one that the config implies.
    fn stored_ratio(&self) -> f64 {
        let in_files = self.matrices.iter().filter(|matrix| matrix.role != Role::Rotary);
        let implied = in_files.map(|matrix| matrix.count * matrix.values(Split::default()) * matrix.stored_bytes);
        self.stored_bytes.map_or(1.0, |stored| stored / implied.sum::<f64>())
    }

    fn derived(&self, load: &Load) -> Amount {
        let likely = self.sum(load, |matrix| matrix.bytes);
        Amount::new(self.sum(load, |matrix| matrix.fewest_bytes), likely, likely)
    }

    /// The bytes on the fullest pipeline stage.
    fn sum(&self, load: &Load, bytes_each: impl Fn(&Matrix) -> f64) -> f64 {
        let bytes = |matrix: &Matrix| match (matrix.role, load.quantized_bytes) {
            (Role::Layer | Role::Expert, Some(quantized)) => {
                self.copies(matrix, load.split) * matrix.values(load.split) * bytes_each(matrix).min(quantized)
            }
            _ => self.copies(matrix, load.split) * matrix.values(load.split) * bytes_each(matrix),
        };
        self.matrices.iter().map(bytes).sum()
    }

    fn copies(&self, matrix: &Matrix, split: Split) -> f64 {
        match matrix.role {
            Role::Layer | Role::Expert => matrix.count * (self.layers / split.pipeline as f64).ceil() / self.layers,
            Role::Embedding if split.pipeline > 1 => 1.0,
            Role::Embedding | Role::Rotary => matrix.count,
        }
    }

    /// Every slot is allocated at load, used or not (`lora/layers`, `create_lora_weights`).
    pub fn lora_gib(&self, lora: Lora, split: Split, value_bytes: f64) -> Amount {
        let bytes = |role| -> f64 {
            let values =
                self.matrices.iter().filter(|matrix| matrix.role == role && matrix.fused > 0.0).map(|matrix| {
                    let (inputs, outputs) = matrix.shape(split);
                    let whole = matrix.fused * matrix.inputs + matrix.outputs;
                    let sides = if lora.is_fully_sharded {
                        whole / split.tensor as f64
                    } else {
                        matrix.fused * inputs + outputs
                    };
                    self.copies(matrix, split) * matrix.stacked * sides
                });
            values.sum::<f64>() * lora.slots as f64 * lora.rank as f64 * value_bytes
        };
        // Older releases adapt no experts, and only some models adapt their embeddings.
        let (layers, experts) = (bytes(Role::Layer), bytes(Role::Expert));
        Amount::new(0.9 * layers, layers + experts, layers + experts + bytes(Role::Embedding)) / GIB
    }

    /// vLLM pins one parameter at a time, and torch rounds each up to a power of two. Embeddings are not moved.
    pub fn offload(&self, load: &Load, is_experts_only: bool) -> Option<Offload> {
        let moves = |matrix: &&Matrix| matrix.role == Role::Expert || matrix.role == Role::Layer && !is_experts_only;
        let (mut most, mut pinned, mut step) = (0.0, 0.0, 0.0_f64);
        for matrix in self.matrices.iter().filter(moves) {
            let (copies, bytes) = (self.copies(matrix, load.split), matrix.values(load.split) * matrix.bytes);
            // A quantized matrix's scales are a small parameter of their own.
            let packed = matrix.values(load.split) * matrix.bytes.log2().floor().exp2();
            most += copies * bytes;
            pinned += copies * (packed.log2().ceil().exp2() + bytes - packed);
            step = step.max(bytes);
        }
        let ratio = if most > 0.0 { pinned / most } else { 1.0 };
        let highest = if self.is_checked { (1.05 * ratio).min(2.0) } else { 2.0 };
        let offload = Offload {
            most_gib: most * self.stored_ratio() / GIB,
            step_gib: step / GIB,
            pinned_per_gib: Amount::new(1.0, ratio, highest.max(ratio)),
        };
        (!self.matrices.is_empty()).then_some(offload)
    }
}
