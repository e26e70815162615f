//! The launches that are starting now: one locked file each in `starting/` of the state folder.
//!
//! Kubernetes has the kernel kill a whole container that runs out of RAM. Such a file is then the only trace.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::locked_file::{self, LockedFile};
use super::{Time, json_file};

#[derive(Serialize, Deserialize)]
pub struct Start {
    pub key: String,
    pub steps: Vec<String>,
    pub time: Time,
}

pub struct Starts {
    folder: PathBuf,
}

impl Starts {
    pub fn new(state_dir: &Path) -> Self {
        Self { folder: state_dir.join("starting") }
    }

    /// The note lasts until the result is dropped.
    pub fn note(&self, start: &Start) -> io::Result<LockedFile> {
        let mut file = LockedFile::new(self.folder.clone());
        file.write(start).map(|()| file)
    }

    /// The recent starts of this deployment during which their launcher was killed.
    pub fn killed(&self, key: &str) -> Vec<Start> {
        let starts = locked_file::abandoned(&self.folder).filter_map(|path| json_file::read::<Start>(&path));
        starts.filter(|start| start.key == key && start.time.is_recent(Time::now())).collect()
    }

    /// Forgets those of this deployment, and the old ones of any.
    pub fn forget_killed(&self, key: &str) {
        let is_kept = |start: Start| start.key != key && start.time.is_recent(Time::now());
        for path in locked_file::abandoned(&self.folder).filter(|path| !json_file::read(path).is_some_and(is_kept)) {
            let _ = std::fs::remove_file(path);
        }
    }
}
