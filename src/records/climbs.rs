//! Climbs that were interrupted, so that the next boot goes on from their last failure.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Validity, is_same_model, json_file};
use crate::host::files;
use crate::ladder::PastLaunch;

/// Unlike a record it can be lost: one that this release cannot read only costs the launches that it held.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedClimb {
    pub model: String,
    #[serde(rename = "basis")]
    pub validity: Validity,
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

    fn path(&self, key: &str) -> PathBuf {
        self.folder.join(format!("{key}.json"))
    }

    pub fn read(&self, key: &str) -> Option<SavedClimb> {
        json_file::read(&self.path(key))
    }

    pub fn save(&self, key: &str, climb: &SavedClimb) -> io::Result<()> {
        json_file::write(&self.path(key), climb)
    }

    pub fn remove(&self, key: &str) -> io::Result<()> {
        let path = self.path(key);
        if path.exists() { std::fs::remove_file(path) } else { Ok(()) }
    }

    /// The files of this model's climbs, or of all.
    pub fn paths(&self, model: Option<&str>) -> Vec<PathBuf> {
        let Some(model) = model else { return files::list(&self.folder) };
        let climbs = json_file::read_all::<SavedClimb>(&self.folder).into_iter();
        climbs.filter(|(_, climb)| is_same_model(model, &climb.model)).map(|(path, _)| path).collect()
    }
}
