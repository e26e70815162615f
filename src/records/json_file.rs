//! The small JSON files of the state folder.

use std::io;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::migration;
use crate::host::files;

pub const MOST_BYTES: u64 = 4 << 20;

/// Only a regular file is opened, since a FIFO would block.
pub fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    if !path.is_file() {
        return None;
    }
    parse(&files::read(path, MOST_BYTES).ok()?)
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    serde_json::from_slice(bytes).and_then(migration::parse).ok()
}

/// Each file in the folder that can be read as a `T`.
pub fn read_all<T: DeserializeOwned>(folder: &Path) -> Vec<(PathBuf, T)> {
    files::list(folder).into_iter().filter_map(|path| read(&path).map(|value| (path, value))).collect()
}

pub fn write(path: &Path, value: &impl Serialize) -> io::Result<()> {
    files::replace(path, (serde_json::to_string_pretty(value)? + "\n").as_bytes())
}
