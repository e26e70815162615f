//! Which of a checkpoint's files vLLM reads, whether they are in a folder or on the Hub.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::Deserialize;
use serde_json::Value;

use super::Described;
use crate::json;
use crate::model::{Files, config_from_params};
use crate::vllm::{Feature, Flags, Release};

pub const MOST_CONFIG_BYTES: u64 = 16 << 20;
/// Real headers stay under 1 MiB, and the indexes of the largest models under 30.
pub const MOST_HEADER_BYTES: u64 = 32 << 20;
const MOST_INDEX_BYTES: u64 = 64 << 20;
pub const CONFIG: &str = "config.json";
/// Mistral's own config, which goes with weights named `consolidated`.
const PARAMS: &str = "params.json";

pub trait Source {
    /// Whether it lists all of the checkpoint's files, as a download under way does not.
    const IS_COMPLETE: bool;

    /// The files at its top.
    fn names(&self) -> impl Iterator<Item = &str>;
    fn has(&self, name: &str) -> bool;
    fn read(&self, name: &str, most_bytes: u64) -> Result<Vec<u8>, String>;
    /// A problem, with the place of the file that has it.
    fn problem_in(&self, name: &str, problem: &str) -> String;
}

/// Whether the flags choose Mistral's format or Hugging Face's. `None` leaves it to the files.
#[derive(Clone, Copy, Debug)]
pub struct Formats {
    mistral_config: Option<bool>,
    mistral_weights: Option<bool>,
    prefers_mistral: bool,
}

impl Formats {
    pub const HUGGING_FACE: Self =
        Self { mistral_config: Some(false), mistral_weights: Some(false), prefers_mistral: false };

    pub fn read(flags: &Flags, release: Option<Release>) -> Self {
        let is_mistral = |flag| flags.text(flag).filter(|format| *format != "auto").map(|format| format == "mistral");
        Self {
            mistral_config: is_mistral("config-format"),
            mistral_weights: is_mistral("load-format"),
            prefers_mistral: Release::or_newest(release).has(Feature::PrefersMistralFormat),
        }
    }

    /// The file that vLLM takes its config from.
    pub fn config_in(self, source: &impl Source) -> Option<&'static str> {
        let order: &[_] = match self.mistral_config {
            Some(false) => &[CONFIG],
            None if !self.prefers_mistral || !source.names().any(is_consolidated) => &[CONFIG, PARAMS],
            _ => &[PARAMS, CONFIG],
        };
        order.iter().copied().find(|name| source.has(name))
    }
}

/// The flags that choose files in ways that we do not follow.
pub fn doubts(flags: &Flags) -> Vec<String> {
    let unfollowed = [
        ("ignore-patterns", flags.values("ignore-patterns").iter().any(|pattern| !pattern.starts_with("original/"))),
        ("config-format", flags.text("config-format").is_some_and(|name| !["auto", "hf", "mistral"].contains(&name))),
        ("load-format", flags.text("load-format") == Some("pt")),
    ];
    let set = unfollowed.into_iter().filter(|(_, is_set)| *is_set);
    set.map(|(flag, _)| format!("`--{flag}` may make vLLM load other files than we read")).collect()
}

fn is_consolidated(name: &str) -> bool {
    name.starts_with("consolidated") && name.ends_with(".safetensors")
}

/// Everything but the weights.
pub fn describe(source: &impl Source, formats: Formats) -> Result<Described, String> {
    let mut doubts = Vec::new();
    let mut config = config(source, formats, &mut doubts)?;
    let mut beside = |name: &str| -> Result<Option<Value>, String> {
        let bytes = source.has(name).then(|| source.read(name, MOST_CONFIG_BYTES)).transpose()?;
        let doubt = |_: &_| doubts.push(format!("its {name} is not valid JSON"));
        Ok(bytes.map(|bytes| json::from_python(&bytes).inspect_err(doubt).unwrap_or_default()))
    };
    // NVIDIA's quantizer describes its work in a file of its own.
    let quantizer = beside("hf_quant_config.json")?.filter(Value::is_object);
    if let Some((config, quantizer)) = config.as_object_mut().zip(quantizer) {
        config.entry("quantization_config").or_insert(quantizer["quantization"].clone());
    }
    let files = Files {
        config,
        processor: beside("preprocessor_config.json")?.unwrap_or_default(),
        is_sentence_model: source.has("modules.json"),
        sentence_length: beside("sentence_bert_config.json")?.and_then(|sentence| sentence["max_seq_length"].as_u64()),
        ..Files::default()
    };
    Ok(Described { files, doubts })
}

fn config(source: &impl Source, formats: Formats, doubts: &mut Vec<String>) -> Result<Value, String> {
    let read = |name| {
        let bytes = source.read(name, MOST_CONFIG_BYTES)?;
        json::from_python(&bytes).map_err(|error| source.problem_in(name, &format!("it is not valid JSON ({error})")))
    };
    let chosen = formats.config_in(source);
    let missing =
        || source.problem_in(CONFIG, "there is no such file; name a model that has one with `--hf-config-path`");
    if chosen.ok_or_else(missing)? == CONFIG {
        return read(CONFIG);
    }
    let beside = source.has(CONFIG).then(|| read(CONFIG)).transpose()?;
    if let Some(config) = config_from_params(&read(PARAMS)?, beside.as_ref().unwrap_or(&Value::Null)) {
        return Ok(config);
    }
    doubts.push(format!("vLLM goes by its {PARAMS}, which we do not understand"));
    beside.ok_or_else(|| source.problem_in(PARAMS, "we do not understand it"))
}

#[derive(Debug, PartialEq)]
pub enum Shards {
    /// The weights are in another format, or only some are there.
    None,
    /// An index may name files that are not there yet, and may state their bytes.
    Listed { names: Vec<String>, total_bytes: Option<f64> },
}

#[derive(Deserialize)]
struct Index<'a> {
    #[serde(borrow)]
    weight_map: HashMap<&'a str, &'a str>,
    #[serde(default)]
    metadata: Value,
}

/// The safetensors files that vLLM loads.
pub fn shards<S: Source>(source: &S, formats: Formats, doubts: &mut Vec<String>) -> Result<Shards, String> {
    let all = source.names().filter(|name| name.ends_with(".safetensors"));
    let (consolidated, others): (Vec<_>, Vec<_>) = all.partition(|name| is_consolidated(name));
    if formats.mistral_weights.is_none() && !consolidated.is_empty() && !others.is_empty() {
        doubts.push("the checkpoint holds its weights twice, in Mistral's format and in Hugging Face's".into());
    }
    let is_mistral = !consolidated.is_empty() && (formats.prefers_mistral || others.is_empty());
    let (stem, files) =
        if formats.mistral_weights.unwrap_or(is_mistral) { ("consolidated", consolidated) } else { ("model", others) };

    let sets = sets(&files);
    let is_one_set = matches!(&sets[..], [only] if only.is_whole());
    let index = format!("{stem}.safetensors.index.json");
    // An index can be large, and a complete listing of one whole set leaves it nothing to tell.
    if source.has(&index) && !(S::IS_COMPLETE && is_one_set) {
        let bytes = source.read(&index, MOST_INDEX_BYTES)?;
        let Index { weight_map, metadata } =
            serde_json::from_slice(&bytes).map_err(|_| source.problem_in(&index, "it is not a valid index"))?;
        let names: BTreeSet<_> = weight_map.into_values().collect();
        return Ok(listed(names, metadata["total_size"].as_f64()));
    }
    if sets.len() > 1 {
        doubts.push("there are several sets of weight files, and no index says which of them vLLM loads".into());
    }
    let main = sets.iter().find(|set| set.stem == stem && set.is_whole());
    if main.is_none() && !sets.iter().all(ShardSet::is_whole) {
        doubts.extend(S::IS_COMPLETE.then(|| "the Hub lists only some of the weight files".into()));
        return Ok(Shards::None);
    }
    Ok(listed(main.map_or(files.clone(), |set| set.names.clone()), None))
}

fn listed<'a>(names: impl IntoIterator<Item = &'a str>, total_bytes: Option<f64>) -> Shards {
    let names: Vec<_> = names.into_iter().map(str::to_owned).collect();
    if names.is_empty() { Shards::None } else { Shards::Listed { names, total_bytes } }
}

/// One file, or those whose names differ only in the `K` of `-K-of-N`.
#[derive(Default)]
struct ShardSet<'a> {
    stem: &'a str,
    names: Vec<&'a str>,
    numbers: BTreeSet<u32>,
    last: u32,
}

impl ShardSet<'_> {
    /// Most count from one. gpt-oss counts from zero, and still ends at `N`.
    fn is_whole(&self) -> bool {
        (1..=self.last).all(|number| self.numbers.contains(&number))
    }
}

fn sets<'a>(files: &[&'a str]) -> Vec<ShardSet<'a>> {
    let mut sets = BTreeMap::new();
    for name in files {
        let whole = name.trim_end_matches(".safetensors");
        let (stem, number, last) = split_shard_name(whole).unwrap_or((whole, 0, 0));
        let set = sets.entry((stem, last)).or_insert_with(|| ShardSet { stem, last, ..ShardSet::default() });
        set.names.push(name);
        set.numbers.insert(number);
    }
    sets.into_values().collect()
}

/// The three parts of `model-00001-of-00003`.
pub(super) fn split_shard_name(stem: &str) -> Option<(&str, u32, u32)> {
    let (start, last) = stem.rsplit_once("-of-")?;
    let (stem, number) = start.rsplit_once('-')?;
    Some((stem, number.parse().ok()?, last.parse().ok()?))
}
