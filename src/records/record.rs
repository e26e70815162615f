//! The stored format. Every later release must still read it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{BeforeUpgrade, Time, Validity};
use crate::host::gpus::Gpu;
use crate::ladder::steps::cap_context;
use crate::ladder::{Attempt, Change};
use crate::memory::Facts;
use crate::text;
use crate::vllm::{Command, Context, Form, flag, secrets};

pub const SCHEMA: u64 = 1;
/// An export has a number in place of `auto`, and must also start cold, with a smaller cache.
const FITTED_MARGIN: f64 = 0.97;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub schema: u64,
    pub key: String,
    pub model: String,
    pub served_at: Time,
    pub vllm: Option<String>,
    /// What stood before `serve` or the module's arguments, without its secrets.
    pub program: Vec<String>,
    /// The folder of vLLM's tools, and whether we had to add it to `PATH`.
    #[serde(default)]
    pub bin: Option<String>,
    #[serde(default)]
    pub is_bin_added: bool,
    /// Where it ran, if an argument is a path relative to that.
    pub working_dir: Option<String>,
    pub gpus: Vec<Hardware>,
    /// Whether the changes were needed because another process held memory.
    pub owed_to_neighbour: bool,
    /// The length that the model has when none is given.
    pub model_context: Option<u64>,
    pub flag_set: FlagSet,
    /// What took its place after running out of memory while serving.
    pub after_oom: Option<FlagSet>,
    pub ooms_while_serving: Vec<Time>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hangs: Vec<Time>,
    /// Kept for as long as the server has markedly less.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub before_upgrade: Option<BeforeUpgrade>,
    /// The variables that named the folders of its caches.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub caches: BTreeMap<String, String>,
    /// That of `--ladder-listen`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub listen_port: Option<u16>,
    #[serde(default, rename = "basis")]
    pub validity: Validity,
    /// What `after_oom` rests on.
    #[serde(default, rename = "basis_after_oom", skip_serializing_if = "Option::is_none")]
    pub validity_after_oom: Option<Validity>,
    #[serde(default)]
    pub answer_check: AnswerCheck,
}

/// What earlier launches have shown about checking this server's answers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AnswerCheck {
    #[default]
    Usual,
    /// The server died with a step in force that can make it crash.
    Due,
    /// The replies look like nonsense without our steps too.
    AlwaysFails,
    /// Our request crashes the server without our steps too.
    AlwaysCrashes,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FlagSet {
    /// The interpreter, where it was the module that ran and not `vllm serve`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub python: Option<String>,
    /// The words after `vllm serve` or the module's name.
    pub args: Vec<String>,
    /// The variables that we add.
    pub env: BTreeMap<String, String>,
    /// The variables that must be set: those that stand in `args` and `env` as `${NAME}`, and vLLM's own for its key.
    pub secrets: Vec<String>,
    /// `args` with vLLM's `--config` file written out, if there is one.
    pub args_without_config: Option<Vec<String>>,
    /// Whether the share in `args` only spells out the release's default.
    pub spells_out_share: bool,
    pub changes: Vec<Change>,
    /// `changes` as they were launched, where those have a number in place of `auto`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub launched_changes: Vec<Change>,
    pub served: Served,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Served {
    pub context: Option<u64>,
    pub kv_tokens: Option<u64>,
    pub concurrency: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hardware {
    pub name: String,
    pub total_gib: f64,
    pub free_gib: f64,
}

impl Hardware {
    pub fn of(gpus: &[Gpu]) -> Vec<Self> {
        let describe = |gpu: &Gpu| Self {
            name: gpu.name.clone(),
            total_gib: text::round(gpu.total_gib, 2),
            free_gib: text::round(gpu.free_gib, 2),
        };
        gpus.iter().map(describe).collect()
    }

    pub fn least_free_gib(gpus: &[Self]) -> Option<f64> {
        gpus.iter().map(|gpu| gpu.free_gib).reduce(f64::min)
    }

    pub fn describe(gpus: &[Self]) -> String {
        let Some(first) = gpus.first() else { return "hardware that the host did not show".into() };
        format!("{} x {} ({:.0} GiB)", gpus.len(), first.name, first.total_gib)
    }
}

impl Record {
    pub fn is_after_oom(&self, now: Time) -> bool {
        self.after_oom.is_some() && self.ooms_while_serving.iter().any(|time| time.is_recent(now))
    }

    pub fn in_force(&self, now: Time) -> &FlagSet {
        self.after_oom.as_ref().filter(|_| self.is_after_oom(now)).unwrap_or(&self.flag_set)
    }
}

impl FlagSet {
    /// The launch exactly as it is, without its secrets.
    pub fn of(command: &Command, changes: &[Change]) -> Self {
        let changes: Vec<Change> = changes.iter().map(Change::without_secrets).collect();
        let env: BTreeMap<_, _> = changes.iter().flat_map(Change::variables).collect();
        let (args, mut variables) = secrets::with_references(command);
        let inlined = command.config_path().filter(|_| !command.has_unread_config());
        let inlined = inlined.map(|_| secrets::with_references(&command.inlined()));
        variables.extend(inlined.iter().flat_map(|(_, more)| more.clone()));
        variables.extend(
            env.iter().filter(|(name, value)| **value == secrets::reference(name)).map(|(name, _)| name.clone()),
        );
        variables.sort();
        variables.dedup();
        Self {
            python: command.form().python().map(str::to_owned),
            args,
            env,
            secrets: variables,
            args_without_config: inlined.map(|(args, _)| args),
            changes,
            ..Self::default()
        }
    }

    /// A launch that served, with whatever vLLM decided by itself written as a number.
    pub fn reproducing(attempt: &Attempt, served: Served, facts: &Facts, min_context: u64) -> Self {
        let (mut command, mut changes) = (attempt.command.clone(), attempt.changes.clone());
        changes.retain(|change| !change.is_for_one_boot());
        let mut launched_changes = vec![];
        if let Some(fitted) = served.context.filter(|_| command.flags().context() == Context::Auto) {
            let is_whole = facts.model_context() == Some(fitted);
            let with_margin =
                cap_context::round_down((fitted as f64 * FITTED_MARGIN) as u64).max(min_context.min(fitted));
            let length = if is_whole { fitted } else { with_margin }.to_string();
            command = command.with(&[format!("--{}", flag::CONTEXT), length.clone()]);
            let is_cut = |change: &Change| change.flags().context() == Context::Auto;
            if is_whole && !command.flags().has(flag::CACHE_BYTES) {
                changes.retain(|change| !is_cut(change));
            } else if changes.iter().any(is_cut) {
                launched_changes = changes.iter().map(Change::without_secrets).collect();
            }
            let words = changes.iter_mut().filter(|change| is_cut(change)).flat_map(|change| &mut change.args);
            words.filter(|word| *word == "auto").for_each(|word| word.clone_from(&length));
        }
        let default_share =
            facts.default_share(command.flags()).filter(|share| *share < 1.0 && !command.flags().has(flag::SHARE));
        if let Some(share) = default_share {
            command = command.with(&[format!("--{}", flag::SHARE), share.to_string()]);
        }
        Self { served, launched_changes, spells_out_share: default_share.is_some(), ..Self::of(&command, &changes) }
    }

    /// vLLM compiles for the length that it is given, so only the same words find its compile cache.
    pub fn replayed_changes(&self) -> &[Change] {
        if self.launched_changes.is_empty() { &self.changes } else { &self.launched_changes }
    }

    pub fn form(&self) -> Form {
        self.python.as_deref().map_or(Form::Serve, Form::module)
    }

    /// With its secrets as references.
    pub fn self_contained_command(&self) -> Command {
        Command::of_form(self.form(), self.self_contained_args())
    }

    pub fn self_contained_args(&self) -> &[String] {
        self.args_without_config.as_ref().unwrap_or(&self.args)
    }

    /// Notes that the server had a key which is in none of these words.
    pub fn require_key(&mut self) {
        if !self.secrets.iter().any(|name| name == secrets::API_KEY_VARIABLE) {
            self.secrets.push(secrets::API_KEY_VARIABLE.into());
        }
    }

    /// The variables that must not be set.
    pub fn unset(&self) -> Vec<String> {
        self.changes.iter().flat_map(Change::unset).collect()
    }

    /// The variables that an export must set: ours, and the secrets that vLLM reads from its environment.
    pub fn variables(&self) -> BTreeMap<String, String> {
        let is_in_words =
            |reference: &String| self.args.contains(reference) || self.self_contained_args().contains(reference);
        let references = self.secrets.iter().map(|name| (name.clone(), secrets::reference(name)));
        references.filter(|(_, reference)| !is_in_words(reference)).chain(self.env.clone()).collect()
    }
}
