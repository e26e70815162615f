//! Finds the GGUF files that a model's name stands for. Their tensors are loaded as stored, so their size is enough.

use std::path::{Path, PathBuf};

use super::files;

#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    File(&'a str),
    /// As in `unsloth/Qwen3-8B-GGUF:Q4_K_M`.
    Quantization(&'a str),
}

/// The folder or repository in `name`, and the GGUF file that it asks for there.
pub fn split(name: &str) -> (String, Option<Wanted<'_>>) {
    let path = Path::new(name);
    match name.rsplit_once(':') {
        _ if path.is_dir() => (name.into(), None),
        _ if is_gguf(path) => {
            let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
            (folder.display().to_string(), Some(Wanted::File(files::name_of(path))))
        }
        Some((repository, kind)) if !kind.contains('/') => (repository.into(), Some(Wanted::Quantization(kind))),
        _ => (name.into(), None),
    }
}

/// The size of the wanted file with its other shards; `None` unless all are there.
pub fn bytes(folder: &Path, wanted: Wanted) -> Option<f64> {
    bytes_among(files::list(folder), |path| Some(path.metadata().ok()?.len()), wanted)
}

pub fn bytes_among(
    paths: impl IntoIterator<Item = PathBuf>,
    size: impl Fn(&Path) -> Option<u64>,
    wanted: Wanted,
) -> Option<f64> {
    let is_wanted = |path: &Path| {
        let stem = without_shard(files::name_of(path)).0;
        match wanted {
            Wanted::File(name) => stem == without_shard(name).0,
            Wanted::Quantization(kind) => {
                !stem.starts_with("mmproj") && stem.to_lowercase().ends_with(&format!("-{}", kind.to_lowercase()))
            }
        }
    };
    let shards: Vec<_> = paths.into_iter().filter(|path| is_gguf(path) && is_wanted(path)).collect();
    let is_whole = without_shard(files::name_of(shards.first()?)).1 == shards.len();
    shards.iter().map(|shard| Some(size(shard)? as f64)).sum::<Option<f64>>().filter(|_| is_whole)
}

fn is_gguf(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
}

/// A file's stem without its `-00001-of-00003`, and the number of shards.
fn without_shard(name: &str) -> (&str, usize) {
    let stem = name.rsplit_once('.').map_or(name, |(stem, _)| stem);
    let sharded = || {
        let (numbered, count) = stem.rsplit_once("-of-")?;
        Some((numbered.rsplit_once('-')?.0, count.parse().ok()?))
    };
    sharded().unwrap_or((stem, 1))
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
        let size = |name| bytes(folder.path(), split(name).1?);
        assert_eq!(names.map(size), [Some(4.0), Some(8.0), Some(8.0), None]);
        assert_eq!(["org/m:q4_k_m", "org/m:Q8_0", "org/m:Q2_K", "org/m"].map(size), [Some(4.0), Some(8.0), None, None]);
        assert_eq!(split("org/m:Q8_0").0, "org/m");
    }
}
