use std::collections::BTreeMap;

use super::media_limits::{MODALITIES, capped};
use super::prelude::*;
use crate::model::MediaLimits;
use crate::vllm::Flags;

/// Serves a multimodal model without its media.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TextOnly {}

impl Step for TextOnly {
    fn about(&self) -> About {
        About {
            name: "text_only",
            gives_up: "images, video and audio",
            causes: &[Activations, KvCapacity, UnknownOom],
            flags: &[flag::TEXT_ONLY, flag::MEDIA_LIMIT],
            excludes: &["limit_media", "no_video", "fewer_pixels"],
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        unless(
            !scope.facts.is_multimodal() || scope.knobs.media == MediaLimits::NONE_ALLOWED,
            "the model takes no media",
        )?;
        unless(scope.demands.keep.contains(flag::MEDIA_LIMIT), "`--ladder-keep` keeps the media limits")?;
        unless(scope.facts.is_preloaded(), "preloaded weights are tied to their modalities")?;
        // vLLM refuses the flag beside graphs for the encoder.
        let captures_encoder = scope.flags.json(flag::COMPILATION).get("cudagraph_mm_encoder") == Some(&true.into());
        let has_flag = scope.facts.has(Feature::TextOnlyFlag) && !captures_encoder;
        Ok(vec![if has_flag { Move::switch(flag::TEXT_ONLY) } else { capped(scope, MODALITIES, 0) }])
    }

    fn is_taken_in(&self, flags: &Flags, _: &BTreeMap<String, String>) -> bool {
        flags.is_on(flag::TEXT_ONLY)
    }
}
