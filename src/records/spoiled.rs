//! The steps that have spoiled a model's answers. Each pair has a file of its own, so that instances need no lock.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::host::{files, fingerprint};

const MOST_BYTES: u64 = 64 << 10;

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
        let path = self.path(&model, &step);
        files::replace(&path, (serde_json::to_string_pretty(&Entry { model, step })? + "\n").as_bytes())
    }

    pub(super) fn steps(&self, model: &str) -> BTreeSet<String> {
        self.paths(Some(model)).iter().filter_map(|path| Some(read(path)?.step)).collect()
    }

    /// The files of this model, or of all.
    pub fn paths(&self, model: Option<&str>) -> Vec<PathBuf> {
        let is_wanted = |path: &PathBuf| {
            model.is_none_or(|model| read(path).is_some_and(|entry| super::is_same_model(model, &entry.model)))
        };
        files::list(&self.folder).into_iter().filter(is_wanted).collect()
    }
}

fn read(path: &Path) -> Option<Entry> {
    serde_json::from_slice(&files::read(path.is_file().then_some(path)?, MOST_BYTES).ok()?).ok()
}
