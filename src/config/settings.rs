//! What the options, variables and ladder file mean together.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Map, Value};

use super::options::OPTIONS;
use super::shape::Field;
use super::{file, presets};
use crate::detect::UserPattern;
use crate::ladder::{Ladder, Rung, steps};
use crate::vllm::Release;

/// Checked values by key, from one source or several.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Values(pub Map<String, Value>);

impl Values {
    pub fn defaults<'a>(fields: impl IntoIterator<Item = &'a Field>) -> Self {
        Self(fields.into_iter().filter_map(|field| Some((field.name.to_owned(), field.default_value()?))).collect())
    }

    /// `stronger` wins, except that lists add up: a flag kept by any source stays kept.
    pub fn under(mut self, stronger: Self) -> Self {
        for (key, value) in stronger.0 {
            match (self.0.get_mut(&key), value) {
                (Some(Value::Array(items)), Value::Array(more)) => items.extend(more),
                (_, value) => drop(self.0.insert(key, value)),
            }
        }
        self
    }

    pub fn count(&self, key: &str) -> Option<u64> {
        self.0.get(key)?.as_u64()
    }

    pub fn number(&self, key: &str) -> Option<f64> {
        self.0.get(key)?.as_f64()
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.as_str()
    }

    pub fn duration(&self, key: &str) -> Duration {
        Duration::from_secs_f64(self.number(key).unwrap_or_default())
    }

    pub fn list(&self, key: &str) -> Option<Vec<String>> {
        serde_json::from_value(self.0.get(key)?.clone()).ok()
    }

    pub fn variables(&self, key: &str) -> BTreeMap<String, String> {
        self.0.get(key).and_then(|map| serde_json::from_value(map.clone()).ok()).unwrap_or_default()
    }

    fn items(&self, key: &str) -> Option<&Vec<Value>> {
        self.0.get(key)?.as_array()
    }
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub ladder: Ladder,
    pub patterns: Vec<UserPattern>,
    pub vllm: Option<String>,
    pub state_dir: Option<PathBuf>,
    pub fresh: bool,
    pub from: Option<PathBuf>,
    pub events: Option<PathBuf>,
    pub metrics: Option<PathBuf>,
    pub termination_log: Option<PathBuf>,
    pub stall_timeout: Duration,
    pub spin_timeout: Duration,
    pub stop_timeout: Duration,
    pub runtime_relaunches: usize,
    pub runtime_backoff: Duration,
    pub host_memory_gib: Option<f64>,
    pub gpu: Option<String>,
    pub release: Option<Release>,
    pub gpu_memory_gib: Option<f64>,
    pub gpus: Option<u64>,
}

impl Settings {
    /// Fills in the built-in defaults under what the user gave.
    pub fn new(given: Values) -> Self {
        let mut values = Values::defaults(OPTIONS.iter().map(|option| &option.field)).under(given);
        if values.items("steps").is_none() {
            let built_in = file::parse("default", presets::DEFAULT.as_bytes()).expect("the default ladder is valid");
            values.0.insert("steps".into(), built_in.0["steps"].clone());
        }
        let path = |key| values.text(key).map(PathBuf::from);
        Self {
            ladder: Ladder {
                rungs: values.items("steps").into_iter().flatten().filter_map(rung).collect(),
                min_context: values.count("min_context").unwrap_or_default(),
                min_concurrency: values.number("min_concurrency").unwrap_or_default(),
                keep: values.list("keep").into_iter().flatten().collect(),
                max_launches: values.count("max_launches").unwrap_or_default() as u32,
            },
            patterns: values.items("patterns").into_iter().flatten().filter_map(pattern).collect(),
            vllm: values.text("vllm").map(str::to_owned),
            state_dir: path("state_dir"),
            fresh: values.0.get("fresh") == Some(&Value::Bool(true)),
            from: path("from"),
            events: path("events"),
            metrics: path("metrics"),
            termination_log: path("termination_log"),
            stall_timeout: values.duration("stall_timeout"),
            spin_timeout: values.duration("spin_timeout"),
            stop_timeout: values.duration("stop_timeout"),
            runtime_relaunches: values.count("runtime_relaunches").unwrap_or_default() as usize,
            runtime_backoff: values.duration("runtime_backoff"),
            host_memory_gib: values.number("host_memory"),
            gpu: values.text("gpu").map(str::to_owned),
            release: values.text("release").and_then(Release::parse),
            gpu_memory_gib: values.number("gpu_memory"),
            gpus: values.count("gpus"),
        }
    }
}

fn rung(item: &Value) -> Option<Rung> {
    Some(Rung::new(steps::named(item["step"].as_str()?)?, Values(item["limits"].as_object()?.clone())))
}

fn pattern(item: &Value) -> Option<UserPattern> {
    Some(UserPattern { regex: item["regex"].as_str()?.parse().ok()?, cause: item["cause"].as_str()?.parse().ok()? })
}
