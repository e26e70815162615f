//! Finds vLLM, and learns its release from the package metadata, since `vllm --version` takes 15 seconds.

pub mod check;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use super::files;
use crate::exit::{self, Error, Result};
use crate::vllm::{Command, Form, program};

/// The programs that a copy of us has run as vLLM. One that calls `vllm` in turn finds us again, and is not run twice.
pub const CALLERS_VARIABLE: &str = "LADDER_PASSED_TO";

/// These start their command outside our process tree.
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

    /// What vLLM's environment has that ours lacks. `PATH` is as activating its virtual environment would leave it.
    pub fn child_variables(&self) -> Vec<(&'static str, OsString)> {
        let mut lists = Vec::new();
        if let Some(bin) = self.missing_from_path() {
            lists.push(("PATH", [vec![bin.to_owned()], search_path()].concat()));
        }
        let program = PathBuf::from(&self.words[0]);
        let may_run_vllm_by_name = self.is_wrapped || interpreter(&program).is_none();
        if may_run_vllm_by_name && search("vllm").iter().any(|path| is_ourselves(path)) {
            lists.push((CALLERS_VARIABLE, [callers(), vec![program]].concat()));
        }
        lists.into_iter().filter_map(|(name, paths)| Some((name, std::env::join_paths(paths).ok()?))).collect()
    }
}

fn callers() -> Vec<PathBuf> {
    std::env::var_os(CALLERS_VARIABLE).map(|list| std::env::split_paths(&list).collect()).unwrap_or_default()
}

/// Whether we were started under the name `vllm`.
pub fn are_we_linked() -> bool {
    std::env::args_os().next().is_some_and(|name| files::name_of(name.as_ref()) == "vllm")
}

/// A command that runs the module names its own program, and has no `vllm` for `given` to replace.
pub fn find_for(command: &Command, given: Option<&str>) -> Result<Install> {
    match command.form() {
        Form::Serve => find(given),
        Form::Module(words) => locate(words, true),
    }
}

pub fn find(given: Option<&str>) -> Result<Install> {
    let mut words = shell_words::split(given.unwrap_or("vllm"))
        .map_err(|error| Error::usage(format!("cannot split `--ladder-vllm`: {error}")))?;
    words.pop_if(|last| last == "serve");
    // A shell would take `NAME=value vllm` for a variable and a program.
    if words.first().is_some_and(|word| program::assigned_name(word).is_some()) {
        words.insert(0, "env".into());
    }
    locate(&words, given.is_some())
}

fn locate(words: &[String], is_given: bool) -> Result<Install> {
    if let Some(name) = out_of_reach(words) {
        let error = Error::usage(format!("starting `{name}` would put vLLM where we cannot watch or stop it"));
        return Err(error.hint("run vllm-ladder inside the container or on that machine"));
    }
    let name = words.first().ok_or_else(|| Error::usage("`--ladder-vllm` names no program"))?;
    let candidates = candidates(name, is_given);
    let Some(program) = candidates.iter().find(|path| !is_ourselves(path)) else {
        if is_given && !candidates.is_empty() {
            return Err(Error::usage(format!("`{name}` is vllm-ladder itself")).hint("name the real `vllm`"));
        }
        let message = if is_given {
            format!("`{name}` was not found, or is not executable")
        } else {
            "no `vllm` was found".into()
        };
        return Err(Error::new(exit::NO_VLLM, message).hint(match Form::of(words) {
            Form::Serve => "install vLLM beside vllm-ladder or on PATH, or name it with `--ladder-vllm`",
            Form::Module(_) => "name the Python of the environment that has vLLM",
        }));
    };
    let program = std::path::absolute(program).unwrap_or_else(|_| program.clone());
    // Behind a wrapper, a later word may be the path of vLLM or of its Python.
    let mut paths =
        [program.clone()].into_iter().chain(words[1..].iter().filter(|word| word.contains('/')).map(PathBuf::from));
    let named = paths.find(|path| ["vllm", "python"].iter().any(|start| files::name_of(path).starts_with(start)));
    let folders = named.map(|path| bin_folders(&path)).unwrap_or_default();
    let installed = folders.iter().find_map(|bin| Some((bin.clone(), version_under(bin.parent()?)?)));
    // pip writes a shell script where the interpreter's path is too long for a first line.
    let is_own_script = is_shell_script(&program) && installed.is_none();
    let is_wrapped = program::length(words) != Some(words.len()) || is_own_script;
    let (bin, version) = installed.unzip();
    Ok(Install {
        words: [program.into()].into_iter().chain(words[1..].iter().map(OsString::from)).collect(),
        version,
        is_wrapped,
        bin: bin.or_else(|| folders.into_iter().next()).filter(|bin| bin.is_absolute()),
    })
}

/// Linked as `vllm`, we stand in for the one that `PATH` would have given, so that comes before the one beside us.
fn candidates(name: &str, is_given: bool) -> Vec<PathBuf> {
    let mut paths = search(name);
    if let Some(own) = std::env::current_exe().ok().filter(|_| !is_given) {
        paths.insert(if are_we_linked() { paths.len() } else { 0 }, own.with_file_name("vllm"));
    }
    let callers = if is_given { vec![] } else { callers() };
    paths.retain(|path| is_executable(path) && !std::path::absolute(path).is_ok_and(|path| callers.contains(&path)));
    paths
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

/// By content, so that a copy counts as much as a link, or by the name of another release's file.
fn is_ourselves(path: &Path) -> bool {
    let own = Path::new("/proc/self/exe");
    let size = |path: &Path| fs::metadata(path).ok().map(|file| file.len());
    let has_our_name = fs::canonicalize(path).is_ok_and(|file| files::name_of(&file) == "vllm-ladder");
    has_our_name || size(path) == size(own) && head(path) == head(own)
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
    // For Debian's own Python, as in vLLM's image, pip installs below `/usr/local`.
    let local = program.strip_prefix("/usr/bin").ok().map(|name| Path::new("/usr/local/bin").join(name));
    [linked, Some(program.to_owned()), python, local]
        .iter()
        .flatten()
        .filter_map(|path| Some(path.parent()?.into()))
        .collect()
}

/// The version of vLLM in this environment, if there is exactly one.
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
