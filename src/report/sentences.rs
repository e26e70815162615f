//! Events in words.

use std::time::Duration;

use super::{Event, Load, Seconds, Tried, bar};
use crate::detect::Cause;
use crate::ladder::Change;
use crate::records::Served;
use crate::shell;
use crate::text::{self, thousands};

pub const MOST_EVIDENCE_CHARS: usize = 330;

pub fn of(event: &Event) -> Vec<String> {
    match event {
        Event::Waiting { holder, card } => {
            vec![format!("waiting for our turn on card {card}, where {holder} is starting")]
        }
        Event::WaitingForCard { holder, seconds } => {
            vec![format!("waiting up to {} for the card before giving anything up: {holder}", time(*seconds))]
        }
        Event::Recoverable { message, .. } => message.iter().cloned().collect(),
        Event::Unresponsive { message: Some(silence), .. } => {
            vec![format!("warning: the server does not answer: {silence}; it is reported as not ready")]
        }
        Event::Unresponsive { .. } => vec!["the server answers again".into()],
        Event::Replay { source, changes } if changes.is_empty() => {
            vec![format!("replaying {source}: your command worked unchanged")]
        }
        Event::Replay { source, changes } => {
            [format!("replaying {source}:")].into_iter().chain(prices(changes)).collect()
        }
        Event::Change(change) => vec![describe_change(change), format!("  because {}", change.why)],
        Event::Launch { launch, program, args, env, .. } => {
            let words: Vec<_> = args.iter().map(|word| shell::quote(word)).collect();
            let variables = env.iter().map(|(name, value)| format!("  with {name}={}", shell::quote(value)));
            [format!("launch {launch}: {program} {}", words.join(" "))].into_iter().chain(variables).collect()
        }
        Event::Phase { launch, phase } => vec![format!("launch {launch}: {}", phase.describe())],
        Event::Heartbeat { launch, phase, seconds } => {
            vec![format!("launch {launch}: still {} after {}", phase.describe(), time(*seconds))]
        }
        Event::Failed { launch, cause, phase, evidence, .. } => {
            let headline = format!("launch {launch} failed while {}: {cause} ({})", phase.describe(), cause.meaning());
            [headline]
                .into_iter()
                .chain(evidence.iter().map(|text| format!("  evidence: {}", text::shorten(text, MOST_EVIDENCE_CHARS))))
                .collect()
        }
        Event::Ready { launches, seconds, seconds_by_part, url, served, cost, changes, memory, load, logs, .. } => {
            let at = url.as_ref().map(|url| format!(" at {url}")).unwrap_or_default();
            let outcome = if changes.is_empty() { ", with your flags unchanged" } else { ", with these changes:" };
            let mut lines =
                vec![format!("serving{at} after {} in {}{outcome}", text::launches(*launches), time(*seconds))];
            // Each was told at length when it was taken or replayed.
            lines.extend(changes.iter().map(|change| format!("  {}: {}", change.step, change.setting())));
            lines.extend(capacity(served));
            lines.extend((!changes.is_empty()).then(|| format!("  cost: {}", cost.describe(changes))));
            lines.extend(memory.iter().flat_map(bar::lines).map(|line| format!("  {line}")));
            lines.extend(load.iter().flat_map(under_load));
            lines.extend(time_spent(seconds_by_part));
            lines.extend(logs.iter().map(|path| format!("  log of a failed launch: {path}")));
            lines
        }
        Event::Stopping { reason } => vec![format!("stopping: {reason}")],
        Event::Stopped { .. } => vec!["stopped".into()],
        Event::GaveUp { exit_code, reason, missing_gib, hints, tried, .. } => {
            let mut lines = vec![format!("giving up with exit code {exit_code}: {reason}")];
            lines.extend(tried.iter().flat_map(attempt));
            lines.extend(
                missing_gib.map(|gib| format!("  missing: about {gib} GiB a GPU, with every step at its limit")),
            );
            lines.extend(hints.iter().map(|hint| format!("hint: {hint}")));
            lines
        }
        Event::Note { message } => vec![message.clone()],
        Event::Warning { message } => vec![format!("warning: {message}")],
    }
}

pub fn describe_change(change: &Change) -> String {
    let was = change.was.as_ref().map(|value| format!(" (was {value})")).unwrap_or_default();
    let why = if change.cause == Cause::None { String::new() } else { format!(" for {}", change.cause) };
    let price = change.price.as_ref().map(|price| format!(": {price}")).unwrap_or_default();
    format!("{}{why}: {}{was}; gives up {}{price}", change.step, change.setting(), change.gives_up)
}

fn prices(changes: &[Change]) -> impl Iterator<Item = String> {
    changes.iter().map(|change| format!("  {}", describe_change(change)))
}

pub fn capacity(served: &Served) -> Option<String> {
    let parts = [
        served.context.map(|tokens| format!("context {} tokens", thousands(tokens))),
        served.kv_tokens.map(|tokens| format!("KV cache {} tokens", thousands(tokens))),
        served.concurrency.map(|times| format!("concurrency {times:.2} at full length")),
    ];
    let parts: Vec<_> = parts.into_iter().flatten().collect();
    (!parts.is_empty()).then(|| format!("  {}", parts.join(", ")))
}

/// Parts of under a second are left out.
fn time_spent(seconds: &Seconds) -> Option<String> {
    let parts = [
        (seconds.waiting, "waiting"),
        (seconds.earlier_launches, "earlier launches"),
        (seconds.start_up, "start-up"),
        (seconds.weights, "weights"),
        (seconds.profiling, "compiling and profiling"),
        (seconds.cache_and_graphs, "cache and graphs"),
        (seconds.api_server, "API server"),
        (seconds.proofs, "proofs"),
    ];
    let parts = parts.into_iter().filter(|(seconds, _)| *seconds >= 1.0);
    let parts: Vec<_> = parts.map(|(seconds, name)| format!("{name} {}", time(seconds.round()))).collect();
    (!parts.is_empty()).then(|| format!("  time: {}", parts.join(", ")))
}

fn under_load(load: &Load) -> [String; 2] {
    let Load { context, first_token_seconds, at_once, prompt_tokens_per_second, tokens_per_second } = load;
    let generated = tokens_per_second.map(|rate| format!(" and {rate} generated")).unwrap_or_default();
    [
        format!("  time to the first token: {first_token_seconds:.2} s at the full context of {}", thousands(*context)),
        format!("  {at_once} at once: {prompt_tokens_per_second:.0} prompt tokens a second{generated}"),
    ]
}

fn attempt(tried: &Tried) -> Vec<String> {
    let settings: Vec<_> = tried.changes.iter().map(Change::setting).collect();
    let flags = if settings.is_empty() { "your flags".into() } else { settings.join(" ") };
    let line = format!("  launch {} tried {flags}: {}", tried.launch, tried.cause);
    [line].into_iter().chain(tried.log.iter().map(|path| format!("    log: {path}"))).collect()
}

fn time(seconds: f64) -> String {
    text::duration(Duration::from_secs_f64(seconds))
}

/// Text from outside must not start a line of its own or move the cursor.
pub fn printable(text: &str) -> String {
    let is_plain = |c: char| !c.is_control() && !['\u{2028}', '\u{2029}'].contains(&c);
    text.chars().map(|c| if is_plain(c) { c.to_string() } else { c.escape_default().to_string() }).collect()
}
