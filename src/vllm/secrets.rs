//! Finds keys and tokens in a command, a wrapper's words and the environment, and keeps them out of what we write.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::{Command, Given, Use, flag};

const MASK: &str = "***";
pub const API_KEY_VARIABLE: &str = "VLLM_API_KEY";
/// Stands for a URL with a secret that is a word of its own in a wrapper's command.
const URL_VARIABLE: &str = "WRAPPER_URL";

/// Before `token`, these words make it a piece of text or a unit, as in `eos_token` and `bytes_per_token`.
#[rustfmt::skip]
const OF_A_VOCABULARY: &[&str] = &[
    "per", "from", "eos", "bos", "pad", "unk", "sep", "cls", "mask", "image", "video", "audio", "vision", "start", "end",
    "stop", "special", "think", "first", "last", "next", "true", "false", "implicit",
];
/// A name that ends so tells where a secret is kept.
const PLACES: [&str; 4] = ["file", "path", "dir", "directory"];
/// The part before the `@` of a URL is a user's name if it is shorter than this, and else a token.
const SHORTEST_URL_TOKEN: usize = 16;

/// Whether a variable, flag or JSON key is named like a secret.
pub fn is_secret_name(name: &str) -> bool {
    let name = name.to_lowercase().replace('-', "_");
    match name.rsplit('_').collect::<Vec<_>>()[..] {
        [last, ..] if PLACES.contains(&last) => false,
        ["token", kind, ..] => !OF_A_VOCABULARY.contains(&kind),
        ["token"] => true,
        _ => {
            let endings =
                ["api_key", "api_keys", "apikey", "access_key", "access_key_id", "private_key", "account_key"];
            let words = ["secret", "password", "passwd", "credential", "authorization"];
            endings.iter().any(|ending| name.ends_with(ending)) || words.iter().any(|word| name.contains(word))
        }
    }
}

/// Whether a variable's value is a secret, or holds one.
pub fn is_secret(name: &str, value: &str) -> bool {
    is_secret_name(name) || !embedded(value).is_empty()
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
            // Such as `<|im_end|>` or `[CLS]`, under a key that we do not know.
            Value::String(text) if text.starts_with(['<', '[']) && text.ends_with(['>', ']']) => {}
            Value::String(text) if secret && !text.is_empty() => found.push(text.clone()),
            Value::String(text) => found.extend(in_urls(text)),
            Value::Array(items) => items.iter().for_each(|item| walk(item, secret, found)),
            Value::Object(map) => map.iter().for_each(|(key, item)| walk(item, secret || is_secret_name(key), found)),
            _ => {}
        }
    }
    let mut found = Vec::new();
    walk(&serde_json::from_str(text).unwrap_or_else(|_| text.into()), false, &mut found);
    found
}

/// Passwords, tokens in place of a user, and the keys and signatures of a query.
fn in_urls(text: &str) -> Vec<String> {
    let mut found = Vec::new();
    for rest in text.split("://").skip(1) {
        let url = rest.split([' ', '\n', '\r', '"', '\'']).next().unwrap_or_default();
        let authority = url.split(['/', '?']).next().unwrap_or_default();
        match authority.rsplit_once('@').map(|(user, _)| (user, user.split_once(':'))) {
            Some((_, Some((_, password)))) if !password.is_empty() => found.push(password),
            Some((user, _)) if user.len() >= SHORTEST_URL_TOKEN => found.push(user.trim_end_matches(':')),
            _ => {}
        }
        let parameters = url.split_once('?').into_iter().flat_map(|(_, query)| query.split('&'));
        for (name, value) in parameters.filter_map(|parameter| parameter.split_once('=')) {
            let name = name.to_lowercase();
            if is_secret_name(&name) || ["key", "sig"].contains(&name.as_str()) || name.ends_with("signature") {
                found.push(value);
            }
        }
    }
    found.into_iter().filter(|secret| !secret.is_empty()).map(str::to_owned).collect()
}

/// The command's words with each secret replaced by `${VARIABLE}`, and the names of those variables.
pub fn with_references(command: &Command) -> (Vec<String>, Vec<String>) {
    let mut words = command.text_words();
    let mut variables: Vec<String> = Vec::new();
    let mut edits = Vec::new();
    for used in command.uses().iter().filter(|used| !secret_values(used).is_empty()) {
        let stem = variable_name([&used.flag].into_iter().chain(&used.keys).map(String::as_str));
        let mut replacement: Vec<String> = [used.spelling.clone()].into_iter().filter(|s| !s.is_empty()).collect();
        for _ in secret_values(used) {
            let name = unused_name(&stem, &variables);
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

/// Further keys drop the prefix, because vLLM complains of `VLLM_*` names that it does not know.
fn unused_name(stem: &str, used: &[String]) -> String {
    if used.iter().any(|name| name == stem) {
        return format!("{}_{}", stem.trim_start_matches("VLLM_"), used.len() + 1);
    }
    stem.to_owned()
}

pub fn reference(variable: &str) -> String {
    format!("${{{variable}}}")
}

fn variable_name<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    match parts.into_iter().collect::<Vec<_>>().join("_").trim_start_matches('-').replace('_', "-").as_str() {
        flag::API_KEY => API_KEY_VARIABLE.into(),
        name => name.to_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_"),
    }
}

/// The secrets in the words that stand before `serve`, each with a variable's name for it.
pub fn in_wrapper(words: &[String]) -> Vec<(String, String)> {
    let mut found: Vec<(String, String)> = Vec::new();
    for (at, word) in words.iter().enumerate() {
        let previous = at.checked_sub(1).map_or("", |at| words[at].as_str());
        let is_script = previous.starts_with('-') && !previous.starts_with("--") && previous.ends_with('c');
        if let Some(script) = shell_words::split(word).ok().filter(|script| is_script && script.len() > 1) {
            let commands: Vec<_> = script.iter().map(|word| word.trim_end_matches(';').to_owned()).collect();
            found.extend(in_wrapper(&commands));
        } else if previous.starts_with("--") && !previous.contains('=') && is_secret_name(previous) {
            found.push((variable_name([previous]), word.clone()));
        } else {
            found.extend(assignments(word));
        }
    }
    found.retain(|(_, value)| !value.is_empty());
    found
}

/// `NAME=value`, also behind an option or in a list, as in `--export=ALL,NAME=value`.
fn assignments(word: &str) -> Vec<(String, String)> {
    let mut found = Vec::new();
    for (at, _) in word.match_indices('=').filter(|(at, _)| !word[..*at].contains("://")) {
        let (before, value) = (&word[..at], &word[at + 1..]);
        let name = before.rsplit(['=', ',']).next().unwrap_or_default();
        let is_in_list = name.len() < before.len();
        let value = if is_in_list { value.split(',').next().unwrap_or_default() } else { value };
        if is_secret(name, value) || value == reference(name) {
            found.push((variable_name([name]), value.to_owned()));
        }
    }
    if found.is_empty() && (!in_urls(word).is_empty() || word == reference(URL_VARIABLE)) {
        found.push((URL_VARIABLE.into(), word.to_owned()));
    }
    found
}

/// The wrapper's words with each secret replaced by `${VARIABLE}`, and the names of those variables.
pub fn wrapper_with_references(words: &[String]) -> (Vec<String>, Vec<String>) {
    let (mut hidden, mut variables) = (words.to_vec(), Vec::new());
    for (stem, value) in in_wrapper(words) {
        let referred_to = value.strip_prefix('$').map(|name| name.trim_matches(['{', '}']).to_owned());
        let is_name = |name: &String| name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_');
        if let Some(name) = referred_to.filter(is_name) {
            variables.push(name);
            continue;
        }
        let name = unused_name(&stem, &variables);
        hidden = hidden.iter().map(|word| replace_secret(word, &value, &reference(&name))).collect();
        variables.push(name);
    }
    (hidden, variables)
}

/// Masks secrets in text that came from vLLM.
#[derive(Clone, Debug, Default)]
pub struct Redactor {
    /// Longest first, so that a secret that contains another is masked whole.
    secrets: Vec<String>,
}

/// Covers secrets that we were never given, such as those of a saved log or of another server's command line.
static ECHOED: LazyLock<Regex> = LazyLock::new(|| {
    let name = r"(?:api[-_]key|hf[-_]token|watermark[-_]config|API_KEY|HF_TOKEN)";
    let value = r#"\[[^\]\n]*\]|\{[^}\n]*\}|'[^'\n]*'|"[^"\n]*""#;
    let before_a_word = format!("--{name}[ =]|(?:API_KEY|HF_TOKEN)=|Bearer ");
    Regex::new(&format!(
        r#"(?P<keep>{name}['"]?[:=] ?)(?:{value})|(?P<flag>{before_a_word})[^ \r\n]+|hf_[A-Za-z0-9]{{30,}}"#
    ))
    .expect("a fixed pattern")
});

impl Redactor {
    pub fn new<'a>(
        commands: impl IntoIterator<Item = &'a Command>,
        variables: impl IntoIterator<Item = (String, String)>,
    ) -> Self {
        let mut secrets = Vec::new();
        for command in commands {
            for used in command.uses().iter().chain(command.inlined().uses()) {
                let is_named = is_secret_name(&used.flag) || used.keys.iter().any(|key| is_secret_name(key));
                for value in secret_values(used) {
                    secrets.extend(embedded(value));
                    secrets.extend((is_named || embedded(value).is_empty()).then(|| value.clone()));
                }
            }
        }
        for (name, value) in variables {
            secrets.extend(embedded(&value));
            secrets.extend(is_secret_name(&name).then_some(value));
        }
        // Python's repr doubles backslashes.
        secrets.extend(secrets.clone().iter().map(|secret| secret.replace('\\', r"\\")));
        secrets.retain(|secret| secret.len() >= 4 && secret.to_lowercase().parse::<bool>().is_err());
        secrets.sort_by(|a, b| b.len().cmp(&a.len()).then(a.cmp(b)));
        secrets.dedup();
        Self { secrets }
    }

    pub fn redact(&self, text: &str) -> String {
        let in_urls = in_urls(text);
        let secrets = self.secrets.iter().chain(in_urls.iter().filter(|secret| secret.len() >= 4).take(64));
        let known = secrets.fold(text.to_owned(), |text, secret| replace_secret(&text, secret, MASK));
        ECHOED.replace_all(&known, format!("${{keep}}${{flag}}{MASK}")).into_owned()
    }
}

/// A short key such as `token` is replaced only as a whole word, or it would garble the text.
fn replace_secret(text: &str, secret: &str, replacement: &str) -> String {
    let mut replaced = String::with_capacity(text.len());
    let mut copied = 0;
    for (at, _) in text.match_indices(secret) {
        let end = at + secret.len();
        let inside_word = text[..at].ends_with(char::is_alphanumeric) || text[end..].starts_with(char::is_alphanumeric);
        if secret.len() >= 8 || !inside_word {
            replaced.extend([&text[copied..at], replacement]);
            copied = end;
        }
    }
    replaced + &text[copied..]
}
