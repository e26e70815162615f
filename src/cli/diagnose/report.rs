//! What a log shows and what to run next, in words and as JSON.

use serde_json::json;

use crate::cli::explanation::Explanation;
use crate::cli::page::Page;
use crate::cli::server::{Server, show_changes};
use crate::config::Settings;
use crate::detect::{Cause, Diagnosis, Figure, Phase, Sign};
use crate::ladder::figures::ledger_rows;
use crate::ladder::{Change, Climb, Decision, Layout, PlanFigures, advice, reasons};
use crate::memory::{Facts, Part};
use crate::records::FlagSet;
use crate::report::export::shell_command;
use crate::report::{bar, ledger};
use crate::vllm::echo::Echo;
use crate::vllm::secrets::Redactor;
use crate::vllm::{Command, Regime};
use crate::{model, text};

/// More of either would push the answer off a terminal of 24 lines.
const MOST_EVIDENCE_CHARS: usize = 260;
const MOST_HINTS: usize = 3;
/// A log that is off by more than this part of the card is likely to come from another. A guess.
const MOST_OFF_CARD: f64 = 0.25;

pub struct Report {
    log: Diagnosis,
    regime: Option<Regime>,
    memory: Option<Layout>,
    next: Vec<Change>,
    missing_gib: Option<f64>,
    hints: Vec<String>,
    /// Why no change would help.
    refusal: Option<String>,
    server: Option<Server>,
    explanation: Explanation,
    /// The whole next command, where the log echoes the flags.
    command: Option<String>,
    /// Echoed settings that cannot be turned back into flags.
    left_out: Vec<String>,
}

/// Says so if the card that was named cannot be the one of this log.
fn wrong_card(climb: &Climb, log: &Diagnosis) -> Option<String> {
    let card = climb.facts.card()?;
    let unexplained = || climb.situation().predict(climb.plan()).ledger.likely(Part::Unexplained);
    let off_gib = log.figure(Figure::TotalGib).map_or_else(unexplained, |total| total - card.total_gib).abs();
    (off_gib > MOST_OFF_CARD * card.total_gib).then(|| {
        format!(
            "the log's figures are {off_gib:.0} GiB off for a card of {:.0} GiB: check `--ladder-gpu`",
            card.total_gib
        )
    })
}

impl Report {
    pub fn of(mut log: Diagnosis, settings: &Settings, facts: Facts) -> Self {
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
            hints: advice::for_log(&log, &settings.ladder),
            explanation: Explanation::default(),
            refusal: None,
            server: None,
            command: None,
            left_out: vec![],
            log,
        };
        let is_of_memory = report.log.cause.is_device_memory();
        if is_of_memory {
            report.explanation.ledger = ledger_rows(&climb.situation(), climb.plan());
        }
        match decision {
            Some(Decision::Launch(attempt)) => {
                let ceiling = advice::users_ceiling(&flags, report.log.cause, &report.log, &settings.ladder.demands);
                report.hints = ceiling.into_iter().chain(report.hints).chain(climb.way_out(None)).collect();
                let next = FlagSet::of(&attempt.command, &attempt.changes);
                if flags.model().is_some() {
                    (report.command, report.left_out) = (Some(shell_command(&next)), echo.left_out);
                }
                if is_of_memory {
                    report.server = Some(Server::of(&PlanFigures::of(&climb.situation(), climb.plan()), &next.changes));
                    report.explanation.stages = climb.stage_rows();
                    report.explanation.passed_over = reasons::passed_over(&climb.situation(), climb.plan(), false);
                }
                report.next = next.changes;
            }
            Some(Decision::Stop(verdict)) if is_of_memory => {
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
        report.hints.splice(..0, wrong_card(&climb, &report.log));
        report
    }

    pub fn json(&self) -> String {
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
            "ledger": self.explanation.ledger,
            "stages": self.explanation.stages,
            "passed_over": self.explanation.passed_over,
            "command": self.command,
            "left_out": self.left_out,
        });
        format!("{report:#}\n")
    }

    pub fn text(&self, explains: bool) -> String {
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
        show_changes(&mut page, &self.next, self.server.as_ref(), explains);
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
        self.explanation.show(page, !self.explanation.ledger.is_empty());
    }
}
