//! Recovers flags from the `non-default args` line, which vLLM prints as a Python dict.

use std::sync::LazyLock;

use regex::Regex;

use super::{flag, secrets};

static ENTRY: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"'([a-z0-9_]+)': *(?:\[?'([^']*)'|(True|False|-?[0-9][0-9.]*)|(\{[^{}]*\}))").expect("a fixed pattern")
});

fn flags(dict: &str, is_wanted: impl Fn(&str) -> bool) -> Vec<String> {
    let entry = |entry: regex::Captures| {
        let name = entry[1].replace('_', "-");
        let value = entry.iter().skip(2).flatten().next().map_or("", |value| value.as_str());
        let is_known = flag::resolve(&format!("--{name}")).is_some_and(|known| known.name == name);
        match value {
            _ if !is_known || !is_wanted(&name) => vec![],
            "True" => vec![format!("--{name}")],
            "False" => vec![format!("--no-{name}")],
            _ => vec![format!("--{name}={}", value.replace('\'', "\""))],
        }
    };
    ENTRY.captures_iter(dict).flat_map(entry).collect()
}

pub fn memory_flags(dict: &str) -> Vec<String> {
    flags(dict, |name| !secrets::is_secret_name(name))
}

pub fn secret_flags(dict: &str) -> Vec<String> {
    flags(dict, secrets::is_secret_name)
}
