//! The names of vLLM's flags, and every way to spell them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use super::bearing::Bearing;
use super::{options, table_rows};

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
pub const OFFLOADED_PARAMETERS: &str = "cpu-offload-params";
pub const TENSOR_PARALLEL: &str = "tensor-parallel-size";
pub const PIPELINE_PARALLEL: &str = "pipeline-parallel-size";
pub const DATA_PARALLEL: &str = "data-parallel-size";
pub const DECODE_CONTEXT_PARALLEL: &str = "decode-context-parallel-size";
pub const LORA_RANK: &str = "max-lora-rank";
pub const QUANTIZATION: &str = "quantization";
pub const CHUNKED_PREFILL: &str = "enable-chunked-prefill";
pub const SPECULATION: &str = "speculative-config";
pub const MEDIA_PROCESSOR: &str = "mm-processor-kwargs";
pub const MEDIA_LIMIT: &str = "limit-mm-per-prompt";
pub const TEXT_ONLY: &str = "language-model-only";
pub const COMPILATION: &str = "compilation-config";
pub const MAX_CAPTURE: &str = "max-cudagraph-capture-size";
pub const CAPTURE_SIZES: &str = "cudagraph-capture-sizes";
pub const OLD_CAPTURE_SIZES: &str = "cuda-graph-sizes";
pub const SERVED_NAME: &str = "served-model-name";
pub const API_KEY: &str = "api-key";

const TABLE: &str = include_str!("flags.txt");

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

/// Of the flags in `flags.txt`. Where releases differ, the newest counts.
static SPELLINGS: LazyLock<BTreeMap<String, Known>> = LazyLock::new(|| {
    let listed: BTreeSet<&str> = table_rows(TABLE).map(|(name, _)| name).collect();
    let mut spellings = BTreeMap::new();
    for row in options::ROWS.iter() {
        let Some(name) = row.name.strip_prefix("--").filter(|name| listed.contains(name)) else { continue };
        // A switch may be followed by `true` or `false` anyway, so it stays one.
        let was_switch = spellings.get(row.name).is_some_and(|known: &Known| known.arity == Arity::Switch);
        let known = Known { name, arity: if was_switch { Arity::Switch } else { row.arity }, negated: false };
        spellings.extend([&row.name].into_iter().chain(&row.aliases).map(|&spelling| (spelling.to_owned(), known)));
    }
    let switches: Vec<Known> = spellings.values().copied().filter(|known| known.arity == Arity::Switch).collect();
    for known in switches {
        let opposite = options::opposite(&format!("--{}", known.name));
        for spelling in opposite.into_iter().chain([format!("--no-{}", known.name)]) {
            spellings.entry(spelling).or_insert(Known { negated: true, ..known });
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
    let (_, columns) = table_rows(TABLE).find(|(listed, _)| *listed == name)?;
    Some(Bearing::read(columns))
}

pub fn names() -> impl Iterator<Item = &'static str> {
    SPELLINGS.values().map(|known| known.name)
}
