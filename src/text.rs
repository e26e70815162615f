//! Small helpers for text that people write and read.

use std::time::Duration;

pub const GIB: f64 = (1_u64 << 30) as f64;

/// The candidate that `typed` most likely meant, if any is close.
pub fn nearest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    // Comparing takes quadratic time, and no name of ours is near this long.
    let typed = shorten(typed, 80).to_lowercase();
    let one_slip = |name: &str| if strsim::damerau_levenshtein(&typed, name) <= 1 { 1.0 } else { 0.0 };
    let scored = candidates.into_iter().map(|name| (strsim::jaro_winkler(&typed, name) + one_slip(name), name));
    scored.filter(|(score, _)| *score > 0.75).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}

pub fn unknown_name(kind: &str, typed: &str, valid: &[&str]) -> String {
    let typed = shorten(typed, 60);
    match nearest(&typed, valid.iter().copied()) {
        Some(name) => format!("unknown {kind} `{typed}`; did you mean `{name}`?"),
        None => format!("unknown {kind} `{typed}`; expected one of {}", valid.join(", ")),
    }
}

/// `*` in `glob` stands for any text.
pub fn matches_glob(glob: &str, name: &str) -> bool {
    let Some((start, rest)) = glob.split_once('*') else { return glob == name };
    let Some(name) = name.strip_prefix(start) else { return false };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inside = |name| middle.split('*').try_fold(name, |name: &str, part| Some(name.split_once(part)?.1));
    name.strip_suffix(end).and_then(inside).is_some()
}

pub fn shorten(text: &str, most_chars: usize) -> String {
    match text.char_indices().nth(most_chars) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

pub fn thousands(number: u64) -> String {
    let digits = number.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

pub fn launches(count: u32) -> String {
    if count == 1 { "1 launch".into() } else { format!("{count} launches") }
}

pub fn duration(time: Duration) -> String {
    let millis = if time.as_secs() < 2 { time.subsec_millis() } else { 0 };
    humantime::format_duration(Duration::new(time.as_secs(), millis * 1_000_000)).to_string()
}

pub fn round(value: f64, places: i32) -> f64 {
    (value * 10_f64.powi(places)).round() / 10_f64.powi(places)
}
