use std::collections::BTreeMap;

use super::prelude::*;
use crate::detect::{Cause, Diagnosis, Figure};
use crate::text::thousands;
use crate::vllm::Flags;

/// The largest batch that an export may claim to need for one item.
const MOST_TOKENS: u64 = 1 << 17;

/// Raises vLLM's default batch to hold one image or video, where the model cannot split one.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FitMediaItem {}

impl Step for FitMediaItem {
    fn about(&self) -> About {
        About {
            name: "fit_media_item",
            gives_up: "a little cache",
            causes: &[Cause::FlagRejected],
            flags: &[flag::BATCH],
            is_risky: false,
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        unless(scope.flags.has(flag::BATCH), "your batch size is a ceiling")?;
        Ok(vec![Move::flag(flag::BATCH, scope.facts.seen.media_item_tokens.unwrap_or(MOST_TOKENS))])
    }

    fn cure(&self, scope: &Scope, log: &Diagnosis) -> Option<Cure> {
        let tokens = log.figures.count(Figure::MediaItemTokens).filter(|tokens| *tokens > scope.knobs.batch)?;
        let (item, batch) = (thousands(tokens), thousands(scope.knobs.batch));
        let why = format!("one media item has {item} tokens and must fit a batch, which has {batch}");
        Some(Cure { setting: self.moves(scope).ok()?.pop()?, why })
    }

    fn depth(&self, knobs: &Knobs) -> Option<f64> {
        Some(knobs.batch as f64)
    }

    fn is_taken_in(&self, flags: &Flags, _: &BTreeMap<String, String>) -> bool {
        flags.count(flag::BATCH).is_some_and(|tokens| !tokens.is_power_of_two() && tokens > 2048)
    }
}
