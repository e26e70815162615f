//! The launchers that run now: one locked file each in `instances/` of the state folder.

use std::fs;
use std::io::{self};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::locked_file::{LockedFile, abandoned, entries, read_if_alive};
use super::{Served, Time, Worth};
use crate::ladder::Change;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Instance {
    pub model: String,
    pub url: Option<String>,
    pub phase: String,
    pub served: Option<Served>,
    /// Once it serves.
    #[serde(flatten)]
    pub worth: Option<Worth>,
    pub changes: Vec<Change>,
    /// The number of the launch, which is 0 before the first.
    pub launch: u32,
    pub pid: u32,
    pub host: String,
    pub started_at: Time,
}

/// Our own entry. It also clears away what killed launchers have left.
pub fn instance_file(state_dir: &Path) -> LockedFile {
    let folder = state_dir.join("instances");
    abandoned(&folder).for_each(|path| drop(fs::remove_file(path)));
    LockedFile::new(folder)
}

/// Those that are alive, oldest first.
pub fn running(state_dir: &Path) -> io::Result<Vec<Instance>> {
    let folder = state_dir.join("instances");
    let is_absent = |error: &io::Error| [io::ErrorKind::NotFound, io::ErrorKind::NotADirectory].contains(&error.kind());
    if let Some(error) = fs::read_dir(&folder).err().filter(|error| !is_absent(error)) {
        return Err(error);
    }

    let mut instances: Vec<_> = entries(&folder).filter_map(|path| read_if_alive::<Instance>(&path)).collect();
    instances.sort_by_key(|instance| instance.started_at);
    Ok(instances)
}
