//! The key of a record: a hash of everything that the climb's result depends on.

use std::collections::BTreeMap;

use serde_json::json;

use crate::host::{self, Host, fingerprint};
use crate::ladder::Ladder;
use crate::vllm::{Command, Flags, Given, number, secrets};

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
    let gpus: Vec<_> = host.presumed(command.flags()).iter().map(|gpu| (&gpu.name, gpu.total_gib.round())).collect();
    let release = host.install.version.clone().unwrap_or_else(|| format!("{:?}", host.install.words));
    let parts = json!([flags(command), variables(gpus.is_empty()), host.revision, release, gpus, ladder.fingerprint()]);
    fingerprint::hash(parts.to_string().as_bytes())
}

fn flags(command: &Command) -> BTreeMap<String, Given> {
    let flags = Flags::parse(&secrets::with_references(&command.inlined()).0);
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
