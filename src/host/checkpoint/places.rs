//! Where vLLM looks for a model of a given name.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use crate::host::{files, is_on, variable};
use crate::vllm::Flags;

/// The name that vLLM loads in place of this one. Its file is a JSON object, or has two words on each line.
pub fn redirected(name: &str) -> String {
    let text = variable("VLLM_MODEL_REDIRECT_PATH").and_then(files::read_text).unwrap_or_default();
    let pair = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [from, to] => Some((from.to_owned(), to.to_owned())),
        _ => None,
    };
    let mut redirects: HashMap<String, String> =
        serde_json::from_str(&text).unwrap_or_else(|_| text.lines().filter_map(pair).collect());
    redirects.remove(name).filter(|to| !to.is_empty()).unwrap_or_else(|| name.to_owned())
}

/// A folder, or its snapshots in Hugging Face's cache. With `--download-dir` the weights go there, and the config does not.
pub fn folders(model: &str, revision: Option<&str>, flags: &Flags) -> Vec<PathBuf> {
    if Path::new(model).is_dir() {
        return vec![model.into()];
    }
    let revision = revision.unwrap_or("main");
    let snapshot = |cache: PathBuf| {
        let repository = cache.join(format!("models--{}", model.replace('/', "--")));
        let commit = files::read_text(repository.join("refs").join(revision)).unwrap_or_else(|| revision.to_owned());
        Some(repository.join("snapshots").join(commit.trim())).filter(|folder| folder.is_dir())
    };
    flags.text("download-dir").map(expanded).into_iter().chain(hub_cache()).filter_map(snapshot).collect()
}

pub fn hub_cache() -> Option<PathBuf> {
    (path_in("HF_HUB_CACHE").or_else(|| path_in("HUGGINGFACE_HUB_CACHE"))).or_else(|| Some(hf_home()?.join("hub")))
}

pub fn commit_of(folder: &Path) -> Option<&str> {
    folder.parent()?.ends_with("snapshots").then(|| files::name_of(folder))
}

pub fn uses_modelscope() -> bool {
    is_on("VLLM_USE_MODELSCOPE")
}

/// Its releases differ in whether there is a `models` folder, and write a dot in a name as three underscores.
pub fn in_modelscope(model: &str, flags: &Flags) -> Vec<PathBuf> {
    let cache = path_in("MODELSCOPE_CACHE").unwrap_or_else(|| expanded("~/.cache/modelscope/hub"));
    let roots =
        flags.text("download-dir").map(expanded).into_iter().chain([cache.join("models"), cache.join("hub"), cache]);
    roots.map(|root| root.join(model.replace('.', "___"))).filter(|folder| folder.is_dir()).collect()
}

pub fn token_file() -> Option<PathBuf> {
    path_in("HF_TOKEN_PATH").or_else(|| Some(hf_home()?.join("token")))
}

fn hf_home() -> Option<PathBuf> {
    let cache_home = || path_in("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    path_in("HF_HOME").or_else(|| Some(cache_home()?.join("huggingface")))
}

fn path_in(name: &str) -> Option<PathBuf> {
    variable(name).as_deref().map(expanded)
}

/// `huggingface_hub` expands `~` and `$NAME`, which units, Compose files and pods pass on as they are.
fn expanded(path: &str) -> PathBuf {
    let home = || std::env::home_dir()?.into_os_string().into_string().ok();
    shellexpand::full_with_context_no_errors(path, home, |name| std::env::var(name).ok()).into_owned().into()
}
