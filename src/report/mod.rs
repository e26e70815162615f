//! Views of the one event stream, and the export formats.

pub mod bar;
mod console;
mod event;
pub mod export;
mod files;
mod metrics;
mod sentences;
mod sink;
mod systemd;
mod worker;

use std::time::Duration;

pub use event::{Event, Tried};
pub use files::write_termination_log;
pub use sentences::{describe_change, printable};
pub use sink::{Sink, Sinks};

use crate::config::Settings;

/// Hands each event to every view. No view can block or fail the caller.
pub struct Reporter {
    console: console::Console,
    files: Option<worker::Worker<(std::time::SystemTime, Event)>>,
    pub systemd: systemd::Systemd,
}

impl Reporter {
    /// For commands that launch nothing.
    pub fn console(sinks: &Sinks) -> Self {
        Self { console: console::Console::install(sinks), files: None, systemd: systemd::Systemd::default() }
    }

    pub fn full(sinks: &Sinks, settings: &Settings, model: String, is_service: bool) -> Self {
        let mut files = files::Files::new(settings, model);
        Self {
            files: Some(worker::Worker::spawn(move |(time, event)| files.write(time, &event))),
            systemd: if is_service { systemd::Systemd::from_environment() } else { systemd::Systemd::default() },
            ..Self::console(sinks)
        }
    }

    pub fn tell(&self, event: Event) {
        console::show(&event);
        self.systemd.tell(&event);
        if let Some(files) = &self.files {
            files.send((std::time::SystemTime::now(), event));
        }
    }

    pub fn note(&self, message: impl Into<String>) {
        self.tell(Event::Note { message: message.into() });
    }

    pub fn warn(&self, message: impl Into<String>) {
        self.tell(Event::Warning { message: message.into() });
    }

    /// Waits until every view is up to date. The files get only so long, since nobody may be reading a FIFO.
    pub async fn flush(&self) {
        if let Some(files) = &self.files {
            let _ = tokio::time::timeout(Duration::from_secs(3), files.flush()).await;
        }
        self.console.flush().await;
    }
}
