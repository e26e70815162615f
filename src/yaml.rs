//! What is common to every YAML file that we read: its limits, and the slips that break it.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;

use libyaml_rs as libyaml;

pub const MOST_BYTES: u64 = 256 * 1024;
const MOST_DEPTH: usize = 64;
const MOST_EXPANDED_BYTES: usize = 2 << 20;
/// What a value takes besides its text, so that many small ones count too.
const BYTES_PER_VALUE: usize = 8;

/// Refuses a text that would take too long to read: the parser needs quadratic time in the depth of brackets, and
/// aliases can multiply a file. Mistakes of syntax are left to the reading that follows.
pub fn check_limits(text: &str) -> Result<(), String> {
    let mut anchors: HashMap<CString, usize> = HashMap::new();
    // For each open list or map: its anchor, and the size when it began.
    let mut open: Vec<(Option<CString>, usize)> = Vec::new();
    let mut size = 0;
    each_event(text, |event, line| {
        match event {
            Event::Open(anchor) => open.push((anchor, size)),
            Event::Close => {
                size += BYTES_PER_VALUE;
                anchors.extend(open.pop().and_then(|(anchor, start)| Some((anchor?, size - start))));
            }
            Event::Scalar(anchor, length) => {
                size += BYTES_PER_VALUE + length;
                anchors.extend(anchor.map(|anchor| (anchor, BYTES_PER_VALUE + length)));
            }
            // An alias inside its own anchor has no end.
            Event::Alias(name) if open.iter().any(|(anchor, _)| *anchor == name) => size += MOST_EXPANDED_BYTES,
            Event::Alias(name) => size += name.and_then(|name| anchors.get(&name)).unwrap_or(&0),
        }
        if open.len() > MOST_DEPTH {
            return Err(format!("line {line} is nested more than {MOST_DEPTH} levels deep"));
        }
        if size > MOST_EXPANDED_BYTES {
            return Err(format!("by line {line} its aliases expand to more than 2 MiB"));
        }
        Ok(())
    })
}

enum Event {
    Open(Option<CString>),
    Close,
    Scalar(Option<CString>, usize),
    Alias(Option<CString>),
}

/// `serde_yaml` parses a whole document before it shows any of it, so this goes to the parser below it.
fn each_event(text: &str, mut visit: impl FnMut(Event, u64) -> Result<(), String>) -> Result<(), String> {
    let (mut parser, mut event) = (MaybeUninit::uninit(), MaybeUninit::<libyaml::yaml_event_t>::uninit());
    let (parser, event) = (parser.as_mut_ptr(), event.as_mut_ptr());
    let mut outcome = Ok(());
    // SAFETY: the parser is initialised before use, does not move, and is deleted before `text` goes. An event is read
    // only after it was parsed, through the member of its union that its type names, and is deleted once.
    unsafe {
        if libyaml::yaml_parser_initialize(parser).fail {
            return Ok(());
        }
        libyaml::yaml_parser_set_input_string(parser, text.as_ptr(), text.len() as u64);
        let name = |anchor: *mut u8| (!anchor.is_null()).then(|| CStr::from_ptr(anchor.cast()).to_owned());
        while outcome.is_ok() && !libyaml::yaml_parser_parse(parser, event).fail {
            let libyaml::yaml_event_t { type_, data, start_mark, .. } = *event;
            let read = match type_ {
                libyaml::YAML_SEQUENCE_START_EVENT => Some(Event::Open(name(data.sequence_start.anchor))),
                libyaml::YAML_MAPPING_START_EVENT => Some(Event::Open(name(data.mapping_start.anchor))),
                libyaml::YAML_SEQUENCE_END_EVENT | libyaml::YAML_MAPPING_END_EVENT => Some(Event::Close),
                libyaml::YAML_SCALAR_EVENT => {
                    Some(Event::Scalar(name(data.scalar.anchor), data.scalar.length as usize))
                }
                libyaml::YAML_ALIAS_EVENT => Some(Event::Alias(name(data.alias.anchor))),
                _ => None,
            };
            libyaml::yaml_event_delete(event);
            if type_ == libyaml::YAML_STREAM_END_EVENT {
                break;
            }
            outcome = read.map_or(Ok(()), |read| visit(read, start_mark.line + 1));
        }
        libyaml::yaml_parser_delete(parser);
    }
    outcome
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

    #[test]
    fn depth_is_the_parsers_own_whatever_is_quoted() {
        assert!(check_limits(&format!("a: {}", "[\"]\", ".repeat(40_000))).unwrap_err().contains("nested"));
        assert_eq!(check_limits(&format!("a: '{}'", "[".repeat(1000))), Ok(()));
    }

    #[test]
    fn aliases_count_at_their_expanded_size() {
        let repeated = |times| format!("a: &a {}\nb: &b [{}]\nc: [*b, *b]", "x".repeat(1000), "*a,".repeat(times));
        assert_eq!(check_limits(&repeated(600)), Ok(()));
        assert!(check_limits(&repeated(700)).unwrap_err().contains("by line 3"));
        assert!(check_limits("a: &a [1, *a]").is_err());
    }
}
