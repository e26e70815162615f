//! The launchers that run now: one file each in `instances/` of the state folder, locked for as long as its writer lives.
//!
//! A lock, unlike a process number, means the same in every container and cannot outlast its holder.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::json_file::MOST_BYTES;
use super::{Served, Time};
use crate::host::files;
use crate::ladder::Change;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Instance {
    pub model: String,
    pub url: Option<String>,
    pub phase: String,
    pub served: Option<Served>,
    pub changes: Vec<Change>,
    /// The number of the launch, which is 0 before the first.
    pub launch: u32,
    pub pid: u32,
    pub host: String,
    pub started_at: Time,
}

/// Our own entry. Dropping it takes us off the list.
pub struct InstanceFile {
    folder: PathBuf,
    path: PathBuf,
    locked: Option<File>,
}

impl InstanceFile {
    /// Also clears away what killed launchers have left.
    pub fn new(state_dir: &Path) -> Self {
        let folder = state_dir.join("instances");
        for path in entries(&folder).filter(|path| matches!(open_if_alive(path), Ok(None))) {
            let _ = fs::remove_file(path);
        }
        Self { path: folder.join(format!("{:016x}.json", fastrand::u64(..))), folder, locked: None }
    }

    /// The new file is locked before it takes the old one's place, so that we never look dead.
    pub fn write(&mut self, instance: &Instance) -> io::Result<()> {
        files::create_private_folder(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.as_file().try_lock()?;
        file.write_all(&serde_json::to_vec(instance)?)?;
        self.locked = Some(file.persist(&self.path)?);
        Ok(())
    }
}

impl Drop for InstanceFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Those that are alive, oldest first.
pub fn running(state_dir: &Path) -> io::Result<Vec<Instance>> {
    let folder = state_dir.join("instances");
    let is_absent = |error: &io::Error| [io::ErrorKind::NotFound, io::ErrorKind::NotADirectory].contains(&error.kind());
    if let Some(error) = fs::read_dir(&folder).err().filter(|error| !is_absent(error)) {
        return Err(error);
    }
    let read = |path: PathBuf| {
        let file = open_if_alive(&path).ok().flatten()?;
        serde_json::from_reader::<_, Instance>(BufReader::new(file.take(MOST_BYTES))).ok()
    };
    let mut instances: Vec<_> = entries(&folder).filter_map(read).collect();
    instances.sort_by_key(|instance| instance.started_at);
    Ok(instances)
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    files::list(folder).into_iter().filter(|path| path.extension().is_some_and(|ending| ending == "json"))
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
