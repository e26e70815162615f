use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::prelude::*;
use crate::scalar::Count;
use crate::vllm::{Flags, number};

/// The keys of the compilation config that bound the capture. vLLM refuses a mix of the old and the new.
const OLD_KEYS: [&str; 2] = ["cudagraph_capture_sizes", "max_cudagraph_capture_size"];
const NEW_LIMITS: [&str; 2] = ["max_prefill_cudagraph_capture_tokens", "max_decode_cudagraph_capture_requests"];

/// Captures CUDA graphs only for smaller batches.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct FewerGraphs {
    /// The smallest limit on the captured batch
    min: Count<1, 65_536>,
}

impl Default for FewerGraphs {
    fn default() -> Self {
        Self { min: Count(8) }
    }
}

impl Step for FewerGraphs {
    fn about(&self) -> About {
        About {
            name: "fewer_graphs",
            gives_up: "speed at large batches",
            causes: &[GraphCapture, KvCapacity, Warmup, UnknownOom],
            flags: &[flag::MAX_CAPTURE, flag::CAPTURE_SIZES, flag::OLD_CAPTURE_SIZES, flag::COMPILATION],
            excludes: &["eager"],
            is_slower: true,
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        unless(scope.knobs.is_v0, "the V0 engine captures up to the number of sequences")?;
        unless(scope.knobs.capture_limit == 0, "no graphs are captured")?;
        // A captured decode step must hold one sequence with its drafted tokens.
        let least = self.min.0.max(scope.knobs.draft_tokens + 1);
        Ok(halvings(scope.knobs.capture_limit, least).map(|limit| capped(scope, limit)).collect())
    }

    fn depth(&self, knobs: &Knobs) -> Option<f64> {
        Some(-(knobs.capture_limit as f64))
    }

    fn is_taken_in(&self, flags: &Flags, _: &BTreeMap<String, String>) -> bool {
        let has_flag =
            [flag::MAX_CAPTURE, flag::CAPTURE_SIZES, flag::OLD_CAPTURE_SIZES].iter().any(|name| flags.has(name));
        has_flag || flags.json(flag::COMPILATION).keys().any(|key| is_size_key(key))
    }

    fn price(&self, _: &Scope, knobs: &Knobs) -> Option<String> {
        Some(format!("batches of more than {} run without graphs", knobs.capture_limit))
    }
}

fn is_size_key(key: &str) -> bool {
    OLD_KEYS.contains(&key) || key.contains("_cudagraph_capture_")
}

fn sizes(value: &Value) -> Vec<u64> {
    value.as_array().into_iter().flatten().filter_map(Value::as_u64).collect()
}

fn up_to(sizes: Vec<u64>, limit: u64) -> Vec<u64> {
    sizes.into_iter().filter(|size| *size < limit).chain([limit]).collect()
}

/// Decoding keeps its graphs for as long as they are within the limit. A dotted key joins another step's JSON.
fn split_limits(knobs: &Knobs, limit: u64) -> Move {
    let [prefill, decode] = NEW_LIMITS.map(|key| format!("{}.{key}", flag::COMPILATION));
    let prefill = Move::flag(&prefill, limit);
    if limit < knobs.decode_capture_limit {
        prefill.and(Move::flag(&decode, limit / (1 + knobs.draft_tokens)))
    } else {
        prefill
    }
}

/// Lowers the limit in whichever forms the user has used, else in this release's own.
fn capped(scope: &Scope, limit: u64) -> Move {
    let mut taken = Move::default();
    let obeys_flags = !scope.facts.raises_lone_graph_size();
    for name in [flag::MAX_CAPTURE, flag::CAPTURE_SIZES, flag::OLD_CAPTURE_SIZES]
        .into_iter()
        .filter(|name| obeys_flags && scope.flags.has(name))
    {
        let sizes = up_to(scope.flags.values(name).iter().filter_map(|word| number::integer(word)).collect(), limit);
        taken.args.extend([format!("--{name}")].into_iter().chain(sizes.iter().map(u64::to_string)));
    }
    let mut config: Map<String, Value> = scope.flags.json(flag::COMPILATION);
    let uses_new_keys = config.keys().any(|key| is_size_key(key) && !OLD_KEYS.contains(&key.as_str()));
    let mut is_configured = false;
    let limit_of = |key: &str| if key.contains("request") { limit / (1 + scope.knobs.draft_tokens) } else { limit };
    for (key, value) in config.iter_mut().filter(|(key, _)| is_size_key(key)) {
        let limit = limit_of(key);
        *value = if value.is_array() {
            up_to(sizes(value), limit).into()
        } else {
            value.as_u64().unwrap_or(limit).min(limit).into()
        };
        is_configured = true;
    }
    if uses_new_keys {
        for (key, kind) in NEW_LIMITS.into_iter().zip(["prefill", "decode"]) {
            if !config.keys().any(|given| is_size_key(given) && given.contains(kind)) {
                config.insert(key.into(), limit_of(key).into());
            }
        }
    } else if !is_configured && taken.args.is_empty() {
        if scope.facts.surely_has(Feature::SplitCaptureLimits) {
            return split_limits(&scope.knobs, limit);
        } else if scope.facts.has(Feature::MaxCaptureFlag) {
            return Move::flag(flag::MAX_CAPTURE, limit);
        } else if obeys_flags && scope.facts.has(Feature::GraphSizesFlag) {
            return Move::flag(flag::OLD_CAPTURE_SIZES, limit);
        }
        config.insert(OLD_KEYS[0].into(), up_to((0..16).map(|power| 1 << power).collect(), limit).into());
        is_configured = true;
    }
    if is_configured { taken.and(Move::flag(flag::COMPILATION, Value::Object(config))) } else { taken }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::{Card, Facts};
    use crate::testing::words;
    use crate::vllm::Release;

    #[test]
    fn decoding_keeps_its_graphs_while_only_those_of_prefills_are_too_large() {
        let card = Card { total_gib: 178.0, capability: Some((10, 0)), ..Card::default() };
        let facts = Facts { release: Some(Release::NEWEST), card: Some(card), ..Facts::default() };
        let typed = Flags::parse(&words("-cc.cudagraph_mode PIECEWISE"));
        let capped = |limit| typed.with(&split_limits(&Knobs::read(&typed, &facts, 4096), limit).args);
        let limits = |limit| {
            let knobs = Knobs::read(&capped(limit), &facts, 4096);
            (knobs.capture_limit, knobs.decode_capture_limit, knobs.has_full_graphs)
        };
        assert_eq!([limits(2048), limits(256)], [(2048, 1024, false), (256, 256, false)]);
    }
}
