//! The weights of a model's vision and audio towers.

use super::config::Config;
use super::{Load, Stored, Vision, media};
use crate::amount::Amount;
use crate::text::GIB;
use crate::vllm::{Feature, Flags, Release};

/// A config describes a tower only roughly, and a quantized checkpoint may have quantized it too.
const FROM_CONFIG: Amount = Amount::new(0.2, 1.0, 1.3);
const FROM_FILES: Amount = Amount::new(0.9, 1.0, 1.0);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Towers {
    vision: Option<Vision>,
    vision_gib: Amount,
    audio_gib: Amount,
    are_skipped_when_unused: bool,
    /// Otherwise each GPU holds them whole.
    are_sharded: bool,
}

impl Towers {
    pub fn read(
        config: &Config,
        vision: Option<Vision>,
        stored: Option<Stored>,
        value_bytes: f64,
        flags: &Flags,
        release: Release,
    ) -> Self {
        let derived = |parameters: Option<f64>| FROM_CONFIG * (parameters.unwrap_or(0.0) * value_bytes / GIB);
        let (vision_gib, audio_gib) = match stored {
            Some(Stored::Tensors(tensors)) => {
                [tensors.vision, tensors.audio].map(|part| FROM_FILES * (part.bytes(value_bytes) / GIB)).into()
            }
            _ => (derived(vision.map(|vision| vision.parameters)), derived(media::audio_parameters(config))),
        };
        // Gemma 4's towers are those of `transformers`, which know nothing of ranks.
        let are_sharded = config.family != "gemma4" && flags.text("mm-encoder-tp-mode") != Some("data");
        let are_skipped_when_unused = release.has(Feature::SkipsUnusedTowers);
        Self { vision, vision_gib, audio_gib, are_skipped_when_unused, are_sharded }
    }

    pub fn gib(&self, load: &Load) -> Amount {
        let tower = |gib: Amount, is_used| match () {
            () if is_used => gib,
            // Not every model leaves out a tower that it could.
            () if self.are_skipped_when_unused => Amount::new(0.0, 0.0, gib.high),
            () => gib.or_nothing(),
        };
        let uses_vision = self.vision.map_or(load.media.image != Some(0), |vision| vision.is_used(load.media));
        let whole = tower(self.vision_gib, uses_vision) + tower(self.audio_gib, load.media.audio != Some(0));
        // Some models let their towers be quantized on load too.
        let low = whole.low * load.quantized_bytes.map_or(1.0, |bytes| bytes / 2.0);
        let ranks = load.split.tensor as f64;
        Amount { low: low / ranks, ..whole / if self.are_sharded { ranks } else { 1.0 } }
    }
}
