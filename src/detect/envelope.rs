//! Peels what log collectors, Ray, torch and vLLM's logger put in front of a line's text.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::own_lines::OWN_PREFIX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// Debug, info or warning: never the report of a failure.
    Routine,
    Error,
}

impl Level {
    fn named(name: &str) -> Self {
        if name.starts_with(['E', 'C', 'F']) { Self::Error } else { Self::Routine }
    }
}

#[derive(Debug, Default)]
pub struct Line<'a> {
    pub process: &'a str,
    pub level: Option<Level>,
    /// Text ahead of the header that no collector put there, such as a progress bar.
    pub lead: &'a str,
    pub body: &'a str,
}

static COLLECTOR: LazyLock<Regex> = LazyLock::new(|| {
    let stamp = r"[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9:]{8}(?:[.,][0-9]+)?(?:Z|[+-][0-9:]{4,5})?";
    let syslog = r"[A-Za-z]{3} [ 0-9][0-9] [0-9:]{8}(?:\.[0-9]+)? [!-~]+ [-.@\w]+(?:\[[0-9]+\])?:";
    let journal = format!(r"{syslog}|{stamp} [-.\w]+ (?:[-.@\w]+\[[0-9]+\]|kernel):");
    let (compose, kubectl) = (r"[A-Za-z][-.\w]* +\|", r"\[pod/[!-~]+\]");
    let prefix = format!(r"(?-u)^(?:(?:{journal}|{stamp}(?: std(?:out|err) [FP])?|{compose}|{kubectl})(?: |$))+");
    Regex::new(&prefix).expect("a fixed pattern")
});

static HEADER: LazyLock<Regex> = LazyLock::new(|| {
    let process =
        r"\([A-Za-z_][ -'*-~]{0,60}? ?pid=[0-9]+[ -'*-~]{0,40}\) ?|\(pid=[0-9]+[ -'*-~]{0,40}\) ?|\[rank[0-9]+\]: ?";
    let vllm = r"(?:DEBUG|INFO|WARNING|ERROR|CRITICAL) [0-9]{2}-[0-9]{2} [0-9:.]{8,15}(?: \[?[!-~]+:[0-9]+\])? ?";
    let (uvicorn, torch) = (r"(?:INFO|WARNING|ERROR): +", r"[WE][0-9]{4} [0-9:.]{8,} [0-9]+ [!-~]+\] ");
    Regex::new(&format!("{process}|{vllm}|{uvicorn}|{torch}")).expect("a fixed pattern")
});

/// Remembers the last unknown prefix, so that lines without a header lose it too.
#[derive(Default)]
pub struct Peeler {
    prefix: String,
}

impl Peeler {
    pub fn peel<'a>(&mut self, text: &'a str) -> Line<'a> {
        let uncollected = &text[COLLECTOR.find(text).map_or(0, |prefix| prefix.end())..];
        let mut line = Line { body: self.without_known_prefix(uncollected), ..Line::default() };
        if line.body.starts_with(OWN_PREFIX) {
            return line;
        }
        while let Some(header) = HEADER.find(&line.body[..floor_boundary(line.body, 600)]) {
            let (before, found) = (&line.body[..header.start()], header.as_str());
            let is_first = line.level.is_none() && line.process.is_empty();
            let names_process = found.starts_with(['(', '[']);
            // Inside a message a header is only a quotation, but a bar leaves its line open for the next record.
            let follows_bar = line.level.is_none() && is_progress_bar(before);
            let follows_prefix = line.level.is_none() && !names_process && before.len() < 80 && !before.contains('"');
            let is_quoted =
                before.contains("Error") && before.contains(": ") || found.contains(":  ") && before.len() > 80;
            if !(before.trim().is_empty() || follows_bar || (is_first || follows_prefix) && !is_quoted) {
                break;
            }
            if follows_bar {
                line.lead = before;
            } else if is_first && !before.is_empty() {
                before.clone_into(&mut self.prefix);
            }
            if !names_process {
                // torch logs errors that it goes on to handle, such as an autotuning choice that did not fit.
                let is_torch = found.as_bytes()[1].is_ascii_digit();
                line.level = Some(if is_torch { Level::Routine } else { Level::named(found) });
            } else if found.starts_with('(') || line.process.is_empty() {
                line.process = found.trim_end();
            }
            line.body = &line.body[header.end()..];
        }
        line
    }

    /// Digits may differ, as they do in a timestamp.
    fn without_known_prefix<'a>(&self, text: &'a str) -> &'a str {
        let alike = |(a, b): (u8, u8)| a == b || (a.is_ascii_digit() && b.is_ascii_digit());
        match text.split_at_checked(self.prefix.len()) {
            Some((head, rest)) if head.bytes().zip(self.prefix.bytes()).all(alike) => rest,
            _ => text,
        }
    }
}

pub fn is_progress_bar(text: &str) -> bool {
    text.contains("%|") || text.contains("% Completed")
}

fn floor_boundary(text: &str, at: usize) -> usize {
    (0..=at.min(text.len())).rev().find(|at| text.is_char_boundary(*at)).unwrap_or(0)
}

/// A record of vLLM's JSON formatter, or a line wrapped in JSON by Docker or journalctl.
pub struct JsonRecord {
    pub process: String,
    /// `None` for a collector's wrapping, whose text has headers of its own.
    pub level: Option<Level>,
    pub text: String,
}

pub fn json_record(text: &str) -> Option<JsonRecord> {
    let record: Value = serde_json::from_str(&text[text.find("{\"").filter(|at| *at < 200)?..]).ok()?;
    let field = |names: &[&str]| names.iter().find_map(|name| record.get(name)?.as_str());
    let level = field(&["levelname", "level", "severity"]).map(|name| Level::named(&name.to_uppercase()));
    let parts = [Some(field(&["message", "msg", "log", "MESSAGE"])?), field(&["exc_info", "exception"])];
    let process = record.get("process").map(Value::to_string).unwrap_or_default();
    Some(JsonRecord { process, level, text: parts.into_iter().flatten().collect::<Vec<_>>().join("\n") })
}
