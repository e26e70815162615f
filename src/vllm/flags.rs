//! The value in force for each flag, once repeats and dotted keys are resolved.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Map, Value};

use super::{Use, flag, grammar, number};
use crate::json;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub enum Given {
    Switch(bool),
    Values(Vec<String>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Context {
    Unset,
    Auto,
    Tokens(u64),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Flags(BTreeMap<String, Given>);

impl Flags {
    pub fn parse(words: &[String]) -> Self {
        Self::from_uses(&grammar::parse(words))
    }

    pub(super) fn from_uses(uses: &[Use]) -> Self {
        let mut flags = BTreeMap::new();
        // vLLM gathers dotted keys per spelling and moves them to the end, where they replace any whole value.
        let mut dotted: Vec<(String, &str, Value)> = Vec::new();
        let (named, positional): (Vec<_>, Vec<_>) = uses.iter().partition(|used| !used.is_positional());
        for used in named.into_iter().chain(positional) {
            if used.keys.is_empty() {
                flags.insert(used.flag.clone(), used.given.clone());
                continue;
            }
            let spelling = used.typed_name();
            match dotted.iter_mut().find(|(earlier, ..)| *earlier == spelling) {
                Some((.., object)) => json::merge_appending(object, nested(used)),
                None => dotted.push((spelling, &used.flag, nested(used))),
            }
        }
        for (_, flag, object) in dotted {
            flags.insert(flag.to_owned(), Given::Values(vec![object.to_string()]));
        }
        Self(flags)
    }

    /// These flags with `words` on top. Unlike in vLLM, a dotted key joins the JSON value already there.
    pub fn with(&self, words: &[String]) -> Self {
        let mut flags = self.clone();
        for used in grammar::parse(words) {
            let given = if used.keys.is_empty() {
                used.given
            } else {
                let mut object = Value::Object(flags.json(&used.flag));
                json::merge_appending(&mut object, nested(&used));
                Given::Values(vec![object.to_string()])
            };
            flags.0.insert(used.flag, given);
        }
        flags
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Given)> {
        self.0.iter().map(|(flag, given)| (flag.as_str(), given))
    }

    pub fn get(&self, flag: &str) -> Option<&Given> {
        self.0.get(flag)
    }

    pub fn has(&self, flag: &str) -> bool {
        self.0.contains_key(flag)
    }

    pub fn values(&self, flag: &str) -> &[String] {
        match self.0.get(flag) {
            Some(Given::Values(values)) => values,
            _ => &[],
        }
    }

    pub fn text(&self, flag: &str) -> Option<&str> {
        self.values(flag).first().map(String::as_str)
    }

    pub fn switch(&self, flag: &str) -> Option<bool> {
        match self.0.get(flag)? {
            Given::Switch(on) => Some(*on),
            Given::Values(_) => None,
        }
    }

    pub fn is_on(&self, flag: &str) -> bool {
        self.switch(flag) == Some(true)
    }

    pub fn count(&self, flag: &str) -> Option<u64> {
        number::with_suffix(self.text(flag)?)
    }

    pub fn float(&self, flag: &str) -> Option<f64> {
        number::float(self.text(flag)?)
    }

    /// A parallel size, which is 1 unless given.
    pub fn size(&self, flag: &str) -> u64 {
        self.count(flag).unwrap_or(1).clamp(1, 65_536)
    }

    pub fn json(&self, flag: &str) -> Map<String, Value> {
        self.text(flag).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    /// Up to 0.9 they may be written `image=2,video=0`.
    pub fn media_limits(&self) -> Map<String, Value> {
        let pair = |pair: &str| {
            pair.split_once('=').and_then(|(name, count)| Some((name.trim().to_owned(), count.trim().parse().ok()?)))
        };
        let pairs = self.text(flag::MEDIA_LIMIT).filter(|text| !text.trim_start().starts_with('{'));
        pairs.map_or_else(|| self.json(flag::MEDIA_LIMIT), |pairs| pairs.split(',').filter_map(pair).collect())
    }

    pub fn model(&self) -> Option<&str> {
        self.text(flag::MODEL)
    }

    pub fn context(&self) -> Context {
        match self.text(flag::CONTEXT).map(str::trim) {
            Some(text) if text == "-1" || text.eq_ignore_ascii_case("auto") => Context::Auto,
            _ => self.count(flag::CONTEXT).map_or(Context::Unset, Context::Tokens),
        }
    }

    /// How many GPUs the command occupies.
    pub fn ranks(&self) -> u64 {
        self.size(flag::TENSOR_PARALLEL) * self.size(flag::PIPELINE_PARALLEL) * self.local_replicas().clamp(1, 65_536)
    }

    fn local_replicas(&self) -> u64 {
        let is_one_rank = self.has("data-parallel-rank") || self.is_on("data-parallel-external-lb");
        self.count("data-parallel-size-local").unwrap_or(if is_one_rank { 1 } else { self.size(flag::DATA_PARALLEL) })
    }

    /// Whether other nodes run with matching flags, so that this one cannot change its own.
    pub fn is_one_node_of_several(&self) -> bool {
        let has_remote_replicas = self.local_replicas() < self.size(flag::DATA_PARALLEL)
            || ["data-parallel-rank", "data-parallel-start-rank"].iter().any(|flag| self.has(flag))
            || ["data-parallel-hybrid-lb", "data-parallel-external-lb"].iter().any(|flag| self.is_on(flag));
        // Ray starts the other replicas with the head's flags.
        let joins_by_itself = self.text("data-parallel-backend") != Some("ray");
        self.size("nnodes") > 1 || self.is_on("headless") || has_remote_replicas && joins_by_itself
    }

    /// Whether this node has no API server.
    pub fn is_headless(&self) -> bool {
        self.is_on("headless") || self.count("api-server-count") == Some(0)
    }

    pub fn uses_ray(&self) -> bool {
        ["distributed-executor-backend", "data-parallel-backend"].iter().any(|flag| self.text(flag) == Some("ray"))
    }

    /// Whether the flags ask for embeddings, scores or classes rather than text.
    pub fn asks_for_pooling(&self) -> bool {
        self.text("runner") == Some("pooling")
            || self.text("convert").is_some_and(|to| !["auto", "none"].contains(&to))
            || self.text("task").is_some_and(|task| !["auto", "generate"].contains(&task))
    }

    /// The words that give `flag` its value in force.
    pub fn words(&self, flag: &str) -> Vec<String> {
        match self.0.get(flag) {
            None => vec![],
            Some(Given::Switch(on)) => vec![format!("--{}{flag}", if *on { "" } else { "no-" })],
            Some(Given::Values(values)) => [format!("--{flag}")].into_iter().chain(values.iter().cloned()).collect(),
        }
    }
}

/// The object that a dotted key stands for: `-cc.a.b 1` is `{"a": {"b": 1}}`.
fn nested(used: &Use) -> Value {
    let text = match &used.given {
        Given::Values(values) => values.first().map_or("", String::as_str),
        Given::Switch(_) => "",
    };
    let leaf = if used.spelling.ends_with('+') {
        text.split(',').collect()
    } else {
        serde_json::from_str(text)
            .unwrap_or_else(|_| number::with_suffix(text).map_or_else(|| text.into(), Value::from))
    };
    let wrap = |inner, key: &String| Value::Object(Map::from_iter([(key.trim_end_matches('+').to_owned(), inner)]));
    used.keys.iter().take(64).rev().fold(leaf, wrap)
}
