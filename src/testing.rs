//! Helpers for unit tests.

use std::path::{Path, PathBuf};

use proptest::test_runner::{Config, RngSeed};

use crate::config::{Settings, file};
use crate::ladder::Ladder;

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

pub fn words(line: &str) -> Vec<String> {
    shell_words::split(line).unwrap()
}

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// One of the simulated card's models.
pub fn model_config(name: &str) -> serde_json::Value {
    std::fs::read_to_string(repository(&format!("tests/sim_card/models/{name}.json"))).unwrap().parse().unwrap()
}

pub fn llama_8b() -> serde_json::Value {
    serde_json::json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096,
        "num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128_256,
        "max_position_embeddings": 131_072, "rope_scaling": {"rope_type": "llama3", "factor": 8.0},
    })
}

pub fn llama_70b() -> serde_json::Value {
    let mut config = llama_8b();
    let larger = serde_json::json!({"num_hidden_layers": 80, "hidden_size": 8192, "num_attention_heads": 64, "intermediate_size": 28672});
    crate::json::merge(&mut config, larger);
    config
}

pub fn ladder(text: &str) -> Ladder {
    Settings::new(file::parse("test", text.as_bytes()).unwrap()).ladder
}
