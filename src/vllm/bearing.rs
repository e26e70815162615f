//! What a flag or a variable does to memory, as far as we know. `flags.txt` and `variables.txt` hold the answers.

use serde_json::Value;

use crate::text::shorten;

/// The last columns of a row in one of those tables.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bearing {
    is_understood: bool,
    /// If either list has entries, only those are understood.
    values: Vec<&'static str>,
    /// Each is `KEY` or `KEY=VALUE`.
    keys: Vec<&'static str>,
}

/// The part of a setting that we do not understand.
#[derive(Debug, PartialEq, Eq)]
pub enum Unknown {
    Name,
    Value,
    Key(String),
}

impl Bearing {
    pub fn read(columns: &'static str) -> Self {
        let mut bearing = Self::default();
        for column in columns.split(' ') {
            bearing.is_understood |= ["harmless", "modelled"].contains(&column);
            bearing.values.extend(column.strip_prefix('='));
            bearing.keys.extend(column.strip_prefix('.'));
        }
        bearing
    }

    pub fn check(&self, values: &[String]) -> Result<(), Unknown> {
        if !self.is_understood {
            return Err(Unknown::Name);
        }
        if self.values.is_empty() && self.keys.is_empty() {
            return Ok(());
        }
        values.iter().try_for_each(|value| self.check_value(value))
    }

    fn check_value(&self, value: &str) -> Result<(), Unknown> {
        if self.values.iter().any(|known| known.eq_ignore_ascii_case(value)) {
            return Ok(());
        }
        let entries = entries(value).filter(|_| !self.keys.is_empty()).ok_or(Unknown::Value)?;
        let is_known = |(key, value): &(String, String)| {
            ["*", key, &format!("{key}={value}")].iter().any(|spelling| self.keys.contains(spelling))
        };
        entries
            .into_iter()
            .find(|entry| !is_known(entry))
            .map_or(Ok(()), |(key, _)| Err(Unknown::Key(shorten(&key, 60))))
    }
}

/// Of a JSON object, or of torch's `key:value,key:value`.
fn entries(text: &str) -> Option<Vec<(String, String)>> {
    if text.trim_start().starts_with('{') {
        let object: serde_json::Map<String, Value> = serde_json::from_str(text).ok()?;
        let plain = |value: Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        return Some(object.into_iter().map(|(key, value)| (key, plain(value))).collect());
    }
    let entry = |entry: &str| entry.split_once(':').map(|(key, value)| (key.trim().into(), value.trim().into()));
    text.split(',').map(entry).collect()
}
