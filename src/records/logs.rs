//! Keeps the output of the last few failed launches.

use std::io;
use std::path::{Path, PathBuf};

use super::Time;
use crate::host::files;

pub const MOST_KEPT: usize = 20;

pub fn save(state_dir: &Path, launch: u32, text: &str) -> io::Result<PathBuf> {
    let folder = state_dir.join("logs");
    let stamp = String::from(Time::now()).replace([':', '-'], "");
    let path = folder.join(format!("launch-{stamp}-{}-{launch}.log", std::process::id()));
    files::replace(&path, text.as_bytes())?;
    let ours = files::list(&folder).into_iter().rev().filter(|path| files::name_of(path).starts_with("launch-"));
    // Another instance may be pruning too.
    ours.skip(MOST_KEPT).for_each(|old| drop(std::fs::remove_file(old)));
    Ok(path)
}
