//! Tells a command that starts vLLM itself from one that starts something else first.

use std::path::Path;

use super::{Command, Form};

const SHELLS: [&str; 7] = ["sh", "bash", "dash", "ash", "zsh", "ksh", "fish"];

fn name_of(word: &str) -> &str {
    Path::new(word).file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

pub fn is_shell(word: &str) -> bool {
    SHELLS.contains(&name_of(word))
}

/// The variable that a shell would set for this word, if it stood before a command.
pub fn assigned_name(word: &str) -> Option<&str> {
    let (name, _) = word.split_once('=')?;
    let is_name =
        name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    is_name.then_some(name)
}

/// How many of the first words name vLLM, as `vllm`, `python …/vllm` or `python -m vllm.…` do.
pub fn length(words: &[String]) -> Option<usize> {
    let first = words.first()?;
    if name_of(first) == "vllm" {
        return Some(1);
    }
    let is_option = |at: usize| words[at].starts_with('-') || ["-W", "-X"].contains(&words[at - 1].as_str());
    let script_at = (1..words.len()).find(|at| !is_option(*at) || words[*at].starts_with("-mvllm."))?;
    let script = &words[script_at];
    let is_module = words[script_at - 1] == "-m" && script.starts_with("vllm.") || script.starts_with("-m");
    let is_vllm = name_of(first).starts_with("python") && (is_module || name_of(script) == "vllm");
    is_vllm.then_some(script_at + 1)
}

/// The command of a process that runs vLLM's server itself.
pub fn server_command(words: &[String]) -> Option<Command> {
    let (program, rest) = words.split_at(length(words)?);
    match Form::of(program) {
        Form::Serve => Some(Command::new(rest.strip_prefix(&["serve".to_owned()])?)),
        module @ Form::Module(_) => Some(Command::of_form(module, rest)),
    }
}
