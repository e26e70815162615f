//! A plan in words, with the answer first.

use super::Answer;
use super::single::Plan;
use crate::cli::page::Page;
use crate::cli::server::{Server, show_changes};
use crate::ladder::Change;
use crate::report::bar;
use crate::report::export::shell_command;
use crate::text::thousands;

/// More would push the answer off a terminal of 24 lines.
const MOST_HINTS: usize = 2;

pub fn of_plan(plan: &Plan, explains: bool) -> String {
    let mut page = Page::new();
    page.sentence("verdict", &verdict(plan));
    page.sentences("problem", &plan.problems);
    page.sentences("server", plan.server.iter().map(Server::describe));
    if plan.refusal.is_none() {
        page.command("command", &shell_command(&plan.first_launch));
    }
    show_card(&mut page, plan);
    if plan.refusal.is_none() {
        show_changes(
            &mut page,
            &[plan.first_launch.changes.as_slice(), likely_changes(plan)].concat(),
            plan.server.as_ref(),
            explains,
        );
    }
    page.sentences("warning", &plan.warnings);
    let most = if explains { usize::MAX } else { MOST_HINTS };
    page.sentences("hint", plan.hints.iter().take(most));
    page.sentences("unsure", plan.doubts.iter().take(most));
    page.sentences("assumed", &plan.assumed);
    if explains {
        explain(&mut page, plan);
    } else if plan.figures.weights_gib.is_some() {
        page.sentence("more", "`--ladder-explain` shows the figures behind this");
    }
    page.text()
}

/// One line for each card.
pub fn of_cards(names: &[&str], plans: &[Plan]) -> String {
    let mut page = Page::new();
    let width = names.iter().map(|name| name.chars().count()).max().unwrap_or(0);
    for (name, plan) in names.iter().zip(plans) {
        let changes = plan.first_launch.changes.iter().chain(likely_changes(plan));
        let costly = changes.rev().find(|change| !change.is_asked_for()).filter(|_| plan.server.is_some());
        let outcome = match (&plan.server, &plan.refusal) {
            (Some(server), _) => server.summary(),
            (_, Some(refusal)) => {
                refusal.missing_gib.map_or(refusal.reason.clone(), |gib| format!("{gib:.1} GiB short"))
            }
            _ => plan.reason().unwrap_or("likely too large".into()),
        };
        let step = costly.map(|change| format!(" ({})", change.step)).unwrap_or_default();
        page.unlabelled(&format!("{name:<width$}  {:<13}  {outcome}{step}", plan.fit.to_string()));
    }
    // The RAM goes by the card, and the rest is the same for all.
    let common = plans[0].assumed.iter().filter(|assumed| plans.iter().all(|plan| plan.assumed.contains(assumed)));
    let differs = common.clone().count() < plans[0].assumed.len();
    page.sentences(
        "assumed",
        common.map(String::as_str).chain(differs.then_some("the host's free memory is typical of each card")),
    );
    page.text()
}

fn likely_changes(plan: &Plan) -> &[Change] {
    plan.later.as_ref().and_then(|later| later.as_ref().ok()).map_or(&[], |later| &later.changes)
}

fn verdict(plan: &Plan) -> String {
    let meaning = match (plan.fit, &plan.refusal, &plan.later) {
        (_, Some(refusal), _) => {
            let missing = refusal.missing_gib.map(|gib| format!("; about {gib} GiB are missing on each GPU"));
            format!("{}{}", refusal.reason, missing.unwrap_or_default())
        }
        _ if !plan.problems.is_empty() => "vLLM would refuse this command".into(),
        (Answer::Fits, ..) => "by estimate it starts as you typed it".into(),
        (_, _, Some(Ok(_))) => "it is tried as typed first, and will likely need the changes below".into(),
        (_, _, Some(Err(_))) => "it is tried as typed first, and is unlikely to fit with any change".into(),
        (Answer::NeedsChanges, ..) if plan.figures.has_room == Some(false) => {
            "it is unlikely to fit even with these, and a launch will tell".into()
        }
        (Answer::NeedsChanges, ..) => "by estimate it starts with the changes below".into(),
        _ => plan.reason().unwrap_or_default(),
    };
    format!("{} ({meaning})", plan.fit)
}

/// The cards of one server are alike, so the one with the least free stands for all.
fn show_card(page: &mut Page, plan: &Plan) {
    let Some(gpu) = plan.gpus.iter().min_by(|a, b| a.free_gib.total_cmp(&b.free_gib)) else { return };
    let count = if plan.gpus.len() > 1 { format!("{} x ", plan.gpus.len()) } else { String::new() };
    let drawn = if plan.refusal.is_some() { "; before any step it takes" } else { "" };
    page.sentence("GPU", &format!("{count}{}, {:.1} of {:.1} GiB free{drawn}", gpu.name, gpu.free_gib, gpu.total_gib));
    page.sentences("GPU", plan.figures.layout(gpu.total_gib, gpu.used_gib()).iter().flat_map(bar::lines));
}

fn explain(page: &mut Page, plan: &Plan) {
    let (figures, certain) = (&plan.figures, plan.figure_names(true));
    let tokens =
        |count: Option<u64>| count.map(|count| format!(", for {} tokens", thousands(count))).unwrap_or_default();
    for (what, name, gib, detail) in [
        ("weights", "weights_gib", figures.weights_gib, String::new()),
        ("working memory", "working_gib", figures.working_gib, String::new()),
        ("cache", "cache_gib", figures.cache_gib, tokens(figures.kv_tokens)),
        ("one request", "kv_needed_gib", figures.kv_needed_gib, tokens(figures.context)),
    ] {
        let certainty = if certain.contains(&name) { "certain" } else { "estimated" };
        let size = gib.map_or("unknown".into(), |gib| format!("{gib:.2} GiB a GPU{detail} ({certainty})"));
        page.sentence("figures", &format!("{what}: {size}"));
    }
    plan.explanation.show(page, figures.weights_gib.is_some());
    page.lines("table", plan.table.lines());
}
