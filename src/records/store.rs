//! Records on disk: one JSON file each, replaced atomically, so that instances need no lock.

use std::io;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::json_file::{self, MOST_BYTES};
use super::{Places, Record, SCHEMA, Time, migration};
use crate::host::files;

#[derive(Clone, Debug)]
pub struct Store {
    folder: PathBuf,
}

#[derive(Default)]
pub struct Listing {
    /// Newest first, and last those from a clock that ran ahead.
    pub records: Vec<(PathBuf, Record)>,
    /// Files that we cannot use and never overwrite, each with the reason.
    pub set_aside: Vec<(PathBuf, String)>,
}

impl Listing {
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.set_aside.iter().map(|(path, why)| format!("leaving {} aside: {why}", path.display()))
    }
}

impl Store {
    pub fn new(state_dir: &Path) -> Self {
        Self { folder: state_dir.join("records") }
    }

    /// The records in all of these places whose key starts so.
    pub fn list(places: &Places, key_prefix: &str) -> Listing {
        let mut listing = Listing::default();
        let is_record = |path: &PathBuf| {
            files::name_of(path).starts_with(key_prefix) && path.extension().is_some_and(|end| end == "json")
        };
        for path in places.all().flat_map(|folder| files::list(&Self::new(folder).folder)).filter(is_record) {
            match read(&path) {
                Ok(record) => listing.records.push((path, record)),
                Err(why) => listing.set_aside.push((path, why)),
            }
        }
        let soon = Time::soon();
        listing.records.sort_by_key(|(_, record)| (record.served_at > soon, std::cmp::Reverse(record.served_at)));
        listing
    }

    /// Takes the first of `KEY.json`, `KEY.2.json` and so on that is not a file set aside.
    pub fn save(&self, record: &Record) -> io::Result<()> {
        let names =
            (1..100).map(|n| if n == 1 { format!("{}.json", record.key) } else { format!("{}.{n}.json", record.key) });
        let path = names.map(|name| self.folder.join(name)).find(|path| !path.exists() || read(path).is_ok());
        let path = path.ok_or_else(|| io::Error::other("too many damaged records"))?;
        json_file::write(&path, record)
    }

    /// Damaged and newer files stay.
    pub fn remove(&self, key: &str) -> io::Result<()> {
        let is_record = |path: &PathBuf| files::name_of(path).starts_with(key) && read(path).is_ok();
        files::list(&self.folder).into_iter().filter(is_record).try_for_each(std::fs::remove_file)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }
}

fn read(path: &Path) -> Result<Record, String> {
    let damaged = |error: &dyn std::fmt::Display| format!("it is damaged ({error}); delete it to silence this");
    if !path.is_file() {
        return Err(damaged(&"not a file"));
    }
    let bytes = files::read(path, MOST_BYTES).map_err(|error| format!("it cannot be read ({error})"))?;
    let value: Value = serde_json::from_slice(&bytes).map_err(|error| damaged(&error))?;
    match value["schema"].as_u64() {
        Some(schema) if schema > SCHEMA => Err(format!("a newer vllm-ladder wrote it (format {schema})")),
        _ => migration::record(value).map_err(|error| damaged(&error)),
    }
}
