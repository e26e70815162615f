//! One revision of a model on the Hub: its listing, its small files and the headers of its weights.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::thread;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::Value;

use super::client::{CONNECTIONS, Client};
use crate::host::checkpoint::{self, INDEX, MOST_CONFIG_BYTES, MOST_HEADER_BYTES, MOST_INDEX_BYTES, SIDE_FILES};
use crate::host::gguf::{self, Wanted};
use crate::model::{Files, Stored, Tensors};

/// Holds the header of a shard of some 500 tensors. A longer one takes a second request.
const FIRST_READ_BYTES: u64 = 64 << 10;
const ESCAPED_IN_REVISION: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED_IN_REVISION.remove(b'/');

pub struct Repository<'a> {
    client: &'a Client,
    name: &'a str,
    escaped_revision: String,
    sizes: BTreeMap<PathBuf, u64>,
}

#[derive(Deserialize)]
struct Entry {
    path: PathBuf,
    #[serde(default)]
    size: u64,
}

impl<'a> Repository<'a> {
    pub fn open(client: &'a Client, name: &'a str, revision: &str, lists_subfolders: bool) -> Result<Self, String> {
        let escaped_revision = utf8_percent_encode(revision, ESCAPED_IN_REVISION).to_string();
        let query = if lists_subfolders { "?recursive=true" } else { "" };
        let listing = client.whole(&format!("api/models/{name}/tree/{escaped_revision}{query}"), MOST_CONFIG_BYTES);
        let entries: Vec<Entry> = serde_json::from_slice(&listing.map_err(|problem| format!("{name}: {problem}"))?)
            .map_err(|_| format!("{name}: the Hub's answer is not a list of files"))?;
        let sizes = entries.into_iter().map(|entry| (entry.path, entry.size)).collect();
        Ok(Self { client, name, escaped_revision, sizes })
    }

    /// Everything but the weights.
    pub fn describe(&self) -> Result<Files, String> {
        if !self.has("config.json") {
            return Err(format!("{} has no config.json; name a model that has with `--hf-config-path`", self.name));
        }
        let config = self.json("config.json", MOST_CONFIG_BYTES)?;
        let mut beside = BTreeMap::new();
        for name in SIDE_FILES.into_iter().filter(|name| self.has(name)) {
            beside.insert(name, self.json(name, MOST_CONFIG_BYTES)?);
        }
        Ok(checkpoint::describe(config, |name| beside.get(name).cloned()))
    }

    pub fn gguf(&self, wanted: Wanted) -> Result<Stored, String> {
        let bytes = gguf::bytes_among(self.sizes.keys().cloned(), |path| self.sizes.get(path).copied(), wanted);
        bytes.map(Stored::Gguf).ok_or_else(|| format!("{} has no GGUF file of that name", self.name))
    }

    /// `None` where the weights are in another format.
    pub fn safetensors(&self, config: &Value, most_shards: usize) -> Result<Option<Stored>, String> {
        let mut shards = checkpoint::shards_among(self.sizes.keys().cloned());
        if !checkpoint::is_one_whole_set(&shards) && self.has(INDEX) {
            let index = self.json(INDEX, MOST_INDEX_BYTES)?;
            shards = checkpoint::shards_named_in(&index).into_iter().map(PathBuf::from).collect();
        }
        if shards.is_empty() {
            return Ok(None);
        }
        if shards.len() > most_shards {
            let bytes: Option<f64> = shards.iter().map(|shard| Some(*self.sizes.get(shard)? as f64)).sum();
            return Ok(bytes.map(Stored::Index));
        }
        self.tensors(&shards, config).map(|tensors| Some(Stored::Tensors(tensors)))
    }

    fn tensors(&self, shards: &[PathBuf], config: &Value) -> Result<Tensors, String> {
        let tensors = Mutex::new(Tensors::new(config));
        let add = |shard: &PathBuf| {
            let header = self.header(shard).map_err(|problem| self.about(shard, &problem))?;
            let added = tensors.lock().unwrap_or_else(PoisonError::into_inner).add_header(&header);
            added.map_err(|_| self.about(shard, "its header is not valid"))
        };
        thread::scope(|scope| {
            let start = |share: &'_ [PathBuf]| {
                let share = share.to_vec();
                thread::Builder::new().spawn_scoped(scope, move || share.iter().try_for_each(add))
            };
            let readers: Vec<_> = shards.chunks(shards.len().div_ceil(CONNECTIONS)).map(start).collect();
            readers.into_iter().try_for_each(|reader| {
                reader.ok().and_then(|reader| reader.join().ok()).ok_or("no thread could read the headers")?
            })
        })?;
        Ok(tensors.into_inner().unwrap_or_else(PoisonError::into_inner))
    }

    /// A safetensors file begins with the length of its header, in eight bytes.
    fn header(&self, shard: &Path) -> Result<Vec<u8>, String> {
        let path = self.path_of(shard);
        let mut start = self.client.start(&path, FIRST_READ_BYTES)?;
        let length = start.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
        let end = 8 + length.filter(|length| *length <= MOST_HEADER_BYTES).ok_or("it is not a safetensors file")?;
        if end > FIRST_READ_BYTES {
            start = self.client.start(&path, end)?;
        }
        Ok(start.get(8..end as usize).ok_or("its header is cut short")?.to_vec())
    }

    fn json(&self, name: &str, most_bytes: u64) -> Result<Value, String> {
        let file = Path::new(name);
        let bytes = self.client.whole(&self.path_of(file), most_bytes).map_err(|problem| self.about(file, &problem))?;
        checkpoint::parse_json(&bytes).map_err(|_| self.about(file, "it is not valid JSON"))
    }

    fn has(&self, name: &str) -> bool {
        self.sizes.contains_key(Path::new(name))
    }

    fn path_of(&self, file: &Path) -> String {
        let file = file.to_string_lossy();
        format!("{}/resolve/{}/{}", self.name, self.escaped_revision, utf8_percent_encode(&file, ESCAPED_IN_PATH))
    }

    fn about(&self, file: &Path, problem: &str) -> String {
        format!("{}/{}: {problem}", self.name, file.display())
    }
}
