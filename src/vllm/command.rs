//! The words after `vllm serve` or the module's name, kept byte for byte except where a step changes a flag.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};

use super::secrets::Redactor;
use super::{Flags, Form, Use, flag, grammar};

#[derive(Clone, Debug, Default)]
pub struct Command {
    form: Form,
    words: Vec<OsString>,
    uses: Vec<Use>,
    /// What the `--config` file expands to, once it is read.
    file_words: Option<Vec<String>>,
    flags: Flags,
}

impl Command {
    pub fn new(words: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self::of_form(Form::Serve, words)
    }

    pub fn of_form(form: Form, words: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self::build(form, words.into_iter().map(Into::into).collect(), None)
    }

    /// The arguments of `vllm serve`, or a whole command that runs the module.
    pub fn typed(mut words: Vec<OsString>) -> Self {
        let form = Form::of(&words);
        words.drain(..form.typed_program().len());
        Self::of_form(form, words)
    }

    /// The same settings in another form's words.
    pub fn in_form(self, form: Form) -> Self {
        if self.form.subcommand() == form.subcommand() {
            return Self { form, ..self };
        }
        let is_dropped = |at: &usize| {
            self.uses
                .iter()
                .any(|used| used.words.contains(at) && (used.flag == flag::MODEL || self.form.ignores(used)))
        };
        let model = self.flags.model().map(|model| form.model_words(model)).unwrap_or_default();
        let rest = (0..self.words.len()).filter(|at| !is_dropped(at)).map(|at| self.words[at].clone());
        let words = model.into_iter().map(OsString::from).chain(rest).collect();
        Self::build(form, words, self.file_words)
    }

    pub fn with_file(self, file_words: Vec<String>) -> Self {
        Self::build(self.form, self.words, Some(file_words))
    }

    fn build(form: Form, words: Vec<OsString>, file_words: Option<Vec<String>>) -> Self {
        let uses = form.relabel_positional(grammar::parse(&lossy(&words)));
        let mut in_force = [grammar::parse(file_words.as_deref().unwrap_or_default()), uses.clone()].concat();
        in_force.retain(|used| !form.ignores(used));
        Self { form, words, uses, file_words, flags: Flags::from_uses(&in_force) }
    }

    pub fn form(&self) -> &Form {
        &self.form
    }

    /// A positional word that `vllm serve` would take for the model, and the module does not.
    pub fn ignored_model(&self) -> Option<String> {
        let used = self.uses.iter().find(|used| used.is_positional() && self.form.ignores(used))?;
        Some(Self::new(["--model".as_ref(), self.words[used.words.start].as_os_str()]).model_name())
    }

    pub fn words(&self) -> &[OsString] {
        &self.words
    }

    pub fn text_words(&self) -> Vec<String> {
        lossy(&self.words)
    }

    pub fn uses(&self) -> &[Use] {
        &self.uses
    }

    /// The name of each flag as it was typed, in the config file too.
    pub(super) fn typed_names(&self) -> BTreeSet<String> {
        let in_file = grammar::parse(self.file_words.as_deref().unwrap_or_default());
        self.uses.iter().chain(&in_file).map(Use::typed_name).collect()
    }

    pub fn flags(&self) -> &Flags {
        &self.flags
    }

    /// The model, without a password that its URL may hold.
    pub fn model_name(&self) -> String {
        let Some(model) = self.flags.model() else { return "(vLLM's default model)".into() };
        if model.contains("://") || model.contains('=') {
            Redactor::new([self], []).redact(model)
        } else {
            model.into()
        }
    }

    /// The file that vLLM will load: only the exact two-word form counts.
    pub fn config_path(&self) -> Option<&OsStr> {
        self.config_use().map(|used| self.words[used.words.start + 1].as_os_str())
    }

    fn config_use(&self) -> Option<&Use> {
        self.uses.iter().find(|used| used.spelling == "--config" && used.words.len() == 2)
    }

    /// Whether a config file is named in a form that vLLM accepts and then ignores.
    pub fn names_an_ignored_config(&self) -> bool {
        self.config_use().is_none() && self.flags.text(flag::CONFIG).is_some()
    }

    /// Whether vLLM will get settings that we could not read.
    pub fn has_unread_config(&self) -> bool {
        self.config_use().is_some() && self.file_words.is_none()
    }

    /// The same command with the config file's settings written out, for places that lack the file.
    pub fn inlined(&self) -> Self {
        let Some((config, file_words)) = self.config_use().zip(self.file_words.as_ref()) else { return self.clone() };
        let mut words = self.words.clone();
        words.drain(config.words.clone());
        let (own, file) = (Self::of_form(self.form.clone(), &words), Flags::parse(file_words));
        let (mut model, mut from_file, mut written) = (Vec::new(), Vec::new(), BTreeSet::new());
        for used in grammar::parse(file_words).into_iter().filter(|used| !own.flags.has(&used.flag)) {
            if used.flag == flag::MODEL {
                model = file.model().map(|model| self.form.model_words(model)).unwrap_or_default();
            } else if written.insert(used.flag.clone()) {
                // A switch keeps its spelling, since an older release may know no other.
                let is_in_force = used.keys.is_empty() && file.get(&used.flag) == Some(&used.given);
                let spelt = if is_in_force { file_words[used.words].to_vec() } else { file.words(&used.flag) };
                from_file.extend(spelt.into_iter().map(OsString::from));
            }
        }
        let end = words.iter().position(|word| word == "--").unwrap_or(words.len());
        words.splice(end..end, from_file);
        Self::of_form(self.form.clone(), model.into_iter().map(OsString::from).chain(words))
    }

    /// Applies the flags in `args`, so that each appears once.
    pub fn with(&self, args: &[String]) -> Self {
        let merged = self.flags.with(args);
        grammar::parse(args).into_iter().fold(self.clone(), |command, used| {
            let words = match merged.model() {
                Some(model) if used.flag == flag::MODEL => self.form.model_words(model),
                _ if used.keys.is_empty() => args[used.words].to_vec(),
                _ => merged.words(&used.flag),
            };
            command.replace(&used.flag, words)
        })
    }

    fn replace(self, flag: &str, replacement: Vec<String>) -> Self {
        let old: Vec<&Use> = self.uses.iter().filter(|used| used.flag == flag).collect();
        let model_at = self.uses.iter().find(|used| used.is_positional()).map(|used| used.words.start);
        // Keep the use that stands before a positional model, or a list flag further left would swallow the model.
        let kept = old.iter().find(|used| Some(used.words.end) == model_at).or(old.last());
        let insert_at = match kept {
            _ if flag == flag::MODEL => 0,
            Some(used) => used.words.start,
            None => self.words.iter().position(|word| word == "--").unwrap_or(self.words.len()),
        };
        let survivors = |range: std::ops::Range<usize>| {
            range.filter(|at| !old.iter().any(|used| used.words.contains(at))).map(|at| self.words[at].clone())
        };
        let words = survivors(0..insert_at)
            .chain(replacement.into_iter().map(OsString::from))
            .chain(survivors(insert_at..self.words.len()))
            .collect();
        Self::build(self.form, words, self.file_words)
    }
}

fn lossy(words: &[OsString]) -> Vec<String> {
    words.iter().map(|word| word.to_string_lossy().into_owned()).collect()
}
