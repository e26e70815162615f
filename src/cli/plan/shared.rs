//! `plan A --ladder-and B`: one card divided among several servers.

use std::ffi::OsString;

use serde::Serialize;
use serde_json::json;

use super::Answer;
use super::division::{self, Claim};
use super::single::{problems, why_unknown};
use crate::cli::definition::wants_json;
use crate::cli::page::Page;
use crate::cli::server::show_changes;
use crate::cli::split::Part;
use crate::cli::{inputs, print};
use crate::config::Settings;
use crate::exit::{Error, Result};
use crate::host::gpus::Gpu;
use crate::ladder::{Alternative, Change, Climb, Verdict};
use crate::memory::{Budget, host_reserve_gib};
use crate::records::FlagSet;
use crate::report::export::shell_command;
use crate::report::{Reporter, Sinks, bar};
use crate::shell;
use crate::supervise::Boot;
use crate::text::thousands;
use crate::vllm::{Endpoint, secrets};

/// Left out of the budgets that we choose. vLLM's extensible cache leaves at least this much of a card free.
const MARGIN_GIB: f64 = 1.0;

struct Server {
    boot: Boot,
    settings: Settings,
    /// Our options that its command keeps.
    options: Vec<OsString>,
}

/// One server's part of the card. A figure is `None` where it cannot be told.
#[derive(Default, Serialize)]
struct Portion {
    model: String,
    budget_gib: Option<f64>,
    weights_gib: Option<f64>,
    cache_gib: Option<f64>,
    kv_tokens: Option<u64>,
    changes: Vec<Change>,
    command: Option<String>,
}

#[derive(Default, Serialize)]
struct Plan {
    verdict: Answer,
    reason: Option<String>,
    missing_gib: Option<f64>,
    servers: Vec<Portion>,
    problems: Vec<String>,
    hints: Vec<String>,
}

pub fn run(parts: Vec<Part>) -> Result<u8> {
    let reporter = Reporter::console(&Sinks::new(true));
    let is_json = parts.iter().any(|part| wants_json(&part.matches));
    let prepare = |(number, part): (usize, Part)| {
        // Each is planned under a budget that no record was made with.
        let settings = Settings { fresh: true, ..inputs::settings("plan", &part.matches)? };
        let boot = super::prepare(&settings, part.words, &reporter)?;
        if boot.climb.typed().flags().model().is_none() {
            return Err(
                Error::usage(format!("server {number} names no model")).hint("give one on each side of `--ladder-and`")
            );
        }
        Ok(Server { boot, settings, options: part.own_options })
    };
    let servers = (1..).zip(parts).map(prepare).collect::<Result<Vec<_>>>()?;
    let cards = servers.iter().flat_map(|server| server.boot.host.used(server.boot.climb.typed().flags()));
    let card = cards.min_by(|a, b| a.free_gib.total_cmp(&b.free_gib));
    let refused = |server: &Server| {
        problems(&server.boot, &server.settings)
            .into_iter()
            .map(|text| format!("{}: {text}", server.model()))
            .collect::<Vec<_>>()
    };
    let plan = Plan { problems: servers.iter().flat_map(refused).collect(), ..Plan::of(&servers, card) };
    print(&if is_json { plan.json(card) } else { plan.text(card, servers[0].settings.explains) })?;
    Ok(super::exit_code(&servers[0].settings, !plan.problems.is_empty(), plan.verdict == Answer::DoesNotFit))
}

impl Server {
    fn climb(&self) -> &Climb {
        &self.boot.climb
    }

    fn model(&self) -> String {
        self.climb().typed().model_name()
    }

    fn given_gib(&self, card: &Gpu) -> Option<f64> {
        self.settings.ladder.demands.budget?.gib(card.total_gib)
    }

    fn why_unknown(&self) -> Option<String> {
        let figures = super::figures(self.climb());
        let why = figures.has_room.is_none().then(|| why_unknown(&self.boot.host, self.climb(), &figures))?;
        Some(format!("{}: {why}", self.model()))
    }

    fn claim(&self, card: &Gpu) -> Option<Claim> {
        let demands = &self.settings.ladder.demands;
        let claim = || Claim::of(self.climb(), demands.budget.is_none(), card.free_gib);
        let claim = self.given_gib(card).map(Claim::fixed).or_else(claim)?;
        let is_by_target = demands.budget == Some(Budget::Needed) && demands.target.is_some();
        Some(if is_by_target { claim.with_context_cut() } else { claim })
    }

    fn command(&self, budget_gib: f64) -> String {
        let typed = shell_command(&FlagSet::of(self.climb().typed(), &[]));
        let program = self.settings.vllm.as_ref().map(|_| {
            let words = secrets::wrapper_with_references(&self.boot.host.install.text_words()).0;
            format!("--ladder-vllm={}", shell::join(words.iter().map(String::as_str)))
        });
        let options = self.options.iter().map(|word| word.to_string_lossy().into_owned());
        let options: Vec<_> = options.chain(program).chain([format!("--ladder-budget={budget_gib}GiB")]).collect();
        let options = shell::join(options.iter().map(String::as_str));
        format!("vllm-ladder {} {options}", typed.strip_prefix("vllm ").unwrap_or(&typed))
    }

    fn portion(&self, budget_gib: f64, alternative: Option<&Alternative>) -> Portion {
        let figures = alternative.map(|alternative| alternative.figures.clone()).unwrap_or_default();
        Portion {
            model: self.model(),
            budget_gib: Some(budget_gib),
            weights_gib: figures.weights_gib,
            cache_gib: figures.cache_gib,
            kv_tokens: figures.kv_tokens,
            changes: alternative.map(|alternative| alternative.changes.clone()).unwrap_or_default(),
            command: Some(self.command(budget_gib)),
        }
    }

    /// By how much its weights, working memory and shortest request exceed the free memory.
    fn missing_alone_gib(&self, card: &Gpu) -> Option<f64> {
        let mut climb = self.climb().clone();
        climb.facts.host_free_gib = Some(0.0);
        Alternative::within(&climb, Budget::Gib(card.free_gib), 0.0).err()?.missing_gib
    }
}

fn share_an_address(servers: &[Server]) -> bool {
    let endpoints = servers.iter().filter_map(|server| Endpoint::of(server.climb().typed().flags()));
    let addresses: Vec<_> = endpoints.map(|endpoint| endpoint.address).collect();
    addresses.iter().enumerate().any(|(index, address)| addresses[..index].contains(address))
}

impl Plan {
    fn of(servers: &[Server], card: Option<&Gpu>) -> Self {
        let bare = |server: &Server| Portion { model: server.model(), ..Portion::default() };
        let undivided = |verdict, reason, hint: &str| Self {
            verdict,
            reason,
            servers: servers.iter().map(bare).collect(),
            hints: vec![hint.into()],
            ..Self::default()
        };
        let Some(card) = card else {
            return undivided(
                Answer::Unknown,
                servers.iter().find_map(Server::why_unknown),
                "assume a card with `--ladder-gpu`",
            );
        };
        if let Some(why) =
            servers.iter().filter(|server| server.given_gib(card).is_none()).find_map(Server::why_unknown)
        {
            return undivided(
                Answer::Unknown,
                Some(why),
                "give that server a size with `--ladder-budget`, and the others get the rest",
            );
        }
        let mut claims = vec![];
        for server in servers {
            let Some(claim) = server.claim(card) else {
                let reason = format!("{} does not fit on this card even alone, without offload", server.model());
                let plan =
                    undivided(Answer::DoesNotFit, Some(reason), "`plan` for that server alone shows what would fit");
                return Self { missing_gib: server.missing_alone_gib(card), ..plan };
            };
            claims.push(claim);
        }
        Self::divided(servers, &claims, card)
    }

    fn divided(servers: &[Server], claims: &[Claim], card: &Gpu) -> Self {
        let are_all_given = servers.iter().all(|server| server.given_gib(card).is_some());
        let margin = if card.is_unified {
            host_reserve_gib(card.total_gib)
        } else if are_all_given {
            0.0
        } else {
            MARGIN_GIB
        };
        let division = division::divide(claims, card.free_gib, margin);
        let budgets: Vec<_> = division.budgets.iter().map(|gib| (gib * 100.0 + 1e-6).floor() / 100.0).collect();
        let (sum, mut plan) = (budgets.iter().sum::<f64>(), Self::default());
        if let Some(missing) = division.missing_gib {
            plan.refuse(
                format!("together they need at least {sum:.1} GiB, and {:.1} can be divided", sum - missing),
                Some(missing),
            );
            plan.hints
                .push("a server whose `--ladder-budget` is below its weights offloads them, at a cost in speed".into());
        }
        for (server, budget) in servers.iter().zip(budgets) {
            // Each must hold as the last one to start.
            let before = if division.missing_gib.is_some() { 0.0 } else { sum - budget };
            let alternative = Alternative::within(server.climb(), Budget::Gib(budget), before);
            match (&alternative, server.why_unknown()) {
                _ if plan.verdict == Answer::DoesNotFit => {}
                (Err(verdict), _) => {
                    plan.refuse(format!("{}: {}", server.model(), verdict.reason), verdict.missing_gib);
                }
                (_, Some(why)) => (plan.verdict, plan.reason) = (Answer::Unknown, Some(why)),
                (Ok(alternative), _) if !alternative.changes.is_empty() && plan.verdict == Answer::Fits => {
                    plan.verdict = Answer::NeedsChanges;
                }
                _ => {}
            }
            plan.servers.push(server.portion(budget, alternative.as_ref().ok()));
        }
        if plan.verdict == Answer::DoesNotFit {
            plan.servers.iter_mut().for_each(|portion| portion.command = None);
        }
        if share_an_address(servers) {
            plan.hints.push("give each server its own `--port`".into());
        }
        plan
    }

    fn refuse(&mut self, reason: String, missing_gib: Option<f64>) {
        (self.verdict, self.reason) = (Answer::DoesNotFit, Some(reason));
        self.missing_gib = missing_gib.map(Verdict::shown_gib);
    }

    fn json(&self, card: Option<&Gpu>) -> String {
        let mut plan = json!({ "schema": 1, "gpus": Vec::from_iter(card.map(super::gpu_json)) });
        crate::json::merge(&mut plan, json!(self));
        format!("{plan:#}\n")
    }

    fn text(&self, card: Option<&Gpu>, explains: bool) -> String {
        let named = || ('A'..='Z').cycle().zip(&self.servers);
        let mut page = Page::new();
        let reason = self.reason.as_deref().unwrap_or("by estimate; vLLM measures the rest");
        let missing = self.missing_gib.map(|gib| format!("; about {gib} GiB are missing")).unwrap_or_default();
        page.sentence("verdict", &format!("{} ({reason}{missing})", self.verdict));
        page.sentences("problem", &self.problems);
        for (mark, portion) in named() {
            let figures = [
                portion.budget_gib.map(|gib| format!("a budget of {gib} GiB")),
                portion.weights_gib.map(|gib| format!("weights {gib:.2}")),
                portion.cache_gib.map(|gib| format!("cache {gib:.2}")),
                portion.kv_tokens.map(|tokens| format!("or {} tokens", thousands(tokens))),
            ];
            let words: Vec<_> = [portion.model.clone()].into_iter().chain(figures.into_iter().flatten()).collect();
            page.sentence("server", &format!("{mark}: {}", words.join(", ")));
            portion.command.iter().for_each(|command| page.command("command", command));
            show_changes(&mut page, &portion.changes, None, explains);
        }
        if let Some(card) = card {
            page.sentence("GPU", &format!("{}, {:.1} of {:.1} GiB free", card.name, card.free_gib, card.total_gib));
            let parts: Vec<_> = named()
                .filter_map(|(mark, portion)| Some((mark, portion.model.as_str(), portion.budget_gib?)))
                .collect();
            if !parts.is_empty() {
                page.sentences("GPU", bar::of_servers(card.total_gib, card.used_gib(), &parts));
            }
        }
        page.sentences("hint", &self.hints);
        page.text()
    }
}
