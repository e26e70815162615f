//! The manual's tables of options, steps and failures, as the code gives them. `UPDATE_DOCS=1` writes them anew.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::config::options::{LadderOption, OPTIONS};
use crate::ladder::failures::{CURES, FAILURES, Failure};
use crate::ladder::{Rung, steps};
use crate::testing::ladder;

fn table<const N: usize>(head: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let head = format!("| {} |\n{}|", head.join(" | "), "|---".repeat(N));
    rows.fold(head, |table, row| format!("{table}\n| {} |", row.join(" | ")))
}

/// A page's table is known by its first line.
fn check_page(name: &str, tables: &[String]) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs").join(name);
    let page = fs::read_to_string(&path).unwrap();
    let mut blocks: Vec<_> = page.trim_end().split("\n\n").collect();
    for table in tables {
        let head = table.lines().next();
        let block = blocks.iter_mut().find(|block| block.lines().next() == head);
        *block.unwrap_or_else(|| panic!("{name} lacks the table {head:?}")) = table;
    }
    let renewed = blocks.join("\n\n") + "\n";
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(path, renewed).unwrap();
    } else {
        assert!(page == renewed, "{name} is out of date: run `UPDATE_DOCS=1 cargo test --lib reference`");
    }
}

#[test]
fn the_options_are_current() {
    let row = |option: &LadderOption| {
        let usage = format!("--{} {}", option.long(), option.value_name);
        let default = option.default.map(|value| format!(" (default `{value}`)")).unwrap_or_default();
        [format!("`{}`", usage.trim_end()), format!("{}{default}", option.doc)]
    };
    check_page("commands.md", &[table(["Option", "Meaning"], OPTIONS.iter().map(row))]);
}

/// A step with its default limits, and any value for those that it requires.
fn rung(name: &str) -> Rung {
    let required = match name {
        "other_model" => "model: any",
        "custom" => "name: any, args: [--any], causes: [weights]",
        _ => "",
    };
    ladder(&format!("steps:\n  - {name}: {{ {required} }}")).listed().next().unwrap().clone()
}

fn limits(schema: &Value) -> String {
    let limit = |(key, about): (&String, &Value)| match &about["default"] {
        Value::Null => format!("`{key}`"),
        Value::Number(number) => format!("`{key}: {}`", number.as_f64().unwrap()),
        text => format!("`{key}: {}`", text.as_str().unwrap()),
    };
    let own = schema["properties"].as_object().unwrap().iter().filter(|(key, _)| *key != "causes");
    own.map(limit).collect::<Vec<_>>().join(", ")
}

#[test]
fn the_steps_are_current() {
    // Another test holds the schema to the code.
    let schema: Value = include_str!("../../configs/ladder.schema.json").parse().unwrap();
    let schemas = &schema["properties"]["steps"]["items"]["oneOf"][1]["properties"];
    let default: Vec<_> = ladder("version: 1").listed().map(|rung| rung.about.name).collect();
    let usual: Vec<_> = steps::NAMES.iter().copied().filter(|name| default.contains(name)).collect();
    assert_eq!(default, usual, "the table's order is said to be the default ladder's");

    let row = |name: &&str| {
        let about = rung(name).about;
        let flags: Vec<_> = about.flags.iter().map(|flag| format!("`--{flag}`")).collect();
        [
            format!("`{name}`{}", if default.contains(name) { "" } else { " (off)" }),
            schemas[name]["description"].as_str().unwrap().to_owned(),
            flags.join(", "),
            about.gives_up.to_owned(),
            limits(&schemas[name]),
        ]
    };
    let rows = steps::NAMES.iter().filter(|name| !CURES.contains(name)).map(row);
    check_page("ladder-file.md", &[table(["Step", "What it does", "Flags", "Gives up", "Limits"], rows)]);
}

#[test]
fn the_failures_are_current() {
    let cure = |failure: &Failure| {
        let remedy = failure.remedy.as_ref()?;
        let evidence = if remedy.is_shown { "real vLLM" } else { "public reports" };
        let step = format!("`{}`", remedy.step);
        Some([failure.meaning, &step, remedy.gives_up, evidence].map(str::to_owned))
    };
    let advice = |failure: &Failure| {
        let is_treated = failure.remedy.is_some() || failure.causes.iter().any(|cause| cause.is_device_memory());
        (!is_treated).then(|| [failure.meaning, failure.advice].map(str::to_owned))
    };
    let cures = table(["Failure", "Step", "Gives up", "Evidence"], FAILURES.iter().filter_map(cure));
    check_page("causes.md", &[cures, table(["Failure", "What you can do"], FAILURES.iter().filter_map(advice))]);
}
