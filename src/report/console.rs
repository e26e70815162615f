//! Renders events on standard error, through `tracing`.

use std::sync::atomic::{AtomicBool, Ordering};
use std::{fmt, io};

use anstyle::{AnsiColor, Style};
use tracing::{Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;

use super::sentences::{self, printable};
use super::{Event, Sinks};
use crate::vllm::secrets;
use crate::worker::Worker;

static IS_TRACING: AtomicBool = AtomicBool::new(false);

/// Has a console that is installed later show the debug lines too.
pub fn enable_debug() {
    IS_TRACING.store(true, Ordering::Relaxed);
}

#[derive(Clone)]
pub struct Console(Worker<Vec<u8>>);

impl Console {
    pub fn install(sinks: &Sinks) -> Self {
        let sink = sinks.err.clone();
        let console = Self(Worker::spawn(move |line: Vec<u8>| sink.own_lines(&line)));
        let is_coloured = anstream::AutoStream::choice(&io::stderr()) != anstream::ColorChoice::Never;
        let writer = console.clone();
        let subscriber =
            tracing_subscriber::fmt().event_format(Prefixed { is_coloured }).with_writer(move || writer.clone());
        let level = if IS_TRACING.load(Ordering::Relaxed) { Level::DEBUG } else { Level::INFO };
        // A library's own lines could quote a header.
        let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
        let _ = tracing::subscriber::set_global_default(subscriber.with_max_level(level).finish().with(ours));
        console
    }

    pub async fn flush(&self) {
        self.0.flush().await;
    }
}

impl io::Write for Console {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.send(line.to_vec());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn show(event: &Event) {
    // One record for all of an event's lines, so that vLLM's output does not come between them.
    let text = sentences::of(event).iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n");

    match event {
        Event::GaveUp { .. } => tracing::error!("{text}"),
        Event::Warning { .. } | Event::Unresponsive { unresponsive: true, .. } | Event::Failed { .. } => {
            tracing::warn!("{text}");
        }
        _ => tracing::info!("{text}"),
    }
}

/// No time or level: a journal adds its own, and vLLM's lines around ours have them.
struct Prefixed {
    is_coloured: bool,
}

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Prefixed {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &tracing::Event<'_>,
    ) -> fmt::Result {
        let colour = match *event.metadata().level() {
            Level::ERROR => AnsiColor::Red,
            Level::WARN => AnsiColor::Yellow,
            _ => AnsiColor::Magenta,
        };
        let [name, body] =
            if self.is_coloured { [colour.on_default().bold(), Style::new().bold()] } else { [Style::new(); 2] };
        let mut text = String::new();
        context.format_fields(Writer::new(&mut text), event)?;
        if *event.metadata().level() == Level::DEBUG {
            text = secrets::mask(&text)
                .lines()
                .map(|line| format!("debug: {}", printable(line)))
                .collect::<Vec<_>>()
                .join("\n");
        }
        text.lines().try_for_each(|line| writeln!(writer, "{name}vllm-ladder:{name:#} {body}{line}{body:#}"))
    }
}
