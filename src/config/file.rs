//! Parses a ladder file against its [`Shape`], so that every mistake has a line and a suggestion.

use std::fmt;
use std::sync::LazyLock;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value, json};

use super::Values;
use super::options::OPTIONS;
use super::shape::{Field, Kind, Shape, normalise};
use crate::ladder::steps;
use crate::{text, yaml};

const MOST_ITEMS: usize = 256;

const PATTERN: &[Field] = &[
    Field::scalar("regex", Kind::Regex, "Searched for in each line of vLLM's output").required(),
    Field::scalar("cause", Kind::Cause, "What such a line means; `none` makes it harmless").required(),
];

pub static FIELDS: LazyLock<Vec<Field>> = LazyLock::new(|| {
    let own = [
        Field::scalar("version", Kind::Version, "The version of this format"),
        Field::new(
            "steps",
            Shape::List(&Shape::Step),
            "The steps, cheapest sacrifice first; replaces the default list",
        ),
        Field::new("patterns", Shape::List(&Shape::Map(PATTERN)), "Messages to try before the built-in ones"),
    ];
    own.into_iter().chain(OPTIONS.iter().filter(|option| option.in_file).map(|option| option.field)).collect()
});

/// `name` labels the errors. Steps come back as `{"step": name, "limits": {...}}`.
pub fn parse(name: &str, bytes: &[u8]) -> Result<Values, String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if text.contains('\0') || is_malformed {
        return Err(format!("{name}: this is not UTF-8 text, nor UTF-16 with a byte-order mark; save it as UTF-8"));
    }
    yaml::check_limits(&text).map_err(|problem| format!("{name}: {problem}"))?;
    match Reading(Shape::Map(&FIELDS)).deserialize(serde_yaml::Deserializer::from_str(&text)) {
        Ok(Value::Object(values)) => Ok(Values(values)),
        Ok(_) => Ok(Values::default()),
        Err(error) => Err(explain(name, &text, &error)),
    }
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

#[derive(Clone, Copy)]
struct Reading(Shape);

impl<'de> DeserializeSeed<'de> for Reading {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        match self.0 {
            // As text, so that `0.90` and `no` stay as they were written.
            Shape::Scalar(_) => deserializer.deserialize_str(self),
            Shape::List(_) => deserializer.deserialize_seq(self),
            Shape::Map(_) | Shape::Variables => deserializer.deserialize_map(self),
            Shape::Step => deserializer.deserialize_any(self),
        }
    }
}

impl<'de> Visitor<'de> for Reading {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&match self.0 {
            Shape::Scalar(kind) => kind.expected(),
            Shape::List(_) => "a list, such as `[a, b]`".into(),
            Shape::Map(fields) => {
                format!("a map with keys such as `{}`", fields.first().map_or("causes", |field| field.name))
            }
            Shape::Variables => "a map of variables, such as `{ NAME: value }`".into(),
            Shape::Step => "a step, such as `eager` or `fewer_seqs: { min: 16 }`".into(),
        })
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Value, E> {
        match self.0 {
            Shape::Scalar(kind) => kind.parse(text),
            _ => step_name(text).and_then(|name| step(&name, Map::new())),
        }
        .map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let Shape::List(shape) = self.0 else { return Err(Error::invalid_type(serde::de::Unexpected::Seq, &self)) };
        let mut values = Vec::new();
        while let Some(value) = items.next_element_seed(Item(*shape, &values))? {
            values.push(value);
            if values.len() > MOST_ITEMS {
                return Err(Error::custom(format!("a list may have at most {MOST_ITEMS} items")));
            }
        }
        Ok(values.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<Value, A::Error> {
        match self.0 {
            Shape::Map(fields) => read_fields(entries, fields).map(Value::Object),
            Shape::Variables => read_variables(entries).map(Value::Object),
            _ => read_step(entries),
        }
    }
}

/// An item of a list, which for a step must not repeat an earlier one.
struct Item<'a>(Shape, &'a [Value]);

impl Item<'_> {
    fn unless_repeated<E: Error>(&self, step: Value) -> Result<Value, E> {
        let label = |step: &Value| step["limits"]["name"].as_str().or(step["step"].as_str()).map(str::to_owned);
        match label(&step) {
            Some(name) if self.1.iter().any(|earlier| label(earlier).as_ref() == Some(&name)) => {
                Err(E::custom(format!("the step `{name}` is repeated; list it once")))
            }
            _ => Ok(step),
        }
    }
}

impl<'de> DeserializeSeed<'de> for Item<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        match self.0 {
            Shape::Step => deserializer.deserialize_any(self),
            shape => Reading(shape).deserialize(deserializer),
        }
    }
}

impl<'de> Visitor<'de> for Item<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        Reading(self.0).expecting(f)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Value, E> {
        self.unless_repeated(Reading(self.0).visit_str(text)?)
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<Value, A::Error> {
        self.unless_repeated(read_step(entries)?)
    }
}

/// Checks a key while the parser stands on it, so that an error gets the key's own line.
struct Key<F>(F);

impl<'de, T, F: FnOnce(&str) -> Result<T, String>> DeserializeSeed<'de> for Key<F> {
    type Value = T;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<T, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl<T, F: FnOnce(&str) -> Result<T, String>> Visitor<'_> for Key<F> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a name")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        self.0(text).map_err(E::custom)
    }
}

fn unless_present(values: &Map<String, Value>, key: &str) -> Result<(), String> {
    if values.contains_key(key) { Err(format!("the key `{key}` is repeated; give it once")) } else { Ok(()) }
}

fn read_fields<'de, A: MapAccess<'de>>(mut entries: A, fields: &[Field]) -> Result<Map<String, Value>, A::Error> {
    let mut values = Map::new();
    let find = |values: &Map<_, _>, key: &str| {
        let names: Vec<_> = fields.iter().map(|field| field.name).collect();
        let field = fields.iter().find(|field| field.name == normalise(key));
        let field = field.ok_or_else(|| text::unknown_name("key", key, &names))?;
        unless_present(values, field.name).map(|()| field)
    };
    while let Some(field) = entries.next_key_seed(Key(|key: &str| find(&values, key)))? {
        values.insert(field.name.into(), entries.next_value_seed(Reading(field.shape))?);
    }
    require(fields, &values).map_err(Error::custom)?;
    Ok(values)
}

fn require(fields: &[Field], values: &Map<String, Value>) -> Result<(), String> {
    match fields.iter().find(|field| field.is_required && !values.contains_key(field.name)) {
        Some(field) => Err(format!("the key `{}` is missing: {}", field.name, field.doc.to_lowercase())),
        None => Ok(()),
    }
}

fn read_variables<'de, A: MapAccess<'de>>(mut entries: A) -> Result<Map<String, Value>, A::Error> {
    let mut values = Map::new();
    let check = |values: &Map<_, _>, name: &str| {
        let is_name = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            && name.starts_with(|c: char| !c.is_ascii_digit());
        if !is_name || values.len() >= MOST_ITEMS {
            return Err(format!("`{name}` cannot be set: use at most {MOST_ITEMS} names of letters, digits and `_`"));
        }
        unless_present(values, name).map(|()| name.to_owned())
    };
    while let Some(name) = entries.next_key_seed(Key(|name: &str| check(&values, name)))? {
        values.insert(name, entries.next_value_seed(Reading(Shape::Scalar(Kind::Word)))?);
    }
    Ok(values)
}

fn read_step<'de, A: MapAccess<'de>>(mut entries: A) -> Result<Value, A::Error> {
    let name = entries.next_key_seed(Key(step_name))?.ok_or_else(|| Error::custom("this step has no name"))?;
    let limits = entries.next_value_seed(Reading(Shape::Map(steps::fields(&name))))?;
    let misplaced =
        |key: &str| Err::<(), _>(format!("`{key}` must be indented under `{name}:`, or start a new step with `- `"));
    entries.next_key_seed(Key(misplaced))?;
    step(&name, limits.as_object().cloned().unwrap_or_default()).map_err(Error::custom)
}

fn step_name(typed: &str) -> Result<String, String> {
    let names: Vec<_> = steps::ALL.iter().map(|step| step.name).collect();
    Some(normalise(typed))
        .filter(|name| names.contains(&name.as_str()))
        .ok_or_else(|| text::unknown_name("step", typed, &names))
}

fn step(name: &str, limits: Map<String, Value>) -> Result<Value, String> {
    require(steps::fields(name), &limits)?;
    let limits = Values(limits);
    steps::named(name).map_or(Ok(()), |step| (step.check)(&limits))?;
    Ok(json!({ "step": name, "limits": limits.0 }))
}
