//! `diagnose`: the live detector and the ladder's next decision, over a saved log.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::PathBuf;

use clap::ArgMatches;
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::json;

use super::definition::wants_json;
use super::inputs;
use crate::config::Settings;
use crate::detect::{Cause, Detector, Diagnosis, Figure, Phase, Sign, Stream};
use crate::exit::{Error, Result};
use crate::ladder::figures::ledger_rows;
use crate::ladder::{Change, Climb, Decision, Facts, Layout, advice};
use crate::memory::Row;
use crate::records::FlagSet;
use crate::report::export::shell_command;
use crate::report::{bar, explain_change, ledger, printable};
use crate::vllm::echo::Echo;
use crate::vllm::secrets::Redactor;
use crate::vllm::{Command, Regime};
use crate::{model, text};

const SNIFFED_BYTES: u64 = 8192;

struct Report {
    log: Diagnosis,
    regime: Option<Regime>,
    memory: Option<Layout>,
    next: Vec<Change>,
    missing_gib: Option<f64>,
    hints: Vec<String>,
    ledger: Vec<Row>,
    /// The whole next command, where the log echoes the flags.
    command: Option<String>,
    /// Echoed settings that cannot be turned back into flags.
    left_out: Vec<String>,
}

pub fn run(matches: &ArgMatches) -> Result<u8> {
    let settings = inputs::settings("diagnose", matches)?;
    let path = matches.get_one::<PathBuf>("file").filter(|path| path.as_os_str() != "-");
    if path.is_none() && io::stdin().is_terminal() {
        super::tell("reading a log from standard input; paste it and press Ctrl-D");
    }
    let log = match path {
        Some(path) => File::open(path).and_then(|file| read(file, &settings)),
        None => read(io::stdin().lock(), &settings),
    };
    let name = path.map_or("standard input".into(), |path| path.display().to_string());
    let report = Report::of(log.map_err(|error| Error::usage(format!("cannot diagnose {name}: {error}")))?, &settings);
    super::print(&if wants_json(matches) { report.json() } else { report.text() })
}

fn read(mut input: impl Read, settings: &Settings) -> io::Result<Diagnosis> {
    let mut head = Vec::new();
    input.by_ref().take(SNIFFED_BYTES).read_to_end(&mut head)?;
    check_is_text(&head).map_err(io::Error::other)?;
    let mut text =
        DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(head.as_slice().chain(input));
    let mut detector = Detector::saved(&settings.patterns);
    let (mut buffer, mut is_blank) = (vec![0; 256 * 1024], true);
    loop {
        let chunk = match text.read(&mut buffer)? {
            0 => break,
            count => &buffer[..count],
        };
        is_blank = is_blank && chunk.iter().all(|byte| byte.is_ascii_whitespace() || *byte == 0);
        detector.feed(Stream::Stdout, chunk);
    }
    detector.finish();
    if is_blank {
        return Err(io::Error::other("it is empty; vLLM logs to both streams, so save them with `> vllm.log 2>&1`"));
    }
    Ok(detector.diagnosis())
}

/// What is no log at all would otherwise be reported as a log without a failure.
fn check_is_text(head: &[u8]) -> std::result::Result<(), &'static str> {
    if [&b"\x1f\x8b"[..], b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"PK\x03\x04"].iter().any(|magic| head.starts_with(magic)) {
        return Err("it is compressed; unpack it first, as in `zcat FILE | vllm-ladder diagnose`");
    }
    let text = encoding_rs::UTF_8.decode(head).0;
    // A rotated log may begin with a hole of zeros.
    let is_control = |letter: &char| matches!(*letter as u32, 0..=6 | 14..=26 | 28..=31);
    if text.trim_matches('\0').chars().filter(is_control).count() * 50 > head.len() {
        return Err("it is binary data, not a text log; save it as UTF-8, or pipe in `journalctl -u UNIT`");
    }
    Ok(())
}

impl Report {
    fn of(mut log: Diagnosis, settings: &Settings) -> Self {
        let echo = Echo::read(log.echoed_args.as_deref().unwrap_or_default());
        let command = Command::new(echo.words);
        let redactor = Redactor::new([&command], crate::host::variables());
        log.evidence.iter_mut().for_each(|evidence| evidence.text = redactor.redact(&evidence.text));
        let regime = log.regime(None, command.flags());
        // The log may come from any machine, so nothing is taken from this one.
        let facts = Facts { host_free_gib: settings.host_memory_gib, ..Facts::default() };
        let mut climb = Climb::from_log(settings.ladder.clone(), command, facts);
        let (share_then, flags) = (climb.share(), climb.typed().flags().clone());
        let is_sized_by_name = log.shows(Sign::Unquantized) && log.figure(Figure::WeightsGib).is_none();
        climb.facts.named_weights_gib = flags.model().filter(|_| is_sized_by_name).and_then(model::weights_by_name);
        let decision = (log.cause != Cause::None).then(|| climb.after_failure(&log, false));
        let mut report = Self {
            memory: Layout::measured(&log, &Facts::default(), share_then),
            regime,
            next: vec![],
            missing_gib: None,
            hints: advice::beyond_the_ladder(&log),
            ledger: if log.cause.is_device_memory() { ledger_rows(&climb.situation(), climb.plan()) } else { vec![] },
            command: None,
            left_out: vec![],
            log,
        };
        match decision {
            Some(Decision::Launch(attempt)) => {
                let ceiling = advice::users_ceiling(&flags, report.log.cause, &report.log);
                report.hints = ceiling.into_iter().chain(report.hints).chain(climb.way_out(None)).collect();
                let next = FlagSet::of(&attempt.command, &attempt.changes);
                if flags.model().is_some() {
                    (report.command, report.left_out) = (Some(shell_command(&next)), echo.left_out);
                }
                report.next = next.changes;
            }
            Some(Decision::Stop(verdict)) if report.log.cause.is_device_memory() => {
                (report.missing_gib, report.hints) =
                    (verdict.missing_gib, [vec![verdict.reason], verdict.hints].concat());
            }
            _ if report.log.cause == Cause::Other && report.hints.is_empty() => {
                report.hints.push(
                    "no memory setting will cure this: start from the evidence, and the traceback above it".into(),
                );
            }
            _ => {}
        }
        report
    }

    fn json(&self) -> String {
        let log = &self.log;
        let report = json!({
            "schema": 1,
            "cause": log.cause,
            "phase": log.phase,
            "evidence": log.evidence,
            "figures": log.figures,
            "fragmented": log.is_fragmented(),
            "vllm": log.version,
            "regime": self.regime,
            "memory": self.memory,
            "next": self.next,
            "missing_gib": self.missing_gib,
            "hints": self.hints,
            "ledger": self.ledger,
            "command": self.command,
            "left_out": self.left_out,
        });
        format!("{report:#}\n")
    }

    fn text(&self) -> String {
        let log = &self.log;
        let meaning = match (log.cause, log.phase) {
            (Cause::None, Phase::Starting) => "nothing here looks like vLLM's output",
            (Cause::None, phase) if phase != Phase::Serving => {
                "the log ends during start-up without an error; it may be cut short, or hold only one of the two streams"
            }
            (cause, _) => cause.meaning(),
        };
        let mut rows = vec![("cause", format!("{} ({meaning})", log.cause)), ("phase", log.phase.describe().into())];
        rows.extend(
            log.evidence.iter().map(|evidence| {
                ("evidence", format!("line {}: {}", evidence.line, text::shorten(&evidence.text, 500)))
            }),
        );
        let regime = self.regime.map(|regime| format!("memory regime {regime}"));
        let release: Vec<_> = log.version.clone().into_iter().chain(regime).collect();
        rows.extend((!release.is_empty()).then(|| ("vLLM", release.join(", "))));
        rows.extend(log.figures.iter().map(|(name, value)| ("figures", format!("{name} = {value}"))));
        rows.extend(
            log.is_fragmented().then(|| {
                ("note", "memory is fragmented: what torch held unused would have covered the request".into())
            }),
        );
        rows.extend(self.memory.iter().flat_map(bar::lines).map(|line| ("memory", line)));
        if !self.ledger.is_empty() {
            rows.extend(ledger::lines(&self.ledger).into_iter().map(|line| ("ledger", line)));
        }
        rows.extend(self.next.iter().flat_map(explain_change).map(|line| ("try next", line)));
        rows.extend(self.missing_gib.map(|gib| ("missing", format!("about {gib} GiB a GPU"))));
        rows.extend(self.hints.iter().map(|hint| ("hint", hint.clone())));
        if !self.left_out.is_empty() {
            rows.push((
                "note",
                format!("add your own {} again; the log does not echo it as a flag", self.left_out.join(", ")),
            ));
        }
        rows.extend(self.command.clone().map(|command| ("run", command)));
        let mut previous = "";
        let line = |(label, value): (&'static str, String)| {
            let label =
                if std::mem::replace(&mut previous, label) == label { String::new() } else { format!("{label}:") };
            format!("{label:<10}{}\n", printable(&value))
        };
        rows.into_iter().map(line).collect()
    }
}
