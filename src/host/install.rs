//! Finds vLLM, and learns its release from the package metadata, since `vllm --version` takes 15 seconds.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use super::files;
use crate::exit::{self, Error, Result};

const OUT_OF_REACH: [&str; 7] = ["docker", "docker-compose", "podman", "podman-compose", "nerdctl", "ssh", "kubectl"];

#[derive(Clone, Debug, Default)]
pub struct Install {
    /// The program and its first arguments, up to but without `serve`.
    pub words: Vec<OsString>,
    pub version: Option<String>,
}

pub fn find(given: Option<&str>) -> Result<Install> {
    let mut words = match given {
        Some(line) => {
            shell_words::split(line).map_err(|error| Error::usage(format!("cannot split `--ladder-vllm`: {error}")))?
        }
        None => vec!["vllm".into()],
    };
    words.pop_if(|last| last == "serve");
    let mut names = words.iter().flat_map(|word| word.split_whitespace()).map(|word| files::name_of(Path::new(word)));
    if let Some(name) = names.find(|name| OUT_OF_REACH.contains(name)) {
        let error = Error::usage(format!(
            "`--ladder-vllm` starts `{name}`, which would put vLLM where we cannot watch or stop it"
        ));
        return Err(error.hint("run vllm-ladder inside the container or on that machine"));
    }
    let name = words.first().ok_or_else(|| Error::usage("`--ladder-vllm` names no program"))?;
    let beside =
        std::env::current_exe().ok().filter(|_| given.is_none()).and_then(|own| Some(own.parent()?.join("vllm")));
    let candidates: Vec<_> = beside.into_iter().chain(search(name)).filter(|path| is_executable(path)).collect();
    let Some(program) = candidates.iter().find(|path| !is_ourselves(path)) else {
        let hint = "install vLLM beside vllm-ladder or on PATH, or name it with `--ladder-vllm`";
        return Err(match (given, candidates.is_empty()) {
            (Some(_), false) => Error::usage(format!("`{name}` is vllm-ladder itself")).hint("name the real `vllm`"),
            (Some(_), true) => {
                Error::new(exit::NO_VLLM, format!("`{name}` was not found, or is not executable")).hint(hint)
            }
            (None, _) => Error::new(exit::NO_VLLM, "no `vllm` was found").hint(hint),
        });
    };
    let program = std::path::absolute(program).unwrap_or_else(|_| program.clone());
    // Behind a wrapper such as `env` or `numactl`, only an explicit path shows which install is meant.
    let mut paths =
        [program.clone()].into_iter().chain(words[1..].iter().filter(|word| word.contains('/')).map(PathBuf::from));
    let version = paths
        .find(|path| ["vllm", "python"].iter().any(|start| files::name_of(path).starts_with(start)))
        .and_then(|path| version(&path));
    Ok(Install { words: [program.into()].into_iter().chain(words[1..].iter().map(OsString::from)).collect(), version })
}

fn search(name: &str) -> Vec<PathBuf> {
    if name.contains('/') {
        return vec![name.into()];
    }
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
    std::env::split_paths(&path).map(|folder| folder.join(name)).collect()
}

fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, Access::EXEC_OK).is_ok()
}

/// By content, so that a copy counts as much as a link.
fn is_ourselves(path: &Path) -> bool {
    let own = Path::new("/proc/self/exe");
    let size = |path: &Path| fs::metadata(path).ok().map(|file| file.len());
    size(path) == size(own) && head(path) == head(own)
}

fn head(path: &Path) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = File::open(path).and_then(|file| file.take(4096).read_to_end(&mut bytes));
    bytes
}

fn version(program: &Path) -> Option<String> {
    let script = String::from_utf8_lossy(&head(program)).into_owned();
    let interpreter = script
        .strip_prefix("#!")
        .and_then(|line| line.split_whitespace().next())
        .filter(|path| path.contains("python"));
    let homes = [
        fs::canonicalize(program).ok().filter(|_| script.starts_with("#!")),
        Some(program.to_owned()),
        interpreter.map(PathBuf::from),
    ];
    homes.into_iter().flatten().find_map(|path| version_under(path.parent()?.parent()?))
}

fn version_under(prefix: &Path) -> Option<String> {
    let pythons = ["lib", "lib64"]
        .into_iter()
        .flat_map(|lib| files::list(&prefix.join(lib)))
        .filter(|path| files::name_of(path).starts_with("python"));
    let packages = pythons
        .flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)))
        .flat_map(|folder| files::list(&folder));
    let of = |path: PathBuf| Some(files::name_of(&path).strip_prefix("vllm-")?.strip_suffix(".dist-info")?.to_owned());
    let mut versions: BTreeSet<String> = packages.filter_map(of).collect();
    versions.pop_first().filter(|_| versions.is_empty())
}
