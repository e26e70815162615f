//! A `json` export from another machine, as the starting point of a climb.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use super::json_file::MOST_BYTES;
use super::record::SCHEMA;
use super::{Hardware, migration};
use crate::exit::{Error, Result};
use crate::host::{self, files};
use crate::ladder::{Change, Ladder};
use crate::vllm::{Command, Flags, Form, flag, secrets};

#[derive(Clone, Debug, Deserialize)]
pub struct Import {
    schema: u64,
    #[serde(default)]
    python: Option<String>,
    args: Vec<String>,
    #[serde(default)]
    args_without_config: Option<Vec<String>>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    #[serde(default)]
    secrets: Vec<String>,
    #[serde(default)]
    spells_out_share: bool,
    #[serde(default)]
    changes: Vec<Change>,
    #[serde(default)]
    pub gpus: Vec<Hardware>,
    #[serde(default)]
    pub vllm: Option<String>,
}

impl Import {
    pub fn read(path: &Path) -> Result<Self> {
        let refuse = |why: String| {
            Error::usage(format!("cannot start from {}: {why}", path.display()))
                .hint("make the file with `vllm-ladder show --format json`")
        };
        let bytes = files::read(path, MOST_BYTES).map_err(|error| refuse(error.to_string()))?;
        let mut import: Self = serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0)
            .and_then(migration::parse)
            .map_err(|error| refuse(format!("it is not an export ({error})")))?;
        if import.schema > SCHEMA {
            return Err(refuse(format!("a newer vllm-ladder wrote it (format {})", import.schema)));
        }
        if let Some(python) = &import.python {
            let command = Command::of_form(Form::module(python), import.words());
            import.args_without_config = Some(command.in_form(Form::Serve).text_words());
        }
        Ok(import)
    }

    /// As `vllm serve` takes them.
    fn words(&self) -> &[String] {
        self.args_without_config.as_ref().unwrap_or(&self.args)
    }

    /// The whole command, with its secrets taken from our environment.
    pub fn command(&self) -> Result<Vec<String>> {
        let resolve = |word: &String| match self.secrets.iter().find(|name| secrets::reference(name) == *word) {
            Some(name) => {
                host::variable(name).ok_or_else(|| Error::usage(format!("the export needs a secret: set {name}")))
            }
            None => Ok(word.clone()),
        };
        self.words().iter().map(resolve).collect()
    }

    /// Whether its server had a key that the command here lacks.
    pub fn lacks_key(&self, ours: &Flags) -> bool {
        let has_key = ours.has(flag::API_KEY) || host::variable(secrets::API_KEY_VARIABLE).is_some();
        !has_key && self.secrets.iter().any(|name| name == secrets::API_KEY_VARIABLE)
    }

    /// Whether it is about this model. Folders differ between machines, so their last part decides.
    pub fn is_for(&self, model: &str) -> bool {
        let theirs = Flags::parse(self.words());
        let mut names = theirs.model().into_iter().chain(theirs.values(flag::SERVED_NAME).iter().map(String::as_str));
        names.any(|name| Path::new(name).file_name() == Path::new(model).file_name())
    }

    /// Its changes, and the memory settings that its user had typed and ours has not.
    pub fn changes(&self, ours: &Flags, ladder: &Ladder) -> Vec<Change> {
        let mut implied = Change::toward(&Flags::parse(self.words()), &self.env, ours, ladder);
        implied.retain(|change| {
            !self.changes.iter().any(|stated| {
                stated.step == change.step || stated.args.first().is_some_and(|flag| change.args.contains(flag))
            })
        });
        implied.retain(|change| !(self.spells_out_share && change.flags().has(flag::SHARE)));
        [self.changes.clone(), implied].concat()
    }
}
