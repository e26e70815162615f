//! Finds a model's files in a folder or the Hugging Face cache. It never uses the network.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{files, variable};
use crate::sizing::Checkpoint;
use crate::sizing::tensors::{Stored, Tally};
use crate::vllm::Flags;

const MOST_CONFIG_BYTES: u64 = 16 << 20;
/// Real headers stay under 1 MiB, and the indexes of the largest models under 30.
const MOST_HEADER_BYTES: u64 = 32 << 20;
const MOST_INDEX_BYTES: u64 = 64 << 20;

#[derive(Debug, Default)]
pub struct Found {
    pub checkpoint: Option<Checkpoint>,
    /// The commit, or for a plain folder its config and file sizes.
    pub revision: Option<String>,
    pub warnings: Vec<String>,
}

pub fn find(flags: &Flags, reads_headers: bool) -> Found {
    let mut found = Found::default();
    let folders = flags.model().map(|model| folders(model, flags)).unwrap_or_default();
    let config_folders =
        flags.text("hf-config-path").map_or_else(|| folders.clone(), |other| self::folders(other, flags));
    let Some(home) = config_folders.iter().find(|folder| folder.join("config.json").is_file()) else { return found };
    let path = home.join("config.json");
    let mut config = match read_json(&path, MOST_CONFIG_BYTES) {
        Ok(config) => config,
        Err(error) => {
            found.warnings.push(format!("cannot size the model: {}: {error}", path.display()));
            return found;
        }
    };
    // NVIDIA's quantizer describes its work in a file of its own.
    if let (Some(config), Ok(mut side)) =
        (config.as_object_mut(), read_json(&home.join("hf_quant_config.json"), MOST_CONFIG_BYTES))
    {
        config
            .entry("quantization_config")
            .or_insert(side.get_mut("quantization").map(Value::take).unwrap_or_default());
    }
    found.revision = Some(revision(home, &config));
    let layers = config["num_hidden_layers"].as_u64();
    let stored = folders.iter().filter(|_| reads_headers).find_map(|folder| {
        stored_in(folder, layers).unwrap_or_else(|error| {
            found
                .warnings
                .push(format!("cannot read the weights' headers, so their size comes from the config: {error}"));
            None
        })
    });
    found.checkpoint = Some(Checkpoint::new(config, stored, home.join("modules.json").exists(), flags));
    found
}

fn revision(folder: &Path, config: &Value) -> String {
    if folder.parent().is_some_and(|parent| parent.ends_with("snapshots")) {
        return files::name_of(folder).to_owned();
    }
    let bytes: u64 = weight_files(folder).iter().filter_map(|path| path.metadata().ok()).map(|file| file.len()).sum();
    format!("{bytes} {config}")
}

/// With `--download-dir` the weights go there, while the config stays in the usual cache.
pub(super) fn folders(model: &str, flags: &Flags) -> Vec<PathBuf> {
    if Path::new(model).is_dir() {
        return vec![model.into()];
    }
    let cache_home =
        variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let hub = (variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE")).map(PathBuf::from))
        .or_else(|| Some(PathBuf::from(variable("HF_HOME")?).join("hub")))
        .or_else(|| Some(cache_home?.join("huggingface/hub")));
    let revision = flags.text("revision").unwrap_or("main");
    let snapshot = |cache: PathBuf| {
        let repository = cache.join(format!("models--{}", model.replace('/', "--")));
        let commit = files::read_text(repository.join("refs").join(revision)).unwrap_or_else(|| revision.to_owned());
        Some(repository.join("snapshots").join(commit.trim())).filter(|folder| folder.is_dir())
    };
    flags.text("download-dir").map(PathBuf::from).into_iter().chain(hub).filter_map(snapshot).collect()
}

fn read_json(path: &Path, most_bytes: u64) -> io::Result<Value> {
    let bytes = files::read(path, most_bytes)?;
    // Python writes infinite limits in a form that is not JSON.
    let text = String::from_utf8_lossy(&bytes).replace("-Infinity", "null").replace("Infinity", "null");
    Ok(serde_json::from_str(text.trim_start_matches('\u{feff}'))?)
}

fn weight_files(folder: &Path) -> Vec<PathBuf> {
    files::list(folder)
        .into_iter()
        .filter(|path| files::name_of(path).ends_with(".safetensors") && path.is_file())
        .collect()
}

/// `None` while the download is incomplete.
fn stored_in(folder: &Path, layers: Option<u64>) -> Result<Option<Stored>, String> {
    let mut shards = weight_files(folder);
    // Mistral ships the same weights twice.
    if shards.iter().any(|path| files::name_of(path).starts_with("model")) {
        shards.retain(|path| files::name_of(path).starts_with("model"));
    }
    let index = folder.join("model.safetensors.index.json");
    if !is_one_whole_set(&shards) && index.is_file() {
        let index = read_json(&index, MOST_INDEX_BYTES).map_err(|error| format!("{}: {error}", index.display()))?;
        let named: BTreeSet<_> =
            index["weight_map"].as_object().into_iter().flatten().filter_map(|(_, shard)| shard.as_str()).collect();
        shards = named.into_iter().map(|name| folder.join(name)).collect();
        if shards.is_empty() || !shards.iter().all(|shard| shard.is_file()) {
            return Ok(index["metadata"]["total_size"].as_f64().map(Stored::by_index));
        }
    } else if !is_one_whole_set(&shards)
        && (shards.is_empty() || shards.iter().any(|path| files::name_of(path).contains("-of-")))
    {
        return Ok(None);
    }
    let mut tally = Tally::default();
    for shard in shards {
        let added = header(&shard).and_then(|header| Ok(tally.add_header(&header, layers)?));
        added.map_err(|error| format!("{}: {error}", shard.display()))?;
    }
    Ok(Some(tally.total()))
}

/// Whether every name ends `-of-N` and there are N of them, which saves reading a large index.
fn is_one_whole_set(shards: &[PathBuf]) -> bool {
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
