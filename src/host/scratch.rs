//! Folders of our own for vLLM's caches, where its usual ones are damaged or cannot be written. Any call here may block.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use tempfile::TempDir;

use super::storage::{self, Lifetime};
use super::{files, variable};

/// A clone has the same folders, so a thread that hangs with one takes nothing from the boot.
#[derive(Clone)]
pub struct Scratch {
    state_dir: Option<PathBuf>,
    /// It is removed when the boot ends.
    empty: Arc<OnceLock<TempDir>>,
}

impl Scratch {
    pub fn new(state_dir: Option<PathBuf>) -> Self {
        Self { state_dir, empty: Arc::default() }
    }

    /// The same folder at every boot, on a volume if we know of one.
    pub fn lasting(&self) -> Option<PathBuf> {
        let volumes = self.state_dir.clone().into_iter().chain(variable("HF_HOME").map(PathBuf::from));
        volumes.chain(temporary_folders()).find_map(private_folder_in)
    }

    pub fn empty(&self) -> Option<PathBuf> {
        let make = |parent| tempfile::Builder::new().prefix("vllm-ladder-").tempdir_in(parent).ok();
        if self.empty.get().is_none() {
            let _ = self.empty.set(temporary_folders().into_iter().chain(self.state_dir.clone()).find_map(make)?);
        }
        self.empty.get().map(|folder| folder.path().into())
    }
}

fn temporary_folders() -> [PathBuf; 2] {
    [std::env::temp_dir(), "/var/tmp".into()]
}

/// vLLM runs the code in its caches, so a folder that another user could write to is passed over.
fn private_folder_in(parent: PathBuf) -> Option<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let folder = std::path::absolute(parent).ok()?.join(format!("vllm-ladder-caches-{user}"));
    files::create_private_folder(&folder).ok()?;
    let found = fs::symlink_metadata(&folder).ok()?;
    let is_private = found.is_dir() && found.uid() == user && found.mode() & 0o002 == 0;
    (is_private && storage::lifetime(&folder) > Lifetime::Unwritable).then_some(folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_empty_folder_lasts_as_long_as_any_clone() {
        let scratch = Scratch::new(None);
        let folder = scratch.clone().empty().unwrap();
        assert!(folder.is_dir() && scratch.empty().as_ref() == Some(&folder));
        drop(scratch);
        assert!(!folder.exists());
    }
}
