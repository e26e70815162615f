//! `status`.

use clap::ArgMatches;
use serde_json::json;

use super::definition::wants_json;
use super::show;
use crate::exit::{self, Error, Result};
use crate::records::{self, Instance, Worth};
use crate::report::{capacity, describe_change};

pub fn run(matches: &ArgMatches) -> Result<u8> {
    let folder = show::places("show", matches)?.folder;
    let instances = records::running(&folder).map_err(|error| {
        Error::new(exit::FAILED, format!("cannot read {}: {error}", folder.display()))
            .hint("run this as the user that the servers run as")
    })?;
    if wants_json(matches) {
        return super::print(&format!("{:#}\n", json!({ "schema": 1, "instances": instances })));
    }
    if instances.is_empty() {
        super::tell(&format!("no server runs with the state folder {}", folder.display()));
        super::tell("hint: a service keeps its own folder; name it with `--ladder-state-dir`");
    }
    super::print(&super::printable_lines(instances.iter().flat_map(describe)))
}

fn describe(instance: &Instance) -> Vec<String> {
    let Instance { model, url, phase, served, worth, changes, launch, pid, host, .. } = instance;
    let detail = match url {
        Some(url) => format!(" at {url}"),
        None if served.is_none() && *launch > 0 => format!(", launch {launch}"),
        None => String::new(),
    };
    let mut lines = vec![format!("{model}: {phase}{detail} (pid {pid} on {host})")];
    lines.extend(served.as_ref().and_then(capacity));
    lines.extend(changes.iter().map(|change| format!("  {}", describe_change(change))));
    lines.push(format!("  {}", worth.unwrap_or_else(|| Worth::of(changes, None)).describe()));
    lines
}
