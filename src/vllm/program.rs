//! Tells a command that starts vLLM itself from one that starts something else first.

use std::path::Path;

const SHELLS: [&str; 7] = ["sh", "bash", "dash", "ash", "zsh", "ksh", "fish"];

fn name_of(word: &str) -> &str {
    Path::new(word).file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

pub fn is_shell(word: &str) -> bool {
    SHELLS.contains(&name_of(word))
}

/// How many of the first words name vLLM, as `vllm`, `python …/vllm` or `python -m vllm.…` do.
pub fn length(words: &[String]) -> Option<usize> {
    let (first, rest) = words.split_first()?;
    if name_of(first) == "vllm" {
        return Some(1);
    }
    let script_at = 1 + rest.iter().position(|word| !word.starts_with('-'))?;
    let is_module = words[script_at - 1] == "-m" && words[script_at].starts_with("vllm.");
    let is_vllm = name_of(first).starts_with("python") && (is_module || name_of(&words[script_at]) == "vllm");
    is_vllm.then_some(script_at + 1)
}

/// The arguments of a process that runs `vllm serve` itself.
pub fn serve_args(words: &[String]) -> Option<&[String]> {
    let (subcommand, args) = words[length(words)?..].split_first()?;
    (subcommand == "serve").then_some(args)
}
