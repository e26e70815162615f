use super::media_limits::{MODALITIES, capped};
use super::prelude::*;
use crate::scalar::Count;

/// vLLM's limit where none is given.
const UNLIMITED: u64 = 999;

/// Allows fewer media items in a prompt. It helps only on V0, or with small items and few sequences.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LimitMedia {
    /// The fewest items of each kind in a prompt
    min: Count<1, 999>,
}

impl Default for LimitMedia {
    fn default() -> Self {
        Self { min: Count(1) }
    }
}

fn most_items(knobs: &Knobs) -> u64 {
    knobs.media.image.unwrap_or(UNLIMITED).max(knobs.media.video.unwrap_or(0))
}

impl Step for LimitMedia {
    fn about(&self) -> About {
        About {
            name: "limit_media",
            gives_up: "many-image prompts",
            causes: &[Activations, KvCapacity, UnknownOom],
            flags: &[flag::MEDIA_LIMIT],
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        unless(!scope.facts.is_multimodal(), "the model takes no media")?;
        let counts = [4].into_iter().filter(|count| *count > self.min.0).chain([self.min.0]);
        Ok(counts
            .filter(|count| *count < most_items(&scope.knobs))
            .map(|count| capped(scope, MODALITIES, count))
            .collect())
    }

    fn depth(&self, knobs: &Knobs) -> Option<f64> {
        Some(-(most_items(knobs) as f64))
    }

    fn price(&self, _: &Scope, knobs: &Knobs) -> Option<String> {
        Some(format!("a prompt with more than {} items of one kind is refused", most_items(knobs)))
    }
}
