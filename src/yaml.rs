//! What is common to every YAML file that we read: its limits, and the slips that break it.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;
use serde::de::DeserializeSeed;
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::options::{DuplicateKeyPolicy, NonFiniteFloatPolicy};
use serde_saphyr::{Error, MessageFormatter, UserMessageFormatter};

use crate::text::shorten;

pub const MOST_BYTES: u64 = 256 * 1024;
const MOST_DEPTH: usize = 64;
/// Each costs another reading.
const MOST_RESPELLINGS: usize = 64;
/// With every alias written out.
const MOST_EXPANDED_BYTES: usize = 2 << 20;
const MOST_VALUES: usize = MOST_EXPANDED_BYTES / 8;

/// Why a text was refused, and where.
#[derive(Debug)]
pub struct Mistake {
    pub line: usize,
    pub column: usize,
    pub message: String,
}

/// Reads one document within our limits. A repeated key is left to `seed`.
pub fn read<T>(text: &str, seed: impl for<'de> DeserializeSeed<'de, Value = T> + Copy) -> Result<T, Mistake> {
    let mut text = Cow::from(text);
    for _ in 0..MOST_RESPELLINGS {
        match read_strictly(&text, seed) {
            Err(mistake) => text = respelt(&text, &mistake).ok_or(mistake)?.into(),
            read => return read,
        }
    }
    read_strictly(&text, seed)
}

/// The text with the mistake spelt otherwise, where it is one that PyYAML and our earlier releases accept: a value
/// with the tag of its type, or a lone `-` between brackets.
fn respelt(text: &str, mistake: &Mistake) -> Option<String> {
    static LENIENT: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?<tag>!!(?:int|float|bool)\s+).|(?<dash>-)[,\]}]").expect("a fixed pattern"));
    let line: usize = text.split_inclusive('\n').take(mistake.line.saturating_sub(1)).map(str::len).sum();
    let at = line + text[line..].char_indices().nth(mistake.column.saturating_sub(1))?.0;
    let found = LENIENT.captures_iter(text).find(|found| found.get(0).is_some_and(|all| all.range().contains(&at)))?;
    let (old, new) = found.name("tag").map(|tag| (tag, "")).or(found.name("dash").map(|dash| (dash, "'-'")))?;
    Some([&text[..old.start()], new, &text[old.end()..]].concat())
}

fn read_strictly<'de, S: DeserializeSeed<'de>>(text: &'de str, seed: S) -> Result<S::Value, Mistake> {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: MOST_DEPTH,
            flow_nesting_limit: MOST_DEPTH,
            max_nodes: MOST_VALUES,
            max_total_scalar_bytes: MOST_EXPANDED_BYTES,
            enforce_alias_anchor_ratio: false,
        },
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        strict_booleans: true,
        null_as_string: true,
        leading_zero_numbers_as_strings: true,
        with_snippet: false,
    };
    let mut track = serde_path_to_error::Track::new();
    let read = serde_saphyr::with_deserializer_from_str_with_options(text, options, |document| {
        seed.deserialize(serde_path_to_error::Deserializer::new(document, &mut track))
    });
    read.map_err(|error| {
        let (line, column) = error.location().map_or((1, 1), |place| (place.line() as usize, place.column() as usize));
        let path = track.path().to_string();
        let path = path.trim_end_matches(['.', '?']);
        let path = if path.is_empty() { String::new() } else { format!("{}: ", shorten(path, 80)) };
        Mistake { line, column, message: format!("{path}{}{}", shorten(&describe(&error), 400), slip_in(text)) }
    })
}

/// The parser's own words, where they are not those of its internals.
fn describe(error: &Error) -> String {
    let too_deep = format!("it is nested more than {MOST_DEPTH} levels deep");
    let message = UserMessageFormatter.format_message(error.original_error());
    match (error.budget_breach(), &*message) {
        (Some(BudgetBreach::Depth { .. }), _) | (_, "recursion limit exceeded") => too_deep,
        (Some(_), _) => "its aliases expand to more than 2 MiB".into(),
        (_, "expected string scalar") => "expected one value, without brackets or items below it".into(),
        (_, "expected sequence start") => "expected a list, such as `[one, another]`".into(),
        (_, "expected mapping start") => "expected a map, with lines such as `key: value`".into(),
        _ => message.into_owned(),
    }
}

/// A clause to follow the error of a file that was refused, since the parser's own words never name these.
pub fn slip_in(text: &str) -> String {
    let slip = |(index, line): (usize, &str)| {
        let (code, indent) = (line.split('#').next()?, &line[..line.len() - line.trim_start().len()]);
        let problem = match code {
            _ if code.starts_with("```") => "is a Markdown fence: delete it",
            _ if code.contains('\u{a0}') => "has a no-break space, as text from a web page does: type a plain one",
            _ if indent.contains('\t') && !code.trim().is_empty() => "is indented with a tab: use spaces",
            _ => return None,
        };
        Some(format!("; line {} {problem}", index + 1))
    };
    text.lines().enumerate().find_map(slip).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(text: &str) -> Result<serde_json::Value, Mistake> {
        read(text, std::marker::PhantomData::<serde_json::Value>)
    }

    #[test]
    fn depth_is_the_parsers_own_whatever_is_quoted() {
        let mistake = value(&format!("a: {}", "[\"]\", ".repeat(40_000))).unwrap_err();
        assert!(mistake.message.contains("nested"), "{mistake:?}");
        assert!(value(&format!("a: '{}'", "[".repeat(1000))).is_ok());
    }

    #[test]
    fn aliases_count_at_their_expanded_size() {
        let repeated = |times| format!("a: &a {}\nb: &b [{}]\nc: [*b, *b]", "x".repeat(1000), "*a,".repeat(times));
        assert!(value(&repeated(600)).is_ok());
        let mistake = value(&repeated(800)).unwrap_err();
        assert!(mistake.line == 3 && mistake.message.contains("2 MiB"), "{mistake:?}");
        assert!(value("a: &a [1, *a]").is_err());
    }
}
