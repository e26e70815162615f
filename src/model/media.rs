//! A model's vision and audio towers, and the work that vLLM profiles them with (`multimodal/encoder_budget.py`).

use serde_json::Value;

use super::config::{Config, number};

/// Qwen2 and 2.5 VL profile a video of at most 14 frames, in pairs.
const MOST_FRAME_PAIRS: f64 = 7.0;
/// Gemma 4 profiles 32 frames of 70 tokens, each with 8 more for its time.
const GEMMA4_VIDEO_TOKENS: f64 = 32.0 * 78.0;

/// The most items of each modality in a prompt, where the flags limit them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MediaLimits {
    pub image: Option<u64>,
    pub video: Option<u64>,
    pub audio: Option<u64>,
    /// The cap on the pixels of one image or frame.
    pub max_pixels: Option<u64>,
    /// Whether other options may shrink the profiled item, in ways that we do not follow.
    pub has_size_options: bool,
}

impl MediaLimits {
    pub const NONE_ALLOWED: Self =
        Self { image: Some(0), video: Some(0), audio: Some(0), max_pixels: None, has_size_options: false };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Modality {
    Image,
    Video,
}

/// How the largest item is sized.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Items {
    /// Every image has this many tokens. A video's are apart.
    Fixed { image: f64, video: Option<f64> },
    /// By `max_pixels`, as in Qwen's models. Without a cap of its own, a video grows with the context.
    Pixels { image: f64, video: Option<f64>, per_token: f64 },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Vision {
    pub hidden: f64,
    pub mlp: f64,
    pub is_gated: bool,
    pub patches_per_token: f64,
    /// Whether the largest item is known, and not taken from the family's usual one.
    pub is_sure: bool,
    /// Whether we do not know the family, and the config does not state an image's size either.
    pub is_guessed: bool,
    pub(super) parameters: f64,
    items: Items,
}

/// What the profiling run gives the encoder.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EncoderRun {
    pub modality: Modality,
    pub item_tokens: f64,
    pub items: f64,
}

/// The scheduler's settings that bound the encoder's work.
#[derive(Clone, Copy, Debug)]
pub struct EncoderBudget {
    pub limits: MediaLimits,
    pub context: u64,
    pub batch: u64,
    pub seqs: u64,
}

impl Vision {
    /// Qwen2.5-VL's tower, to stand for one that we know nothing of. Its video is the kind that follows the context.
    pub const TYPICAL: Self = Self {
        hidden: 1280.0,
        mlp: 3420.0,
        is_gated: true,
        patches_per_token: 4.0,
        is_sure: false,
        is_guessed: false,
        parameters: 6.8e8,
        items: Items::Pixels { image: 12_845_056.0, video: None, per_token: 784.0 },
    };

    /// A typical tower, with the largest item that a log states. An image is taken to be a quarter of such a video.
    pub fn logged(modality: Modality, tokens: f64) -> Self {
        let items = match modality {
            Modality::Image => Items::Fixed { image: tokens, video: None },
            Modality::Video => Items::Fixed { image: (tokens / 4.0).ceil(), video: Some(tokens) },
        };
        Self { items, is_guessed: true, ..Self::TYPICAL }
    }

    /// `processor` is the model's `preprocessor_config.json`, or null.
    pub(super) fn read(config: &Config, processor: &Value) -> Option<Self> {
        let parts = [&config.whole["vision_config"], &config.whole["visual"]];
        let is_implied = config.whole["model_type"] == "llama4";
        let part = parts.into_iter().find(|part| part.is_object()).or(is_implied.then_some(&Value::Null))?;
        // Where the config is silent, the tower is taken for SigLIP, which most follow. Gemma 4's default is smaller.
        let (usual_hidden, usual_depth) = if config.family == "gemma4" { (768.0, 16.0) } else { (1152.0, 27.0) };
        let hidden = number(part, &["embed_dim", "hidden_size", "vt_hidden_size"]).unwrap_or(usual_hidden);
        let mlp = number(part, &["intermediate_size", "vt_intermediate_size"]).unwrap_or(4.0 * hidden);
        let depth = number(part, &["depth", "num_hidden_layers", "vt_num_hidden_layers"]).unwrap_or(usual_depth);
        let patch = number(part, &["patch_size"]).unwrap_or(14.0);
        let merge = [part, &config.whole].iter().find_map(|part| number(part, &["spatial_merge_size"]));
        let patches = number(part, &["image_size"]).map(|size| (size / patch).floor().powi(2));
        let pixels = number(processor, &["max_pixels"]).or(number(&processor["size"], &["longest_edge"]));
        let by_pixels = |image, video| {
            (
                Items::Pixels { image: pixels.unwrap_or(image), video, per_token: 4.0 * patch * patch },
                4.0,
                pixels.is_some(),
            )
        };
        let fixed = |image, video, patches: f64, is_sure| (Items::Fixed { image, video }, patches / image, is_sure);
        let (items, patches_per_token, is_sure) = match config.family.as_str() {
            "qwen2_vl" | "qwen2_5_vl" => by_pixels(12_845_056.0, None),
            _ if part["deepstack_visual_indexes"].is_array() => by_pixels(16_777_216.0, Some(25_165_824.0)),
            "gemma4" => fixed(280.0, Some(GEMMA4_VIDEO_TOKENS), 280.0 * 9.0, false),
            _ => {
                let (patches, stated) = (patches.unwrap_or(4096.0), number(&config.whole, &["mm_tokens_per_image"]));
                fixed(
                    stated.unwrap_or(patches / merge.unwrap_or(1.0).powi(2)).max(1.0),
                    None,
                    patches,
                    stated.is_some(),
                )
            }
        };
        let is_guessed = !is_sure && patches.is_none() && matches!(items, Items::Fixed { video: None, .. });
        let is_gated = part["hidden_act"] == "silu"
            || config.family == "qwen2_5_vl"
            || ["pixtral", "gemma4_vision"].iter().any(|kind| part["model_type"] == *kind);
        let merged = hidden * merge.unwrap_or(1.0).powi(2);
        let mergers = 1 + part["deepstack_visual_indexes"].as_array().map_or(0, Vec::len);
        let parameters = depth * hidden * (4.0 * hidden + mlp * if is_gated { 3.0 } else { 2.0 })
            + mergers as f64 * merged * (merged + config.hidden().unwrap_or(hidden));
        Some(Self { hidden, mlp, is_gated, patches_per_token, is_sure, is_guessed, parameters, items })
    }

    pub fn has_video(&self) -> bool {
        !matches!(self.items, Items::Fixed { video: None, .. })
    }

    /// The cap that `max_pixels` in `--mm-processor-kwargs` would lower; `None` where the family has no such key.
    pub fn max_pixels(&self) -> Option<u64> {
        match self.items {
            Items::Pixels { image, .. } => Some(image as u64),
            Items::Fixed { .. } => None,
        }
    }

    pub(super) fn is_used(&self, limits: MediaLimits) -> bool {
        limits.image != Some(0) || self.has_video() && limits.video != Some(0)
    }

    /// As many of the largest modality's largest items as the budget holds. `None` if no modality is allowed.
    pub fn profiled(&self, budget: EncoderBudget) -> Option<EncoderRun> {
        let (limits, context) = (budget.limits, budget.context as f64);
        let (image, video) = match self.items {
            Items::Fixed { image, video } => (image, video),
            Items::Pixels { image, video, per_token } => {
                let tokens = |own: f64| (limits.max_pixels.map_or(own, |cap| cap as f64) / per_token).floor().max(1.0);
                let by_context = context.clamp(tokens(image), MOST_FRAME_PAIRS * tokens(image));
                (tokens(image), Some(video.map_or(by_context, |own| (tokens(own) / 2.0).ceil())))
            }
        };
        let allowed = [(Modality::Image, Some(image), limits.image), (Modality::Video, video, limits.video)]
            .into_iter()
            .filter_map(|(modality, tokens, limit)| Some((modality, tokens?, limit.unwrap_or(999) as f64)));
        let (modality, item_tokens, limit) =
            allowed.filter(|(.., limit)| *limit > 0.0).max_by(|a, b| a.1.total_cmp(&b.1))?;
        let in_a_prompt = limit.min((context / item_tokens).floor()).max(1.0);
        let items = (budget.batch as f64 / item_tokens).floor().min(budget.seqs as f64 * in_a_prompt).max(1.0);
        Some(EncoderRun { modality, item_tokens, items })
    }
}

/// The parameters of the audio tower, if there is one.
pub(super) fn audio_parameters(config: &Config) -> Option<f64> {
    let part = Some(&config.whole["audio_config"]).filter(|part| part.is_object())?;
    let hidden = number(part, &["d_model", "hidden_size"]).unwrap_or(1280.0);
    let depth = number(part, &["encoder_layers", "num_hidden_layers"]).unwrap_or(32.0);
    // A conformer's layer has two MLPs and a convolution, and so twice the size of Whisper's.
    let squares = if part["conv_kernel_size"].is_number() { 24.0 } else { 12.0 };
    Some(depth * squares * hidden * hidden)
}
