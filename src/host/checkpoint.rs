//! Finds a model's files in a folder or the Hugging Face cache. It never uses the network.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{files, gguf, variable};
use crate::model::{Files, Model, Speculation, Stored, Tensors};
use crate::sizing::Checkpoint;
use crate::vllm::{Flags, Release};

const MOST_CONFIG_BYTES: u64 = 16 << 20;
/// Real headers stay under 1 MiB, and the indexes of the largest models under 30.
const MOST_HEADER_BYTES: u64 = 32 << 20;
const MOST_INDEX_BYTES: u64 = 64 << 20;

#[derive(Debug, Default)]
pub struct Found {
    pub checkpoint: Option<Checkpoint>,
    pub model: Option<Model>,
    /// The commit, or for a plain folder its config and file sizes.
    pub revision: Option<String>,
    pub warnings: Vec<String>,
}

pub fn find(flags: &Flags, release: Option<Release>, reads_headers: bool) -> Found {
    let mut found = Found::default();
    let mut reader = Reader { flags, reads_headers, warnings: &mut found.warnings };
    let revision = flags.text("revision");
    let Some((home, mut files)) =
        reader.read(flags.model().unwrap_or_default(), flags.text("hf-config-path"), revision)
    else {
        return found;
    };
    let draft = Speculation::read(flags).and_then(|speculation| reader.read(&speculation.model?, None, None));
    files.draft = draft.map(|(_, files)| Box::new(files));
    found.revision = Some(self::revision(&home, &files.config));
    let model = Model::new(&files, flags, release);
    found.checkpoint = Some(Checkpoint::of(files, &model, flags));
    found.model = Some(model);
    found
}

struct Reader<'a> {
    flags: &'a Flags,
    reads_headers: bool,
    warnings: &'a mut Vec<String>,
}

impl Reader<'_> {
    /// A checkpoint's files, and the folder of its config.
    fn read(&mut self, name: &str, config_name: Option<&str>, revision: Option<&str>) -> Option<(PathBuf, Files)> {
        let (repository, gguf) = gguf::split(name);
        let folders = folders(&repository, revision, self.flags);
        let config_folders =
            config_name.map_or_else(|| folders.clone(), |other| self::folders(other, revision, self.flags));
        let home = config_folders.into_iter().find(|folder| folder.join("config.json").is_file())?;
        let config = self.config(&home)?;
        let beside = |name: &str| read_json(&home.join(name), MOST_CONFIG_BYTES).unwrap_or_default();
        let stored = match gguf {
            Some(wanted) => folders.iter().find_map(|folder| gguf::bytes(folder, wanted)).map(Stored::Gguf),
            None if self.reads_headers => folders.iter().find_map(|folder| self.stored(folder, &config)),
            None => None,
        };
        let files = Files {
            config,
            processor: beside("preprocessor_config.json"),
            stored,
            is_sentence_model: home.join("modules.json").exists(),
            sentence_length: beside("sentence_bert_config.json")["max_seq_length"].as_u64(),
            draft: None,
        };
        Some((home, files))
    }

    fn config(&mut self, folder: &Path) -> Option<Value> {
        let path = folder.join("config.json");
        let warn =
            |error: &io::Error| self.warnings.push(format!("cannot size the model: {}: {error}", path.display()));
        let mut config = read_json(&path, MOST_CONFIG_BYTES).inspect_err(warn).ok()?;
        // NVIDIA's quantizer describes its work in a file of its own.
        if let (Some(config), Ok(mut side)) =
            (config.as_object_mut(), read_json(&folder.join("hf_quant_config.json"), MOST_CONFIG_BYTES))
        {
            config
                .entry("quantization_config")
                .or_insert(side.get_mut("quantization").map(Value::take).unwrap_or_default());
        }
        Some(config)
    }

    fn stored(&mut self, folder: &Path, config: &Value) -> Option<Stored> {
        stored_in(folder, config).unwrap_or_else(|error| {
            self.warnings
                .push(format!("cannot read the weights' headers, so their size comes from the config: {error}"));
            None
        })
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
    let cache_home =
        variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let hub = (variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE")).map(PathBuf::from))
        .or_else(|| Some(PathBuf::from(variable("HF_HOME")?).join("hub")))
        .or_else(|| Some(cache_home?.join("huggingface/hub")));
    let revision = revision.unwrap_or("main");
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
fn stored_in(folder: &Path, config: &Value) -> Result<Option<Stored>, String> {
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
            return Ok(index["metadata"]["total_size"].as_f64().map(Stored::Index));
        }
    } else if !is_one_whole_set(&shards)
        && (shards.is_empty() || shards.iter().any(|path| files::name_of(path).contains("-of-")))
    {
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
