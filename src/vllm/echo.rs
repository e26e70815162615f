//! Recovers flags from the line in which vLLM echoes them: a Python dict, or up to 0.8 a `Namespace(…)` of all.

use std::sync::LazyLock;

use regex::Regex;

use super::{flag, secrets};

/// A `Namespace` does not tell these defaults from what the user typed.
const NAMESPACE_DEFAULTS: [(&str, &str); 6] = [
    (flag::SHARE, "0.9"),
    (flag::OFFLOAD, "0"),
    (flag::TENSOR_PARALLEL, "1"),
    (flag::PIPELINE_PARALLEL, "1"),
    (flag::DATA_PARALLEL, "1"),
    ("port", "8000"),
];

static ENTRY: LazyLock<Regex> = LazyLock::new(|| {
    let value = r"\[?'([^']*)'|(True|False|-?[0-9][0-9.]*)|(\{[^{}]*\})";
    Regex::new(&format!(r"(?:'([a-z0-9_]+)': *|[( ]([a-z0-9_]+)=)(?:{value})")).expect("a fixed pattern")
});

fn flags(echo: &str, is_wanted: impl Fn(&str) -> bool) -> Vec<String> {
    let is_namespace = echo.starts_with("Namespace(");
    let mut words = Vec::new();
    for entry in ENTRY.captures_iter(echo) {
        // In a dict, `name=value` belongs to the text of a nested config.
        let Some(name) = entry.get(if is_namespace { 2 } else { 1 }) else { continue };
        let name = name.as_str().replace('_', "-");
        let value = entry.iter().skip(3).flatten().next().map_or("", |value| value.as_str());
        let is_known = flag::resolve(&format!("--{name}")).is_some_and(|known| known.name == name);
        let is_default = ["", "auto", "False", "{}"].contains(&value) || NAMESPACE_DEFAULTS.contains(&(&name, value));
        if !is_known || !is_wanted(&name) || is_namespace && is_default {
            continue;
        }
        words.push(match value {
            "True" => format!("--{name}"),
            "False" => format!("--no-{name}"),
            _ => format!("--{name}={}", value.replace('\'', "\"")),
        });
    }
    words
}

pub fn memory_flags(echo: &str) -> Vec<String> {
    flags(echo, |name| !secrets::is_secret_name(name))
}

pub fn secret_flags(echo: &str) -> Vec<String> {
    flags(echo, secrets::is_secret_name)
}
