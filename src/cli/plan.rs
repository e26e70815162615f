//! `plan`: the first decision of a climb, without its launch.

use std::ffi::OsString;

use clap::ArgMatches;
use serde_json::json;

use super::definition::FORMAT;
use super::inputs;
use crate::exit::{self, Error, Result};
use crate::host::cards;
use crate::host::gpus::Gpu;
use crate::host::install::{self, Install};
use crate::ladder::forecast::Forecast;
use crate::ladder::{Decision, PassedOver, Verdict};
use crate::memory::Row;
use crate::model::Model;
use crate::records::FlagSet;
use crate::report::export::shell_command;
use crate::report::{Reporter, Sinks, bar, explain_change, ledger, printable};
use crate::supervise::Boot;
use crate::text::thousands;

struct Plan {
    verdict: &'static str,
    refusal: Option<Verdict>,
    first_launch: FlagSet,
    forecast: Forecast,
    gpus: Vec<Gpu>,
    version: Option<String>,
    are_weights_from_files: bool,
    has_checkpoint: bool,
    knows_command: bool,
    ledger: Vec<Row>,
    passed_over: Vec<PassedOver>,
    hints: Vec<String>,
    hub_problem: Option<String>,
}

pub fn run(matches: &ArgMatches, words: Vec<OsString>) -> Result<u8> {
    let settings = inputs::settings("plan", matches)?;
    cards::assumed(&settings).map_err(|problem| {
        Error::usage(problem).hint("name one of these, or give only a size with `--ladder-gpu-memory`")
    })?;
    let (command, import) = inputs::command(words, &settings)?;
    // Planning needs no vLLM; without one the release is unknown.
    let install = match install::find_for(&command, settings.vllm.as_deref()) {
        Err(error) if error.code == exit::NO_VLLM && settings.vllm.is_none() => Install::default(),
        found => found?,
    };
    let ranks = command.flags().ranks();
    if let Some(gpus) = settings.gpus.filter(|gpus| *gpus < ranks) {
        return Err(Error::usage(format!("the command needs {ranks} GPUs, and `--ladder-gpus` gives it {gpus}")));
    }
    let boot = super::block_on(async {
        let reporter = Reporter::console(&Sinks::new(true));
        let boot = Boot::prepare(command, install, import.as_ref(), &settings, &reporter, false).await;
        reporter.flush().await;
        Ok(boot)
    })?;
    let plan = Plan::of(boot);
    let is_json = matches.get_one::<String>(FORMAT).is_some_and(|format| format == "json");
    super::print(&if is_json { plan.json() } else { plan.text() })
}

impl Plan {
    fn of(Boot { host, mut climb, .. }: Boot) -> Self {
        let refusal = if let Decision::Stop(verdict) = climb.first() { Some(verdict) } else { None };
        let (attempt, forecast) = (climb.attempt(), climb.forecast());
        let verdict = match forecast.has_room {
            _ if refusal.is_some() => "does_not_fit",
            _ if forecast.refusal.is_some() => "unknown",
            _ if !attempt.changes.is_empty() => "needs_changes",
            Some(true) => "fits",
            Some(false) => "needs_changes",
            None => "unknown",
        };
        let served_context = forecast.context.min(forecast.kv_tokens).filter(|_| !attempt.changes.is_empty());
        let checkpoint = climb.facts.model.as_ref();
        Self {
            verdict,
            ledger: climb.ledger(),
            passed_over: climb.passed_over(refusal.is_some()),
            hints: refusal.as_ref().map_or_else(|| climb.way_out(served_context), |refusal| refusal.hints.clone()),
            refusal,
            first_launch: FlagSet::of(&attempt.command, &attempt.changes),
            forecast,
            gpus: host.used(attempt.command.flags()).to_vec(),
            version: host.version(),
            knows_command: host.knows_command,
            hub_problem: host.hub_problem.filter(|_| verdict == "unknown" && checkpoint.is_none()),
            are_weights_from_files: checkpoint.is_some_and(Model::are_weights_from_files),
            has_checkpoint: checkpoint.is_some(),
        }
    }

    /// The figures that are known, split into the certain and the estimated.
    fn certainty(&self) -> [Vec<&'static str>; 2] {
        let forecast = &self.forecast;
        let figures = [
            ("weights_gib", forecast.weights_gib.is_some(), self.are_weights_from_files),
            ("kv_needed_gib", forecast.kv_needed_gib.is_some(), true),
            ("working_gib", forecast.working_gib.is_some(), false),
            ("cache_gib", forecast.cache_gib.is_some(), forecast.is_cache_fixed),
            ("kv_tokens", forecast.kv_tokens.is_some(), forecast.is_cache_fixed),
        ];
        [true, false].map(|wanted| {
            figures
                .iter()
                .filter(|(_, is_known, is_certain)| *is_known && *is_certain == wanted)
                .map(|(name, ..)| *name)
                .collect()
        })
    }

    fn json(&self) -> String {
        let gpu = |gpu: &Gpu| {
            let memory = self.forecast.layout(gpu.total_gib, gpu.total_gib - gpu.free_gib);
            json!({ "name": gpu.name, "total_gib": gpu.total_gib, "free_gib": gpu.free_gib, "holders": gpu.holders, "memory": memory })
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
            "figures": self.forecast,
            "certain": certain,
            "estimated": estimated,
            "reason": refusal.map(|refusal| &refusal.reason).or(self.forecast.refusal.as_ref()).or(self.hub_problem.as_ref()),
            "missing_gib": refusal.and_then(|refusal| refusal.missing_gib),
            "hints": self.hints,
            "ledger": self.ledger,
            "passed_over": self.passed_over,
        });
        format!("{plan:#}\n")
    }

    fn text(&self) -> String {
        let mut lines = Vec::new();
        for (index, gpu) in self.gpus.iter().enumerate() {
            lines.push(format!("GPU {index}: {}, {:.1} of {:.1} GiB free", gpu.name, gpu.free_gib, gpu.total_gib));
            let layout = self.forecast.layout(gpu.total_gib, gpu.total_gib - gpu.free_gib);
            lines.extend(layout.iter().flat_map(bar::lines).map(|line| format!("  {line}")));
        }
        lines.extend(self.has_checkpoint.then(|| ledger::lines(&self.ledger)).into_iter().flatten());
        lines.extend(self.figures());
        lines.push(format!(
            "vLLM:           {}",
            self.version.as_deref().unwrap_or("release unknown, so its defaults are assumed")
        ));
        let doubt = self.forecast.refusal.as_ref().map(|why| format!("vLLM is likely to refuse it: {why}"));
        lines.push(format!("verdict:        {} ({})", self.verdict, doubt.as_deref().unwrap_or(self.explanation())));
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
        lines.extend(self.hints.iter().map(|hint| format!("hint: {hint}")));
        lines.extend(self.refusal.is_none().then(|| format!("first launch:   {}", shell_command(&self.first_launch))));
        lines.iter().map(|line| printable(line) + "\n").collect()
    }

    fn figures(&self) -> Vec<String> {
        let ([certain, _], forecast) = (self.certainty(), &self.forecast);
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
            row("weights:", "weights_gib", forecast.weights_gib, "a GPU".into()),
            row("working memory:", "working_gib", forecast.working_gib, "a GPU".into()),
            row("cache:", "cache_gib", forecast.cache_gib, format!("a GPU{}", tokens(forecast.kv_tokens, ", or "))),
            row("one request:", "kv_needed_gib", forecast.kv_needed_gib, tokens(forecast.context, "of cache for ")),
        ]
    }

    fn explanation(&self) -> &str {
        match (self.verdict, &self.refusal) {
            (_, Some(refusal)) => &refusal.reason,
            ("fits", _) => "by estimate; vLLM measures the rest",
            ("needs_changes", _) if self.first_launch.changes.is_empty() => {
                "by estimate, which is no reason to cut anything; the first launch will tell"
            }
            ("needs_changes", _) => "the first launch gets these",
            _ if !self.knows_command => {
                "a wrapper or an unread config file may change the GPU and the model; vLLM will measure"
            }
            _ if !self.has_checkpoint => {
                self.hub_problem.as_deref().unwrap_or("there is no config.json to read at that path")
            }
            _ if self.gpus.is_empty() => {
                "the host does not show the GPUs that this needs; assume some with `--ladder-gpu`"
            }
            _ => "we cannot size this architecture or these flags; vLLM will measure them",
        }
    }
}
