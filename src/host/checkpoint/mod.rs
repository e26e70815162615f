//! Finds a model's files in a folder or a cache. It never uses the network, but says what is lacking.

mod folder;
pub(super) mod gguf;
mod gguf_header;
pub(super) mod layout;
pub(super) mod places;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::files;
use crate::model::{Files, Model, Speculation, Stored};
use crate::vllm::{Flags, Release, flag};
use folder::Folder;
use layout::{CONFIG, Formats, Shards, Source};

/// A checkpoint's files, and why vLLM may load something else.
#[derive(Clone, Debug, Default)]
pub struct Described {
    pub files: Files,
    pub doubts: Vec<String>,
}

/// What the Hub has told us.
#[derive(Clone, Debug, Default)]
pub struct FromHub {
    /// By the model's name.
    pub fetched: BTreeMap<String, Described>,
    /// The cached snapshots whose branch has moved on to another commit.
    pub outdated: Vec<PathBuf>,
}

/// A checkpoint whose config or weights are not on this machine.
#[derive(Debug)]
pub struct Incomplete {
    pub name: String,
    /// The folder or repository of its config.
    pub config_name: String,
    pub revision: Option<String>,
    pub formats: Formats,
    pub local: Option<Described>,
    pub has_weights: bool,
}

/// A branch or tag that was read from the cache. Unless vLLM is offline, it asks the Hub where that is now.
#[derive(Debug, PartialEq)]
pub struct Branch {
    pub repository: String,
    pub name: String,
    pub snapshot: PathBuf,
}

#[derive(Debug, Default)]
pub struct Found {
    pub model: Option<Model>,
    pub incomplete: Vec<Incomplete>,
    pub branches: Vec<Branch>,
    pub doubts: Vec<String>,
    pub warnings: Vec<String>,
}

pub fn find(flags: &Flags, release: Option<Release>, reads_headers: bool, from_hub: &FromHub) -> Found {
    let found = Found { doubts: layout::doubts(flags), ..Found::default() };
    let mut reader = Reader { flags, formats: Formats::read(flags, release), reads_headers, from_hub, found };
    let files = reader.read(flags.model().unwrap_or_default(), flags.text("hf-config-path"), flags.text("revision"));
    let draft_revision = flags.json(flag::SPECULATION).remove("revision").unwrap_or_default();
    let draft = Speculation::read(flags)
        .and_then(|speculation| reader.read(&speculation.model?, None, draft_revision.as_str()));
    let model = files.map(|files| Model::new(&Files { draft: draft.map(Box::new), ..files }, flags, release));
    Found { model, ..reader.found }
}

/// Whether vLLM finds the config, the weights and the tokenizer on this machine, and the same of any draft.
pub fn is_whole(flags: &Flags) -> bool {
    let Found { incomplete, .. } = find(flags, None, true, &FromHub::default());
    let needs_weights = flags.text("load-format") != Some("dummy");
    let revision = flags.text("tokenizer-revision").or(flags.text("revision"));
    let tokenizer = places::redirected(flags.text("tokenizer").or(flags.model()).unwrap_or_default());
    let is_tokenizer = |name: &str| {
        ["tokenizer.", "vocab.", "tekken.", "tiktoken.", "spiece."].iter().any(|stem| name.starts_with(stem))
    };
    let mut folders = places::folders(&gguf::split(&tokenizer).0, revision, flags).into_iter().map(Folder::list);
    let has_tokenizer = flags.is_on("skip-tokenizer-init")
        || Path::new(&tokenizer).is_file()
        || folders.any(|folder| folder.names().any(is_tokenizer) || folder.has_any(&["gguf"]));
    has_tokenizer
        && !lacks_bin_shards(flags)
        && incomplete.iter().all(|lacking| lacking.local.is_some() && !needs_weights)
}

/// Whether some of the older `.bin` shards are missing, by the count in their names. [`find`] accepts any one of them.
fn lacks_bin_shards(flags: &Flags) -> bool {
    let model = places::redirected(flags.model().unwrap_or_default());
    places::folders(&model, flags.text("revision"), flags).into_iter().map(Folder::list).any(|folder| {
        let count = |name: &str| name.strip_suffix(".bin")?.rsplit_once("-of-")?.1.parse::<usize>().ok();
        let counts: Vec<_> = folder.names().filter_map(count).collect();
        counts.first().is_some_and(|count| *count > counts.len())
    })
}

/// The commit, or for a plain folder its config and file sizes. It keys records, so it never comes from the Hub.
pub fn revision(flags: &Flags) -> Option<String> {
    let name = places::redirected(flags.text("hf-config-path").or(flags.model())?);
    let mut folders = places::folders(&gguf::split(&name).0, flags.text("revision"), flags).into_iter();
    let folder = Folder::list(folders.find(|folder| folder.join(CONFIG).is_file())?);
    let config = layout::describe(&folder, Formats::HUGGING_FACE).ok()?.files.config;
    let commit = places::commit_of(&folder.path).map(str::to_owned);
    Some(commit.unwrap_or_else(|| format!("{} {config}", folder.safetensors_bytes())))
}

struct Reader<'a> {
    flags: &'a Flags,
    formats: Formats,
    reads_headers: bool,
    from_hub: &'a FromHub,
    found: Found,
}

impl Reader<'_> {
    fn read(&mut self, name: &str, config_name: Option<&str>, revision: Option<&str>) -> Option<Files> {
        let (name, config_name) = (places::redirected(name), config_name.map(places::redirected));
        let (repository, wanted) = gguf::split(&name);
        let is_config_apart = config_name.is_some();
        let config_name = config_name.unwrap_or_else(|| repository.clone());
        let (folders, config_folders) = (self.folders(&repository, revision), self.folders(&config_name, revision));
        let gguf = wanted.and_then(|wanted| folders.iter().find_map(|folder| gguf::find(&folder.path, wanted)));

        let in_header = gguf.as_ref().filter(|_| !is_config_apart).and_then(|gguf| self.describe_gguf(&gguf.first));
        let local = in_header.or_else(|| self.describe(&config_folders));
        let fetched = self.from_hub.fetched.get(&name);
        let mut described = fetched.or(local.as_ref()).cloned();

        let stored = match (wanted, &described) {
            (Some(_), _) => gguf.map(|gguf| Stored::Gguf(gguf.bytes)),
            (None, Some(described)) if self.reads_headers => {
                folders.iter().find_map(|folder| self.stored(folder, &described.files.config))
            }
            _ => None,
        };
        let has_weights = matches!(stored, Some(Stored::Tensors(_) | Stored::Gguf(_)))
            || wanted.is_none() && folders.iter().any(|folder| folder.has_any(&["bin", "pt"]));
        if let Some(Described { files, doubts }) = &mut described {
            files.stored = if has_weights { stored } else { files.stored.or(stored) };
            let has_other_weights = folders.iter().any(|folder| folder.has_any(&["gguf", "tensors", "pth"]));
            if files.stored.is_none() && !has_weights && (is_config_apart || has_other_weights) {
                doubts.push("the weights could not be read, and may not be those that the config describes".into());
            }
            self.found.doubts.append(doubts);
        }
        if described.is_some() && (has_weights || fetched.is_none()) {
            self.note_branches(&repository, revision, &folders);
            self.note_branches(&config_name, revision, &config_folders);
        }
        if local.is_none() || !has_weights {
            let (revision, formats) = (revision.map(str::to_owned), self.formats);
            self.found.incomplete.push(Incomplete { name, config_name, revision, formats, local, has_weights });
        }
        Some(described?.files)
    }

    fn folders(&mut self, name: &str, revision: Option<&str>) -> Vec<Folder> {
        let paths = if places::uses_modelscope() && !Path::new(name).exists() {
            self.found.doubts.push("ModelScope may have a newer copy of the model".into());
            places::in_modelscope(name, self.flags)
        } else {
            places::folders(name, revision, self.flags)
        };
        paths.into_iter().filter(|path| !self.from_hub.outdated.contains(path)).map(Folder::list).collect()
    }

    fn note_branches(&mut self, repository: &str, revision: Option<&str>, folders: &[Folder]) {
        let name = revision.unwrap_or("main");
        let is_cached = !Path::new(repository).is_dir();
        let may_move =
            |folder: &&Folder| is_cached && places::commit_of(&folder.path).is_some_and(|commit| commit != name);
        for folder in folders.iter().filter(may_move) {
            let branch = Branch { repository: repository.into(), name: name.into(), snapshot: folder.path.clone() };
            if !self.found.branches.contains(&branch) {
                self.found.branches.push(branch);
            }
        }
    }

    fn describe(&mut self, folders: &[Folder]) -> Option<Described> {
        let folder = folders.iter().find(|folder| self.formats.config_in(*folder).is_some())?;
        let warn = |problem: &String| self.found.warnings.push(format!("cannot size the model: {problem}"));
        layout::describe(folder, self.formats).inspect_err(warn).ok()
    }

    /// vLLM goes by a GGUF file's header, whatever config lies beside it.
    fn describe_gguf(&mut self, file: &Path) -> Option<Described> {
        let doubt = |error: &_| self.found.doubts.push(format!("the header of {} {error}", files::name_of(file)));
        gguf_header::describe(file).inspect_err(doubt).ok()
    }

    fn stored(&mut self, folder: &Folder, config: &Value) -> Option<Stored> {
        let stored = layout::shards(folder, self.formats, &mut self.found.doubts).and_then(|shards| match shards {
            Shards::None => Ok(None),
            Shards::Listed { names, total_bytes } if !names.iter().all(|name| folder.has(name)) => {
                Ok(total_bytes.map(Stored::Index))
            }
            Shards::Listed { names, .. } => {
                folder.tensors(&names, config).map(|tensors| Some(Stored::Tensors(tensors)))
            }
        });
        stored.unwrap_or_else(|error| {
            let warning = format!("cannot read the weights' headers, so their size comes from the config: {error}");
            self.found.warnings.push(warning);
            self.found.doubts.push("a file of the weights could not be read".into());
            None
        })
    }
}
