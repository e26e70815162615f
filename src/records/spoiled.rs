//! The steps that have spoiled a model's answers. Each pair has a file of its own, so that instances need no lock.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{is_same_model, json_file};
use crate::host::{files, fingerprint};

#[derive(Serialize, Deserialize)]
struct Entry {
    model: String,
    step: String,
}

pub struct Spoiled {
    folder: PathBuf,
}

impl Spoiled {
    pub fn new(state_dir: &Path) -> Self {
        Self { folder: state_dir.join("spoiled") }
    }

    pub(super) fn path(&self, model: &str, step: &str) -> PathBuf {
        self.folder.join(format!("{}.json", fingerprint::hash(format!("{model}\n{step}").as_bytes())))
    }

    pub(super) fn save(&self, model: String, step: String) -> io::Result<()> {
        json_file::write(&self.path(&model, &step), &Entry { model, step })
    }

    pub(super) fn steps(&self, model: &str) -> BTreeSet<String> {
        self.paths(Some(model)).iter().filter_map(|path| Some(json_file::read::<Entry>(path)?.step)).collect()
    }

    /// The files of this model, or of all.
    pub fn paths(&self, model: Option<&str>) -> Vec<PathBuf> {
        let is_wanted = |path: &PathBuf| {
            model.is_none_or(|model| {
                json_file::read(path).is_some_and(|entry: Entry| is_same_model(model, &entry.model))
            })
        };
        files::list(&self.folder).into_iter().filter(is_wanted).collect()
    }
}
