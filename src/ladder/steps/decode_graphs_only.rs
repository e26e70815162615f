use std::collections::BTreeMap;

use serde_json::Value;

use super::prelude::*;
use crate::vllm::Flags;

const KEY: &str = "cudagraph_mode";
const MODE: &str = "FULL_DECODE_ONLY";

/// Captures CUDA graphs for decoding, and none for steps that read a prompt.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DecodeGraphsOnly {}

impl Step for DecodeGraphsOnly {
    fn about(&self) -> About {
        About {
            name: "decode_graphs_only",
            gives_up: "some speed while prompts are read",
            causes: &[GraphCapture, KvCapacity, Warmup, UnknownOom],
            flags: &[flag::COMPILATION],
            excludes: &["eager"],
            is_slower: true,
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        scope.needs(Feature::FullDecodeGraphs)?;
        unless(scope.knobs.capture_limit == 0, "no graphs are captured")?;
        unless(scope.facts.model().is_some_and(|model| model.pools), "this model does not decode")?;
        let mut config = scope.flags.json(flag::COMPILATION);
        unless(config.contains_key(KEY) || !scope.knobs.has_full_graphs, "you chose the graphs' mode")?;
        config.insert(KEY.into(), MODE.into());
        Ok(vec![Move::flag(flag::COMPILATION, Value::Object(config))])
    }

    fn is_taken_in(&self, flags: &Flags, _: &BTreeMap<String, String>) -> bool {
        flags.json(flag::COMPILATION).get(KEY).is_some_and(|mode| mode == MODE)
    }
}
