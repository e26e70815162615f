//! Reads the machine: GPUs, RAM, processes, ports, the checkpoint and the vLLM install.

pub mod checkpoint;
pub mod files;
pub mod fingerprint;
mod gguf;
pub mod gpus;
pub mod install;
pub mod memory;
pub mod ports;
pub mod processes;
pub mod server;
mod survey;
mod traffic;
mod visible;

pub use survey::{Host, NOISE_GIB};

/// A variable's value, unless it is unset or empty.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn variables() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os().map(|(name, value)| (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned()))
}
