//! The server that a plan would make, as `plan` and `diagnose` describe it.

use serde::Serialize;

use super::page::Page;
use crate::ladder::steps::offload;
use crate::ladder::{Change, Loss, PlanFigures};
use crate::records::Cost;
use crate::text::{round, thousands};
use crate::vllm::Context;

#[derive(Clone, Debug, Serialize)]
pub struct Server {
    /// The longest request.
    pub context: Option<u64>,
    /// The most that run at once.
    requests: u64,
    /// How many of the longest the cache holds.
    pub concurrency: Option<f64>,
    #[serde(flatten)]
    cost: Cost,
    #[serde(skip)]
    typed_context: Option<u64>,
    #[serde(skip)]
    is_slower: bool,
}

impl Server {
    pub fn of(figures: &PlanFigures, changes: &[Change]) -> Self {
        Self {
            context: figures.served_context,
            requests: figures.seqs,
            concurrency: figures.concurrency.map(|count| round(count, 2)),
            cost: Cost::of(changes, figures.speed_bound),
            typed_context: figures.typed_context,
            is_slower: figures.is_slower,
        }
    }

    /// For a row of a table.
    pub fn summary(&self) -> String {
        let context = self.context.map(|tokens| format!("context {}, ", thousands(tokens))).unwrap_or_default();
        let speed = match (self.cost.loss, self.cost.max_tokens_per_second) {
            (_, Some(speed)) => format!(", under {speed:.1} tokens/s"),
            (Loss::Speed | Loss::MuchSpeed, None) => ", slower".into(),
            _ => String::new(),
        };
        format!("{context}{} requests{speed}", thousands(self.requests))
    }

    pub fn describe(&self) -> String {
        let context = self.context.map(|tokens| match self.typed_context.filter(|typed| *typed > tokens) {
            Some(typed) => format!("context {} of {} tokens", thousands(tokens), thousands(typed)),
            None => format!("context {} tokens", thousands(tokens)),
        });
        let requests = format!("{} requests at once", thousands(self.requests));
        let speed = match (self.cost.loss, self.cost.max_tokens_per_second) {
            (_, Some(speed)) => format!("slow: at most {}", offload::speed(speed)),
            (Loss::Speed | Loss::MuchSpeed, None) => "slower without CUDA graphs".into(),
            _ if self.is_slower => "a little slower".into(),
            _ => "full speed".into(),
        };
        context.into_iter().chain([requests, speed]).collect::<Vec<_>>().join(", ")
    }
}

/// One line for each change, and with `explains` its flags and the figures that called for it.
pub fn show_changes(page: &mut Page, changes: &[Change], server: Option<&Server>, explains: bool) {
    let is_whole = server.is_some_and(|server| server.context.is_some() && server.context == server.typed_context);
    for change in changes {
        if !explains {
            let price = if is_whole && change.flags().context() == Context::Auto {
                "shortens the context only if vLLM finds less cache than we expect".into()
            } else if change.is_sacrifice() {
                format!("gives up {}", change.gives_up)
            } else {
                change.setting()
            };
            page.sentence("changes", &format!("{}: {price}", change.step));
            continue;
        }
        let was = change.was.as_ref().map(|value| format!(" (was {value})")).unwrap_or_default();
        let figures = change.price.as_ref().map(|price| format!(": {price}")).unwrap_or_default();
        page.sentence(
            "changes",
            &format!("{}: {}{was}; gives up {}{figures}", change.step, change.setting(), change.gives_up),
        );
        page.sentence("changes", &format!("  because {}", change.why));
    }
}
