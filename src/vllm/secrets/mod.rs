//! Finds keys and tokens in a command, a wrapper's words and the environment, and keeps them out of what we write.

mod find;

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

pub use find::is_secret_name;

use super::{Command, Given, Use, flag};
use find::{embedded, in_urls, named_values};

const MASK: &str = "***";
pub const API_KEY_VARIABLE: &str = "VLLM_API_KEY";
/// Stands for a URL, or other text with a secret, that is a word of its own in a wrapper's command.
const URL_VARIABLE: &str = "WRAPPER_URL";

/// Whether a variable's value is a secret, or holds one.
pub fn is_secret(name: &str, value: &str) -> bool {
    is_secret_name(name) || !embedded(value).is_empty()
}

/// vLLM refuses a misspelt `--api-key`, but its value is a secret all the same.
fn is_named_as_secret(used: &Use) -> bool {
    let is_misspelt = ["api-key", "hf-token"].iter().any(|flag| strsim::damerau_levenshtein(flag, &used.flag) == 1);
    is_misspelt || is_secret_name(&used.flag) || used.keys.iter().any(|key| is_secret_name(key))
}

/// The values of a flag, if they are or contain a secret.
fn secret_values(used: &Use) -> &[String] {
    let Given::Values(values) = &used.given else { return &[] };
    let named = used.flag == "watermark-config" || is_named_as_secret(used);
    if named || values.iter().any(|value| !embedded(value).is_empty()) { values } else { &[] }
}

/// The command's words with each secret replaced by `${VARIABLE}`, and the names of those variables.
pub fn with_references(command: &Command) -> (Vec<String>, Vec<String>) {
    let mut words = command.text_words();
    let mut variables: Vec<String> = Vec::new();
    let mut edits = Vec::new();
    for used in command.uses().iter().filter(|used| !secret_values(used).is_empty()) {
        let stem = variable_name([&used.flag].into_iter().chain(&used.keys).map(String::as_str));
        let mut replacement = if used.is_positional() { vec![] } else { vec![used.spelling.clone()] };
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
    let mut taken = 0;
    for (at, _) in word.match_indices('=').filter(|(at, _)| !word[..*at].contains("://")) {
        let (before, value) = (&word[..at], &word[at + 1..]);
        let name = before.rsplit(['=', ',']).next().unwrap_or_default();
        let is_in_list = name.len() < before.len();
        let value = if is_in_list { value.split(',').next().unwrap_or_default() } else { value };
        if at >= taken && (is_secret(name, value) || value == reference(name)) {
            taken = at + 1 + value.len();
            found.push((variable_name([name]), value.to_owned()));
        }
    }
    if found.is_empty() && (!embedded(word).is_empty() || word == reference(URL_VARIABLE)) {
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
                let is_named = is_named_as_secret(used);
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
        let echoed = ECHOED.replace_all(&known, format!("${{keep}}${{flag}}{MASK}"));
        replace_ranges(&echoed, named_values(&echoed), MASK)
    }
}

/// For a message that may quote what the user typed: masks whatever has the look of a secret.
pub fn mask(text: &str) -> String {
    Redactor::default().redact(text)
}

/// A short key such as `token` is replaced only as a whole word, or it would garble the text.
fn replace_secret(text: &str, secret: &str, replacement: &str) -> String {
    let is_inside_word = |found: &Range<usize>| {
        text[..found.start].ends_with(char::is_alphanumeric) || text[found.end..].starts_with(char::is_alphanumeric)
    };
    let matches = text.match_indices(secret).map(|(at, _)| at..at + secret.len());
    replace_ranges(text, matches.filter(|found| secret.len() >= 8 || !is_inside_word(found)), replacement)
}

/// The ranges are in order, and do not overlap.
fn replace_ranges(text: &str, ranges: impl IntoIterator<Item = Range<usize>>, replacement: &str) -> String {
    let mut replaced = String::with_capacity(text.len());
    let mut copied = 0;
    for range in ranges {
        replaced.extend([&text[copied..range.start], replacement]);
        copied = range.end;
    }
    replaced + &text[copied..]
}
