//! The weights that one GPU holds.

use super::config::Config;
use super::layers::{self, Layer};
use super::matrices::{Builder, Matrix, Role};
use super::quantization::{self, Quantization};
use super::{Files, MediaLimits, Split, Stored};
use crate::amount::Amount;
use crate::text::GIB;

/// The range around a sum from the config. Real starts lie within it: see `docs/figures.md`.
const CHECKED: Amount = Amount::new(0.99, 1.0, 1.01);
const UNCHECKED: Amount = Amount::new(0.5, 1.0, 1.15);
/// Checkpoints do not always list what they left at 16 bits.
const QUANTIZED: Amount = Amount::new(1.0, 1.0, 1.04);
const FROM_FILES: Amount = Amount::new(0.99, 1.0, 1.01);
/// A family that we do not know may load only part of its files.
const UNCHECKED_FILES: Amount = Amount::new(0.7, 1.0, 1.03);

/// An index counts tensors that are never loaded, at widths that may not be kept.
const BY_INDEX: Amount = Amount::new(0.0, 1.0, 1.03);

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
#[expect(clippy::struct_field_names, reason = "the suffix is the unit")]
pub struct Offload {
    pub most_gib: f64,
    /// The largest parameter. Whole ones are moved, so the amount asked for can be passed by up to this.
    pub largest_parameter_gib: f64,
    /// What the amount asked for comes to in whole parameters, where the layers are alike.
    pub moved_gib: Option<f64>,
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
    pub is_by_index: bool,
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
            builder.add_rotary_table()?;
            Ok(builder.matrices)
        };
        let matrices: Result<_, String> = derive();
        let stored_bytes = match files.stored {
            Some(Stored::Tensors(tensors)) => {
                let output_table = if has_output_table { tensors.output_table.bytes(value_bytes) } else { 0.0 };
                Some(tensors.language.bytes(value_bytes) + output_table)
            }
            Some(Stored::Gguf(bytes)) => Some(bytes),
            Some(Stored::Index(bytes)) => matrices.is_err().then_some(bytes),
            None => None,
        };
        let stored_bytes = stored_bytes.filter(|bytes| *bytes > 0.0);
        Ok(Self {
            matrices: if stored_bytes.is_some() { matrices.unwrap_or_default() } else { matrices? },
            layers: layers.map_or(1, <[Layer]>::len) as f64,
            stored_bytes,
            is_by_index: matches!(files.stored, Some(Stored::Index(_))),
            is_checked: config.is_checked(),
            is_quantized: quantization::stated(config).is_some()
                || matches!(files.stored, Some(Stored::Tensors(tensors)) if tensors.language.is_packed()),
        })
    }

    pub fn is_from_files(&self) -> bool {
        self.stored_bytes.is_some() && !self.is_by_index
    }

    pub fn gib(&self, load: &Load) -> Amount {
        let load = &Load { quantized_bytes: load.quantized_bytes.filter(|_| !self.is_quantized), ..*load };
        let bytes = match self.stored_bytes {
            None => self.by_config(load),
            Some(stored) if self.matrices.is_empty() => self.by_files_alone(stored, load),
            Some(_) => self.by_files(load),
        };
        // The stage with the embeddings may have fewer layers than the fullest.
        let per_stage = self.layers / load.split.pipeline as f64;
        Amount { low: bytes.low * per_stage.floor() / per_stage.ceil(), ..bytes } / GIB
    }

    fn by_config(&self, load: &Load) -> Amount {
        let likely = self.sum(load, |matrix| matrix.bytes);
        let bytes = Amount::new(self.sum(load, |matrix| matrix.fewest_bytes), likely, likely);
        let bytes = bytes * if self.is_checked { CHECKED } else { UNCHECKED };
        if self.is_quantized { bytes * QUANTIZED } else { bytes }
    }

    /// The files give the total, and the config how it is divided. Not every release adds a rotary table.
    fn by_files(&self, load: &Load) -> Amount {
        let ratio = self.stored_ratio();
        let rotary = self.sum(load, |matrix| if matrix.role == Role::Rotary { matrix.bytes } else { 0.0 });
        let likely = (self.sum(load, |matrix| matrix.bytes) - rotary) * ratio;
        // What the files hold beyond the config's matrices may not be loaded.
        let least = self.sum(load, |matrix| matrix.stored_bytes) * ratio.min(1.0);
        Amount::new(least, likely, likely + rotary) * if self.is_checked { FROM_FILES } else { UNCHECKED_FILES }
    }

    fn by_files_alone(&self, stored: f64, load: &Load) -> Amount {
        let share = load.quantized_bytes.map_or(1.0, |bytes| bytes / 2.0) / load.split.gpus() as f64;
        // Replicas divide the experts between them, if there are any.
        let spread = Amount::new(1.0 / load.split.data as f64, 1.0, 1.0);
        spread * if self.is_by_index { BY_INDEX } else { UNCHECKED_FILES } * (stored * share)
    }

    /// The files' size over the one that the config implies.
    fn stored_ratio(&self) -> f64 {
        let implied =
            self.matrices.iter().map(|matrix| matrix.count * matrix.values(Split::default()) * matrix.stored_bytes);
        self.stored_bytes.map_or(1.0, |stored| stored / implied.sum::<f64>())
    }

    /// The bytes on the fullest pipeline stage.
    fn sum(&self, load: &Load, bytes_each: impl Fn(&Matrix) -> f64) -> f64 {
        let (mut sum, mut largest_table) = (0.0, 0.0_f64);
        for matrix in &self.matrices {
            let quantized = load.quantized_bytes.filter(|_| matches!(matrix.role, Role::Layer | Role::Expert));
            let bytes = matrix.values(load.split) * bytes_each(matrix).min(quantized.unwrap_or(f64::INFINITY));
            if matrix.role == Role::Embedding && load.split.pipeline > 1 {
                largest_table = largest_table.max(bytes);
            } else {
                sum += self.copies(matrix, load.split) * bytes;
            }
        }
        sum + largest_table
    }

    fn copies(&self, matrix: &Matrix, split: Split) -> f64 {
        match matrix.role {
            Role::Layer | Role::Expert | Role::Dequantized => {
                matrix.count * (self.layers / split.pipeline as f64).ceil() / self.layers
            }
            Role::Embedding | Role::Rotary => matrix.count,
        }
    }

    /// What quantizing on load holds at its peak, beyond the weights that it leaves. `None` without the shapes.
    pub fn quantizing_gib(&self, load: &Load, value_bytes: f64, is_by_layer: bool) -> Option<f64> {
        let Some(bytes) = load.quantized_bytes.filter(|_| !self.is_quantized) else { return Some(0.0) };
        let one_layer: f64 = self.in_layers().map(|matrix| matrix.values(load.split)).sum();
        let all: f64 = self.in_layers().map(|matrix| self.copies(matrix, load.split) * matrix.values(load.split)).sum();
        // A layer exists in both forms while it is converted.
        let peak = if is_by_layer { one_layer * value_bytes } else { all * (value_bytes - bytes) + one_layer * bytes };
        (!self.matrices.is_empty()).then_some(peak / GIB)
    }

    /// Whether every projection on one GPU is whole tiles of the Marlin kernel (`verify_marlin_supports_shape`).
    pub fn fits_marlin(&self, split: Split) -> bool {
        let mut shapes = self.in_layers().filter(|matrix| matrix.fused > 0.0).map(|matrix| matrix.shape(split));
        shapes.all(|(inputs, outputs)| is_whole_tiles(inputs, outputs))
    }

    fn in_layers(&self) -> impl Iterator<Item = &Matrix> {
        self.matrices.iter().filter(|matrix| matches!(matrix.role, Role::Layer | Role::Expert))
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
    pub fn offload(&self, load: &Load, asked_gib: f64, is_experts_only: bool) -> Option<Offload> {
        let moves = |matrix: &&Matrix| matrix.role == Role::Expert || matrix.role == Role::Layer && !is_experts_only;
        let movable: Vec<_> = self.matrices.iter().filter(moves).collect();
        let (mut most, mut pinned, mut step) = (0.0, 0.0, 0.0_f64);
        for matrix in &movable {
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
            largest_parameter_gib: step / GIB,
            moved_gib: self.in_whole_parameters(&movable, load, asked_gib),
            pinned_per_gib: Amount::new(1.0, ratio, highest.max(ratio)),
        };
        (!self.matrices.is_empty()).then_some(offload)
    }

    /// vLLM moves parameters layer by layer until it has enough. We follow that only where all layers are alike, and
    /// take a layer's parameters in the order of their use, which not every implementation keeps.
    fn in_whole_parameters(&self, matrices: &[&Matrix], load: &Load, asked_gib: f64) -> Option<f64> {
        let sizes = || matrices.iter().map(|matrix| matrix.values(load.split) * matrix.bytes / GIB);
        let layer: f64 = sizes().sum();
        let are_alike = matrices.iter().all(|matrix| matrix.count >= self.layers && matrix.count < 2.0 * self.layers);
        if !self.is_checked || !are_alike || layer <= 0.0 {
            return None;
        }
        let whole_layers = (asked_gib / layer).floor() * layer;
        Some(sizes().fold(whole_layers, |moved, size| if moved < asked_gib { moved + size } else { moved }))
    }
}

/// Marlin's tiles are 128 by 64, either way round.
pub fn is_whole_tiles(inputs: f64, outputs: f64) -> bool {
    let divides =
        |rows: u64, columns: u64| (inputs as u64).is_multiple_of(rows) && (outputs as u64).is_multiple_of(columns);
    divides(128, 64) || divides(64, 128)
}

/// The GiB of a plain transformer with this config's dimensions, for a model whose own layers we cannot read.
pub fn guess_gib(config: &Config, value_bytes: f64) -> Option<f64> {
    let (hidden, layers) = (config.hidden().ok()?, config.layers().ok()? as f64);
    let experts = layers::experts(config).map(|experts| experts.count * experts.width);
    let mlp = experts.or(layers::dense_width(config).ok())?;
    // Attention with a quarter as many key and value heads, and a gated MLP.
    let layer = hidden * (2.5 * hidden + 3.0 * mlp);
    let bytes = Quantization::read(config).ok().flatten().map_or(value_bytes, |method| method.fewest_bytes());
    let embeddings = 2.0 * config.vocabulary().unwrap_or(0.0) * hidden * value_bytes;
    Some((layers * layer * bytes + embeddings) / GIB)
}
