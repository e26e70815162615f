//! Finds vLLM's own process among a launch's, since a wrapper may stand in front of it and change its command.

use std::collections::BTreeMap;

use procfs::process::Process;

use super::processes;
use crate::vllm::{Command, MODULE, program};

#[derive(Clone, Debug)]
pub struct Server {
    pub pid: i32,
    /// The arguments and variables that it really got.
    pub command: Command,
    pub variables: BTreeMap<String, String>,
}

impl Server {
    /// The topmost process below `root` that runs vLLM's server. An engine that it forks has the same words.
    pub fn below(root: i32) -> Option<Self> {
        processes::descendants(root).into_iter().find_map(|pid| {
            let command = program::server_command(&processes::command_line(pid))?;
            let variables = Process::new(pid).and_then(|process| process.environ()).unwrap_or_default();
            let as_text =
                variables.iter().map(|(name, value)| (name.display().to_string(), value.display().to_string()));
            Some(Self { pid, command, variables: as_text.collect() })
        })
    }
}

/// For a launcher of the user's own that runs vLLM inside itself: the topmost process with our words that is no shell.
pub fn likeliest_below(root: i32) -> Option<i32> {
    processes::descendants(root).into_iter().find(|pid| {
        let words = processes::command_line(*pid);
        words.first().is_some_and(|name| !program::is_shell(name))
            && words.iter().any(|word| word == "serve" || word == MODULE)
    })
}
