use std::collections::BTreeMap;

use super::media_limits::capped;
use super::prelude::*;
use crate::vllm::Flags;

/// Refuses videos, so that the encoder is profiled with an image.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NoVideo {}

impl Step for NoVideo {
    fn about(&self) -> About {
        About {
            name: "no_video",
            gives_up: "requests with a video",
            causes: &[Activations, KvCapacity, Warmup, UnknownOom],
            flags: &[flag::MEDIA_LIMIT],
            is_risky: false,
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        let takes_video = scope.facts.vision().is_some_and(|vision| vision.has_video());
        unless(!takes_video || scope.knobs.media.video == Some(0), "the model takes no video")?;
        unless(scope.facts.is_preloaded(), "preloaded weights are tied to their modalities")?;
        Ok(vec![capped(scope, &["video"], 0)])
    }

    fn is_taken_in(&self, flags: &Flags, _: &BTreeMap<String, String>) -> bool {
        flags.media_limits().get("video").is_some_and(|count| *count == 0)
    }
}
