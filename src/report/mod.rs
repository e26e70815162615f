//! Views of the one event stream, and the export formats.

pub mod bar;
mod console;
mod event;
pub mod export;
mod files;
pub mod ledger;
mod listener;
mod metrics;
mod sentences;
mod sink;
mod status;
mod systemd;

pub use console::enable_debug;
pub use event::{Event, Load, Seconds, Tried};
pub use files::write_termination_log;
pub use sentences::{capacity, describe_change, printable};
pub use sink::{Sink, Sinks};
pub use status::note_refusal;

use crate::config::Settings;
use crate::exit::Result;
use crate::vllm::Command;

/// Hands each event to every view. No view can block or fail the caller.
pub struct Reporter {
    console: console::Console,
    files: files::Files,
    listener: Option<listener::Listener>,
    pub systemd: systemd::Systemd,
}

impl Reporter {
    /// For commands that launch nothing.
    pub fn console(sinks: &Sinks) -> Self {
        Self {
            console: console::Console::install(sinks),
            files: files::Files::default(),
            listener: None,
            systemd: systemd::Systemd::default(),
        }
    }

    /// It fails only if the port of `--ladder-listen` cannot be had.
    pub fn full(sinks: &Sinks, settings: &Settings, command: &Command, is_service: bool) -> Result<Self> {
        let entry = status::Entry::new(command);
        let listen = |address| listener::Listener::start(address, command, entry.clone());
        Ok(Self {
            listener: settings.listen.as_deref().map(listen).transpose()?,
            files: files::Files::new(settings, command, &entry, is_service),
            systemd: if is_service { systemd::Systemd::from_environment() } else { systemd::Systemd::default() },
            ..Self::console(sinks)
        })
    }

    /// Takes a server out of service at once, since its processes can take long to end.
    pub fn withdraw(&self) {
        self.listener.iter().for_each(listener::Listener::withdraw);
    }

    pub fn listen_port(&self) -> Option<u16> {
        self.listener.as_ref().map(|listener| listener.port)
    }

    pub fn tell(&self, event: Event) {
        console::show(&event);
        self.systemd.tell(&event);
        self.listener.iter().for_each(|listener| listener.tell(&event));
        self.files.write(event);
    }

    pub fn note(&self, message: impl Into<String>) {
        self.tell(Event::Note { message: message.into() });
    }

    pub fn warn(&self, message: impl Into<String>) {
        self.tell(Event::Warning { message: message.into() });
    }

    /// Waits until every view is up to date, apart from a file that takes no output.
    pub async fn flush(&self) {
        self.files.flush().await;
        self.console.flush().await;
    }
}
