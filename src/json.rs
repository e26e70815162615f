//! Reads JSON as Python writes it, and merges objects key by key.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;

/// A string is matched too, so that these words are left alone inside one.
static NOT_FINITE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"("(?:[^"\\]|\\.)*")|-?Infinity|NaN"#).expect("a fixed pattern"));

/// Python writes `NaN` and `Infinity`, which JSON lacks. They are read as null.
pub fn from_python(bytes: &[u8]) -> serde_json::Result<Value> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    serde_json::from_str(&text).or_else(|_| {
        let finite = |found: &Captures| found.get(1).map_or("null", |string| string.as_str()).to_owned();
        serde_json::from_str(&NOT_FINITE.replace_all(&text, finite))
    })
}

/// Anything but an object in `from` replaces its counterpart.
pub fn merge(into: &mut Value, from: Value) {
    merge_with(into, from, false);
}

/// Lists in `from` extend their counterparts.
pub fn merge_appending(into: &mut Value, from: Value) {
    merge_with(into, from, true);
}

fn merge_with(into: &mut Value, from: Value, appends: bool) {
    match (into, from) {
        (Value::Object(into), Value::Object(from)) => {
            for (key, value) in from {
                merge_with(into.entry(key).or_insert(Value::Null), value, appends);
            }
        }
        (Value::Array(into), Value::Array(from)) if appends => into.extend(from),
        (into, from) => *into = from,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn numbers_that_are_not_finite_are_null_and_strings_stay() {
        let read = super::from_python(br#"{"a": [NaN, -Infinity, Infinity], "NaN": "\"Infinity"}"#).unwrap();
        assert_eq!(read, serde_json::json!({"a": [null, null, null], "NaN": "\"Infinity"}));
    }
}
