//! Finds keys and tokens in a command and its environment, and keeps them out of what we write.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::{Command, Given, Use, flag};

pub const MASK: &str = "***";

/// Whether a variable, flag or JSON key is named like a secret.
pub fn is_secret_name(name: &str) -> bool {
    let name = name.to_lowercase().replace('-', "_");
    let endings = ["api_key", "apikey", "access_key", "access_key_id", "private_key", "account_key", "_token"];
    (name == "token" || endings.iter().any(|ending| name.ends_with(ending)))
        && !["per_token", "os_token", "pad_token"].iter().any(|harmless| name.ends_with(harmless))
        || ["secret", "password", "passwd", "credential", "authorization"].iter().any(|word| name.contains(word))
}

/// The values of a flag, if they are or contain a secret.
fn secret_values(used: &Use) -> &[String] {
    let Given::Values(values) = &used.given else { return &[] };
    let named =
        used.flag == "watermark-config" || [&used.flag].into_iter().chain(&used.keys).any(|n| is_secret_name(n));
    if named || values.iter().any(|value| !embedded(value).is_empty()) { values } else { &[] }
}

/// Secrets inside a JSON value or a URL.
fn embedded(text: &str) -> Vec<String> {
    fn walk(value: &Value, secret: bool, found: &mut Vec<String>) {
        match value {
            Value::String(text) if secret => found.push(text.clone()),
            Value::String(text) => found.extend(url_password(text)),
            Value::Array(items) => items.iter().for_each(|item| walk(item, secret, found)),
            Value::Object(map) => map.iter().for_each(|(key, item)| walk(item, secret || is_secret_name(key), found)),
            _ => {}
        }
    }
    let mut found = Vec::new();
    walk(&serde_json::from_str(text).unwrap_or_else(|_| text.into()), false, &mut found);
    found
}

fn url_password(text: &str) -> Option<String> {
    let authority = text.split_once("://")?.1.split('/').next()?;
    Some(authority.rsplit_once('@')?.0.split_once(':')?.1.to_owned())
}

/// The command's words with each secret replaced by `${VARIABLE}`, and the names of those variables.
pub fn with_references(command: &Command) -> (Vec<String>, Vec<String>) {
    let mut words = command.text_words();
    let mut variables: Vec<String> = Vec::new();
    let mut edits = Vec::new();
    for used in command.uses().iter().filter(|used| !secret_values(used).is_empty()) {
        let stem = match used.flag.as_str() {
            flag::API_KEY => "VLLM_API_KEY".to_owned(),
            name => variable_name([name].into_iter().chain(used.keys.iter().map(String::as_str))),
        };
        let mut replacement: Vec<String> = [used.spelling.clone()].into_iter().filter(|s| !s.is_empty()).collect();
        for _ in secret_values(used) {
            // Further keys drop the prefix, because vLLM complains of `VLLM_*` names that it does not know.
            let name = match variables.len() {
                count if variables.contains(&stem) => format!("{}_{}", stem.trim_start_matches("VLLM_"), count + 1),
                _ => stem.clone(),
            };
            replacement.push(reference(&name));
            variables.push(name);
        }
        edits.push((used.words.clone(), replacement));
    }
    for (range, replacement) in edits.into_iter().rev() {
        words.splice(range, replacement);
    }
    (words, variables)
}

pub fn reference(variable: &str) -> String {
    format!("${{{variable}}}")
}

fn variable_name<'a>(parts: impl Iterator<Item = &'a str>) -> String {
    parts.collect::<Vec<_>>().join("_").to_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}

/// Masks secrets in text that came from vLLM.
#[derive(Clone, Debug, Default)]
pub struct Redactor {
    /// Longest first, so that a secret that contains another is masked whole.
    secrets: Vec<String>,
}

/// Covers secrets that we were never given, such as those of a saved log or of another server's command line.
static ECHOED: LazyLock<Regex> = LazyLock::new(|| {
    let name = r"(?:api[-_]key|hf[-_]token|watermark[-_]config)";
    let value = r#"\[[^\]\n]*\]|\{[^}\n]*\}|'[^'\n]*'|"[^"\n]*""#;
    Regex::new(&format!(
        r#"(?P<keep>{name}['"]?[:=] ?)(?:{value})|(?P<flag>--{name}[ =])[^ \r\n]+|hf_[A-Za-z0-9]{{30,}}"#
    ))
    .expect("a fixed pattern")
});

impl Redactor {
    pub fn new(command: &Command, variables: impl IntoIterator<Item = (String, String)>) -> Self {
        let mut secrets = Vec::new();
        for used in command.uses().iter().chain(command.inlined().uses()) {
            for value in secret_values(used) {
                secrets.extend(embedded(value).into_iter().chain([value.clone()]));
            }
        }
        for (name, value) in variables {
            secrets.extend(embedded(&value));
            secrets.extend(is_secret_name(&name).then_some(value));
        }
        // Python's repr doubles backslashes.
        secrets.extend(secrets.clone().iter().map(|secret| secret.replace('\\', r"\\")));
        secrets.retain(|secret| secret.len() >= 4);
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Self { secrets }
    }

    pub fn redact(&self, text: &str) -> String {
        let known = self.secrets.iter().fold(text.to_owned(), |text, secret| mask(&text, secret));
        ECHOED.replace_all(&known, format!("${{keep}}${{flag}}{MASK}")).into_owned()
    }
}

/// A short key such as `token` is masked only as a whole word, or it would garble the log.
fn mask(text: &str, secret: &str) -> String {
    let mut masked = String::with_capacity(text.len());
    let mut copied = 0;
    for (at, _) in text.match_indices(secret) {
        let end = at + secret.len();
        let inside_word = text[..at].ends_with(char::is_alphanumeric) || text[end..].starts_with(char::is_alphanumeric);
        if secret.len() >= 8 || !inside_word {
            masked.extend([&text[copied..at], MASK]);
            copied = end;
        }
    }
    masked + &text[copied..]
}
