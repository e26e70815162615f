//! Parses a ladder file, so that every mistake has a line and a suggestion.

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use schemars::generate::SchemaSettings;
use serde_json::Value;

use super::{Given, keys};
use crate::{text, yaml};

/// `name` labels the errors.
pub fn parse(name: &str, bytes: &[u8]) -> Result<Given, String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if text.contains('\0') || is_malformed {
        return Err(format!("{name}: this is not UTF-8 text, nor UTF-16 with a byte-order mark; save it as UTF-8"));
    }
    yaml::check_limits(&text).map_err(|problem| format!("{name}: {problem}"))?;
    keys::read(serde_yaml::Deserializer::from_str(&text), None).map_err(|error| explain(name, &text, &error))
}

/// The file's JSON Schema, made from the same types that parse it.
pub fn schema() -> Value {
    let settings = SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true);
    let mut schema = settings.into_generator().into_root_schema_for::<Given>().to_value();
    // A file may be empty.
    schema["type"] = ["object", "null"].into();
    schema
}

fn explain(name: &str, source: &str, error: &serde_yaml::Error) -> String {
    let message = error.to_string();
    let (line, column) = error.location().map_or((1, 1), |place| (place.line(), place.column()));
    let message = message.replace(&format!(" at line {line} column {column}"), "");
    let headline = format!("{name}:{line}:{column}: {}{}", text::shorten(&message, 400), yaml::slip_in(source));
    let shown = source.lines().nth(line.saturating_sub(1)).filter(|shown| shown.len() < 200);
    let Some((shown, (start, _))) = shown.and_then(|shown| Some((shown, shown.char_indices().nth(column - 1)?))) else {
        return headline;
    };
    let end = shown[start..].find([' ', ':', ',', '}', ']']).map_or(shown.len(), |length| start + length);
    let snippet = Snippet::source(shown).line_start(line).annotation(AnnotationKind::Primary.span(start..end));
    format!("{headline}\n{}", Renderer::plain().render(&[Group::with_level(Level::ERROR).element(snippet)]))
}
