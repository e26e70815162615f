//! The steps that have spoiled a checkpoint's answers. Each pair has a file of its own, so that instances need no lock.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{is_same_model, json_file};
use crate::host::{files, fingerprint};
use crate::vllm::Command;

#[derive(Clone, Serialize, Deserialize)]
pub struct Note {
    pub model: String,
    pub step: String,
    /// The checkpoint's fingerprint, where its files could be read.
    #[serde(default)]
    checkpoint: Option<String>,
    /// No launch has yet shown that the answers are sound without the step.
    #[serde(default)]
    pub is_suspicion: bool,
}

pub struct Spoiled {
    folder: PathBuf,
}

impl Spoiled {
    pub fn new(state_dir: &Path) -> Self {
        Self { folder: state_dir.join("spoiled") }
    }

    pub(super) fn save(&self, command: &Command, step: String, is_suspicion: bool) -> io::Result<()> {
        let (model, checkpoint) = (command.model_name(), fingerprint::of_checkpoint(command));
        let name = fingerprint::hash(format!("{}\n{step}", checkpoint.as_ref().unwrap_or(&model)).as_bytes());
        json_file::write(&self.folder.join(format!("{name}.json")), &Note { model, step, checkpoint, is_suspicion })
    }

    pub(super) fn remove(&self, command: &Command, step: &str) -> io::Result<()> {
        let notes = self.about(command).into_iter().filter(|(_, note)| note.step == step);
        notes.map(|(path, _)| path).try_for_each(std::fs::remove_file)
    }

    /// The notes on this command's checkpoint. The model's name decides only where a fingerprint is missing.
    pub(super) fn about(&self, command: &Command) -> Vec<(PathBuf, Note)> {
        let mut notes = self.notes();
        if !notes.is_empty() {
            let (model, checkpoint) = (command.model_name(), fingerprint::of_checkpoint(command));
            notes.retain(|(_, note)| match note.checkpoint.as_ref().zip(checkpoint.as_ref()) {
                Some((theirs, ours)) => theirs == ours,
                None => is_same_model(&model, &note.model),
            });
        }
        notes
    }

    /// The files that were written under this model's name, or all.
    pub fn paths(&self, model: Option<&str>) -> Vec<PathBuf> {
        let Some(model) = model else { return files::list(&self.folder) };
        self.notes().into_iter().filter(|(_, note)| is_same_model(model, &note.model)).map(|(path, _)| path).collect()
    }

    fn notes(&self) -> Vec<(PathBuf, Note)> {
        json_file::read_all(&self.folder)
    }
}
