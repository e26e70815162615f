//! Climbs that were interrupted, so that the next boot goes on from their last failure.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Basis;
use crate::host::files;
use crate::ladder::PastLaunch;

const MOST_BYTES: u64 = 4 << 20;

/// Unlike a record it can be lost: one that this release cannot read only costs the launches that it held.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedClimb {
    pub model: String,
    pub basis: Basis,
    pub launches: Vec<PastLaunch>,
}

#[derive(Clone, Debug)]
pub struct Climbs {
    folder: PathBuf,
}

impl Climbs {
    pub fn new(state_dir: &Path) -> Self {
        Self { folder: state_dir.join("climbs") }
    }

    pub fn path(&self, key: &str) -> PathBuf {
        self.folder.join(format!("{key}.json"))
    }

    pub fn read(path: &Path) -> Option<SavedClimb> {
        serde_json::from_slice(&files::read(path.is_file().then_some(path)?, MOST_BYTES).ok()?).ok()
    }

    pub fn save(path: &Path, climb: &SavedClimb) -> io::Result<()> {
        files::replace(path, (serde_json::to_string_pretty(climb)? + "\n").as_bytes())
    }

    /// The files of this model's climbs, or of all.
    pub fn paths(&self, model: Option<&str>) -> Vec<PathBuf> {
        let is_wanted = |path: &PathBuf| {
            model.is_none_or(|model| Self::read(path).is_some_and(|climb| super::is_same_model(model, &climb.model)))
        };
        files::list(&self.folder).into_iter().filter(is_wanted).collect()
    }
}
