//! Bounded reads, and private, atomic writes.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, fchown};
use std::path::{Path, PathBuf};

pub fn read(path: &Path, most_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(most_bytes + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > most_bytes {
        return Err(io::Error::other(format!("it is larger than the limit of {} KiB", most_bytes / 1024)));
    }
    Ok(bytes)
}

pub fn read_text(path: impl AsRef<Path>) -> Option<String> {
    String::from_utf8(read(path.as_ref(), 1 << 20).ok()?).ok()
}

/// The paths in a folder, sorted; none if it cannot be read.
pub fn list(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

pub fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// The folder that holds a file, which for a bare name is `.`.
pub(super) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The working folder, if any of these arguments names something in it.
pub fn working_dir_if_used(words: &[String]) -> Option<String> {
    let mut paths =
        words.iter().flat_map(|word| [word.as_str(), word.rsplit('=').next().unwrap_or_default()]).map(Path::new);
    paths.find(|path| path.is_relative() && path.exists())?;
    Some(std::env::current_dir().ok()?.display().to_string())
}

pub fn create_private_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Whether `path` still names this open file.
pub fn is_at(file: &File, path: &Path) -> bool {
    let identity = |file: io::Result<fs::Metadata>| file.ok().map(|file| (file.dev(), file.ino()));
    identity(file.metadata()) == identity(path.metadata())
}

/// Readers see the old content or the new. A new file is private; one that exists keeps its owner and mode.
pub fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    let path = &fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let existing = fs::metadata(path).ok();
    if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    let folder = folder_of(path);
    create_private_folder(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(content)?;
    if let Some(existing) = existing {
        fchown(file.as_file(), Some(existing.uid()), Some(existing.gid()))?;
        file.as_file().set_permissions(existing.permissions())?;
    }
    file.as_file().sync_data()?;
    file.persist(path).map(drop).map_err(|error| error.error)
}

/// Replaces a file, or writes into it where its folder or its owner is another user's, or it is a mount point.
pub fn update(path: &Path, content: &[u8]) -> io::Result<()> {
    replace(path, content).or_else(|error| {
        if !path.is_file() {
            return Err(error);
        }
        let mut file = File::options().write(true).open(path)?;
        // Cut afterwards, so that no reader finds it empty.
        file.write_all(content)?;
        file.set_len(content.len() as u64)
    })
}
