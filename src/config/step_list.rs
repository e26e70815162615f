//! The `steps` of a ladder file. Each is a name, or a map from its name to its limits.

use std::borrow::Cow;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::MapDeserializer;
use serde::de::{DeserializeOwned, DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::keys::{self, CAUSES, Causes};
use super::values::TreatableCause;
use crate::ladder::failures::{KnownCure, NoLimits};
use crate::ladder::steps::{self, ForStep};
use crate::ladder::{Rung, Step};
use crate::scalar::{Key, normalise};
use crate::text;

const MOST_STEPS: usize = 256;

#[derive(Clone, Debug, Default)]
pub struct StepList(pub Vec<Rung>);

impl<'de> Deserialize<'de> for StepList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for StepList {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list, such as `[cap_context, eager]`")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(rung) = items.next_element_seed(Item { earlier: &self.0 })? {
            self.0.push(rung);
        }
        Ok(self)
    }
}

struct Item<'a> {
    earlier: &'a [Rung],
}

impl Item<'_> {
    fn checked<E: Error>(&self, rung: Rung) -> Result<Rung, E> {
        let name = rung.name();
        rung.step.check().map_err(E::custom)?;
        if rung.about.causes.is_empty() && rung.causes.is_none() {
            return Err(E::custom("missing field `causes`: the failures that this step treats"));
        }
        if self.earlier.iter().any(|earlier| earlier.name() == name) {
            return Err(E::custom(format!("the step `{name}` is repeated; list it once")));
        }
        if self.earlier.len() >= MOST_STEPS {
            return Err(E::custom(format!("a ladder has at most {MOST_STEPS} steps")));
        }
        Ok(rung)
    }
}

impl<'de> DeserializeSeed<'de> for Item<'_> {
    type Value = Rung;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Rung, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Item<'_> {
    type Value = Rung;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a step, such as `eager` or `fewer_seqs: { min: 16 }`")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Rung, E> {
        // The parser would place an error of its own type at the start of the enclosing map.
        let no_limits = MapDeserializer::<_, serde::de::value::Error>::new(std::iter::empty::<(&str, &str)>());
        self.checked(Named(step_name(text).map_err(E::custom)?).deserialize(no_limits).map_err(E::custom)?)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Rung, A::Error> {
        let name = entries.next_key_seed(Key(step_name))?.ok_or_else(|| Error::custom("this step has no name"))?;
        let rung = entries.next_value_seed(Named(name))?;
        let misplaced = |key: &str| {
            Err::<(), _>(format!("`{key}` must be indented under `{name}:`, or start a new step with `- `"))
        };
        entries.next_key_seed(Key(misplaced))?;
        self.checked(rung)
    }
}

/// A built-in step with its default limits.
pub fn default_rung(name: &str) -> Result<Rung, String> {
    let (name, no_limits) = (step_name(name)?, MapDeserializer::new(std::iter::empty::<(&str, &str)>()));
    Named(name)
        .deserialize(no_limits)
        .map_err(|_: serde::de::value::Error| format!("`{name}` needs settings, so list it in a ladder file"))
}

fn step_name(typed: &str) -> Result<&'static str, String> {
    let known = steps::NAMES.iter().find(|name| **name == normalise(typed));
    known.copied().ok_or_else(|| text::unknown_name("step", typed, steps::NAMES))
}

/// The limits of the step with this name.
struct Named(&'static str);

impl<'de> DeserializeSeed<'de> for Named {
    type Value = Rung;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Rung, D::Error> {
        let read = ReadLimits(deserializer, std::marker::PhantomData);
        steps::for_step(self.0, read).unwrap_or_else(|| Err(Error::custom("unknown step")))
    }
}

struct ReadLimits<'de, D>(D, std::marker::PhantomData<&'de ()>);

impl<'de, D: Deserializer<'de>> ReadLimits<'de, D> {
    fn read<L: DeserializeOwned, S: Step + Serialize + 'static>(
        self,
        step: impl FnOnce(L) -> S,
    ) -> Result<Rung, D::Error> {
        let mut causes: Causes = None;
        let limits = keys::read(self.0, Some(&mut causes))?;
        Ok(Rung::new(step(limits), causes.map(|causes| causes.into_iter().map(|cause| cause.0).collect())))
    }
}

impl<'de, D: Deserializer<'de>> ForStep for ReadLimits<'de, D> {
    type Output = Result<Rung, D::Error>;

    fn call<S: Step + Serialize + DeserializeOwned + JsonSchema + 'static>(self) -> Self::Output {
        self.read(|step: S| step)
    }

    fn call_for_cure(self, cure: KnownCure) -> Self::Output {
        self.read(|NoLimits {}| cure)
    }
}

struct SchemaOfLimits<'a>(&'a mut SchemaGenerator);

impl SchemaOfLimits<'_> {
    fn of<L: JsonSchema>(self) -> Value {
        let mut schema = L::json_schema(self.0).to_value();
        schema["properties"][CAUSES] = self.0.subschema_for::<Vec<TreatableCause>>().to_value();
        schema["properties"][CAUSES]["description"] = "The failures that this step treats".into();
        if schema["required"].is_null() {
            schema["type"] = ["object", "null"].into();
        }
        schema
    }
}

impl ForStep for SchemaOfLimits<'_> {
    type Output = Value;

    fn call<S: Step + Serialize + DeserializeOwned + JsonSchema + 'static>(self) -> Value {
        self.of::<S>()
    }

    fn call_for_cure(self, cure: KnownCure) -> Value {
        let mut schema = self.of::<NoLimits>();
        schema["description"] = format!("Cures this failure: {}.", cure.failure.meaning).into();
        schema
    }
}

impl JsonSchema for StepList {
    fn schema_name() -> Cow<'static, str> {
        "Steps".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let limits = |name: &&str| Some(((*name).to_owned(), steps::for_step(name, SchemaOfLimits(generator))?));
        let long: Map<String, Value> = steps::NAMES.iter().filter_map(limits).collect();
        let short: Vec<_> =
            long.iter().filter(|(_, limits)| limits["required"].is_null()).map(|(name, _)| name).collect();
        json_schema!({ "type": "array", "items": { "oneOf": [
            { "enum": short },
            { "type": "object", "minProperties": 1, "maxProperties": 1, "additionalProperties": false, "properties": long },
        ] } })
    }
}
