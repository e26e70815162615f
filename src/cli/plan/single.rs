//! The plan of one server, as text and as JSON.

use serde_json::json;

use super::table::Table;
use crate::cli::printable_lines;
use crate::host::Host;
use crate::host::gpus::Gpu;
use crate::ladder::PlanFigures;
use crate::ladder::figures::ledger_rows;
use crate::ladder::reasons::{self, PassedOver};
use crate::ladder::{Change, Climb, Decision, Verdict};
use crate::memory::Row;
use crate::model::Model;
use crate::records::FlagSet;
use crate::report::export::shell_command;
use crate::report::{bar, explain_change, ledger};
use crate::supervise::Boot;
use crate::text::thousands;

pub struct Plan {
    verdict: &'static str,
    refusal: Option<Verdict>,
    first_launch: FlagSet,
    figures: PlanFigures,
    gpus: Vec<Gpu>,
    version: Option<String>,
    are_weights_from_files: bool,
    has_checkpoint: bool,
    ledger: Vec<Row>,
    passed_over: Vec<PassedOver>,
    hints: Vec<String>,
    doubts: Vec<String>,
    why_unknown: Option<String>,
    table: Table,
}

impl Plan {
    pub fn of(Boot { host, mut climb, .. }: Boot) -> Self {
        let refusal = if let Decision::Stop(verdict) = climb.first() { Some(verdict) } else { None };
        let (attempt, figures) = (climb.attempt(), super::figures(&climb));
        let verdict = match figures.has_room {
            _ if refusal.is_some() => "does_not_fit",
            _ if figures.refusal.is_some() => "unknown",
            _ if !attempt.changes.iter().all(Change::is_asked_for) => "needs_changes",
            Some(true) => "fits",
            Some(false) => "needs_changes",
            None => "unknown",
        };
        let served_context = figures.context.min(figures.kv_tokens).filter(|_| !attempt.changes.is_empty());
        let checkpoint = climb.facts.model.as_ref();
        Self {
            verdict,
            ledger: ledger_rows(&climb.situation(), climb.plan()),
            passed_over: reasons::passed_over(&climb.situation(), climb.plan(), refusal.is_some()),
            hints: refusal.as_ref().map_or_else(|| climb.way_out(served_context), |refusal| refusal.hints.clone()),
            refusal,
            doubts: climb.facts.doubts.clone(),
            first_launch: FlagSet::of(&attempt.command, &attempt.changes),
            why_unknown: (verdict == "unknown").then(|| why_unknown(&host, &climb, &figures)),
            table: Table::of(&climb, &figures),
            figures,
            gpus: host.used(attempt.command.flags()).to_vec(),
            version: host.version(),
            are_weights_from_files: checkpoint.is_some_and(Model::are_weights_from_files),
            has_checkpoint: checkpoint.is_some(),
        }
    }

    /// The figures that are known, split into the certain and the estimated.
    fn certainty(&self) -> [Vec<&'static str>; 2] {
        let figures = &self.figures;
        let figures = [
            ("weights_gib", figures.weights_gib.is_some(), self.are_weights_from_files),
            ("kv_needed_gib", figures.kv_needed_gib.is_some(), true),
            ("working_gib", figures.working_gib.is_some(), false),
            ("cache_gib", figures.cache_gib.is_some(), figures.is_cache_fixed),
            ("kv_tokens", figures.kv_tokens.is_some(), figures.is_cache_fixed),
        ];
        [true, false].map(|wanted| {
            figures
                .iter()
                .filter(|(_, is_known, is_certain)| *is_known && (*is_certain && self.doubts.is_empty()) == wanted)
                .map(|(name, ..)| *name)
                .collect()
        })
    }

    pub fn json(&self) -> String {
        let gpu = |gpu: &Gpu| {
            let mut described = super::gpu_json(gpu);
            described["memory"] = json!(self.figures.layout(gpu.total_gib, gpu.total_gib - gpu.free_gib));
            described
        };
        let ([certain, estimated], refusal) = (self.certainty(), self.refusal.as_ref());
        let plan = json!({
            "schema": 1,
            "verdict": self.verdict,
            "args": self.first_launch.args,
            "env": self.first_launch.env,
            "secrets": self.first_launch.secrets,
            "changes": self.first_launch.changes,
            "vllm": self.version,
            "gpus": self.gpus.iter().map(gpu).collect::<Vec<_>>(),
            "figures": self.figures,
            "certain": certain,
            "estimated": estimated,
            "reason": refusal.map(|refusal| &refusal.reason).or(self.figures.refusal.as_ref()).or(self.why_unknown.as_ref()),
            "missing_gib": refusal.and_then(|refusal| refusal.missing_gib),
            "doubts": self.doubts,
            "hints": self.hints,
            "ledger": self.ledger,
            "passed_over": self.passed_over,
            "table": self.table.cells,
        });
        format!("{plan:#}\n")
    }

    pub fn text(&self) -> String {
        let mut lines = Vec::new();
        for (index, gpu) in self.gpus.iter().enumerate() {
            lines.push(format!("GPU {index}: {}, {:.1} of {:.1} GiB free", gpu.name, gpu.free_gib, gpu.total_gib));
            let layout = self.figures.layout(gpu.total_gib, gpu.total_gib - gpu.free_gib);
            lines.extend(layout.iter().flat_map(bar::lines).map(|line| format!("  {line}")));
        }
        lines.extend(self.has_checkpoint.then(|| ledger::lines(&self.ledger)).into_iter().flatten());
        lines.extend(self.figures());
        lines.push(format!(
            "vLLM:           {}",
            self.version.as_deref().unwrap_or("release unknown, so its defaults are assumed")
        ));
        lines.extend(self.table.lines());
        lines.push(format!("verdict:        {} ({})", self.verdict, self.explanation()));
        if let Some(refusal) = &self.refusal {
            lines.extend(
                refusal
                    .missing_gib
                    .map(|gib| format!("missing:        about {gib} GiB a GPU, with every step at its limit")),
            );
        } else {
            lines.extend(self.first_launch.changes.iter().flat_map(explain_change).map(|line| format!("  {line}")));
        }
        lines.extend(self.passed_over.iter().map(|passed| format!("  not {}: {}", passed.step, passed.why)));
        lines.extend(self.doubts.iter().map(|doubt| format!("only an estimate: {doubt}")));
        lines.extend(self.hints.iter().map(|hint| format!("hint: {hint}")));
        lines.extend(self.refusal.is_none().then(|| format!("first launch:   {}", shell_command(&self.first_launch))));
        printable_lines(lines)
    }

    fn figures(&self) -> Vec<String> {
        let ([certain, _], figures) = (self.certainty(), &self.figures);
        let row = |label: &str, name: &str, gib: Option<f64>, what: String| match gib {
            Some(gib) => format!(
                "{label:<16}{gib:.2} GiB {what} ({})",
                if certain.contains(&name) { "certain" } else { "estimated" }
            ),
            None => format!("{label:<16}unknown"),
        };
        let tokens = |count: Option<u64>, lead: &str| {
            count.map(|count| format!("{lead}{} tokens", thousands(count))).unwrap_or_default()
        };
        vec![
            row("weights:", "weights_gib", figures.weights_gib, "a GPU".into()),
            row("working memory:", "working_gib", figures.working_gib, "a GPU".into()),
            row("cache:", "cache_gib", figures.cache_gib, format!("a GPU{}", tokens(figures.kv_tokens, ", or "))),
            row("one request:", "kv_needed_gib", figures.kv_needed_gib, tokens(figures.context, "of cache for ")),
        ]
    }

    fn explanation(&self) -> &str {
        match (self.verdict, &self.refusal) {
            (_, Some(refusal)) => &refusal.reason,
            ("fits", _) => "by estimate; vLLM measures the rest",
            ("needs_changes", _) if self.first_launch.changes.iter().all(Change::is_asked_for) => {
                "by estimate, which is no reason to cut anything; the first launch will tell"
            }
            ("needs_changes", _) => "the first launch gets these",
            _ => self.why_unknown.as_deref().unwrap_or_default(),
        }
    }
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
