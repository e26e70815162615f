//! `show`.

use std::collections::HashSet;
use std::path::PathBuf;

use clap::ArgMatches;
use serde_json::json;

use super::definition::FORMAT;
use super::inputs;
use crate::exit::{self, Error, Result};
use crate::records::{self, Places, Record, Store};
use crate::report::export::{Export, Format};
use crate::vllm::flag;

pub fn run(matches: &ArgMatches) -> Result<u8> {
    let places = places("show", matches)?;
    let (store, mut listing) = (Store::new(&places.folder), Store::list(&places, ""));
    // A record that was replayed from the folder passed over is in both.
    let mut keys = HashSet::new();
    listing.records.retain(|(_, record)| places.passed_over.is_none() || keys.insert(record.key.clone()));
    listing.warnings().for_each(|warning| super::tell(&format!("warning: {warning}")));
    let format = matches.get_one::<Format>(FORMAT).copied().unwrap_or(Format::Shell);
    let (model, lists_all) = (matches.get_one::<String>("model"), matches.get_flag("all"));
    let exports: Vec<_> = of_model(&listing.records, model).map(|(_, record)| Export::of(record)).collect();
    let explained = |export: &Export| {
        if format == Format::Json { export.render(format) } else { export.explanation() + &export.render(format) }
    };
    match (exports.first(), lists_all) {
        (_, true) if format == Format::Json => super::print(&format!(
            "{:#}\n",
            json!({ "schema": 1, "records": exports.iter().map(Export::json).collect::<Vec<_>>() })
        )),
        (Some(newest), false) => super::print(&explained(newest)),
        (Some(_), true) => {
            let separator = if [Format::Shell, Format::Systemd].contains(&format) { "\n" } else { "---\n" };
            super::print(&exports.iter().map(explained).collect::<Vec<_>>().join(separator))
        }
        (None, true) => {
            super::tell(&nothing_for(model, &store));
            Ok(exit::OK)
        }
        (None, false) => {
            let hint = if listing.records.is_empty() {
                "a service keeps its own folder; name it with `--ladder-state-dir`"
            } else {
                "`vllm-ladder show --all` lists what there is"
            };
            Err(Error::new(exit::FAILED, nothing_for(model, &store)).hint(hint))
        }
    }
}

pub fn places(command: &str, matches: &ArgMatches) -> Result<Places> {
    Places::find(inputs::settings(command, matches)?.state_dir.as_ref())
        .ok_or_else(|| Error::usage("there is no home folder").hint("give `--ladder-state-dir`"))
}

pub fn of_model<'a>(
    records: &'a [(PathBuf, Record)],
    model: Option<&'a String>,
) -> impl Iterator<Item = &'a (PathBuf, Record)> {
    let is_named = |record: &Record, name: &str| records::is_same_model(name, &record.model);
    // Another model may be served under this one's name.
    let is_a_model = model.is_some_and(|name| records.iter().any(|(_, record)| is_named(record, name)));
    let is_served_as = move |record: &Record, name: &String| {
        !is_a_model && record.flag_set.self_contained_command().flags().values(flag::SERVED_NAME).contains(name)
    };
    records
        .iter()
        .filter(move |(_, record)| model.is_none_or(|name| is_named(record, name) || is_served_as(record, name)))
}

pub fn nothing_for(model: Option<&String>, store: &Store) -> String {
    format!(
        "nothing is remembered{} in {}",
        model.map(|model| format!(" for {model}")).unwrap_or_default(),
        store.folder().display()
    )
}
