//! Makes a config from the keys and values at the start of a GGUF file, as `transformers` does for vLLM.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Take};
use std::path::Path;

use serde_json::{Value, json};

use super::Described;
use super::gguf::MAGIC;
use crate::model::Files;

/// The largest vocabularies take about 16 MiB.
const MOST_BYTES: u64 = 64 << 20;
const STRING: u64 = 8;
const ARRAY: u64 = 9;

/// GGUF's architectures that the [`KEYS`] describe in full, with their `model_type` and the start of their class.
const ARCHITECTURES: [(&str, &str, &str); 7] = [
    ("llama", "llama", "Llama"),
    ("qwen2", "qwen2", "Qwen2"),
    ("qwen3", "qwen3", "Qwen3"),
    ("qwen3moe", "qwen3_moe", "Qwen3Moe"),
    ("phi3", "phi3", "Phi3"),
    ("gemma2", "gemma2", "Gemma2"),
    ("gemma3", "gemma3_text", "Gemma3"),
];
const KEYS: [(&str, &str); 11] = [
    ("context_length", "max_position_embeddings"),
    ("block_count", "num_hidden_layers"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.sliding_window", "sliding_window"),
    ("expert_count", "num_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
];

/// The error ends a sentence about the header.
pub fn describe(path: &Path) -> Result<Described, String> {
    let read = File::open(path).and_then(|file| Header(BufReader::new(file).take(MOST_BYTES)).metadata());
    let metadata = read.map_err(|error| format!("could not be read ({error})"))?;
    let architecture = metadata.get("general.architecture").and_then(Value::as_str).ok_or("names no architecture")?;
    let known = ARCHITECTURES.into_iter().find(|(name, ..)| *name == architecture);
    let (_, model_type, class) = known.unwrap_or((architecture, architecture, architecture));
    let mut config = json!({ "model_type": model_type, "architectures": [format!("{class}ForCausalLM")] });
    for (theirs, ours) in KEYS {
        if let Some(count) = metadata.get(&format!("{architecture}.{theirs}")).filter(|value| value.is_u64()) {
            config[ours] = count.clone();
        }
    }
    if let Some(tokens) = metadata.get("tokenizer.ggml.tokens") {
        config["vocab_size"] = tokens["length"].clone();
    }
    let doubt = known.is_none().then(|| "we do not know what else a GGUF file of this architecture holds".into());
    Ok(Described { files: Files { config, ..Files::default() }, doubts: doubt.into_iter().collect() })
}

struct Header(Take<BufReader<File>>);

impl Header {
    /// Of an array only the length is kept, and a number counts as unsigned.
    fn metadata(mut self) -> io::Result<HashMap<String, Value>> {
        let (magic, version, _tensors) = (self.number(4)?, self.number(4)?, self.number(8)?);
        if magic != u64::from(u32::from_le_bytes(MAGIC)) || !(2..=3).contains(&version) {
            return Err(io::Error::other("it is not GGUF of version 2 or 3"));
        }
        let entry = |header: &mut Self| {
            let (key, kind) = (header.text()?, header.number(4)?);
            Ok((key, if kind == ARRAY { header.array()? } else { header.scalar(kind)? }))
        };
        (0..self.number(8)?).map(|_| entry(&mut self)).collect()
    }

    fn array(&mut self) -> io::Result<Value> {
        let (kind, length) = (self.number(4)?, self.number(8)?);
        (0..length).try_for_each(|_| self.scalar(kind).map(drop))?;
        Ok(json!({ "length": length }))
    }

    fn scalar(&mut self, kind: u64) -> io::Result<Value> {
        let bytes = match kind {
            0 | 1 | 7 => 1,
            2 | 3 => 2,
            4..=6 => 4,
            10..=12 => 8,
            STRING => return self.text().map(Value::from),
            _ => return Err(io::Error::other(format!("it has a value of type {kind}"))),
        };
        self.number(bytes).map(Value::from)
    }

    fn text(&mut self) -> io::Result<String> {
        let length = self.number(8)?;
        if length > self.0.limit() {
            return Err(io::Error::other(format!("it claims a text of {length} bytes")));
        }
        let mut bytes = vec![0; length as usize];
        self.0.read_exact(&mut bytes).map(|()| String::from_utf8_lossy(&bytes).into_owned())
    }

    fn number(&mut self, length: usize) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.0.read_exact(&mut bytes[..length]).map(|()| u64::from_le_bytes(bytes))
    }
}
