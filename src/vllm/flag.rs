//! The names of vLLM's flags, and every way to spell them.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::bearing::Bearing;

pub const MODEL: &str = "model";
pub const CONFIG: &str = "config";
pub const CONTEXT: &str = "max-model-len";
pub const SHARE: &str = "gpu-memory-utilization";
pub const CACHE_BYTES: &str = "kv-cache-memory-bytes";
pub const CACHE_DTYPE: &str = "kv-cache-dtype";
pub const SEQS: &str = "max-num-seqs";
pub const BATCH: &str = "max-num-batched-tokens";
pub const EAGER: &str = "enforce-eager";
pub const OFFLOAD: &str = "cpu-offload-gb";
pub const TENSOR_PARALLEL: &str = "tensor-parallel-size";
pub const PIPELINE_PARALLEL: &str = "pipeline-parallel-size";
pub const DATA_PARALLEL: &str = "data-parallel-size";
pub const DECODE_CONTEXT_PARALLEL: &str = "decode-context-parallel-size";
pub const LORA_RANK: &str = "max-lora-rank";
pub const QUANTIZATION: &str = "quantization";
pub const MEDIA_LIMIT: &str = "limit-mm-per-prompt";
pub const TEXT_ONLY: &str = "language-model-only";
pub const COMPILATION: &str = "compilation-config";
pub const MAX_CAPTURE: &str = "max-cudagraph-capture-size";
pub const CAPTURE_SIZES: &str = "cudagraph-capture-sizes";
pub const OLD_CAPTURE_SIZES: &str = "cuda-graph-sizes";
pub const SERVED_NAME: &str = "served-model-name";
pub const API_KEY: &str = "api-key";

/// Older releases have fewer flags, so a prefix that is ambiguous today may have meant one of these.
const PREFERRED: [&str; 10] =
    [CONTEXT, SHARE, CACHE_BYTES, CACHE_DTYPE, SEQS, BATCH, EAGER, OFFLOAD, QUANTIZATION, API_KEY];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arity {
    Switch,
    One,
    Optional,
    Many,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Known {
    pub name: &'static str,
    pub arity: Arity,
    /// Whether this spelling turns a switch off.
    pub negated: bool,
}

fn rows() -> impl Iterator<Item = &'static str> {
    include_str!("flags.txt").lines().filter(|row| !row.starts_with('#'))
}

static SPELLINGS: LazyLock<BTreeMap<String, Known>> = LazyLock::new(|| {
    let mut spellings = BTreeMap::new();
    for row in rows() {
        let mut columns = row.split(' ');
        let name = columns.next().unwrap_or_default();
        let arity = match columns.next() {
            Some("switch") => Arity::Switch,
            Some("many") => Arity::Many,
            Some("optional") => Arity::Optional,
            _ => Arity::One,
        };
        let known = Known { name, arity, negated: false };
        spellings.insert(format!("--{name}"), known);
        spellings.extend(columns.filter(|column| column.starts_with('-')).map(|alias| (alias.to_owned(), known)));
        if arity == Arity::Switch {
            let opposite = (name.strip_prefix("enable-").map(|rest| format!("--disable-{rest}")))
                .or_else(|| name.strip_prefix("disable-").map(|rest| format!("--enable-{rest}")));
            for spelling in opposite.into_iter().chain([format!("--no-{name}")]) {
                spellings.entry(spelling).or_insert(Known { negated: true, ..known });
            }
        }
    }
    spellings
});

/// Resolves a spelling with its dashes, or an unambiguous prefix of one.
pub fn resolve(spelling: &str) -> Option<Known> {
    if let Some(known) = SPELLINGS.get(spelling) {
        return Some(*known);
    }
    let longer = SPELLINGS.range(spelling.to_owned()..).take_while(|(full, _)| full.starts_with(spelling));
    let mut matches: Vec<Known> = longer.map(|(_, known)| *known).collect();
    if matches.len() > 1 {
        matches.retain(|known| PREFERRED.contains(&known.name));
    }
    (matches.len() == 1).then(|| matches[0])
}

/// `None` for a flag that is not in the table.
pub(super) fn bearing(name: &str) -> Option<Bearing> {
    let columns = rows().find_map(|row| row.strip_prefix(name)?.strip_prefix(' '))?;
    Some(Bearing::read(columns.split(' ')))
}

pub fn names() -> impl Iterator<Item = &'static str> {
    SPELLINGS.values().map(|known| known.name)
}
