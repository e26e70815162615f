//! The key of a record: a hash of everything that the climb's result depends on.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::migration;
use crate::config::Settings;
use crate::host::gpus::Gpu;
use crate::host::{self, Host, fingerprint};
use crate::ladder::Rung;
use crate::vllm::{Command, Given, number, secrets};

/// Flags count unless one of their words is here, so that a flag we have never heard of changes the key.
const IGNORED_FLAG_WORDS: &[&str] = &[
    "host",
    "port",
    "uds",
    "ssl",
    "log",
    "logging",
    "uvicorn",
    "served",
    "root",
    "origins",
    "methods",
    "headers",
    "credentials",
    "middleware",
    "timeout",
    "template",
    "otlp",
    "traces",
    "metrics",
    "docs",
    "addr",
    "address",
    "download",
    "tqdm",
    "parser",
];
const IGNORED_VARIABLE_WORDS: &[&str] = &[
    "LOG", "LOGGING", "DEBUG", "PORT", "HOST", "IP", "SERVICE", "USAGE", "LADDER", "ROOT", "RPC", "SOCKET", "TIMEOUT",
    "TRACK", "COLOR",
];
/// These set a limit on the card's memory that the driver does not show.
const LIMIT_VARIABLES: [&str; 2] = ["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "CUDA_DEVICE_MEMORY_LIMIT"];

pub struct Key {
    pub current: String,
    /// What earlier releases of ours called the same deployment.
    former: Vec<String>,
}

impl Key {
    pub fn of(command: &Command, host: &Host, settings: &Settings) -> Self {
        let release = host.install.version.clone().unwrap_or_else(|| format!("{:?}", host.install.words));
        Self::on_release(&release, command, host, settings)
    }

    /// The key that it has with this release of vLLM installed.
    pub fn on_release(release: &str, command: &Command, host: &Host, settings: &Settings) -> Self {
        let hash = |inputs: &Inputs, gpus: &[Gpu], terms: &Value| {
            let gpus: Vec<_> = gpus.iter().map(|gpu| (&gpu.name, gpu.total_gib.round())).collect();
            let parts = json!([inputs.flags, inputs.variables, host.revision, release, gpus, terms]);
            fingerprint::hash(parts.to_string().as_bytes())
        };
        let gpus = host.presumed(command.flags());
        let is_limit = |name: &str| LIMIT_VARIABLES.iter().any(|limit| name.starts_with(limit));
        let limits: BTreeMap<_, _> = host::variables().filter(|(name, _)| is_limit(name)).collect();
        let inputs = Inputs::of(&without_secrets(command), gpus, secrets::is_secret_name);
        Self {
            current: hash(&inputs, gpus, &json!({ "ladder": ladder_terms(settings), "limits": limits })),
            former: migration::former_keys(command, settings, gpus, hash),
        }
    }

    /// For what serves while a card of this deployment's own record is taken, so that the record is kept.
    pub fn with_fewer_cards(&self) -> Self {
        Self { current: fingerprint::hash(format!("{} with fewer cards", self.current).as_bytes()), former: vec![] }
    }

    /// The current one first.
    pub fn all(&self) -> Vec<String> {
        [&self.current].into_iter().chain(&self.former).cloned().collect()
    }
}

/// A built-in ladder counts by its name, so that a server stays as it is when a release of ours changes the steps.
fn ladder_terms(settings: &Settings) -> Value {
    let listed = || settings.ladder.listed().map(step_terms).collect();
    let demands = &settings.ladder.demands;
    let mut terms = json!({
        "steps": settings.preset.map_or_else(listed, Value::from),
        "min_context": demands.min_context,
        "min_concurrency": demands.min_concurrency,
        "keep": demands.keep,
        "target": demands.target,
        "budget": demands.budget,
    });
    if let Some(speed) = demands.min_speed {
        terms["min_speed"] = json!(speed);
    }
    for (name, steps) in [("skip", &settings.skip), ("allow", &settings.allow)] {
        if !steps.is_empty() {
            terms[name] = json!(steps);
        }
    }
    terms
}

/// A step's name, and its limits with any causes that the file gave it.
pub(super) fn step_terms(rung: &Rung) -> Value {
    let causes = rung.causes.as_ref().map(|causes| ("causes".to_owned(), json!(causes)));
    let limits: BTreeMap<_, _> = rung.limits.clone().into_iter().chain(causes).collect();
    json!([rung.about.name, limits])
}

/// The flags and variables that can bear on memory.
pub(super) struct Inputs {
    flags: BTreeMap<String, Given>,
    variables: BTreeMap<String, String>,
}

impl Inputs {
    pub(super) fn of(command: &Command, gpus: &[Gpu], is_secret: fn(&str) -> bool) -> Self {
        Self { flags: flags(command, is_secret), variables: variables(gpus.is_empty(), is_secret) }
    }
}

/// A new API key does not make a server another deployment.
pub(super) fn without_secrets(command: &Command) -> Command {
    Command::of_form(command.form().clone(), secrets::with_references(&command.inlined()).0)
}

fn flags(command: &Command, is_secret: fn(&str) -> bool) -> BTreeMap<String, Given> {
    let flags = command.flags();
    let counts = |name: &str| !is_secret(name) && !name.split('-').any(|word| IGNORED_FLAG_WORDS.contains(&word));
    let as_number = |value: &String| {
        number::with_suffix(value).map(|n| n as f64).or(number::float(value)).map_or(value.clone(), |n| n.to_string())
    };
    let normal = |given: &Given| match given {
        Given::Values(values) => Given::Values(values.iter().map(as_number).collect()),
        Given::Switch(on) => Given::Switch(*on),
    };
    flags.iter().filter(|(name, _)| counts(name)).map(|(name, given)| (name.to_owned(), normal(given))).collect()
}

fn variables(are_gpus_unknown: bool, is_secret: fn(&str) -> bool) -> BTreeMap<String, String> {
    let counts = |name: &str| {
        let is_relevant = ["VLLM_", "PYTORCH_", "NCCL_", "CUDA_MODULE_"].iter().any(|prefix| name.starts_with(prefix));
        let is_ignored = is_secret(name) || name.split('_').any(|word| IGNORED_VARIABLE_WORDS.contains(&word));
        is_relevant && !is_ignored || are_gpus_unknown && name.ends_with("_VISIBLE_DEVICES")
    };
    host::variables().filter(|(name, _)| counts(name)).collect()
}
