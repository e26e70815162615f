//! A file for vLLM's `--config`.

use super::{Export, Word, comments, word, yaml_string};
use crate::vllm::{Given, Use};

pub fn render(export: &Export) -> String {
    let command = export.set.self_contained_command();
    let (mut notes, mut entries) = (Vec::new(), Vec::new());
    for (name, value) in export.env() {
        let value = if let Word::Text(text) = value { crate::shell::quote(text) } else { "...".into() };
        notes.push(format!("This format cannot hold variables. Start vLLM with {name}={value}"));
    }
    notes.extend(export.set.unset().iter().map(|name| format!("Start vLLM without the variable {name}.")));
    notes.extend(export.added_bin().map(|bin| format!("Start vLLM with {bin} on its PATH.")));
    let mut seen: Vec<&str> = Vec::new();
    for Use { flag, .. } in command.uses().iter().filter(|used| !command.form().ignores(used)) {
        if seen.contains(&flag.as_str()) {
            continue;
        }
        seen.push(flag);
        let mut uses = command.uses().iter().filter(|used| used.flag == *flag);
        let secrets = uses.clone().flat_map(|used| &export.set.self_contained_args()[used.words.clone()]);
        let secrets: Vec<_> = secrets
            .filter(|text| matches!(word(export.set, text), Word::Secret(_)))
            .map(|text| format!("\"{text}\""))
            .collect();
        match command.flags().get(flag) {
            _ if !secrets.is_empty() => notes.push(format!(
                "This format cannot hold secrets. Add to the command line: --{flag} {}",
                secrets.join(" ")
            )),
            // vLLM drops `false`, so the negative is spelt as the user spelt it: `no-flag`, or in 0.6 `flag=false`.
            Some(Given::Switch(false)) => entries.extend(uses.next_back().map(|used| {
                let typed = export.set.self_contained_args()[used.words.clone()].join("=");
                let typed = typed.trim_start_matches('-');
                typed.split_once('=').map_or_else(|| format!("{typed}: true"), |(name, value)| attached(name, value))
            })),
            Some(Given::Values(_)) if flag == "middleware" => {
                entries.extend(uses.filter_map(|used| match &used.given {
                    Given::Values(values) => Some(attached(flag, values.first()?)),
                    Given::Switch(_) => None,
                }));
            }
            Some(Given::Values(values)) => entries.push(entry(flag, values)),
            _ => entries.push(format!("{flag}: true")),
        }
    }
    comments(notes) + &entries.join("\n") + "\n"
}

fn entry(flag: &str, values: &[String]) -> String {
    match values {
        [] => format!("{flag}: true"),
        [value] if value.starts_with('-') && value.parse::<f64>().is_err() => attached(flag, value),
        [value] => format!("{flag}: {}", scalar(value)),
        _ => format!("{flag}: [{}]", values.iter().map(|value| scalar(value)).collect::<Vec<_>>().join(", ")),
    }
}

/// vLLM turns a true key into `--key`, which is the only way to repeat a flag or to start a value with a dash.
fn attached(flag: &str, value: &str) -> String {
    format!("{}: true", yaml_string(&format!("{flag}={value}")))
}

/// Bare only where Python prints the number back as it was written.
fn scalar(value: &str) -> String {
    let is_number = value.len() < 15
        && value
            .parse::<f64>()
            .is_ok_and(|number| number.is_finite() && number >= 0.001 && number.to_string() == value);
    if is_number { value.to_owned() } else { yaml_string(value) }
}
