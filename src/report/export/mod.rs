//! A flag set in forms that run without vllm-ladder. Each format escapes text by its own rules.

mod containers;
mod systemd;
mod vllm_config;

use std::collections::BTreeMap;
use std::fmt::Write;

use serde_json::{Value, json};

use super::sentences::MOST_EVIDENCE_CHARS;
use super::{describe_change, printable};
use crate::records::{FlagSet, Hardware, Record, Time};
use crate::vllm::flag;
use crate::vllm::secrets;
use crate::{shell, text};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// A command for a POSIX shell
    #[value(alias = "text")]
    Shell,
    /// A systemd service
    Systemd,
    /// A file for `vllm serve --config`
    VllmConfig,
    /// A Docker Compose file
    Compose,
    /// A Kubernetes Deployment
    Kubernetes,
    /// JSON, which `--ladder-from` reads
    Json,
}

pub struct Export<'a> {
    record: &'a Record,
    set: &'a FlagSet,
    variables: BTreeMap<String, String>,
}

enum Word<'a> {
    Text(&'a str),
    /// The name of the variable that holds it.
    Secret(&'a str),
}

impl<'a> Export<'a> {
    pub fn of(record: &'a Record) -> Self {
        let set = record.in_force(Time::now());
        Self { record, set, variables: set.variables() }
    }

    pub fn render(&self, format: Format) -> String {
        match format {
            Format::Shell => {
                let path = self.added_bin().map(|bin| format!("PATH={}:\"$PATH\" ", shell::quote(bin)));
                path.unwrap_or_default() + &shell_command(self.set) + "\n"
            }
            Format::Systemd => systemd::render(self),
            Format::VllmConfig => vllm_config::render(self),
            Format::Compose => containers::compose(self),
            Format::Kubernetes => containers::kubernetes(self),
            Format::Json => format!("{:#}\n", self.json()),
        }
    }

    pub fn json(&self) -> Value {
        let Record { schema, model, served_at, vllm, gpus, .. } = self.record;
        let mut export =
            json!({ "schema": schema, "model": model, "served_at": served_at, "vllm": vllm, "gpus": gpus });
        crate::json::merge(&mut export, json!(FlagSet { launched_changes: vec![], ..self.set.clone() }));
        export
    }

    /// Where it worked and why each flag is there, as comments, which every format but JSON has.
    pub fn explanation(&self) -> String {
        let record = self.record;
        let release = record.vllm.as_deref().unwrap_or("of an unknown release");
        let day = record.served_at.day();
        let mut lines = vec![format!(
            "{} served on {day} with vLLM {release} on {}.",
            record.model,
            Hardware::describe(&record.gpus)
        )];
        for change in &self.set.changes {
            lines.extend([
                describe_change(change),
                format!("  because: {}", text::shorten(&change.evidence, MOST_EVIDENCE_CHARS)),
            ]);
        }
        if self.set.changes.is_empty() {
            lines.push("No step was needed.".into());
        }
        lines.extend(record.working_dir.iter().map(|folder| format!("Relative paths start from {folder}.")));
        let is_cut = |tokens: u64| self.set.served.context.is_some_and(|fitted| tokens < fitted);
        if self.set.self_contained_command().flags().count(flag::CONTEXT).is_some_and(is_cut) {
            lines.push("--max-model-len is a little short of what vLLM fitted, so that a cold start fits too.".into());
        }
        if self.set.spells_out_share {
            lines
                .push("--gpu-memory-utilization is this release's default, spelt out because upgrades move it.".into());
        }
        if record.is_after_oom(Time::now()) {
            lines.push("Steps for runtime_oom are dropped 24 hours after the last such failure.".into());
        }
        comments(lines)
    }

    fn args(&self) -> impl Iterator<Item = Word<'a>> {
        let set = self.set;
        set.self_contained_args().iter().map(|text| word(set, text))
    }

    fn env(&self) -> impl Iterator<Item = (&str, Word<'_>)> {
        self.variables.iter().map(|(name, value)| (name.as_str(), word(self.set, value)))
    }

    /// The folder of vLLM's tools, where the user's own `PATH` lacked it.
    fn added_bin(&self) -> Option<&str> {
        self.record.bin.as_deref().filter(|_| self.record.is_bin_added)
    }
}

fn word<'a>(set: &'a FlagSet, text: &'a str) -> Word<'a> {
    set.secrets.iter().find(|name| secrets::reference(name) == text).map_or(Word::Text(text), |name| Word::Secret(name))
}

/// An unset secret stops the command, rather than starting a server without its key.
pub fn shell_command(set: &FlagSet) -> String {
    let variables = set.variables();
    let quote = |text| match word(set, text) {
        Word::Text(text) => shell::quote(text),
        Word::Secret(name) => format!("\"${{{name}:?}}\""),
    };
    let variables = variables.iter().map(|(name, value)| format!("{name}={}", quote(value)));
    let unset = set.unset().into_iter().map(|name| format!("env -u {}", shell::quote(&name)));
    variables
        .chain(unset)
        .chain([shell::join(set.form().program())])
        .chain(set.args.iter().map(|text| quote(text)))
        .collect::<Vec<_>>()
        .join(" ")
}

fn comments(lines: impl IntoIterator<Item = String>) -> String {
    lines.into_iter().fold(String::new(), |mut text, line| {
        // A trailing backslash would continue the comment in older versions of systemd.
        let _ = writeln!(text, "# {}", printable(&line).trim_end_matches('\\'));
        text
    })
}

/// A double-quoted YAML string in ASCII, which no reader takes for a number, a boolean or a line break.
fn yaml_string(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        ' '..='~' => c.to_string(),
        '\n' => r"\n".into(),
        '\0'..='\u{ffff}' => format!("\\u{:04x}", u32::from(c)),
        _ => format!("\\U{:08x}", u32::from(c)),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}
