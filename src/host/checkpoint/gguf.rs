//! Finds the GGUF files that a model's name stands for. Their tensors are loaded as stored, so their size is enough.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::layout::split_shard_name;
use crate::host::files;

pub const MAGIC: [u8; 4] = *b"GGUF";

#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    File(&'a str),
    /// As in `unsloth/Qwen3-8B-GGUF:Q4_K_M`.
    Quantization(&'a str),
}

/// The folder or repository in `name`, and the GGUF file that it asks for there.
pub fn split(name: &str) -> (String, Option<Wanted<'_>>) {
    let path = Path::new(name);
    if path.is_dir() {
        return (name.into(), None);
    }
    if is_gguf(path) || begins_as_gguf(path) {
        return (files::folder_of(path).display().to_string(), Some(Wanted::File(files::name_of(path))));
    }
    match name.rsplit_once(':') {
        Some((repository, kind)) if !kind.contains('/') => (repository.into(), Some(Wanted::Quantization(kind))),
        _ => (name.into(), None),
    }
}

/// A file with its other shards.
pub struct Gguf {
    /// The one with the header.
    pub first: PathBuf,
    pub bytes: f64,
}

/// `None` unless all shards are there. Those of one quantization often have a folder of their own.
pub fn find(folder: &Path, wanted: Wanted) -> Option<Gguf> {
    let mut paths = files::list(folder);
    if let Wanted::Quantization(_) = wanted {
        paths.extend(paths.clone().iter().flat_map(|path| files::list(path)));
    }
    find_among(paths, |path| Some(path.metadata().ok()?.len()), wanted)
}

pub fn find_among(
    paths: impl IntoIterator<Item = PathBuf>,
    size: impl Fn(&Path) -> Option<u64>,
    wanted: Wanted,
) -> Option<Gguf> {
    let is_wanted = |path: &PathBuf| {
        let name = files::name_of(path);
        let (stem, count) = without_shard(name);
        match wanted {
            Wanted::File(file) => name == file || is_gguf(path) && count > 1 && (stem, count) == without_shard(file),
            Wanted::Quantization(kind) => {
                let has_kind = stem.to_lowercase().ends_with(&format!("-{}", kind.to_lowercase()));
                is_gguf(path) && has_kind && !stem.starts_with("mmproj")
            }
        }
    };
    let shards: Vec<_> = paths.into_iter().filter(is_wanted).collect();
    let first = shards.first().filter(|first| without_shard(files::name_of(first)).1 == shards.len())?.clone();
    let bytes = shards.iter().map(|shard| Some(size(shard)? as f64)).sum::<Option<f64>>()?;
    Some(Gguf { first, bytes })
}

fn is_gguf(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
}

/// vLLM takes such a file under any name, as Ollama's blobs have.
fn begins_as_gguf(path: &Path) -> bool {
    let mut start = [0; 4];
    path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == MAGIC
}

/// A file's stem without its `-00001-of-00003`, and the number of shards.
fn without_shard(name: &str) -> (&str, usize) {
    let stem = name.rsplit_once('.').map_or(name, |(stem, _)| stem);
    split_shard_name(stem).map_or((stem, 1), |(stem, _, count)| (stem, count as usize))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_finds_its_file_with_all_its_shards() {
        let folder = tempfile::tempdir().unwrap();
        let names =
            ["m-Q4_K_M.gguf", "m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf", "m-F16-00001-of-00002.gguf"];
        for name in names {
            std::fs::write(folder.path().join(name), "GGUF").unwrap();
        }
        let size = |name| Some(find(folder.path(), split(name).1?)?.bytes);
        assert_eq!(names.map(size), [Some(4.0), Some(8.0), Some(8.0), None]);
        assert_eq!(["org/m:q4_k_m", "org/m:Q8_0", "org/m:Q2_K", "org/m"].map(size), [Some(4.0), Some(8.0), None, None]);
        assert_eq!(split("org/m:Q8_0").0, "org/m");
    }
}
