//! `status`.

use clap::ArgMatches;
use serde_json::json;

use super::definition::wants_json;
use super::show;
use crate::exit::{self, Error, Result};
use crate::records::{Cost, Ending, Instance, Status};
use crate::report::{capacity, describe_change};

pub fn run(matches: &ArgMatches) -> Result<u8> {
    let folder = show::places("status", matches)?.folder;
    let status = Status::read(&folder).map_err(|error| {
        Error::new(exit::FAILED, format!("cannot read {}: {error}", folder.display()))
            .hint("run this as the user that the servers run as")
    })?;
    if wants_json(matches) {
        return super::print(&format!("{:#}\n", json!(status)));
    }
    if status.instances.is_empty() {
        super::tell(&format!("no server runs with the state folder {}", folder.display()));
    }
    if status.instances.is_empty() && status.last.is_empty() {
        super::tell("hint: a service keeps its own folder; name it with `--ladder-state-dir`");
    }
    let ended = status.last.iter().flat_map(|ending| {
        let at = ending.address.as_ref().map(|address| format!(" at {address}")).unwrap_or_default();
        describe_ending(&format!("{}{at}: ended", ending.model), ending)
    });
    super::print(&super::printable_lines(status.instances.iter().flat_map(describe).chain(ended)))
}

fn describe(instance: &Instance) -> Vec<String> {
    let Instance { model, url, phase, served, cost, changes, upgrade_loss, launch, pid, host, last_ending, .. } =
        instance;
    let detail = match url {
        Some(url) => format!(" at {url}"),
        None if served.is_none() && *launch > 0 => format!(", launch {launch}"),
        None => String::new(),
    };
    let mut lines = vec![format!("{model}: {phase}{detail} (pid {pid} on {host})")];
    lines.push(format!("  {}", cost.unwrap_or_else(|| Cost::of(changes, None)).describe(changes)));
    lines.extend(served.as_ref().and_then(capacity));
    lines.extend(changes.iter().map(|change| format!("  {}", describe_change(change))));
    lines.extend(upgrade_loss.iter().map(|loss| format!("  {loss}")));
    lines.extend(last_ending.iter().flat_map(|ending| describe_ending("  the boot before ended", ending)));
    lines
}

fn describe_ending(start: &str, ending: &Ending) -> Vec<String> {
    let Ending { ended_at, exit_code, cause, reason, log, .. } = ending;
    let time = humantime::format_rfc3339_seconds(ended_at.0.max(std::time::UNIX_EPOCH));
    let code = exit_code.map(|code| format!(" with exit code {code}")).unwrap_or_default();
    let cause = cause.map(|cause| format!(" ({cause})")).unwrap_or_default();
    let line = format!("{start} {time}{code}{cause}: {reason}");
    [line].into_iter().chain(log.iter().map(|path| format!("  log: {path}"))).collect()
}
