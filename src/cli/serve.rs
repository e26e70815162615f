//! `serve` and `find`.

use std::ffi::OsString;

use clap::ArgMatches;

use super::definition::FORMAT;
use super::{inputs, linked};
use crate::config::Settings;
use crate::exit::{self, Error, Result};
use crate::host::install;
use crate::host::processes;
use crate::report::export::{Export, Format};
use crate::report::{Reporter, Sinks, note_refusal, write_termination_log};
use crate::supervise::{self, Goal, Signals, Supervisor, keeper};

pub fn run(goal: Goal, matches: &ArgMatches, words: Vec<OsString>) -> Result<u8> {
    let settings = inputs::settings(if goal == Goal::Serve { "serve" } else { "find" }, matches);
    let log = settings
        .as_ref()
        .map_or_else(|_| inputs::termination_log(matches), |settings| settings.termination_log.clone());
    let format = matches.try_get_one::<Format>(FORMAT).ok().flatten().copied();
    settings.and_then(|settings| climb(goal, settings, words, format)).inspect_err(|error| {
        if let Some(path) = &log {
            write_termination_log(path, &error.message);
        }
    })
}

fn climb(goal: Goal, settings: Settings, words: Vec<OsString>, format: Option<Format>) -> Result<u8> {
    if processes::has_ancestor_named(keeper::NAME) {
        return Err(Error::usage("the program that was to be vLLM started vllm-ladder again")
            .hint("name the real `vllm` with `--ladder-vllm`"));
    }
    let (command, import) = inputs::command(words, &settings)?;
    let (state_dir, typed) = (settings.state_dir.clone(), command.clone());
    let note = |error: &Error| {
        if goal == Goal::Serve {
            note_refusal(state_dir.as_ref(), &typed, error);
        }
    };
    let install = install::find_for(&command, settings.vllm.as_deref()).inspect_err(note)?;
    // Our own help has taken the plain forms, unless the command is the module's.
    if linked::asks_for_help(command.words()) {
        let words = command.form().subcommand().map(OsString::from).into_iter().chain(command.words().iter().cloned());
        return Err(linked::become_vllm(&install, &words.collect::<Vec<_>>()));
    }
    let is_text = command.words().iter().all(|word| word.to_str().is_some());
    let (code, found) = super::block_on(async {
        let signals = Signals::listen()
            .map_err(|error| Error::new(exit::TRY_LATER, format!("cannot handle signals: {error}")))?;
        let sinks = Sinks::new(goal == Goal::Find);
        let reporter = Reporter::full(&sinks, &settings, &command, goal == Goal::Serve).inspect_err(note)?;
        let supervisor = Supervisor { settings, reporter, sinks, signals, has_served: false };
        Ok(Box::pin(supervise::drive(goal, command, install, import, supervisor)).await)
    })?;
    let Some((record, format)) = found.zip(format) else { return Ok(code) };
    if !is_text {
        super::tell("warning: an argument is not UTF-8, so the printed command differs from it there");
    }
    super::print(&Export::of(&record).render(format))
}
