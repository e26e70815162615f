//! The views that are files: JSON lines, Prometheus metrics and the container's termination log.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::Serialize;

use super::metrics::Metrics;
use super::{Event, console, sentences};
use crate::config::Settings;
use crate::host::files;
use crate::records::Time;
use crate::text;

pub struct Files {
    events: Option<PathBuf>,
    metrics: Option<(PathBuf, Metrics)>,
    termination_log: Option<PathBuf>,
    complained_of: Vec<PathBuf>,
}

#[derive(Serialize)]
struct Line<'a> {
    schema: u32,
    time: Time,
    #[serde(flatten)]
    event: &'a Event,
}

impl Files {
    pub fn new(settings: &Settings, model: String) -> Self {
        Self {
            events: settings.events.clone(),
            metrics: settings.metrics.clone().map(|path| (path, Metrics::new(model))),
            termination_log: settings.termination_log.clone(),
            complained_of: vec![],
        }
    }

    pub fn write(&mut self, time: SystemTime, event: &Event) {
        if let (Some(path), Event::GaveUp { .. } | Event::Stopped) = (&self.termination_log, event) {
            write_termination_log(path, &sentences::of(event).join("\n"));
        }
        let metrics = self.metrics.as_mut().and_then(|(path, metrics)| {
            metrics.update(event).then(|| (path.clone(), files::replace(path, metrics.render().as_bytes())))
        });
        let events = self.events.clone().map(|path| {
            let outcome = append(&path, &Line { schema: 1, time: Time(time), event });
            (path, outcome)
        });
        for (path, outcome) in metrics.into_iter().chain(events) {
            if let Some(error) = outcome.err().filter(|_| !self.complained_of.contains(&path)) {
                console::show(&Event::Warning { message: format!("cannot write {}: {error}", path.display()) });
                self.complained_of.push(path);
            }
        }
    }
}

/// Opened anew each time, so that the file can be rotated. One write keeps lines whole between instances.
fn append(path: &Path, line: &Line) -> io::Result<()> {
    let text = serde_json::to_string(line)? + "\n";
    OpenOptions::new().create(true).append(true).mode(0o600).open(path)?.write_all(text.as_bytes())
}

/// Kubernetes creates the file, and keeps 4096 bytes of it.
pub fn write_termination_log(path: &Path, verdict: &str) {
    let file = OpenOptions::new().write(true).truncate(true).open(path);
    let _ = file.and_then(|mut file| writeln!(file, "vllm-ladder: {}", text::shorten(verdict, 3000)));
}
