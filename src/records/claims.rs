//! The cards that each launcher holds or waits for: one locked file each in `claims/` of the state folder.
//!
//! A turn lasts only while a server starts, and the driver shows nothing of one that waits, sleeps or is relaunched.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::locked_file::{self, LockedFile};
use crate::host::card_names;

/// Dropping it gives up the cards.
pub struct Claim {
    folder: PathBuf,
    file: LockedFile,
}

impl Claim {
    pub fn new(state_dir: &Path) -> Self {
        let folder = state_dir.join("claims");
        Self { file: LockedFile::new(folder.clone()), folder }
    }

    /// A launcher claims before it looks, so that of two that want one card at least one sees the other.
    pub fn set(&mut self, cards: &[String]) {
        locked_file::abandoned(&self.folder).for_each(|path| drop(fs::remove_file(path)));
        let _ = self.file.write(&cards.iter().map(|card| card_names::unique(card)).collect::<Vec<_>>());
    }

    /// Those of these cards that another launcher has claimed.
    pub fn of_others(&self, mut cards: Vec<String>) -> Vec<String> {
        let others = locked_file::entries(&self.folder).filter(|path| path != self.file.path());
        let claimed: BTreeSet<_> =
            others.filter_map(|path| locked_file::read_if_alive::<Vec<String>>(&path)).flatten().collect();
        cards.retain(|card| !claimed.is_empty() && claimed.contains(&card_names::unique(card)));
        cards
    }
}
