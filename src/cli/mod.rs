//! The commands, one file each.

mod config;
mod definition;
mod diagnose;
mod explanation;
mod forget;
mod inputs;
mod install;
mod linked;
mod manual;
mod page;
mod plan;
#[cfg(test)]
mod reference;
mod serve;
mod server;
mod show;
mod split;
mod status;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use crate::exit::{self, Error, Result};
use crate::host;
use crate::report::{self, Reporter};
use crate::supervise::{Goal, keeper};

pub fn main() -> ExitCode {
    let mut words = std::env::args_os();
    if words.next().is_some_and(|name| name == keeper::NAME) {
        return keeper::main(&words.collect::<Vec<_>>());
    }
    ExitCode::from(run(words.collect()).unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "{error}");
        error.code
    }))
}

fn run(words: Vec<OsString>) -> Result<u8> {
    if host::install::are_we_linked() && linked::is_for_vllm(&words) {
        return linked::pass_on(&words);
    }
    let parts = split::parts(&words, |ours| {
        let mut matches = definition::command().try_get_matches_from(ours).map_err(|error| usage(&error))?;
        Ok(matches.remove_subcommand().unwrap_or_default().1)
    })?;
    if !parts.is_empty() {
        return plan::run_shared(parts);
    }
    let (ours, vllms) = split::split(words)?;
    let matches = match definition::command().try_get_matches_from(ours) {
        Ok(matches) => matches,
        Err(error)
            if error.kind() == clap::error::ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
                || !error.use_stderr() =>
        {
            let _ = error.print();
            return Ok(error.exit_code() as u8);
        }
        Err(error) => return Err(usage(&error)),
    };
    match matches.subcommand() {
        Some(("serve", matches)) => serve::run(Goal::Serve, matches, vllms),
        Some(("find", matches)) => serve::run(Goal::Find, matches, vllms),
        Some(("plan", matches)) => plan::run(matches, &vllms),
        Some(("diagnose", matches)) => diagnose::run(matches),
        Some(("show", matches)) => show::run(matches),
        Some(("status", matches)) => status::run(matches),
        Some(("install", matches)) => install::run(matches),
        Some(("forget", matches)) => forget::run(matches),
        Some(("config", matches)) => config::run(matches),
        Some(("completions", matches)) => manual::completions(matches),
        _ => manual::man_page(),
    }
}

fn usage(error: &clap::Error) -> Error {
    Error::usage(error.to_string().trim_start_matches("error: ").trim_end())
}

/// Prints a command's result. A reader that has seen enough is no error.
fn print(text: &str) -> Result<u8> {
    match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::new(exit::FAILED, format!("cannot write the result: {error}")))
        }
        _ => Ok(exit::OK),
    }
}

/// For a result that holds text from outside.
fn printable_lines(lines: impl IntoIterator<Item = String>) -> String {
    lines.into_iter().map(|line| report::printable(&line) + "\n").collect()
}

fn tell(line: &str) {
    let _ = writeln!(io::stderr(), "vllm-ladder: {}", report::printable(line));
}

/// Waits until our lines on standard error are written, so that the result comes after them.
fn flush(reporter: &Reporter) -> Result<()> {
    block_on(async {
        reporter.flush().await;
        Ok(())
    })
}

/// One thread is enough. It is left behind at the end, because a read that hangs must not hold up our exit.
fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| Error::new(exit::TRY_LATER, format!("cannot start: {error}")))?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}
