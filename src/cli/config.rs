//! `config default`, `check` and `schema`.

use clap::ArgMatches;

use super::inputs;
use crate::config::{Settings, file, presets};
use crate::exit::{Error, Result};
use crate::ladder::Rung;
use crate::text::thousands;

pub fn run(matches: &ArgMatches) -> Result<u8> {
    match matches.subcommand() {
        Some(("default", matches)) => super::print(
            matches.get_one::<String>("preset").and_then(|name| presets::named(name)).unwrap_or(presets::DEFAULT),
        ),
        Some(("check", matches)) => check(matches),
        _ => super::print(&format!("{:#}\n", file::schema())),
    }
}

fn check(matches: &ArgMatches) -> Result<u8> {
    let given = inputs::given("show", matches)?;
    let name = matches.get_one::<String>("file").or(given.config.as_ref().map(|name| &name.0));
    let name =
        name.ok_or_else(|| Error::usage("no ladder file to check").hint("run `vllm-ladder config check FILE`"))?;
    let Settings { ladder, patterns, .. } = Settings::new(inputs::ladder_file(name)?)
        .with_policy(None)
        .map_err(|problem| Error::usage(format!("{name}: {problem}")))?;
    if ladder.listed().next().is_none() {
        super::tell("warning: with no steps nothing is rescued; leave out `steps` for the default ones");
    }
    let list = |names: Vec<&str>| if names.is_empty() { "none".into() } else { names.join(", ") };
    super::print(&format!(
        "{name} is valid\n  steps: {}\n  context floor: {} tokens\n  kept flags: {}\n  launches: at most {}\n  patterns: {}\n{}",
        list(ladder.listed().map(Rung::name).collect()),
        thousands(ladder.demands.min_context),
        list(ladder.demands.keep.iter().map(String::as_str).collect()),
        ladder.max_launches,
        patterns.len(),
        ladder.demands.target.map(|target| format!("  target: {target}\n")).unwrap_or_default(),
    ))
}
