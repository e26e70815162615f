//! Finds vLLM, and learns its release from the package metadata, since `vllm --version` takes 15 seconds.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use super::files;
use crate::exit::{self, Error, Result};
use crate::vllm::program;

const OUT_OF_REACH: [&str; 7] = ["docker", "docker-compose", "podman", "podman-compose", "nerdctl", "ssh", "kubectl"];

#[derive(Clone, Debug, Default)]
pub struct Install {
    /// The program and its first arguments, up to but without `serve`.
    pub words: Vec<OsString>,
    pub version: Option<String>,
    /// Whether another program runs first, which may choose the GPU, the folder, the port and the release.
    pub is_wrapped: bool,
    /// The folder of vLLM's environment that has its tools, such as the `ninja` that FlashInfer's builds run.
    pub bin: Option<PathBuf>,
}

impl Install {
    pub fn text_words(&self) -> Vec<String> {
        self.words.iter().map(|word| word.to_string_lossy().into_owned()).collect()
    }

    /// The release, unless a wrapper may choose another.
    pub fn sure_version(&self) -> Option<&str> {
        self.version.as_deref().filter(|_| !self.is_wrapped)
    }

    /// The `bin` folder, unless our own `PATH` has it.
    pub fn missing_from_path(&self) -> Option<&Path> {
        self.bin.as_deref().filter(|bin| !search_path().iter().any(|folder| folder == bin))
    }

    /// `PATH` as activating vLLM's environment would leave it, where that differs from ours.
    pub fn child_path(&self) -> Option<OsString> {
        std::env::join_paths([self.missing_from_path()?.to_owned()].into_iter().chain(search_path())).ok()
    }
}

pub fn find(given: Option<&str>) -> Result<Install> {
    let mut words = match given {
        Some(line) => {
            shell_words::split(line).map_err(|error| Error::usage(format!("cannot split `--ladder-vllm`: {error}")))?
        }
        None => vec!["vllm".into()],
    };
    words.pop_if(|last| last == "serve");
    if let Some(name) = out_of_reach(&words) {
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
    let mut paths =
        [program.clone()].into_iter().chain(words[1..].iter().filter(|word| word.contains('/')).map(PathBuf::from));
    let named = paths.find(|path| ["vllm", "python"].iter().any(|start| files::name_of(path).starts_with(start)));
    let folders = named.map(|path| bin_folders(&path)).unwrap_or_default();
    let installed = folders.iter().find_map(|bin| Some((bin.clone(), version_under(bin.parent()?)?)));
    // pip writes a shell script where the interpreter's path is too long for a first line.
    let is_own_script = is_shell_script(&program) && installed.is_none();
    let is_wrapped = program::length(&words) != Some(words.len()) || is_own_script;
    let (bin, version) = installed.unzip();
    Ok(Install {
        words: [program.into()].into_iter().chain(words[1..].iter().map(OsString::from)).collect(),
        version,
        is_wrapped,
        bin: bin.or_else(|| folders.into_iter().next()).filter(|bin| bin.is_absolute()),
    })
}

/// A program among these words that would start vLLM outside our process tree. A folder or an option's value may have
/// such a name too.
fn out_of_reach(words: &[String]) -> Option<&str> {
    let words: Vec<&str> = words.iter().flat_map(|word| word.split_whitespace()).collect();
    (0..words.len()).find_map(|at| {
        let (path, previous) = (Path::new(words[at]), at.checked_sub(1).map_or("", |at| words[at]));
        let name = OUT_OF_REACH.into_iter().find(|name| *name == files::name_of(path))?;
        let is_value = previous.starts_with('-') && !["-c", "--"].contains(&previous) || previous == "cd";
        let has_subcommand = words.get(at + 1).is_some_and(|next| ["run", "exec", "compose"].contains(next));
        let is_folder = words[at].contains('=') || words[at].contains('/') && path.is_dir();
        (!is_folder && (has_subcommand || !is_value)).then_some(name)
    })
}

fn search_path() -> Vec<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into())).collect()
}

fn search(name: &str) -> Vec<PathBuf> {
    if name.contains('/') { vec![name.into()] } else { search_path().iter().map(|folder| folder.join(name)).collect() }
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

/// The words of a script's first line.
fn interpreter(program: &Path) -> Option<Vec<String>> {
    let head = String::from_utf8_lossy(&head(program)).into_owned();
    Some(head.strip_prefix("#!")?.lines().next()?.split_whitespace().map(str::to_owned).collect())
}

fn is_shell_script(path: &Path) -> bool {
    interpreter(path).is_some_and(|words| words.iter().any(|word| program::is_shell(word)))
}

/// Where the environment of this program may be, likeliest first. pipx and `uv tool` link to a script in it.
fn bin_folders(program: &Path) -> Vec<PathBuf> {
    let interpreter = interpreter(program);
    let python = interpreter.iter().flatten().next().filter(|path| path.contains("python")).map(PathBuf::from);
    let linked = fs::canonicalize(program).ok().filter(|_| interpreter.is_some());
    [linked, Some(program.to_owned()), python].iter().flatten().filter_map(|path| Some(path.parent()?.into())).collect()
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
