//! Keeps the output of the last few failed launches.

use std::io;
use std::path::{Path, PathBuf};

use super::Time;
use crate::host::files;

const MOST_KEPT: usize = 20;

pub fn save(state_dir: &Path, launch: u32, text: &str) -> io::Result<PathBuf> {
    let folder = state_dir.join("logs");
    let stamp = |time: Time| String::from(time).replace([':', '-'], "");
    let (stamp, soon) = (stamp(Time::now()), stamp(Time::soon()));
    let path = folder.join(format!("launch-{stamp}-{}-{launch}.log", std::process::id()));
    files::replace(&path, text.as_bytes())?;
    let mut others = files::list(&folder);
    others.retain(|other| *other != path && files::name_of(other).starts_with("launch-"));
    // Names from a clock that ran ahead would otherwise stay for ever.
    let is_ahead = |other: &PathBuf| files::name_of(other)["launch-".len()..] > *soon;
    others.sort_by_key(|other| !is_ahead(other));
    let excess = (others.len() + 1).saturating_sub(MOST_KEPT);
    // Another instance may be pruning too.
    others.iter().take(excess).for_each(|old| drop(std::fs::remove_file(old)));
    Ok(path)
}
