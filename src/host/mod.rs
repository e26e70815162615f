//! Reads the machine: GPUs, RAM, processes, ports, the checkpoint and the vLLM install.

mod allotment;
mod amd;
pub mod card_names;
pub mod cards;
mod checkpoint;
mod driver;
pub mod files;
pub mod fingerprint;
pub mod gpus;
pub mod hub;
pub mod install;
mod jetson;
mod limits;
pub mod memory;
mod nvidia;
mod platform;
pub mod ports;
pub mod processes;
mod scratch;
pub mod server;
pub mod storage;
mod survey;
mod traffic;
mod visible;

pub use survey::{Host, NOISE_GIB, RELEASE_LIMIT, RELEASE_QUIET};

/// A variable's value, unless it is unset or empty.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Whether a variable is true, as `huggingface_hub` reads it.
fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&value.trim().to_uppercase().as_str()))
}

/// The name of this machine, container or pod.
pub fn name() -> String {
    files::read_text("/proc/sys/kernel/hostname").map_or_else(|| "this host".into(), |name| name.trim().to_owned())
}

pub fn variables() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os().map(|(name, value)| (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned()))
}
