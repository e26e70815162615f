//! The context that vLLM derives from a config.

use serde_json::Value;

use super::config::{Config, number};
use crate::vllm::{Feature, Flags, Release};

const LENGTH_KEYS: [&str; 9] = [
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "model_max_length",
    "max_target_positions",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Length {
    /// What vLLM takes when it is given none.
    pub default: u64,
    /// The most that it accepts.
    pub limit: u64,
}

impl Length {
    /// `sentence_length` is the one in a sentence model's own config, which outranks all else.
    pub(super) fn read(config: &Config, sentence_length: Option<u64>, flags: &Flags, release: Release) -> Option<Self> {
        let mut stated = LENGTH_KEYS.iter().filter_map(|key| config.find(&[key])).reduce(f64::min)?;
        if flags.is_on("disable-sliding-window") {
            stated = stated.min(config.find(&["sliding_window"]).unwrap_or(stated));
        }
        let rope = rope(config);
        let original = number(rope, &["original_max_position_embeddings"]);
        let factor = number(rope, &["factor"]).unwrap_or(1.0);
        let kind = rope["rope_type"].as_str().or(rope["type"].as_str()).unwrap_or("default");
        let derived = match kind {
            _ if config.family.starts_with("gemma3") => stated,
            "su" | "longrope" | "llama3" => stated,
            "yarn" | "deepseek_yarn" if release.has(Feature::UnscaledYarn) => stated,
            "proportional" if release.has(Feature::UnscaledProportionalRope) => stated,
            "yarn" => original.unwrap_or(stated) * factor,
            _ => stated * factor,
        };
        let derived = sentence_length.map_or(derived, |tokens| tokens as f64);
        let default = match kind {
            "su" | "longrope" => config.find(&["original_max_position_embeddings"]).unwrap_or(derived),
            _ => derived,
        };
        let limit = derived.max(config.get(&["model_max_length"]));
        (default >= 1.0 && limit < 1e8).then_some(Self { default: default as u64, limit: limit as u64 })
    }
}

/// An override in the older spelling outranks the file's newer one.
fn rope(config: &Config) -> &Value {
    let stated = [&config.text["rope_scaling"], &config.text["rope_parameters"]];
    stated.into_iter().find(|rope| rope.is_object()).unwrap_or(&Value::Null)
}

/// The positions that the table of rotary embeddings holds.
pub(super) fn rotary_positions(config: &Config) -> f64 {
    let (rope, stated) = (rope(config), config.get(&["max_position_embeddings"]));
    let factor = number(rope, &["factor"]).unwrap_or(1.0);
    match rope["rope_type"].as_str().or(rope["type"].as_str()) {
        _ if rope["mrope_section"].is_array() => 4.0 * stated,
        Some("linear" | "dynamic") => stated * factor,
        Some("yarn") => number(rope, &["original_max_position_embeddings"]).unwrap_or(stated) * factor,
        _ => stated,
    }
}
