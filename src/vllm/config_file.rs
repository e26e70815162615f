//! Expands vLLM's `--config` file into words, as vLLM does.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::flag::{self, Arity};
use super::number;
use crate::yaml;

/// vLLM has under 400 flags.
const MOST_WORDS: usize = 2048;

pub fn expand(bytes: &[u8]) -> Result<Vec<String>, String> {
    let text =
        str::from_utf8(bytes).map_err(|_| "vLLM reads only UTF-8, not UTF-16 or a code page; save it as UTF-8")?;
    let text = text.trim_start_matches('\u{feff}');
    let document = yaml::read(text, AsPython);
    match document.map_err(|mistake| format!("line {}: {}", mistake.line, mistake.message))? {
        Value::Object(settings) => {
            let words: Vec<_> = settings.iter().flat_map(|(key, value)| words(key, value)).collect();
            if words.len() > MOST_WORDS {
                Err(format!("it has more than {MOST_WORDS} names and values"))
            } else {
                Ok(words)
            }
        }
        Value::Null => Err("it holds no settings, which vLLM refuses; add one or drop `--config`".into()),
        _ => Err(format!(
            "it must be a map of flag names to values, such as `max-model-len: 8192`{}",
            yaml::slip_in(text)
        )),
    }
}

fn words(key: &str, value: &Value) -> Vec<String> {
    let name = format!("--{key}");
    let is_switch = flag::resolve(&name.replace('_', "-")).is_some_and(|known| known.arity == Arity::Switch);
    let switch = match value {
        Value::Bool(on) => Some(*on),
        // vLLM reads YAML 1.1, where these words are booleans.
        Value::String(word) if is_switch => match word.to_lowercase().as_str() {
            "yes" | "on" => Some(true),
            "no" | "off" => Some(false),
            _ => None,
        },
        _ => None,
    };
    match (switch, value) {
        (Some(true), _) => vec![name],
        // From 0.30 vLLM looks for a `--no-` form, but in a parser that has none.
        (Some(false), _) => vec![],
        (None, Value::Array(items)) if items.is_empty() => vec![],
        (None, Value::Array(items)) => [name].into_iter().chain(items.iter().map(python_text)).collect(),
        (None, value) => vec![name, python_text(value)],
    }
}

fn python_text(value: &Value) -> String {
    match value {
        Value::String(text) if text.contains('_') => number::integer(text).map_or(text.clone(), |n| n.to_string()),
        Value::String(text) => text.clone(),
        Value::Null => "None".into(),
        other => other.to_string(),
    }
}

/// Reads YAML as PyYAML does: `<<` merges, the last of a repeated key wins, and a number may have any length.
#[derive(Clone, Copy)]
struct AsPython;

impl<'de> DeserializeSeed<'de> for AsPython {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! visit_scalars {
    ($($method:ident: $type:ty),*) => {
        $(fn $method<E>(self, value: $type) -> Result<Value, E> {
            Ok(value.into())
        })*
    };
}

impl<'de> Visitor<'de> for AsPython {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("plain YAML without tags")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_u128<E>(self, value: u128) -> Result<Value, E> {
        Ok(value.to_string().into())
    }

    fn visit_i128<E>(self, value: i128) -> Result<Value, E> {
        Ok(value.to_string().into())
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(self).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut map = Map::new();
        while let Some((key, value)) = entries.next_entry_seed(self, self)? {
            match (python_text(&key), value) {
                (key, Value::Object(inherited)) if key == "<<" => map = inherited.into_iter().chain(map).collect(),
                (key, value) => drop(map.insert(key, value)),
            }
        }
        Ok(Value::Object(map))
    }
}
