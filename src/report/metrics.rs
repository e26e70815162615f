//! The state of a boot in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::{SystemTime, UNIX_EPOCH};

use super::{Event, status};
use crate::detect::Cause;
use crate::exit;
use crate::ladder::{Change, Loss};
use crate::records::{Cost, Served};
use crate::vllm::Command;

#[derive(Default)]
pub struct Metrics {
    /// Those that every sample has.
    labels: Vec<(&'static str, String)>,
    started: Option<SystemTime>,
    is_up: bool,
    is_hung: bool,
    has_upgrade_loss: bool,
    exit_code: Option<u8>,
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
    /// may have none, so `replica` is a label as well.
    pub fn new(command: &Command, replica: String) -> Self {
        let address = status::address(command).unwrap_or_default();
        let labels = vec![("model", command.model_name()), ("address", address), ("replica", replica)];
        // A counter that appears with its first failure would show no increase.
        let failures = [(Cause::Hang.into(), 0)].into();
        Self { labels, failures, started: Some(SystemTime::now()), ..Self::default() }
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
            Event::Ready { changes, served, cost, upgrade_loss, .. } => {
                self.has_upgrade_loss = upgrade_loss.is_some();
                (self.changes, self.served, self.speed_bound) = (changes.clone(), *served, cost.max_tokens_per_second);
            }
            Event::Recoverable { recoverable, .. } => {
                self.is_recoverable = *recoverable;
                return true;
            }
            Event::Unresponsive { unresponsive, .. } => {
                (self.is_up, self.is_hung) = (!unresponsive, *unresponsive);
                return true;
            }
            Event::Stopping { .. } => {}
            Event::Stopped { .. } => self.exit_code = Some(exit::OK),
            Event::GaveUp { exit_code, cause, .. } => {
                (self.exit_code, self.last_cause) = (Some(*exit_code), Some(*cause));
            }
            _ => return false,
        }
        (self.is_up, self.is_hung, self.is_recoverable) = (matches!(event, Event::Ready { .. }), false, false);
        true
    }

    pub fn render(&self, now: SystemTime) -> String {
        let mut text = String::new();
        for (name, help, samples) in self.families(now) {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            let _ = writeln!(text, "# HELP vllm_ladder_{name} {help}\n# TYPE vllm_ladder_{name} {kind}");
            for (labels, value) in samples {
                let labels = self.labels.iter().cloned().chain(labels);
                let labels: Vec<_> = labels.map(|(key, value)| format!("{key}=\"{}\"", escape(&value))).collect();
                let _ = writeln!(text, "vllm_ladder_{name}{{{}}} {value}", labels.join(","));
            }
        }
        text
    }

    /// Each with its name and its help.
    fn families(&self, now: SystemTime) -> Vec<(&'static str, &'static str, Vec<Sample>)> {
        let number = |value: Option<f64>| Vec::from_iter(value.map(|value| (vec![], value)));
        let flag = |is_so: bool| number(Some(is_so.into()));
        let whole = |value: Option<u64>| number(value.map(|value| value as f64));
        let time = |time: Option<SystemTime>| {
            whole(time.and_then(|time| time.duration_since(UNIX_EPOCH).ok()).map(|since| since.as_secs()))
        };
        let by_cause = |cause: &str, value: f64| (vec![("cause", cause.to_owned())], value);
        let failures = self.failures.iter().map(|(cause, count)| by_cause(cause, (*count).into())).collect();
        let last_cause = self.last_cause.iter().map(|cause| by_cause(cause.into(), 1.0)).collect();
        let change = |change: &Change| {
            let Change { step, cause, .. } = change;
            (vec![("step", step.clone()), ("cause", cause.to_string()), ("setting", change.setting())], 1.0)
        };
        let (served, speed) = if self.is_up { (self.served, self.speed_bound) } else { Default::default() };
        let loss = Cost::of(&self.changes, None).loss;
        vec![
            ("up", "Whether the server is serving", flag(self.is_up)),
            ("hung", "Whether the server is running and shows no sign of life", flag(self.is_hung)),
            ("degraded", "Whether any step in force gives something up", flag(loss > Loss::Nothing)),
            ("slower", "Whether a step costs much of the speed", flag(loss >= Loss::Speed)),
            ("much_slower", "Whether a step makes it many times slower", flag(loss == Loss::MuchSpeed)),
            ("max_tokens_per_second", "The estimated bound that offload puts on one request", number(speed)),
            ("recoverable", "Whether a restart would give up less", flag(self.is_recoverable)),
            ("upgrade_loss", "Whether it served markedly more on another vLLM", flag(self.has_upgrade_loss)),
            ("launches_total", "Launches of vLLM", number(Some(self.launches.into()))),
            ("failures_total", "Failed launches", failures),
            ("last_cause", "The cause of the last failure or refusal", last_cause),
            ("exit_code", "The code with which vllm-ladder has ended", number(self.exit_code.map(f64::from))),
            ("change", "A step in force", self.changes.iter().map(change).collect()),
            ("context_tokens", "The context served", whole(served.context)),
            ("kv_cache_tokens", "The size of the KV cache", whole(served.kv_tokens)),
            ("concurrency", "Full-length requests that the cache holds", number(served.concurrency)),
            ("started_timestamp_seconds", "When vllm-ladder was started", time(self.started)),
            ("written_timestamp_seconds", "When these metrics were written", time(Some(now))),
        ]
    }
}

/// Its own labels, and its value.
type Sample = (Vec<(&'static str, String)>, f64);

fn escape(label: &str) -> String {
    label.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}
