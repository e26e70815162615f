//! One revision of a model on the Hub: its listing, its small files and the headers of its weights.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::thread;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::Value;

use super::client::{CONNECTIONS, Client};
use crate::host::checkpoint::Described;
use crate::host::checkpoint::gguf::{self, Wanted};
use crate::host::checkpoint::layout::{self, Formats, MOST_CONFIG_BYTES, MOST_HEADER_BYTES, Shards, Source};
use crate::model::{Stored, Tensors};

/// The Hub puts 1,000 files on a page.
const MOST_PAGES: usize = 100;
/// Holds the header of a shard of some 500 tensors. A longer one takes a second request.
const FIRST_READ_BYTES: u64 = 64 << 10;
const ESCAPED_IN_REVISION: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED_IN_REVISION.remove(b'/');

pub struct Repository<'a> {
    client: &'a Client,
    name: &'a str,
    escaped_revision: String,
    sizes: BTreeMap<String, u64>,
}

#[derive(Deserialize)]
struct Entry {
    path: String,
    #[serde(default)]
    size: u64,
}

/// The commit at which a branch or a tag is now.
pub fn commit(client: &Client, name: &str, branch: &str) -> Result<String, String> {
    let path = format!("api/models/{name}/revision/{}", utf8_percent_encode(branch, ESCAPED_IN_REVISION));
    let about: Value = serde_json::from_slice(&client.get_whole(&path, MOST_CONFIG_BYTES)?).unwrap_or_default();
    Ok(about["sha"].as_str().ok_or("the Hub names no commit")?.to_owned())
}

impl<'a> Repository<'a> {
    pub fn open(client: &'a Client, name: &'a str, revision: &str, lists_subfolders: bool) -> Result<Self, String> {
        let escaped_revision = utf8_percent_encode(revision, ESCAPED_IN_REVISION).to_string();
        let mut query = if lists_subfolders { "?recursive=true".to_owned() } else { String::new() };
        let mut sizes = BTreeMap::new();
        for _ in 0..MOST_PAGES {
            let page = client.get_page(&format!("api/models/{name}/tree/{escaped_revision}{query}"), MOST_CONFIG_BYTES);
            let (listing, next) = page.map_err(|problem| format!("{name}: {problem}"))?;
            let entries: Vec<Entry> = serde_json::from_slice(&listing)
                .map_err(|_| format!("{name}: the Hub's answer is not a list of files"))?;
            sizes.extend(entries.into_iter().map(|entry| (entry.path, entry.size)));
            let Some(next) = next else { return Ok(Self { client, name, escaped_revision, sizes }) };
            query = format!("?{next}");
        }
        Err(format!("{name}: the Hub's list of files has more than {MOST_PAGES} pages"))
    }

    pub fn gguf(&self, wanted: Wanted) -> Result<Stored, String> {
        let paths = self.sizes.keys().map(PathBuf::from);
        let found = gguf::find_among(paths, |path| self.sizes.get(path.to_str()?).copied(), wanted);
        found.map(|gguf| Stored::Gguf(gguf.bytes)).ok_or_else(|| format!("{} has no GGUF file of that name", self.name))
    }

    /// `None` where the weights are in another format.
    pub fn safetensors(
        &self,
        described: &mut Described,
        formats: Formats,
        most_shards: usize,
    ) -> Result<Option<Stored>, String> {
        let Shards::Listed { names, .. } = layout::shards(self, formats, &mut described.doubts)? else {
            return Ok(None);
        };
        if names.len() > most_shards {
            let bytes: Option<f64> = names.iter().map(|name| Some(*self.sizes.get(name)? as f64)).sum();
            return Ok(bytes.map(Stored::Index));
        }
        self.tensors(&names, &described.files.config).map(|tensors| Some(Stored::Tensors(tensors)))
    }

    fn tensors(&self, shards: &[String], config: &Value) -> Result<Tensors, String> {
        let tensors = Mutex::new(Tensors::new(config));
        let add = |shard: &String| {
            let header = self.header(shard).map_err(|problem| self.problem_in(shard, &problem))?;
            let added = tensors.lock().unwrap_or_else(PoisonError::into_inner).add_header(&header);
            added.map_err(|_| self.problem_in(shard, "its header is not valid"))
        };
        thread::scope(|scope| {
            let readers: Vec<_> = shards
                .chunks(shards.len().div_ceil(CONNECTIONS))
                .map(|chunk| thread::Builder::new().spawn_scoped(scope, move || chunk.iter().try_for_each(add)))
                .collect();
            readers.into_iter().try_for_each(|reader| {
                reader.ok().and_then(|reader| reader.join().ok()).ok_or("no thread could read the headers")?
            })
        })?;
        Ok(tensors.into_inner().unwrap_or_else(PoisonError::into_inner))
    }

    /// A safetensors file begins with the length of its header, in eight bytes.
    fn header(&self, shard: &str) -> Result<Vec<u8>, String> {
        let path = self.path_of(shard);
        let mut start = self.client.get_start(&path, FIRST_READ_BYTES)?;
        let length = start.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
        let end = 8 + length.filter(|length| *length <= MOST_HEADER_BYTES).ok_or("it is not a safetensors file")?;
        if end > FIRST_READ_BYTES {
            start = self.client.get_start(&path, end)?;
        }
        Ok(start.get(8..end as usize).ok_or("its header is cut short")?.to_vec())
    }

    fn path_of(&self, file: &str) -> String {
        format!("{}/resolve/{}/{}", self.name, self.escaped_revision, utf8_percent_encode(file, ESCAPED_IN_PATH))
    }
}

impl Source for Repository<'_> {
    const IS_COMPLETE: bool = true;

    fn names(&self) -> impl Iterator<Item = &str> {
        self.sizes.keys().map(String::as_str)
    }

    fn has(&self, name: &str) -> bool {
        self.sizes.contains_key(name)
    }

    fn read(&self, name: &str, most_bytes: u64) -> Result<Vec<u8>, String> {
        self.client.get_whole(&self.path_of(name), most_bytes).map_err(|problem| self.problem_in(name, &problem))
    }

    fn problem_in(&self, name: &str, problem: &str) -> String {
        format!("{}/{name}: {problem}", self.name)
    }
}
