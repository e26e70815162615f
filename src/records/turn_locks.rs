//! The locks by which launchers take turns: one file for each card, in `turns/` of the state folder.
//!
//! The kernel drops a lock when its holder dies, and no child inherits one. Any call here may block.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::host::{card_names, files, fingerprint};

const MOST_NAME_BYTES: u64 = 512;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    pub card: String,
    /// Empty for the moment between its locking the file and writing to it.
    pub name: String,
    /// The time of its file, which the holder keeps renewing for as long as it runs.
    pub sign_of_life: Option<SystemTime>,
    /// Of its file, which tells it from the next holder.
    pub inode: u64,
}

pub struct TurnLocks {
    folder: PathBuf,
    /// What waiters call us.
    name: String,
    held: BTreeMap<PathBuf, File>,
    /// Unlocked and left in place, so that each shows whether another launcher has had it since.
    lent: BTreeMap<PathBuf, File>,
    was_overtaken: bool,
}

impl TurnLocks {
    pub fn new(state_dir: &Path, name: String) -> Self {
        Self {
            folder: state_dir.join("turns"),
            name,
            held: BTreeMap::new(),
            lent: BTreeMap::new(),
            was_overtaken: false,
        }
    }

    /// Takes every card, or returns who is in the way and holds none. Since no waiter holds a lock, none can deadlock.
    pub fn take_all(&mut self, cards: &[String]) -> io::Result<Option<Holder>> {
        // In one order, so that two launchers do not keep making each other back off.
        let mut cards = cards.to_vec();
        cards.sort();
        for card in &cards {
            if let Some(holder) = self.take(card)? {
                self.release();
                return Ok(Some(holder));
            }
        }
        Ok(None)
    }

    /// Takes those of the cards that nobody holds.
    pub fn take_free(&mut self, cards: &[String]) -> io::Result<()> {
        cards.iter().try_for_each(|card| self.take(card).map(drop))
    }

    /// Takes the card from this holder by removing its file. Those that wait then compete for a new one.
    pub fn pass_over(&self, holder: &Holder) -> io::Result<()> {
        // Without this lock, a second waiter could remove the file that the first has just made.
        let folder = File::open(&self.folder)?;
        if matches!(folder.try_lock(), Err(TryLockError::WouldBlock)) {
            return Ok(());
        }
        let path = self.path(&holder.card);
        if path.metadata().is_ok_and(|file| file.ino() == holder.inode) { fs::remove_file(path) } else { Ok(()) }
    }

    /// Lets others have the cards until [`Self::take_back`].
    pub fn lend(&mut self) {
        self.held.values().for_each(|file| drop(file.unlock()));
        self.lent.append(&mut self.held);
    }

    /// Takes the lent cards that nobody has used. Returns whether another launcher has had one.
    pub fn take_back(&mut self) -> bool {
        for (path, file) in std::mem::take(&mut self.lent) {
            if file.try_lock().is_ok() && files::is_at(&file, &path) {
                self.held.insert(path, file);
            } else {
                self.was_overtaken = true;
            }
        }
        self.was_overtaken
    }

    fn path(&self, card: &str) -> PathBuf {
        self.folder.join(fingerprint::hash(card_names::unique(card).as_bytes()))
    }

    fn take(&mut self, card: &str) -> io::Result<Option<Holder>> {
        let path = self.path(card);
        if self.held.contains_key(&path) {
            return Ok(None);
        }
        files::create_private_folder(&self.folder)?;
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW);
        // A holder removes its file as it leaves, and a lock on a removed file keeps nobody out.
        for _ in 0..100 {
            let file = options.open(&path)?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => return Ok(Some(holder(card, &file))),
                Err(TryLockError::Error(error)) => return Err(error),
                Ok(()) if files::is_at(&file, &path) => {
                    // On a full disk the turn still counts, though waiters cannot name us.
                    let _ = file.set_len(0).and_then(|()| file.write_all_at(self.name.as_bytes(), 0));
                    self.held.insert(path, file);
                    return Ok(None);
                }
                Ok(()) => {}
            }
        }
        Err(io::Error::other("its file keeps being replaced"))
    }

    pub fn show_life(&self) {
        self.held.values().for_each(|file| drop(file.set_modified(SystemTime::now())));
    }

    fn release(&mut self) {
        for (path, _) in std::mem::take(&mut self.held).iter().filter(|(path, file)| files::is_at(file, path)) {
            let _ = fs::remove_file(path);
        }
    }
}

impl Drop for TurnLocks {
    fn drop(&mut self) {
        self.take_back();
        self.release();
    }
}

fn holder(card: &str, file: &File) -> Holder {
    let mut name = Vec::new();
    let _ = file.take(MOST_NAME_BYTES).read_to_end(&mut name);
    Holder {
        card: card.to_owned(),
        name: String::from_utf8_lossy(&name).into_owned(),
        sign_of_life: file.metadata().and_then(|file| file.modified()).ok(),
        inode: file.metadata().map_or(0, |file| file.ino()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_launcher_that_must_wait_for_one_card_holds_none() {
        let folder = tempfile::tempdir().unwrap();
        let [mut first, mut second, mut third] = ["A", "B", "C"].map(|name| TurnLocks::new(folder.path(), name.into()));
        let in_the_way = |locks: &mut TurnLocks, cards: &str| {
            let cards: Vec<_> = cards.split(' ').map(str::to_owned).collect();
            locks.take_all(&cards).unwrap().map(|holder| format!("{} on {}", holder.name, holder.card))
        };
        assert_eq!(in_the_way(&mut first, "GPU-1"), None);
        assert_eq!(in_the_way(&mut second, "GPU-0"), None);
        assert_eq!(in_the_way(&mut second, "GPU-0 GPU-1").unwrap(), "A on GPU-1");
        assert_eq!(in_the_way(&mut third, "GPU-0"), None);
        drop((first, third));
        assert_eq!(in_the_way(&mut second, "GPU-1 GPU-0"), None);
    }

    #[test]
    fn of_those_that_pass_a_holder_only_one_gets_the_card() {
        let (folder, card) = (tempfile::tempdir().unwrap(), ["GPU-0".to_owned()]);
        let [mut stuck, mut first, mut second] = ["A", "B", "C"].map(|name| TurnLocks::new(folder.path(), name.into()));
        stuck.take_all(&card).unwrap();
        let holder = first.take_all(&card).unwrap().unwrap();
        first.pass_over(&holder).unwrap();
        assert_eq!(first.take_all(&card).unwrap(), None);
        second.pass_over(&holder).unwrap();
        drop(stuck);
        assert_eq!(second.take_all(&card).unwrap().unwrap().name, "B");
    }

    #[test]
    fn a_lender_learns_whether_another_has_had_the_card() {
        let (folder, card) = (tempfile::tempdir().unwrap(), ["GPU-0".to_owned()]);
        let [mut lender, mut other] = ["A", "B"].map(|name| TurnLocks::new(folder.path(), name.into()));
        lender.take_all(&card).unwrap();
        lender.lend();
        assert!(!lender.take_back() && other.take_all(&card).unwrap().is_some());
        lender.lend();
        assert_eq!(other.take_all(&card).unwrap(), None);
        drop(other);
        assert!(lender.take_back());
    }
}
