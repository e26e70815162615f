//! The small JSON files of the state folder.

use std::io;
use std::path::Path;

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
    migration::parse(serde_json::from_slice(&files::read(path, MOST_BYTES).ok()?).ok()?).ok()
}

pub fn write(path: &Path, value: &impl Serialize) -> io::Result<()> {
    files::replace(path, (serde_json::to_string_pretty(value)? + "\n").as_bytes())
}
