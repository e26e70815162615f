//! Parses a ladder file, so that every mistake has a line and a suggestion.

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use schemars::generate::SchemaSettings;
use serde::de::{DeserializeSeed, Deserializer};
use serde_json::Value;

use super::{Given, keys};
use crate::vllm::secrets::is_secret_name;
use crate::yaml;

/// `name` labels the errors.
pub fn parse(name: &str, bytes: &[u8]) -> Result<Given, String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if text.contains('\0') || is_malformed {
        return Err(format!("{name}: this is not UTF-8 text, nor UTF-16 with a byte-order mark; save it as UTF-8"));
    }
    yaml::read(&text, File).map_err(|mistake| explain(name, &text, mistake))
}

#[derive(Clone, Copy)]
struct File;

impl<'de> DeserializeSeed<'de> for File {
    type Value = Given;

    fn deserialize<D: Deserializer<'de>>(self, document: D) -> Result<Given, D::Error> {
        keys::read(document, None)
    }
}

/// The file's JSON Schema, made from the same types that parse it.
pub fn schema() -> Value {
    let settings = SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true);
    let mut schema = settings.into_generator().into_root_schema_for::<Given>().to_value();
    // A file may be empty.
    schema["type"] = ["object", "null"].into();
    schema
}

fn explain(name: &str, source: &str, yaml::Mistake { line, column, message }: yaml::Mistake) -> String {
    let headline = format!("{name}:{line}:{column}: {message}");
    let shown = source.lines().nth(line.saturating_sub(1)).filter(|shown| shown.len() < 200 && !may_hold_secret(shown));
    let Some((shown, (start, _))) =
        shown.and_then(|shown| Some((shown, shown.char_indices().nth(column.saturating_sub(1))?)))
    else {
        return headline;
    };
    let end = shown[start..].find([' ', ':', ',', '}', ']']).map_or(shown.len(), |length| start + length);
    let snippet = Snippet::source(shown).line_start(line).annotation(AnnotationKind::Primary.span(start..end));
    format!("{headline}\n{}", Renderer::plain().render(&[Group::with_level(Level::ERROR).element(snippet)]))
}

fn may_hold_secret(line: &str) -> bool {
    line.split(|c: char| !c.is_alphanumeric() && !"_-".contains(c)).any(is_secret_name)
}
