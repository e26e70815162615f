//! Recovers a command from the line in which vLLM echoes it: a Python dict, or up to 0.8 a `Namespace(…)` of all.

use serde_json::{Map, Value};

use super::flag::{self, Arity};
use super::{Release, options};

/// The last release that echoes a `Namespace`.
const NAMESPACE_RELEASE: Release = Release(0, 8, 5);
/// A `Namespace` lists every setting, typed or not. These count as typed where they differ from their default.
const NAMESPACE_NUMBERS: [&str; 7] = [
    flag::SHARE,
    flag::OFFLOAD,
    flag::TENSOR_PARALLEL,
    flag::PIPELINE_PARALLEL,
    flag::DATA_PARALLEL,
    "port",
    "swap-space",
];
/// These count as typed where they have a value. Any other, apart from a switch that is on, is taken for a default.
const NAMESPACE_FLAGS: [&str; 12] = [
    flag::MODEL,
    flag::CONTEXT,
    flag::CACHE_DTYPE,
    flag::SEQS,
    flag::BATCH,
    flag::QUANTIZATION,
    flag::MEDIA_LIMIT,
    flag::SERVED_NAME,
    flag::API_KEY,
    "host",
    "dtype",
    "revision",
];

#[derive(Debug, Default)]
pub struct Echo {
    /// The model first. Secrets are still in them.
    pub words: Vec<String>,
    /// The flags whose values are Python objects, or were cut off.
    pub left_out: Vec<String>,
}

impl Echo {
    pub fn read(text: &str) -> Self {
        let is_namespace = text.starts_with("Namespace(");
        let inner = text.split_once(['{', '(']).map_or("", |(_, inner)| inner);
        let (mut echo, mut model) = (Self::default(), None);
        for entry in items(inner) {
            let Some((name, value)) = entry.split_once(if is_namespace { '=' } else { ':' }) else { continue };
            let (name, value) = (name.trim().trim_matches('\'').replace('_', "-"), literal(value.trim()));
            if name == "model-tag" || name == flag::MODEL && model.is_none() {
                model = value.as_ref().and_then(Value::as_str).map(str::to_owned).or(model);
            }
            let known = flag::resolve(&format!("--{name}")).filter(|known| known.name == name && !known.negated);
            let Some(known) = known.filter(|_| ![flag::MODEL, flag::CONFIG].contains(&name.as_str())) else { continue };
            match value {
                Some(value) if is_namespace && !is_typed(&name, &value) => {}
                Some(value) => echo.words.extend(words(&name, known.arity, &value)),
                None if is_namespace => {}
                None => echo.left_out.push(format!("`--{name}`")),
            }
        }
        echo.words.splice(0..0, model);
        echo
    }
}

fn is_typed(name: &str, value: &Value) -> bool {
    match options::default(name, NAMESPACE_RELEASE).filter(|_| NAMESPACE_NUMBERS.contains(&name)) {
        Some(default) => value.as_f64() != default.parse().ok(),
        None if *value == true => !name.starts_with("use-"),
        None => NAMESPACE_FLAGS.contains(&name) && *value != "auto" && *value != Value::Object(Map::new()),
    }
}

fn words(name: &str, arity: Arity, value: &Value) -> Vec<String> {
    let word = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let values = match value {
        Value::Null => return vec![],
        Value::Bool(is_on) if arity == Arity::Switch || *is_on => {
            return vec![format!("--{}{name}", if *is_on { "" } else { "no-" })];
        }
        Value::Array(items) if arity == Arity::Many => items.iter().map(word).collect(),
        Value::Array(items) if items.len() == 1 => vec![word(&items[0])],
        _ if name == flag::CONTEXT && *value == -1 => vec!["auto".into()],
        _ => vec![word(value)],
    };
    match values.as_slice() {
        [one] if one.starts_with('-') => vec![format!("--{name}={one}")],
        _ => [format!("--{name}")].into_iter().chain(values).collect(),
    }
}

/// Splits at the commas outside quotes and brackets, up to the bracket that closes the list.
fn items(text: &str) -> Vec<&str> {
    let (mut items, mut start, mut depth, mut quote, mut is_escaped) = (vec![], 0, 0_usize, None, false);
    for (at, character) in text.char_indices() {
        match (quote, character) {
            _ if std::mem::take(&mut is_escaped) => {}
            (Some(_), '\\') => is_escaped = true,
            (Some(open), _) => quote = (character != open).then_some(open),
            (None, '\'' | '"') => quote = Some(character),
            (None, '{' | '[' | '(') => depth += 1,
            (None, '}' | ']' | ')') if depth > 0 => depth -= 1,
            (None, '}' | ']' | ')') => return [items, vec![&text[start..at]]].concat(),
            (None, ',') if depth == 0 => items.push(&text[std::mem::replace(&mut start, at + 1)..at]),
            _ => {}
        }
    }
    items
}

/// A Python literal as JSON; `None` for an object.
fn literal(text: &str) -> Option<Value> {
    let nested = || items(&text[1..]).into_iter().map(str::trim).filter(|item| !item.is_empty());
    let is_shallow = text.bytes().filter(|byte| matches!(byte, b'{' | b'[')).count() <= 64;
    match text.chars().next()? {
        quote @ ('\'' | '"') => {
            let inner = text[1..].strip_suffix(quote)?.replace("\\'", "'").replace('"', "\\\"");
            serde_json::from_str(&format!("\"{inner}\"")).ok()
        }
        '[' if is_shallow => nested().map(literal).collect(),
        '{' if is_shallow => {
            let entry = |item: &str| {
                let (key, value) = item.split_once(": ")?;
                Some((literal(key)?.as_str()?.to_owned(), literal(value)?))
            };
            nested().map(entry).collect::<Option<Map<_, _>>>().map(Value::Object)
        }
        _ if text == "None" => Some(Value::Null),
        _ => serde_json::from_str(&text.to_lowercase()).ok(),
    }
}
