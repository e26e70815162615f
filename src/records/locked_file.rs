//! A JSON file that is locked for as long as its writer lives.
//!
//! A lock, unlike a process number, means the same in every container and cannot outlast its holder.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::json_file::{self, MOST_BYTES};
use crate::host::files;

/// Dropping it removes the file, so one that is left without a lock is that of a launcher that was killed.
pub struct LockedFile {
    folder: PathBuf,
    path: PathBuf,
    locked: Option<File>,
}

impl LockedFile {
    pub fn new(folder: PathBuf) -> Self {
        Self { path: folder.join(format!("{:016x}.json", fastrand::u64(..))), folder, locked: None }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The new file is locked before it takes the old one's place, so that we never look dead.
    pub fn write(&mut self, value: &impl Serialize) -> io::Result<()> {
        files::create_private_folder(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.as_file().try_lock()?;
        file.write_all(&serde_json::to_vec(value)?)?;
        self.locked = Some(file.persist(&self.path)?);
        Ok(())
    }
}

impl Drop for LockedFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// The files that killed launchers have left in this folder.
pub fn abandoned(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    entries(folder).filter(|path| matches!(open_if_alive(path), Ok(None)))
}

pub fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    files::list(folder).into_iter().filter(|path| path.extension().is_some_and(|ending| ending == "json"))
}

pub fn read_if_alive<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let mut bytes = Vec::new();
    open_if_alive(path).ok()??.take(MOST_BYTES).read_to_end(&mut bytes).ok()?;
    json_file::parse(&bytes)
}

fn open_if_alive(path: &Path) -> io::Result<Option<File>> {
    for _ in 0..100 {
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        match file.try_lock_shared() {
            Err(TryLockError::WouldBlock) => return Ok(Some(file)),
            Err(TryLockError::Error(error)) => return Err(error),
            Ok(()) if files::is_at(&file, path) => return Ok(None),
            // Its writer has just replaced it.
            Ok(()) => {}
        }
    }
    Err(io::Error::other("it keeps being replaced"))
}
