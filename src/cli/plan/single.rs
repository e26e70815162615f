//! The plan of one server.

use serde_json::{Value, json};

use super::Answer;
use super::table::Table;
use crate::cli::explanation::Explanation;
use crate::cli::server::Server;
use crate::config::Settings;
use crate::host::Host;
use crate::host::gpus::Gpu;
use crate::host::install::check;
use crate::ladder::figures::ledger_rows;
use crate::ladder::{Alternative, Change, Climb, Decision, PlanFigures, Verdict, advice, reasons};
use crate::model::Model;
use crate::records::FlagSet;
use crate::report::ledger;
use crate::supervise::Boot;
use crate::vllm::Release;

pub struct Plan {
    pub fit: Answer,
    pub refusal: Option<Verdict>,
    /// Why vLLM would refuse the command, whatever the memory.
    pub problems: Vec<String>,
    pub why_unknown: Option<String>,
    pub first_launch: FlagSet,
    pub figures: PlanFigures,
    /// Where the climb is likely to end, if the first launch is as typed and likely to fail.
    pub later: Option<Result<Alternative, Verdict>>,
    pub server: Option<Server>,
    pub gpus: Vec<Gpu>,
    version: Option<String>,
    are_weights_from_files: bool,
    pub explanation: Explanation,
    pub warnings: Vec<String>,
    pub hints: Vec<String>,
    pub doubts: Vec<String>,
    pub assumed: Vec<String>,
    pub table: Table,
}

impl Plan {
    /// The table takes a search for each cell, so it is made only `with_table`.
    pub fn of(boot: Boot, settings: &Settings, with_table: bool) -> Self {
        let problems = problems(&boot, settings);
        let Boot { host, mut climb, .. } = boot;
        let refusal = if let Decision::Stop(verdict) = climb.first() { Some(verdict) } else { None };
        ledger::trace(&climb);
        let (attempt, figures) = (climb.attempt(), super::figures(&climb));
        let is_changed = !attempt.changes.iter().all(Change::is_asked_for);
        let fit = match figures.has_room {
            _ if refusal.is_some() => Answer::DoesNotFit,
            _ if !problems.is_empty() => Answer::Unknown,
            _ if is_changed => Answer::NeedsChanges,
            Some(true) => Answer::Fits,
            Some(false) => Answer::NeedsChanges,
            None => Answer::Unknown,
        };
        let later = (fit == Answer::NeedsChanges && !is_changed).then(|| Alternative::by_estimate(&climb));
        let server = match (&later, fit) {
            (Some(later), _) => later.as_ref().ok().map(|later| Server::of(&later.figures, &later.changes)),
            (None, Answer::Fits | Answer::NeedsChanges) => Some(Server::of(&figures, &attempt.changes)),
            (None, _) => None,
        };
        let hints = match (&refusal, &later) {
            (Some(verdict), _) | (_, Some(Err(verdict))) => verdict.hints.clone(),
            _ => climb.way_out(figures.served_context.filter(|_| is_changed)),
        };
        let concurrency = server.as_ref().and_then(|server| server.concurrency);
        let missed = concurrency.and_then(|held| advice::missed_concurrency(&settings.ladder.demands, held));
        Self {
            fit,
            warnings: missed.into_iter().chain(climb.take_notes()).collect(),
            explanation: Explanation {
                ledger: ledger_rows(&climb.situation(), climb.plan()),
                stages: climb.stage_rows(),
                passed_over: reasons::passed_over(&climb.situation(), climb.plan(), refusal.is_some()),
            },
            first_launch: FlagSet::of(&attempt.command, &attempt.changes),
            why_unknown: (fit == Answer::Unknown && problems.is_empty()).then(|| why_unknown(&host, &climb, &figures)),
            table: if with_table { Table::of(&climb, &figures) } else { Table::default() },
            gpus: host.used(attempt.command.flags()).to_vec(),
            version: host.version(),
            are_weights_from_files: climb.facts.model().is_some_and(Model::are_weights_from_files),
            doubts: climb.facts.doubts.clone(),
            assumed: assumptions(&host, &climb),
            refusal,
            problems,
            figures,
            later,
            server,
            hints,
        }
    }

    /// The names of the figures that are known, and certain or not.
    pub fn figure_names(&self, are_certain: bool) -> Vec<&'static str> {
        let figures = &self.figures;
        let all = [
            ("weights_gib", figures.weights_gib.is_some(), self.are_weights_from_files),
            ("kv_needed_gib", figures.kv_needed_gib.is_some(), true),
            ("working_gib", figures.working_gib.is_some(), false),
            ("cache_gib", figures.cache_gib.is_some(), figures.is_cache_fixed),
            ("kv_tokens", figures.kv_tokens.is_some(), figures.is_cache_fixed),
        ];
        let is_wanted = |is_certain: bool| (is_certain && self.doubts.is_empty()) == are_certain;
        all.into_iter()
            .filter(|(_, is_known, is_certain)| *is_known && is_wanted(*is_certain))
            .map(|(name, ..)| name)
            .collect()
    }

    pub fn reason(&self) -> Option<String> {
        let problems = (!self.problems.is_empty()).then(|| self.problems.join("; "));
        self.refusal.as_ref().map(|refusal| refusal.reason.clone()).or(problems).or(self.why_unknown.clone())
    }

    pub fn json(&self) -> Value {
        let gpu = |gpu: &Gpu| {
            let mut described = super::gpu_json(gpu);
            described["memory"] = json!(self.figures.layout(gpu.total_gib, gpu.used_gib()));
            described
        };
        json!({
            "schema": 1,
            "verdict": self.fit,
            "server": self.server,
            "args": self.first_launch.args,
            "env": self.first_launch.env,
            "secrets": self.first_launch.secrets,
            "changes": self.first_launch.changes,
            "likely_changes": self.later.as_ref().and_then(|later| later.as_ref().ok()).map(|later| &later.changes),
            "vllm": self.version,
            "gpus": self.gpus.iter().map(gpu).collect::<Vec<_>>(),
            "figures": self.figures,
            "certain": self.figure_names(true),
            "estimated": self.figure_names(false),
            "reason": self.reason(),
            "missing_gib": self.refusal.as_ref().and_then(|refusal| refusal.missing_gib),
            "problems": self.problems,
            "doubts": self.doubts,
            "assumed": self.assumed,
            "warnings": self.warnings,
            "hints": self.hints,
            "ledger": self.explanation.ledger,
            "stages": self.explanation.stages,
            "passed_over": self.explanation.passed_over,
            "table": self.table.cells,
        })
    }
}

/// Why vLLM would refuse the command. Under `--ladder-check` an installed vLLM's own parser has the last word.
pub fn problems(boot: &Boot, settings: &Settings) -> Vec<String> {
    let (climb, install) = (&boot.climb, &boot.host.install);
    let mut problems = check::problems(climb.typed(), &climb.facts);
    let is_installed =
        settings.release.is_none_or(|release| install.sure_version().and_then(Release::parse) == Some(release));
    if settings.checks && is_installed {
        problems = check::with_parser_answer(problems, &check::ask_parser(install, climb.typed(), check::PARSER_LIMIT));
    }
    problems.into_iter().map(|problem| problem.text).chain(super::figures(climb).refusal).collect()
}

fn assumptions(host: &Host, climb: &Climb) -> Vec<String> {
    let unknown = "the vLLM release is unknown, so a recent one's defaults are taken; set it with `--ladder-release`";
    host.assumptions().into_iter().chain(climb.facts.release.is_none().then(|| unknown.into())).collect()
}

/// Why the estimate lacks a figure.
pub fn why_unknown(host: &Host, climb: &Climb, figures: &PlanFigures) -> String {
    match (&figures.refusal, &figures.unsized_because) {
        (Some(why), _) => format!("vLLM is likely to refuse it: {why}"),
        _ if !host.knows_command => {
            "a wrapper or an unread config file may change the GPU and the model; vLLM will measure".into()
        }
        _ if climb.facts.model.is_none() => {
            host.hub_problem.clone().unwrap_or("there is no config.json to read at that path".into())
        }
        (_, Some(why)) => format!("{why}; vLLM will measure"),
        _ if climb.facts.card.is_none() => {
            "the host does not show the GPUs that this needs; assume some with `--ladder-gpu`".into()
        }
        _ => "we cannot size these flags; vLLM will measure them".into(),
    }
}
