//! `diagnose`: the live detector and the ladder's next decision, over a saved log.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::PathBuf;

use clap::ArgMatches;
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::json;

use super::definition::wants_json;
use super::inputs;
use super::page::Page;
use super::server::{Server, show_changes};
use crate::config::Settings;
use crate::detect::{Cause, Detector, Diagnosis, Figure, Phase, Sign, Stream};
use crate::exit::{Error, Result};
use crate::ladder::PlanFigures;
use crate::ladder::figures::ledger_rows;
use crate::ladder::reasons::{self, PassedOver};
use crate::ladder::{Change, Climb, Decision, Layout, advice, failures};
use crate::memory::Facts;
use crate::memory::{Card, Row, StageRow};
use crate::records::FlagSet;
use crate::report::export::shell_command;
use crate::report::{Reporter, Sinks, bar, ledger};
use crate::vllm::echo::Echo;
use crate::vllm::secrets::Redactor;
use crate::vllm::{Command, Regime};
use crate::{model, text};

const SNIFFED_BYTES: u64 = 8192;
/// More of either would push the answer off a terminal of 24 lines.
const MOST_EVIDENCE_CHARS: usize = 260;
const MOST_HINTS: usize = 3;

struct Report {
    log: Diagnosis,
    regime: Option<Regime>,
    memory: Option<Layout>,
    next: Vec<Change>,
    missing_gib: Option<f64>,
    hints: Vec<String>,
    /// Why no change would help.
    refusal: Option<String>,
    server: Option<Server>,
    ledger: Vec<Row>,
    stages: Vec<StageRow>,
    passed_over: Vec<PassedOver>,
    /// The whole next command, where the log echoes the flags.
    command: Option<String>,
    /// Echoed settings that cannot be turned back into flags.
    left_out: Vec<String>,
}

pub fn run(matches: &ArgMatches) -> Result<u8> {
    let settings = inputs::settings("diagnose", matches)?;
    let (facts, reporter) = (assumed_facts(&settings)?, Reporter::console(&Sinks::new(true)));
    let path = matches.get_one::<PathBuf>("file").filter(|path| path.as_os_str() != "-");
    if path.is_none() && io::stdin().is_terminal() {
        super::tell("reading a log from standard input; paste it and press Ctrl-D");
    }
    let log = match path {
        Some(path) => File::open(path).and_then(|file| read(file, &settings)),
        None => read(io::stdin().lock(), &settings),
    };
    let name = path.map_or("standard input".into(), |path| path.display().to_string());
    let report =
        Report::of(log.map_err(|error| Error::usage(format!("cannot diagnose {name}: {error}")))?, &settings, facts);
    super::block_on(async {
        reporter.flush().await;
        Ok(())
    })?;
    super::print(&if wants_json(matches) { report.json() } else { report.text(settings.explains) })
}

/// The log may come from any machine, so nothing is taken from this one.
fn assumed_facts(settings: &Settings) -> Result<Facts> {
    let card = inputs::assumed_gpu(settings)?.map(|gpu| Card {
        others_gib: gpu.total_gib - gpu.free_gib,
        name: gpu.name,
        total_gib: gpu.total_gib,
        capability: gpu.capability,
        is_unified: gpu.is_unified,
    });
    Ok(Facts {
        card,
        release: settings.release,
        idle_gpus: settings.gpus,
        are_gpus_allotted: settings.gpus.is_some(),
        host_free_gib: settings.host_memory_gib,
        ..Facts::default()
    })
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
    fn of(mut log: Diagnosis, settings: &Settings, facts: Facts) -> Self {
        let echo = Echo::read(log.echoed_args.as_deref().unwrap_or_default());
        let command = Command::new(echo.words);
        let redactor = Redactor::new([&command], crate::host::variables());
        log.evidence.iter_mut().for_each(|evidence| evidence.text = redactor.redact(&evidence.text));
        let regime = log.regime(facts.release, command.flags());
        let mut climb = Climb::from_log(settings.ladder.clone(), command, facts);
        let (share_then, flags) = (climb.share(), climb.typed().flags().clone());
        let is_sized_by_name = log.shows(Sign::Unquantized) && log.figure(Figure::WeightsGib).is_none();
        climb.facts.named_weights_gib = flags.model().filter(|_| is_sized_by_name).and_then(model::weights_by_name);
        let decision = (log.cause != Cause::None).then(|| climb.after_failure(&log, false));
        ledger::trace(&climb);
        let mut report = Self {
            memory: Layout::measured(&log, &climb.facts, share_then),
            regime,
            next: vec![],
            missing_gib: None,
            hints: failures::advice(&log),
            ledger: if log.cause.is_device_memory() { ledger_rows(&climb.situation(), climb.plan()) } else { vec![] },
            stages: vec![],
            passed_over: vec![],
            refusal: None,
            server: None,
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
                if report.log.cause.is_device_memory() {
                    report.server = Some(Server::of(&PlanFigures::of(&climb.situation(), climb.plan()), &next.changes));
                    report.stages = climb.stage_rows();
                    report.passed_over = reasons::passed_over(&climb.situation(), climb.plan(), false);
                }
                report.next = next.changes;
            }
            Some(Decision::Stop(verdict)) if report.log.cause.is_device_memory() => {
                report.refusal = Some(verdict.reason.clone());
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
        report.hints = advice::within_policy(report.hints, &settings.ladder);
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
            "server": self.server,
            "missing_gib": self.missing_gib,
            "hints": self.hints,
            "ledger": self.ledger,
            "stages": self.stages,
            "passed_over": self.passed_over,
            "command": self.command,
            "left_out": self.left_out,
        });
        format!("{report:#}\n")
    }

    fn text(&self, explains: bool) -> String {
        let log = &self.log;
        let meaning = match (log.cause, log.phase) {
            (Cause::None, Phase::Starting) => "nothing here looks like vLLM's output",
            (Cause::None, phase) if phase != Phase::Serving => {
                "the log ends during start-up without an error; it may be cut short, or hold only one of the two streams"
            }
            (cause, _) => cause.meaning(),
        };
        let mut page = Page::new();
        let when = (log.cause != Cause::None).then(|| format!(", while {}", log.phase.describe()));
        page.sentence("cause", &format!("{} ({meaning}){}", log.cause, when.unwrap_or_default()));
        let missing =
            self.missing_gib.map(|gib| format!("; about {gib} GiB are missing on each GPU")).unwrap_or_default();
        page.sentences("verdict", self.refusal.iter().map(|reason| format!("{reason}{missing}")));
        if let Some(server) = &self.server {
            page.sentence("verdict", "by estimate it starts with the changes below");
            page.sentence("server", &server.describe());
        }
        let settings: Vec<_> = self.next.iter().map(Change::setting).collect();
        match &self.command {
            Some(command) => page.command("command", command),
            None if !settings.is_empty() => page.command("add", &settings.join(" ")),
            None => {}
        }
        if !self.left_out.is_empty() {
            page.sentence(
                "note",
                &format!("add your own {} again; the log does not echo it as a flag", self.left_out.join(", ")),
            );
        }
        let most_chars = if explains { usize::MAX } else { MOST_EVIDENCE_CHARS };
        page.sentences(
            "evidence",
            log.evidence
                .iter()
                .map(|evidence| format!("line {}: {}", evidence.line, text::shorten(&evidence.text, most_chars))),
        );
        page.sentences("GPU", self.memory.iter().flat_map(bar::lines));
        show_changes(&mut page, &self.next, explains);
        let hints = self.hints.iter().filter(|hint| Some(*hint) != self.refusal.as_ref());
        page.sentences("hint", hints.take(if explains { usize::MAX } else { MOST_HINTS }));
        if explains {
            self.explain(&mut page);
        }
        page.text()
    }

    fn explain(&self, page: &mut Page) {
        let log = &self.log;
        let regime = self.regime.map(|regime| format!("memory is accounted as {regime}"));
        page.sentences("vLLM", log.version.clone().into_iter().chain(regime));
        page.lines("figures", log.figures.iter().map(|(name, value)| format!("{name} = {value}")));
        if log.is_fragmented() {
            page.sentence("note", "memory is fragmented: what torch held unused would have covered the request");
        }
        if !self.ledger.is_empty() {
            page.sentences("ledger", ledger::lines(&self.ledger));
        }
        if !self.stages.is_empty() {
            page.lines("stages", ledger::stage_lines(&self.stages));
        }
        page.sentences("not used", self.passed_over.iter().map(|passed| format!("{}: {}", passed.step, passed.why)));
    }
}
