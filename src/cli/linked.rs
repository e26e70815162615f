//! What we do under the name `vllm`, for deployments whose command is fixed.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use clap::ArgMatches;

use super::inputs;
use crate::config::options::VARIABLE_PREFIX;
use crate::exit::{self, Error, Result};
use crate::host::install::{self, Install};
use crate::host::{self, processes};
use crate::supervise::keeper;

/// Only a `serve` that starts a server is ours. Below a launch of our own, a wrapper has called us for the real vLLM.
pub fn is_for_vllm(words: &[OsString]) -> bool {
    words.first().is_none_or(|word| word != "serve")
        || asks_for_help(words)
        || processes::has_ancestor_named(keeper::NAME)
}

/// In any of vLLM's forms, such as `--help=all`.
pub fn asks_for_help(words: &[OsString]) -> bool {
    words.iter().any(|word| word == "-h" || word == "--help" || word.as_encoded_bytes().starts_with(b"--help="))
}

pub fn pass_on(words: &[OsString]) -> Result<u8> {
    // A mistake in our settings is for `serve` to report.
    let given = inputs::settings("serve", &ArgMatches::default())
        .map_or_else(|_| host::variable("VLLM_LADDER_VLLM"), |settings| settings.vllm);
    let is_called_back = host::variable(install::CALLERS_VARIABLE).is_some();
    Err(become_vllm(&install::find(given.as_deref().filter(|_| !is_called_back))?, words))
}

/// Returns only if that fails.
pub fn become_vllm(install: &Install, words: &[OsString]) -> Error {
    let mut command = Command::new(&install.words[0]);
    command.args(&install.words[1..]).args(words).envs(install.child_variables());
    for (name, _) in host::variables().filter(|(name, _)| name.starts_with(VARIABLE_PREFIX)) {
        command.env_remove(name);
    }
    Error::new(exit::NO_VLLM, format!("cannot start {}: {}", install.words[0].display(), command.exec()))
}
