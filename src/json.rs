//! Merges JSON objects key by key.

use serde_json::Value;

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
