//! Notices when a file that decides a deployment's memory has been replaced.

use std::fmt::Write;
use std::fs::{File, Metadata};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use ring::digest::{SHA256, digest};

use super::checkpoint::places;
use super::files;
use super::install::Install;
use crate::vllm::{Command, flag};

const WEIGHT_ENDINGS: [&str; 6] = ["safetensors", "gguf", "bin", "pt", "pth", "tensors"];
const CONFIG_FILES: [&str; 4] = ["config.json", "params.json", "preprocessor_config.json", "hf_quant_config.json"];
const MOST_TEXT_BYTES: u64 = 1 << 20;

pub fn hash(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref()[..12].iter().fold(String::new(), |mut hex, byte| {
        let _ = write!(hex, "{byte:02x}");
        hex
    })
}

/// Covers the model and its draft, a wrapper script, and a config file of vLLM's that we could not parse.
///
/// Weights count by their size. A copy has another date, and takes the same memory.
pub(super) fn of_files(command: &Command, install: &Install) -> String {
    let flags = command.flags();
    let speculation = flags.json(flag::SPECULATION);
    let models = [flags.model(), flags.text("hf-config-path"), speculation.get("model").and_then(|name| name.as_str())];
    let mut parts = Vec::new();
    for path in models.into_iter().flatten().flat_map(|model| files_of(model, command)) {
        if is_config(&path) {
            parts.extend(text_hash(&path));
        } else {
            parts.extend(path.metadata().map(|file| file.len().to_string()));
        }
    }
    if install.is_wrapped {
        parts.extend(install.words.iter().filter_map(|word| text_hash(Path::new(word))));
    }
    if command.has_unread_config() {
        parts.extend(command.config_path().and_then(|path| text_hash(Path::new(path))));
    }
    hash(parts.join(" ").as_bytes())
}

/// Tells the model's checkpoint from any other, wherever it lies. `None` if none of its files is here.
pub fn of_checkpoint(command: &Command) -> Option<String> {
    let part = |path: &PathBuf| if is_config(path) { text_hash(path) } else { end_hash(path) };
    let parts: Vec<_> = files_of(command.flags().model()?, command).iter().filter_map(part).collect();
    (!parts.is_empty()).then(|| hash(parts.join(" ").as_bytes()))
}

fn is_config(path: &Path) -> bool {
    CONFIG_FILES.contains(&files::name_of(path))
}

/// The length and the last bytes, because a fine-tune has its base's config and sizes, and differs only in the weights.
fn end_hash(path: &Path) -> Option<String> {
    let length = path.metadata().ok().filter(Metadata::is_file)?.len();
    let mut end = vec![0; length.min(4096) as usize];
    let start = length - end.len() as u64;
    File::open(path).ok()?.read_exact_at(&mut end, start).ok()?;
    Some(format!("{length} {}", hash(&end)))
}

fn files_of(model: &str, command: &Command) -> Vec<PathBuf> {
    let model = &places::redirected(model);
    if Path::new(model).is_file() {
        return vec![model.into()];
    }
    // `org/model:Q4_K_M` names one GGUF file of a repository.
    let repository = if Path::new(model).is_dir() { model } else { model.split(':').next().unwrap_or(model) };
    let counts = |path: &PathBuf| {
        let is_weights = path.extension().is_some_and(|ending| WEIGHT_ENDINGS.iter().any(|known| ending == *known));
        is_weights || is_config(path)
    };
    places::folders(repository, command.flags().text("revision"), command.flags())
        .iter()
        .flat_map(|folder| files::list(folder))
        .filter(counts)
        .collect()
}

fn text_hash(path: &Path) -> Option<String> {
    if !path.metadata().is_ok_and(|file| file.is_file() && file.len() <= MOST_TEXT_BYTES) {
        return None;
    }
    Some(hash(&files::read(path, MOST_TEXT_BYTES).ok()?))
}
