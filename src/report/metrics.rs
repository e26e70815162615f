//! The state of a boot in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use super::Event;
use crate::detect::Cause;
use crate::ladder::{Change, Loss};
use crate::records::{Served, Worth};
use crate::vllm::{Command, Endpoint};

#[derive(Default)]
pub struct Metrics {
    /// Those that every sample has.
    labels: Vec<(&'static str, String)>,
    is_up: bool,
    is_recoverable: bool,
    launches: u32,
    failures: BTreeMap<&'static str, u32>,
    last_cause: Option<Cause>,
    changes: Vec<Change>,
    served: Served,
    speed_bound: Option<f64>,
}

impl Metrics {
    /// The collector drops a series that another file has too. Replicas in containers may share an address, and nodes
    /// may have none, so the name of the file is a label as well.
    pub fn new(command: &Command, path: &Path) -> Self {
        let address = Endpoint::of(command.flags()).map(|endpoint| endpoint.address.to_string()).unwrap_or_default();
        let replica = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let labels = vec![("model", command.model_name()), ("address", address), ("replica", replica)];
        Self { labels, ..Self::default() }
    }

    /// Returns whether anything changed.
    pub fn update(&mut self, event: &Event) -> bool {
        match event {
            Event::Launch { changes, .. } => {
                self.launches += 1;
                self.changes.clone_from(changes);
            }
            Event::Failed { cause, .. } => {
                *self.failures.entry(cause.into()).or_default() += 1;
                self.last_cause = Some(*cause);
            }
            Event::Ready { changes, served, worth, .. } => {
                (self.changes, self.served, self.speed_bound) = (changes.clone(), *served, worth.max_tokens_per_second);
            }
            Event::Recoverable { recoverable, .. } => {
                self.is_recoverable = *recoverable;
                return true;
            }
            Event::Stopping { .. } | Event::Stopped | Event::GaveUp { .. } => {}
            _ => return false,
        }
        (self.is_up, self.is_recoverable) = (matches!(event, Event::Ready { .. }), false);
        true
    }

    pub fn render(&self, now: SystemTime) -> String {
        let seconds = now.duration_since(UNIX_EPOCH).ok().map(|since| since.as_secs() as f64);
        let plain = |value: Option<f64>| value.map(|value| (vec![], value)).into_iter().collect::<Vec<_>>();
        let served = if self.is_up { self.served } else { Served::default() };
        let change = |change: &Change| {
            (
                vec![("step", change.step.clone()), ("cause", change.cause.to_string()), ("setting", change.setting())],
                1.0,
            )
        };
        let is_degraded = self.changes.iter().any(Change::is_sacrifice);
        let loss = Worth::of(&self.changes, None).loss;
        let families = [
            ("up", "gauge", "Whether the server is serving", plain(Some(self.is_up.into()))),
            ("degraded", "gauge", "Whether any step in force gives something up", plain(Some(is_degraded.into()))),
            ("slower", "gauge", "Whether a step costs much of the speed", plain(Some((loss >= Loss::Speed).into()))),
            (
                "much_slower",
                "gauge",
                "Whether a step makes it many times slower",
                plain(Some((loss == Loss::MuchSpeed).into())),
            ),
            (
                "max_tokens_per_second",
                "gauge",
                "The estimated bound that offload puts on one request",
                plain(self.speed_bound.filter(|_| self.is_up)),
            ),
            ("recoverable", "gauge", "Whether a restart would give up less", plain(Some(self.is_recoverable.into()))),
            ("launches_total", "counter", "Launches of vLLM", plain(Some(self.launches.into()))),
            (
                "failures_total",
                "counter",
                "Failed launches",
                self.failures
                    .iter()
                    .map(|(cause, count)| (vec![("cause", (*cause).to_owned())], f64::from(*count)))
                    .collect(),
            ),
            (
                "last_cause",
                "gauge",
                "The cause of the last failure",
                self.last_cause.iter().map(|cause| (vec![("cause", cause.to_string())], 1.0)).collect(),
            ),
            ("change", "gauge", "A step in force", self.changes.iter().map(change).collect()),
            ("context_tokens", "gauge", "The context served", plain(served.context.map(|tokens| tokens as f64))),
            (
                "kv_cache_tokens",
                "gauge",
                "The size of the KV cache",
                plain(served.kv_tokens.map(|tokens| tokens as f64)),
            ),
            ("concurrency", "gauge", "Full-length requests that the cache holds", plain(served.concurrency)),
            ("written_timestamp_seconds", "gauge", "When this file was written", plain(seconds)),
        ];
        let mut text = String::new();
        for (name, kind, help, samples) in families {
            let _ = writeln!(text, "# HELP vllm_ladder_{name} {help}\n# TYPE vllm_ladder_{name} {kind}");
            for (labels, value) in samples {
                let labels = self.labels.iter().cloned().chain(labels);
                let labels: Vec<_> = labels.map(|(key, value)| format!("{key}=\"{}\"", escape(&value))).collect();
                let _ = writeln!(text, "vllm_ladder_{name}{{{}}} {value}", labels.join(","));
            }
        }
        text
    }
}

fn escape(label: &str) -> String {
    label.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}
