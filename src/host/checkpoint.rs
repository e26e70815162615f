//! Finds a model's files in a folder or the Hugging Face cache. It never uses the network, but says what is lacking.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{files, gguf, variable};
use crate::model::{Files, Model, Speculation, Stored, Tensors};
use crate::vllm::{Flags, Release};

pub(super) const MOST_CONFIG_BYTES: u64 = 16 << 20;
/// Real headers stay under 1 MiB, and the indexes of the largest models under 30.
pub(super) const MOST_HEADER_BYTES: u64 = 32 << 20;
pub(super) const MOST_INDEX_BYTES: u64 = 64 << 20;
pub(super) const INDEX: &str = "model.safetensors.index.json";
/// The files that [`describe`] asks for.
pub(super) const SIDE_FILES: [&str; 4] =
    ["hf_quant_config.json", "preprocessor_config.json", "modules.json", "sentence_bert_config.json"];

/// What the Hub gave, by the model's name.
pub type Fetched = BTreeMap<String, Files>;

/// A checkpoint whose config or weights are not on this machine.
#[derive(Debug)]
pub struct Incomplete {
    pub name: String,
    /// The folder or repository of its config.
    pub config_name: String,
    pub revision: Option<String>,
    pub local: Option<Files>,
    pub has_weights: bool,
}

#[derive(Debug, Default)]
pub struct Found {
    pub model: Option<Model>,
    /// The commit, or for a plain folder its config and file sizes.
    pub revision: Option<String>,
    pub incomplete: Vec<Incomplete>,
    pub warnings: Vec<String>,
}

pub fn find(flags: &Flags, release: Option<Release>, reads_headers: bool, fetched: &Fetched) -> Found {
    let mut found = Found::default();
    let mut reader = Reader { flags, reads_headers, fetched, found: &mut found };
    let (files, revision) =
        reader.read(flags.model().unwrap_or_default(), flags.text("hf-config-path"), flags.text("revision"));
    let draft_revision = flags.json("speculative-config").remove("revision").unwrap_or_default();
    let draft = Speculation::read(flags)
        .and_then(|speculation| reader.read(&speculation.model?, None, draft_revision.as_str()).0);
    found.revision = revision;
    let Some(mut files) = files else { return found };
    files.draft = draft.map(Box::new);
    found.model = Some(Model::new(&files, flags, release));
    found
}

struct Reader<'a> {
    flags: &'a Flags,
    reads_headers: bool,
    fetched: &'a Fetched,
    found: &'a mut Found,
}

impl Reader<'_> {
    /// A checkpoint's files, and its revision. The revision keys records, so it never comes from the Hub.
    fn read(
        &mut self,
        name: &str,
        config_name: Option<&str>,
        revision: Option<&str>,
    ) -> (Option<Files>, Option<String>) {
        let (repository, gguf) = gguf::split(name);
        let config_name = config_name.unwrap_or(&repository);
        let home =
            folders(config_name, revision, self.flags).into_iter().find(|folder| folder.join("config.json").is_file());
        let local = home.as_ref().and_then(|home| self.describe(home));
        let local_revision = home.zip(local.as_ref()).map(|(home, files)| self::revision(&home, &files.config));
        let mut files = self.fetched.get(name).or(local.as_ref()).cloned();

        let folders = folders(&repository, revision, self.flags);
        let stored = match (gguf, &files) {
            (Some(wanted), _) => folders.iter().find_map(|folder| gguf::bytes(folder, wanted)).map(Stored::Gguf),
            (None, Some(files)) if self.reads_headers => {
                folders.iter().find_map(|folder| self.stored(folder, &files.config))
            }
            _ => None,
        };
        let has_weights = matches!(stored, Some(Stored::Tensors(_) | Stored::Gguf(_)))
            || gguf.is_none() && folders.iter().any(|folder| has_pickled_weights(folder));
        if let Some(files) = &mut files {
            files.stored = if has_weights { stored } else { files.stored.or(stored) };
        }
        if local.is_none() || !has_weights {
            let (config_name, revision) = (config_name.into(), revision.map(str::to_owned));
            self.found.incomplete.push(Incomplete { name: name.into(), config_name, revision, local, has_weights });
        }
        (files, local_revision)
    }

    fn describe(&mut self, folder: &Path) -> Option<Files> {
        let path = folder.join("config.json");
        let warn =
            |error: &io::Error| self.found.warnings.push(format!("cannot size the model: {}: {error}", path.display()));
        let config = read_json(&path, MOST_CONFIG_BYTES).inspect_err(warn).ok()?;
        let beside = |name: &str| {
            let path = folder.join(name);
            path.exists().then(|| read_json(&path, MOST_CONFIG_BYTES).unwrap_or_default())
        };
        Some(describe(config, beside))
    }

    fn stored(&mut self, folder: &Path, config: &Value) -> Option<Stored> {
        stored_in(folder, config).unwrap_or_else(|error| {
            let warning = format!("cannot read the weights' headers, so their size comes from the config: {error}");
            self.found.warnings.push(warning);
            None
        })
    }
}

/// Everything but the weights, from a config and those of the [`SIDE_FILES`] that exist.
pub(super) fn describe(mut config: Value, beside: impl Fn(&str) -> Option<Value>) -> Files {
    let [quantization, processor, modules, sentence] = SIDE_FILES.map(beside);
    // NVIDIA's quantizer describes its work in a file of its own.
    if let (Some(config), Some(side)) = (config.as_object_mut(), quantization.filter(Value::is_object)) {
        config.entry("quantization_config").or_insert(side["quantization"].clone());
    }
    Files {
        config,
        processor: processor.unwrap_or_default(),
        is_sentence_model: modules.is_some(),
        sentence_length: sentence.and_then(|sentence| sentence["max_seq_length"].as_u64()),
        ..Files::default()
    }
}

fn revision(folder: &Path, config: &Value) -> String {
    if folder.parent().is_some_and(|parent| parent.ends_with("snapshots")) {
        return files::name_of(folder).to_owned();
    }
    let bytes: u64 = weight_files(folder).iter().filter_map(|path| path.metadata().ok()).map(|file| file.len()).sum();
    format!("{bytes} {config}")
}

/// With `--download-dir` the weights go there, while the config stays in the usual cache.
pub(super) fn folders(model: &str, revision: Option<&str>, flags: &Flags) -> Vec<PathBuf> {
    if Path::new(model).is_dir() {
        return vec![model.into()];
    }
    let hub = (variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE")).map(PathBuf::from))
        .or_else(|| Some(hf_home()?.join("hub")));
    let revision = revision.unwrap_or("main");
    let snapshot = |cache: PathBuf| {
        let repository = cache.join(format!("models--{}", model.replace('/', "--")));
        let commit = files::read_text(repository.join("refs").join(revision)).unwrap_or_else(|| revision.to_owned());
        Some(repository.join("snapshots").join(commit.trim())).filter(|folder| folder.is_dir())
    };
    flags.text("download-dir").map(PathBuf::from).into_iter().chain(hub).filter_map(snapshot).collect()
}

pub(super) fn hf_home() -> Option<PathBuf> {
    let cache_home =
        || variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")));
    variable("HF_HOME").map(PathBuf::from).or_else(|| Some(cache_home()?.join("huggingface")))
}

fn read_json(path: &Path, most_bytes: u64) -> io::Result<Value> {
    parse_json(&files::read(path, most_bytes)?)
}

pub(super) fn parse_json(bytes: &[u8]) -> io::Result<Value> {
    // Python writes infinite limits in a form that is not JSON.
    let text = encoding_rs::UTF_8.decode(bytes).0.replace("-Infinity", "null").replace("Infinity", "null");
    Ok(serde_json::from_str(&text)?)
}

fn weight_files(folder: &Path) -> Vec<PathBuf> {
    files::list(folder)
        .into_iter()
        .filter(|path| files::name_of(path).ends_with(".safetensors") && path.is_file())
        .collect()
}

/// Weights in PyTorch's own format, whose size only the config tells.
fn has_pickled_weights(folder: &Path) -> bool {
    let is_pickled = |path: &PathBuf| path.extension().is_some_and(|ending| ending == "bin" || ending == "pt");
    files::list(folder).iter().any(is_pickled)
}

pub(super) fn shards_among(paths: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
    let mut shards: Vec<_> = paths.into_iter().filter(|path| files::name_of(path).ends_with(".safetensors")).collect();
    // Mistral ships the same weights twice.
    if shards.iter().any(|path| files::name_of(path).starts_with("model")) {
        shards.retain(|path| files::name_of(path).starts_with("model"));
    }
    shards
}

pub(super) fn shards_named_in(index: &Value) -> BTreeSet<&str> {
    index["weight_map"].as_object().into_iter().flatten().filter_map(|(_, shard)| shard.as_str()).collect()
}

/// `None` while the download is incomplete.
fn stored_in(folder: &Path, config: &Value) -> Result<Option<Stored>, String> {
    let mut shards = shards_among(weight_files(folder));
    let (index, is_whole) = (folder.join(INDEX), is_one_whole_set(&shards));
    let is_numbered = shards.iter().any(|path| files::name_of(path).contains("-of-"));
    if !is_whole && index.is_file() {
        let index = read_json(&index, MOST_INDEX_BYTES).map_err(|error| format!("{}: {error}", index.display()))?;
        shards = shards_named_in(&index).into_iter().map(|name| folder.join(name)).collect();
        if shards.is_empty() || !shards.iter().all(|shard| shard.is_file()) {
            return Ok(index["metadata"]["total_size"].as_f64().map(Stored::Index));
        }
    } else if shards.is_empty() || is_numbered && !is_whole {
        return Ok(None);
    }
    let mut tensors = Tensors::new(config);
    for shard in shards {
        let added = header(&shard).and_then(|header| Ok(tensors.add_header(&header)?));
        added.map_err(|error| format!("{}: {error}", shard.display()))?;
    }
    Ok(Some(Stored::Tensors(tensors)))
}

/// Whether every name ends `-of-N` and there are N of them, which saves reading a large index.
pub(super) fn is_one_whole_set(shards: &[PathBuf]) -> bool {
    let count = |path: &PathBuf| {
        files::name_of(path).rsplit_once("-of-")?.1.strip_suffix(".safetensors")?.parse::<usize>().ok()
    };
    !shards.is_empty() && shards.iter().all(|shard| count(shard) == Some(shards.len()))
}

fn header(path: &Path) -> io::Result<Vec<u8>> {
    let mut file = File::open(path)?;
    let mut length = [0; 8];
    file.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    if length > MOST_HEADER_BYTES.min(file.metadata()?.len()) {
        return Err(io::Error::other(format!("its header claims {length} bytes")));
    }
    let mut header = vec![0; length as usize];
    file.read_exact(&mut header).map(|()| header)
}
