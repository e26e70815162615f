use serde_json::{Map, Value};

use crate::config::shape::{Field, Kind};
use crate::detect::Cause::{GraphCapture, KvCapacity, UnknownOom, Warmup};

use crate::ladder::step::{Move, Scope, Step, halvings, quarterings};
use crate::vllm::{Flags, flag, number};

pub static STEP: Step = Step {
    name: "fewer_graphs",
    gives_up: "speed at large batches",
    causes: &[GraphCapture, KvCapacity, Warmup, UnknownOom],
    flags: &[flag::MAX_CAPTURE, flag::CAPTURE_SIZES, flag::OLD_CAPTURE_SIZES, flag::COMPILATION],
    limits: &[Field::scalar("min", Kind::Count(1, 65_536), "The smallest limit on the captured batch").or("8")],
    moves,
    depth: Some(|setup, _| quarterings(setup.capture_limit as f64)),
    excludes: &["eager"],
    ..Step::PLAIN
};

/// The keys of the compilation config that bound the capture. vLLM refuses a mix of the old and the new.
const OLD_KEYS: [&str; 2] = ["cudagraph_capture_sizes", "max_cudagraph_capture_size"];
const NEW_LIMITS: [&str; 2] = ["max_prefill_cudagraph_capture_tokens", "max_decode_cudagraph_capture_requests"];

fn is_size_key(key: &str) -> bool {
    OLD_KEYS.contains(&key) || key.contains("_cudagraph_capture_")
}

/// The largest captured batch that the flags set.
pub fn limit(flags: &Flags) -> Option<u64> {
    let words = [flag::MAX_CAPTURE, flag::CAPTURE_SIZES, flag::OLD_CAPTURE_SIZES]
        .into_iter()
        .flat_map(|name| flags.values(name));
    let config = flags.json(flag::COMPILATION);
    let configured = config.iter().filter(|(key, _)| is_size_key(key)).flat_map(|(_, value)| sizes(value));
    words.filter_map(|word| number::integer(word)).chain(configured).max()
}

pub fn are_off(flags: &Flags) -> bool {
    let mode = flags.json(flag::COMPILATION).get("cudagraph_mode").cloned().unwrap_or_default();
    mode == 0
        || mode.as_str().is_some_and(|mode| mode.eq_ignore_ascii_case("none"))
        || flags.text("optimization-level") == Some("0")
}

fn sizes(value: &Value) -> Vec<u64> {
    value
        .as_array()
        .map_or_else(|| value.as_u64().into_iter().collect(), |items| items.iter().filter_map(Value::as_u64).collect())
}

fn moves(scope: &Scope) -> Vec<Move> {
    // V0 captures up to the sequence count, and has no other limit.
    if scope.typed.is_v0 {
        return vec![];
    }
    let least = scope.limits.count("min").unwrap_or(1);
    halvings(scope.typed.capture_limit, least).map(|limit| capped(scope, limit)).collect()
}

/// Lowers the limit in whichever forms the user has used, else in this release's own.
fn capped(scope: &Scope, limit: u64) -> Move {
    let up_to =
        |sizes: Vec<u64>| -> Vec<u64> { sizes.into_iter().filter(|size| *size < limit).chain([limit]).collect() };
    let mut taken = Move::default();
    for name in [flag::MAX_CAPTURE, flag::CAPTURE_SIZES, flag::OLD_CAPTURE_SIZES]
        .into_iter()
        .filter(|name| scope.flags.has(name))
    {
        let sizes = up_to(scope.flags.values(name).iter().filter_map(|word| number::integer(word)).collect());
        taken.args.extend([format!("--{name}")].into_iter().chain(sizes.iter().map(u64::to_string)));
    }
    let mut config: Map<String, Value> = scope.flags.json(flag::COMPILATION);
    let uses_new_keys = config.keys().any(|key| is_size_key(key) && !OLD_KEYS.contains(&key.as_str()));
    let mut is_configured = false;
    for (_, value) in config.iter_mut().filter(|(key, _)| is_size_key(key)) {
        *value = if value.is_array() {
            up_to(sizes(value)).into()
        } else {
            value.as_u64().unwrap_or(limit).min(limit).into()
        };
        is_configured = true;
    }
    if uses_new_keys {
        for (key, kind) in NEW_LIMITS.into_iter().zip(["prefill", "decode"]) {
            if !config.keys().any(|given| is_size_key(given) && given.contains(kind)) {
                config.insert(key.into(), limit.into());
            }
        }
    } else if !is_configured && taken.args.is_empty() {
        match scope.facts.release {
            Some(release) if !release.since(9) => {
                let powers = (0..16).map(|power| 1 << power).collect();
                is_configured = config.insert(OLD_KEYS[0].into(), up_to(powers).into()).is_none();
            }
            Some(release) if release < crate::vllm::Release(0, 11, 1) => {
                return Move::flag(flag::OLD_CAPTURE_SIZES, limit);
            }
            _ => return Move::flag(flag::MAX_CAPTURE, limit),
        }
    }
    if is_configured { taken.and(Move::flag(flag::COMPILATION, Value::Object(config))) } else { taken }
}
