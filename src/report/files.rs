//! The views that are files: JSON lines, Prometheus metrics, the status and the container's termination log.
//!
//! Each has its own thread, so that one that blocks holds up no other.

use std::fs::{File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, SystemTime};

use serde::Serialize;

use super::metrics::Metrics;
use super::status::{self, Entry, Update};
use super::{Event, console, sentences};
use crate::config::Settings;
use crate::host::files;
use crate::records::Time;
use crate::text;
use crate::vllm::Command;
use crate::worker::Worker;

/// The metrics are written this often even if nothing changes, so that an old timestamp means a dead launcher.
const METRICS_PERIOD: Duration = Duration::from_secs(30);
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);

/// An event, and a channel that closes once the metrics and the status reflect it.
type ForEvents = (SystemTime, Event, Receiver<()>);
type ForMetrics = (Event, Sender<()>);

#[derive(Default)]
pub struct Files {
    events: Option<(PathBuf, Worker<ForEvents>)>,
    metrics: Option<(PathBuf, Worker<ForMetrics>)>,
    termination_log: Option<(PathBuf, Worker<String>)>,
    status: Option<(Entry, Worker<Update>)>,
    /// Only a service has an ending worth keeping.
    is_service: bool,
}

impl Files {
    pub fn new(settings: &Settings, command: &Command, entry: &Entry, is_service: bool) -> Self {
        let verdicts = |path: PathBuf| Worker::spawn(move |verdict: String| write_termination_log(&path, &verdict));
        Self {
            is_service,
            status: Some((entry.clone(), status::writer(settings.state_dir.clone(), entry.clone()))),
            events: settings.events.clone().map(|path| (path.clone(), event_writer(path))),
            metrics: settings.metrics.clone().map(|path| (path.clone(), metrics_writer(path, command))),
            termination_log: settings.termination_log.clone().map(|path| (path.clone(), verdicts(path))),
        }
    }

    pub fn write(&self, event: Event) {
        if let (Some((_, writer)), Event::GaveUp { .. } | Event::Stopped { .. }) = (&self.termination_log, &event) {
            writer.send(sentences::of(&event).join("\n"));
        }
        // Nothing is sent on this channel. It closes when the status and the metrics have both dropped their senders.
        let (written, all_written) = channel();
        if let Some((entry, writer)) = &self.status
            && entry.apply(&event)
        {
            writer.send(match entry.ending(&event) {
                Some(ending) => Update::End(self.is_service.then_some(ending)),
                None => Update::Changed { _written: written.clone() },
            });
        }
        if let Some((_, writer)) = &self.metrics {
            writer.send((event.clone(), written));
        }
        if let Some((_, writer)) = &self.events {
            writer.send((SystemTime::now(), event, all_written));
        }
    }

    /// For the end of a run, since it takes us off the status too.
    pub async fn flush(&self) {
        let leave_status = async {
            if let Some((_, writer)) = &self.status {
                writer.send(Update::End(None));
                writer.flush_unless_stuck(WRITE_TIMEOUT).await;
            }
        };
        tokio::join!(
            leave_status,
            flush(self.events.as_ref()),
            flush(self.metrics.as_ref()),
            flush(self.termination_log.as_ref())
        );
    }
}

async fn flush<T: Send + 'static>(file: Option<&(PathBuf, Worker<T>)>) {
    if let Some((path, writer)) = file
        && !writer.flush_unless_stuck(WRITE_TIMEOUT).await
    {
        warn(path, &"it takes no output");
    }
}

fn warn(path: &Path, problem: &dyn std::fmt::Display) {
    console::show(&Event::Warning { message: format!("cannot write {}: {problem}", path.display()) });
}

fn warn_once(has_warned: &mut bool, path: &Path, outcome: io::Result<()>) {
    if let Err(error) = outcome
        && !std::mem::replace(has_warned, true)
    {
        warn(path, &error);
    }
}

fn metrics_writer(path: PathBuf, command: &Command) -> Worker<ForMetrics> {
    let replica = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let (mut metrics, mut has_warned) = (Metrics::new(command, replica), false);
    Worker::spawn_periodic(METRICS_PERIOD, move |item: Option<ForMetrics>| {
        if item.as_ref().is_none_or(|(event, _)| metrics.update(event)) {
            let _ = create_readable(&path);
            let outcome = files::update(&path, metrics.render(SystemTime::now()).as_bytes());
            warn_once(&mut has_warned, &path, outcome);
        }
    })
}

/// The collector runs as another user, and the metrics hold no secret. A file that exists keeps its owner and mode.
fn create_readable(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
    File::create_new(path)?.set_permissions(Permissions::from_mode(0o644))
}

#[derive(Serialize)]
struct Line<'a> {
    schema: u32,
    time: Time,
    #[serde(flatten)]
    event: &'a Event,
}

fn event_writer(path: PathBuf) -> Worker<ForEvents> {
    let (mut fifo, mut has_warned, mut awaits_others) = (None, false, true);
    Worker::spawn(move |(time, event, all_written): ForEvents| {
        // Whoever reacts to an event finds the metrics and the status current, unless a file has been slow.
        awaits_others = awaits_others && all_written.recv_timeout(WRITE_TIMEOUT / 4) != Err(RecvTimeoutError::Timeout);
        let outcome = append(&path, &mut fifo, &Line { schema: 1, time: Time(time), event: &event });
        warn_once(&mut has_warned, &path, outcome);
    })
}

/// A file is opened anew each time, so that it can be rotated. A FIFO stays open, or its reader would see its end.
fn append(path: &Path, fifo: &mut Option<File>, line: &Line) -> io::Result<()> {
    let mut file = match fifo.take() {
        Some(file) => file,
        None => OpenOptions::new().create(true).append(true).mode(0o600).open(path)?,
    };
    // One write keeps lines whole between instances.
    file.write_all((serde_json::to_string(line)? + "\n").as_bytes())?;
    *fifo = file.metadata()?.file_type().is_fifo().then_some(file);
    Ok(())
}

/// Kubernetes creates the file, and keeps 4096 bytes of it.
pub fn write_termination_log(path: &Path, verdict: &str) {
    let file = OpenOptions::new().write(true).truncate(true).custom_flags(libc::O_NONBLOCK).open(path);
    let _ = file.and_then(|mut file| writeln!(file, "vllm-ladder: {}", text::shorten(verdict, 3000)));
}
