//! A checkpoint's weights and cache layout. What cannot be sized is an error that says why. Nothing here does I/O.

mod cache;
mod cache_type;
mod config;
mod doubts;
mod draft;
mod embeddings;
mod layers;
mod length;
mod matrices;
mod media;
mod mistral;
mod name;
mod quantization;
mod requirement;
mod tensors;
mod towers;
mod weights;
mod widths;

use serde_json::Value;

pub use cache::Paging;
pub use cache_type::{CacheType, state_bytes};
pub use draft::Speculation;
pub use embeddings::EMBEDDINGS;
pub use length::Length;
pub use media::{EncoderBudget, EncoderRun, MediaLimits, Modality, Vision};
pub use mistral::config_from_params;
pub use name::weights_by_name;
pub use quantization::bytes_on_load;
pub use requirement::Requirement;
pub use tensors::{Stored, Tensors};
pub use weights::{Load, Lora, Offload};
pub use widths::Widths;

use crate::amount::Amount;
use crate::text::GIB;
use crate::vllm::{Feature, Flags, Release, flag};
use cache::Cache;
use config::Config;
use draft::Draft;
use towers::Towers;
use weights::Weights;

/// The cache of a family that was not checked may be shared or windowed in ways that its keys do not show.
const UNCHECKED_CACHE: Amount = Amount::new(0.0, 1.0, 1.1);

/// What was read from a checkpoint's folder.
#[derive(Clone, Debug, Default)]
pub struct Files {
    pub config: Value,
    /// `preprocessor_config.json`, or null.
    pub processor: Value,
    pub stored: Option<Stored>,
    pub is_sentence_model: bool,
    /// The length in a sentence model's own config.
    pub sentence_length: Option<u64>,
    /// The checkpoint that [`Speculation::model`] names.
    pub draft: Option<Box<Files>>,
}

/// The parallel sizes, each 1 or more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Split {
    pub tensor: u64,
    pub pipeline: u64,
    /// Replicas, which divide only the experts between them.
    pub data: u64,
    pub decode_context: u64,
}

impl Split {
    /// The GPUs that share one copy of the weights.
    pub fn gpus(self) -> u64 {
        self.tensor * self.pipeline
    }
}

impl Default for Split {
    fn default() -> Self {
        Self { tensor: 1, pipeline: 1, data: 1, decode_context: 1 }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    /// The language model's `model_type`, without `_text`.
    pub family: String,
    pub length: Option<Length>,
    /// Zero where the config does not say.
    pub heads: u64,
    pub kv_heads: u64,
    /// Whether it is served to generate text, rather than embeddings or scores.
    pub generates_text: bool,
    /// Whether it surely has no sampler. Of a class that we do not know, neither this nor the above holds.
    pub pools: bool,
    /// Then it has no cache, and its prompts are not chunked.
    pub is_bidirectional: bool,
    pub is_multimodal: bool,
    pub has_audio: bool,
    pub is_quantized: bool,
    /// Whether the checkpoint turns on an fp8 cache, with its own scales.
    pub has_fp8_cache: bool,
    pub has_latent_attention: bool,
    /// Whether `vllm preload` holds the weights, so that no step may change them or their split.
    pub is_preloaded: bool,
    /// Whether its family was checked against vLLM. Otherwise its low figures are far below the likely ones.
    pub is_checked: bool,
    /// Whether vLLM is sure to run its own code for it, and not that of `transformers`.
    pub is_native: bool,
    pub requirement: Option<Requirement>,
    pub vision: Option<Vision>,
    pub widths: Option<Widths>,
    /// Tables that stay pinned in the host's RAM, over all GPUs.
    pub host_tables_gib: f64,
    /// A rough size of the weights over all GPUs, where only their layers are unknown. Nothing may be cut for it.
    pub guessed_weights_gib: Option<f64>,
    doubts: Vec<String>,
    release: Release,
    value_bytes: f64,
    weights: Result<Weights, String>,
    draft: Option<Weights>,
    embedding_values: Result<f64, &'static str>,
    towers: Towers,
    /// The same tables, where they are on the GPUs.
    gpu_tables_gib: f64,
    cache: Result<Cache, String>,
}

impl Model {
    pub fn new(files: &Files, flags: &Flags, release: Option<Release>) -> Self {
        let release = Release::or_newest(release);
        let mut config = Config::new(files.config.clone(), flags);
        if !release.has(Feature::WideNemotronStates) {
            config.text["mamba_ssm_cache_dtype"] = Value::Null;
        }
        let value_bytes = if matches!(flags.text("dtype"), Some("float32" | "float")) { 4.0 } else { 2.0 };
        let is_bidirectional = config.is_bidirectional();
        let pools = files.is_sentence_model && flags.text("runner") != Some("generate")
            || flags.asks_for_pooling()
            || is_bidirectional
            || config.has_pooling_class();
        let has_output_table = !config.has_tied_embeddings() && !pools;
        let has_audio = config.whole["audio_config"].is_object();
        let is_gguf = matches!(files.stored, Some(Stored::Gguf(_)));
        let is_quantized = quantization::stated(&config).is_some() || is_gguf;

        let layers = layers::read(&config);
        let draft = Draft::read(&config, files, flags, value_bytes);
        let weights = check_loading(files, flags, is_quantized)
            .and(draft.as_ref().map_err(Clone::clone))
            .and_then(|_| Weights::read(&config, files, layers.as_deref(), has_output_table, value_bytes));
        let draft = draft.ok().flatten();
        let cache = match &layers {
            _ if is_bidirectional => Ok(Cache::default()),
            Ok(layers) => check_states(layers, flags)
                .map(|()| Cache::new(layers, draft.as_ref().map_or(&[], |draft| &draft.layers), value_bytes)),
            Err(why) => Err(why.clone()),
        };
        let vision = Vision::read(&config, &files.processor);
        let tables_gib = match files.stored {
            Some(Stored::Tensors(tensors)) => tensors.ngram_tables.bytes(value_bytes) / GIB,
            _ => 0.0,
        };
        let are_tables_on_host = release.has(Feature::HostTables)
            && flags.json("engram-config").get("cpu_offload") != Some(&Value::Bool(false));
        Self {
            length: Length::read(&config, files.sentence_length, flags, release),
            heads: config.heads().unwrap_or(0.0) as u64,
            kv_heads: config.find(&["num_key_value_heads"]).or(config.heads().ok()).unwrap_or(0.0) as u64,
            generates_text: config.has_generative_class() && !pools,
            pools,
            is_bidirectional,
            is_multimodal: vision.is_some() || has_audio,
            has_audio,
            is_quantized,
            has_fp8_cache: quantization::has_fp8_cache(&config),
            has_latent_attention: config.find(&["kv_lora_rank"]).is_some() || config.text["compress_ratios"].is_array(),
            is_preloaded: flags.text("load-format") == Some("ipc_cache"),
            requirement: Requirement::of_checkpoint(&config, release),
            vision,
            widths: Widths::read(&config, layers.as_deref().unwrap_or_default(), value_bytes),
            host_tables_gib: if are_tables_on_host { tables_gib } else { 0.0 },
            guessed_weights_gib: weights::guess_gib(&config, value_bytes).filter(|_| layers.is_err()),
            doubts: doubts::of(&config, flags),
            release,
            value_bytes,
            weights,
            draft: draft.map(|draft| draft.weights),
            embedding_values: embeddings::movable_values(&config, files),
            towers: Towers::read(&config, vision, files.stored, value_bytes, flags, release),
            gpu_tables_gib: if are_tables_on_host { 0.0 } else { tables_gib },
            cache,
            is_checked: config.is_checked(),
            is_native: config.is_surely_native() && flags.text("model-impl") != Some("transformers"),
            family: config.family,
        }
    }

    /// What in its config we do not understand, as short reasons.
    pub fn doubts(&self) -> &[String] {
        &self.doubts
    }

    /// On the fullest GPU, before any offload.
    pub fn weights(&self, load: &Load) -> Result<Amount, &str> {
        let weights = self.weights.as_ref().map_err(String::as_str)?;
        let lora = load.lora.map_or(Amount::ZERO, |lora| weights.lora_gib(lora, load.split, self.value_bytes));
        let draft = self.draft.as_ref().filter(|_| load.has_draft).map_or(Amount::ZERO, |draft| {
            draft.gib(&Load { split: Split { pipeline: 1, ..load.split }, quantized_bytes: None, ..*load })
        });
        let tables = Amount::exact(self.gpu_tables_gib / load.split.gpus() as f64);
        // The first stage holds the towers and the last the draft.
        let extras = match (self.towers.gib(load), load.split.pipeline) {
            (towers, 1) => towers + draft,
            (towers, _) => towers.max(draft).or_nothing(),
        };
        Ok(weights.gib(load) + lora + extras + tables)
    }

    /// What quantizing on load takes at its peak on the fullest GPU, on top of [`Self::weights`].
    pub fn quantizing_gib(&self, load: &Load) -> Option<f64> {
        let is_by_layer = self.release.has(Feature::QuantizesByLayer);
        self.weights.as_ref().ok()?.quantizing_gib(load, self.value_bytes, is_by_layer)
    }

    /// Why vLLM could not quantize this model to fp8 on load, on an NVIDIA card that can do so for others.
    pub fn fp8_obstacle(&self, capability: (u32, u32), split: Split) -> Option<&'static str> {
        // Below this there are no fp8 units, and the Marlin kernel takes their place.
        let needs_marlin = capability < (8, 9);
        let has_experts = self.widths.is_some_and(|widths| widths.experts > 0.0);
        let fits_marlin = self.weights.as_ref().is_ok_and(|weights| weights.fits_marlin(split))
            && self.vision.is_none_or(|tower| weights::is_whole_tiles(tower.mlp / split.tensor as f64, tower.hidden));
        match () {
            () if self.value_bytes > 2.0 => Some("its kernels need a 16-bit `--dtype`"),
            () if needs_marlin && has_experts && !self.release.has(Feature::Fp8ExpertsOnAmpere) => {
                Some("this release cannot quantize experts on this card")
            }
            () if needs_marlin && !fits_marlin && !self.release.has(Feature::PaddedFp8Marlin) => {
                Some("this card's kernel does not take the model's shapes")
            }
            () => None,
        }
    }

    pub fn are_weights_from_files(&self) -> bool {
        self.weights.as_ref().is_ok_and(Weights::is_from_files)
    }

    /// `None` where the config does not tell the shapes. `is_experts_only` is for `--cpu-offload-params experts`.
    pub fn offload(&self, load: &Load, asked_gib: f64, is_experts_only: bool) -> Option<Offload> {
        let layers = self.weights.as_ref().ok()?.offload(load, asked_gib, is_experts_only)?;
        // Recent releases move a tower's layers too.
        let towers = if is_experts_only { 0.0 } else { self.towers.gib(load).likely };
        Some(Offload {
            most_gib: layers.most_gib + towers,
            moved_gib: layers.moved_gib.filter(|_| towers <= 0.0),
            ..layers
        })
    }

    /// What an offload of the input embeddings frees on the fullest GPU, or why we count on nothing.
    pub fn embeddings_gib(&self, load: &Load) -> Result<f64, &'static str> {
        match self.embedding_values? {
            _ if load.split.pipeline > 1 => Err("only the first stage of a pipeline has the embeddings"),
            _ if load.has_draft && self.draft.is_some() => Err("the draft may read the embeddings whole"),
            values => Ok(values * self.value_bytes / load.split.tensor as f64 / GIB),
        }
    }

    /// The cache that one request of `tokens` takes on the fullest GPU.
    pub fn request(&self, tokens: u64, paging: &Paging) -> Result<Amount, &str> {
        let request = self.cache.as_ref().map_err(String::as_str)?.request(tokens as f64, paging)?;
        Ok(if self.is_checked { request } else { request * UNCHECKED_CACHE })
    }

    /// The cache that each running sequence holds for its Mamba states; `None` for a model without any.
    pub fn state_gib(&self, paging: &Paging) -> Option<f64> {
        self.cache.as_ref().ok()?.state_gib(paging)
    }

    pub fn sizes_cache(&self) -> bool {
        self.cache.is_ok()
    }

    pub fn has_window(&self) -> bool {
        self.cache.as_ref().is_ok_and(Cache::has_window)
    }

    /// Whether some layers keep less of the context than others.
    pub fn mixes_spans(&self) -> bool {
        self.cache.as_ref().is_ok_and(Cache::mixes_spans)
    }

    pub fn has_states(&self) -> bool {
        self.cache.as_ref().is_ok_and(Cache::has_states)
    }
}

/// Some flags load something else than the checkpoint's tensors, or spread them in ways that we do not follow.
fn check_loading(files: &Files, flags: &Flags, is_quantized: bool) -> Result<(), String> {
    let is_gguf = flags.text("load-format") == Some("gguf")
        || flags.text(flag::QUANTIZATION) == Some("gguf")
        || flags.model().is_some_and(|model| model.to_lowercase().contains("gguf") && files.stored.is_none());
    let method = flags.text(flag::QUANTIZATION).filter(|method| !is_quantized && bytes_on_load(method).is_none());
    let offloaded = flags.values(flag::OFFLOADED_PARAMETERS);
    let is_offload_followed = offloaded.is_empty() || offloaded == ["experts"] || offloaded == [EMBEDDINGS];
    let unfollowed = [
        ("offload-group-size", flags.count("offload-group-size").is_some_and(|size| size > 0)),
        ("prefill-context-parallel-size", flags.size("prefill-context-parallel-size") > 1),
        ("mm-encoder-only", flags.is_on("mm-encoder-only")),
        ("load-format", flags.text("load-format") == Some("bitsandbytes") && !is_quantized),
        ("quantization", method.is_some()),
        ("quantization-config", flags.has("quantization-config")),
        ("cpu-offload-params", !is_offload_followed),
    ];
    match unfollowed.iter().find(|(_, is_set)| *is_set) {
        _ if is_gguf && !matches!(files.stored, Some(Stored::Gguf(_))) => {
            Err("its GGUF file is not on this machine".into())
        }
        Some((name, _)) => Err(format!("we do not follow what this `--{name}` does to the weights")),
        None => Ok(()),
    }
}

fn check_states(layers: &[layers::Layer], flags: &Flags) -> Result<(), String> {
    match cache_type::flag_of_unknown_state_type(flags).filter(|_| layers.iter().any(|layer| layer.state.is_some())) {
        Some(flag) => Err(format!("we do not know the layout of this `--{flag}`")),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests;
