//! The two ways to start vLLM's server, whose grammars differ a little.

use std::ffi::OsStr;
use std::path::Path;

use super::{Use, flag};

pub const MODULE: &str = "vllm.entrypoints.openai.api_server";

/// The module parses these, and only `vllm serve` acts on them.
const IGNORED_BY_MODULE: [&str; 3] = ["headless", "grpc", "api-server-count"];
/// vLLM's own name for a positional model.
const MODEL_TAG: &str = "model-tag";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Form {
    #[default]
    Serve,
    /// `PYTHON -m MODULE`, with the words up to there as they were typed.
    Module(Vec<String>),
}

impl Form {
    /// The module's form, if these words begin with a program that runs it.
    pub fn of(words: &[impl AsRef<OsStr>]) -> Self {
        let words: Vec<_> = words.iter().map(|word| word.as_ref().to_string_lossy().into_owned()).collect();
        let is_module =
            |at: &usize| words[*at] == MODULE && words[at - 1] == "-m" || words[*at].strip_prefix("-m") == Some(MODULE);
        match (1..words.len()).find(is_module) {
            Some(at) if !words[0].starts_with('-') => Self::Module(words[..=at].to_vec()),
            _ => Self::Serve,
        }
    }

    pub fn module(python: &str) -> Self {
        Self::Module([python, "-m", MODULE].map(Into::into).into())
    }

    /// The words that name the module; none for `vllm serve`.
    pub fn typed_program(&self) -> &[String] {
        match self {
            Self::Serve => &[],
            Self::Module(words) => words,
        }
    }

    /// What stands between the program and the server's arguments.
    pub fn subcommand(&self) -> Option<&'static str> {
        (*self == Self::Serve).then_some("serve")
    }

    /// The interpreter alone, since a wrapper's words may hold a secret.
    pub fn python(&self) -> Option<&str> {
        let Self::Module(words) = self else { return None };
        let is_python = |word: &&String| {
            !word.contains('=')
                && Path::new(word).file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python"))
        };
        Some(words.iter().rfind(is_python).map_or("python3", String::as_str))
    }

    /// The shortest words that start the server in this form.
    pub fn program(&self) -> Vec<&str> {
        self.python().map_or(vec!["vllm", "serve"], |python| vec![python, "-m", MODULE])
    }

    /// Whether vLLM accepts this use and does nothing with it.
    pub fn ignores(&self, used: &Use) -> bool {
        *self != Self::Serve && (used.is_positional() || IGNORED_BY_MODULE.contains(&used.flag.as_str()))
    }

    /// The module takes no positional model, so there such a word must not count as a use of `model`.
    pub(super) fn relabel_positional(&self, mut uses: Vec<Use>) -> Vec<Use> {
        for used in uses.iter_mut().filter(|used| used.is_positional() && *self != Self::Serve) {
            used.flag = MODEL_TAG.into();
        }
        uses
    }

    pub(super) fn model_words(&self, model: &str) -> Vec<String> {
        match self {
            Self::Serve => vec![model.into()],
            Self::Module(_) => vec![format!("--{}", flag::MODEL), model.into()],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::vllm::{Command, program};

    fn words(line: &str) -> Vec<String> {
        line.replace("MODULE", MODULE).split(' ').map(str::to_owned).collect()
    }

    fn typed(line: &str) -> Command {
        Command::typed(words(line).into_iter().map(Into::into).collect())
    }

    #[test]
    fn the_module_gets_its_model_as_a_flag_wherever_that_comes_from() {
        let swapped = typed("python -m MODULE stray --model=a --port 1").with(&words("--model b"));
        assert_eq!(swapped.text_words(), words("--model b stray --port 1"));
        let from_file = typed("python -m MODULE --config c.yaml").with_file(words("--model a --port 1"));
        assert_eq!(from_file.inlined().text_words(), words("--model a --port 1"));
        assert_eq!(typed("python -m MODULE stray").flags().model(), None);
    }

    #[test]
    fn pythons_own_options_do_not_hide_the_module() {
        for line in ["python -u -W ignore -m MODULE --model a", "/opt/bin/python3.12 -mMODULE --model a"] {
            assert_eq!(program::server_command(&words(line)).unwrap().flags().model(), Some("a"), "{line}");
        }
        assert_eq!(typed("env HF_TOKEN=x/python /opt/bin/python -m MODULE").form().python(), Some("/opt/bin/python"));
    }
}
