//! The `vllm-ladder` program. Its interface is the command line; these modules are private to it.

mod amount;
mod cli;
mod config;
mod detect;
mod exit;
mod host;
mod json;
mod ladder;
mod memory;
mod model;
mod records;
mod report;
mod scalar;
mod shell;
mod supervise;
#[cfg(test)]
mod testing;
mod text;
mod vllm;
mod worker;
mod yaml;

#[doc(hidden)]
pub use cli::main;
