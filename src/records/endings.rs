//! How each deployment last ended: one file each in `endings/` of the state folder.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Time, is_same_model, json_file};
use crate::detect::Cause;
use crate::host::fingerprint;

const MOST_KEPT: usize = 50;

/// A deployment is known here by its model and its address, which outlast a pod's name and a change of flags.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub model: String,
    pub address: Option<String>,
    pub ended_at: Time,
    /// `None` for a launcher that was killed.
    pub exit_code: Option<u8>,
    pub cause: Option<Cause>,
    pub reason: String,
    pub log: Option<String>,
}

pub struct Endings {
    folder: PathBuf,
}

impl Endings {
    pub fn new(state_dir: &Path) -> Self {
        Self { folder: state_dir.join("endings") }
    }

    fn path(&self, model: &str, address: Option<&str>) -> PathBuf {
        let name = fingerprint::hash(format!("{model}\n{}", address.unwrap_or_default()).as_bytes());
        self.folder.join(format!("{name}.json"))
    }

    pub fn read(&self, model: &str, address: Option<&str>) -> Option<Ending> {
        json_file::read(&self.path(model, address))
    }

    pub fn save(&self, ending: &Ending) -> io::Result<()> {
        json_file::write(&self.path(&ending.model, ending.address.as_deref()), ending)?;
        self.list().into_iter().skip(MOST_KEPT).for_each(|(path, _)| drop(fs::remove_file(path)));
        Ok(())
    }

    /// Newest first.
    pub fn list(&self) -> Vec<(PathBuf, Ending)> {
        let mut all = json_file::read_all::<Ending>(&self.folder);
        all.sort_by_key(|(_, ending)| std::cmp::Reverse(ending.ended_at));
        all
    }

    /// The files of this model's endings, or of all.
    pub fn paths(&self, model: Option<&str>) -> Vec<PathBuf> {
        let is_wanted = |ending: &Ending| model.is_none_or(|model| is_same_model(model, &ending.model));
        self.list().into_iter().filter(|(_, ending)| is_wanted(ending)).map(|(path, _)| path).collect()
    }
}
