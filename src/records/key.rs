//! The key of a record: a hash of everything that the climb's result depends on.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::config::{self, Settings};
use crate::host::gpus::Gpu;
use crate::host::{self, Host, fingerprint};
use crate::ladder::{Ladder, Rung, steps};
use crate::vllm::{Command, Given, number, secrets};

/// Flags count unless one of their words is here, so that a flag we have never heard of changes the key.
const IDLE_FLAG_WORDS: &[&str] = &[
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
const IDLE_VARIABLE_WORDS: &[&str] = &[
    "LOG", "LOGGING", "DEBUG", "PORT", "HOST", "IP", "SERVICE", "USAGE", "LADDER", "ROOT", "RPC", "SOCKET", "TIMEOUT",
    "TRACK", "COLOR",
];

pub fn key(command: &Command, host: &Host, ladder: &Ladder) -> String {
    key_on(&installed(host), command, host, ladder)
}

/// The key that it has with this release of vLLM installed.
pub fn key_on(release: &str, command: &Command, host: &Host, ladder: &Ladder) -> String {
    hashed(release, host.presumed(command.flags()), command, host, ladder)
}

/// The key that our first release gave this deployment, where it differs because that release knew only NVML's cards.
pub fn legacy_key(command: &Command, host: &Host, ladder: &Ladder) -> Option<String> {
    let is_from_sysfs = host.presumed(command.flags()).iter().any(|gpu| gpu.is_from_sysfs);
    is_from_sysfs.then(|| hashed(&installed(host), &[], command, host, ladder))
}

fn installed(host: &Host) -> String {
    host.install.version.clone().unwrap_or_else(|| format!("{:?}", host.install.words))
}

fn hashed(release: &str, gpus: &[Gpu], command: &Command, host: &Host, ladder: &Ladder) -> String {
    let gpus: Vec<_> = gpus.iter().map(|gpu| (&gpu.name, gpu.total_gib.round())).collect();
    let parts = json!([flags(command), variables(gpus.is_empty()), host.revision, release, gpus, terms(ladder)]);
    fingerprint::hash(parts.to_string().as_bytes())
}

/// A step's name, and its limits with any causes that the file gave it.
type Entry = (&'static str, BTreeMap<String, Value>);

/// The default steps that format 1 did not have. They are left out of a key, so that its records still match.
static LATER_DEFAULTS: LazyLock<Vec<Entry>> = LazyLock::new(|| {
    let built_in = Settings::new(config::Given::default()).ladder;
    built_in.listed().map(entry).filter(|(name, _)| steps::LATER_NAMES.contains(name)).collect()
});

fn entry(rung: &Rung) -> Entry {
    let causes = rung.causes.as_ref().map(|causes| ("causes".to_owned(), json!(causes)));
    (rung.about.name, rung.limits.clone().into_iter().chain(causes).collect())
}

/// Everything about the ladder that a climb's result depends on, written as records of format 1 have always had it.
fn terms(ladder: &Ladder) -> Value {
    let rungs: Vec<_> = ladder.listed().map(entry).filter(|entry| !LATER_DEFAULTS.contains(entry)).collect();
    let demands = &ladder.demands;
    let mut terms = vec![json!(rungs), json!(demands.min_context), json!(demands.min_concurrency), json!(demands.keep)];
    terms.extend(demands.target.map(|target| json!(target)));
    terms.extend(demands.budget.map(|budget| json!(budget)));
    terms.into()
}

fn flags(command: &Command) -> BTreeMap<String, Given> {
    let command = Command::of_form(command.form().clone(), secrets::with_references(&command.inlined()).0);
    let flags = command.flags();
    let counts =
        |name: &str| !secrets::is_secret_name(name) && !name.split('-').any(|word| IDLE_FLAG_WORDS.contains(&word));
    let as_number = |value: &String| {
        number::with_suffix(value).map(|n| n as f64).or(number::float(value)).map_or(value.clone(), |n| n.to_string())
    };
    let normal = |given: &Given| match given {
        Given::Values(values) => Given::Values(values.iter().map(as_number).collect()),
        Given::Switch(on) => Given::Switch(*on),
    };
    flags.iter().filter(|(name, _)| counts(name)).map(|(name, given)| (name.to_owned(), normal(given))).collect()
}

fn variables(are_gpus_unknown: bool) -> BTreeMap<String, String> {
    let counts = |name: &str| {
        let is_relevant = ["VLLM_", "PYTORCH_", "NCCL_", "CUDA_MODULE_"].iter().any(|prefix| name.starts_with(prefix));
        let is_idle = secrets::is_secret_name(name) || name.split('_').any(|word| IDLE_VARIABLE_WORDS.contains(&word));
        is_relevant && !is_idle || are_gpus_unknown && name.ends_with("_VISIBLE_DEVICES")
    };
    host::variables().filter(|(name, _)| counts(name)).collect()
}
