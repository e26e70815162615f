//! The values that users write in a ladder file, an option or a variable. All are read as text, so that `0.90` and
//! `no` stay as they were written.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{self, Deserializer, Visitor};
use serde::{Deserialize, Serialize};

use crate::text::{self, GIB};
use crate::vllm::number;

pub trait Scalar: Sized {
    /// Completes "expected ...".
    fn expected() -> String;

    fn read(text: &str) -> Option<Self>;

    fn schema() -> Schema;

    fn parse(text: &str) -> Result<Self, String> {
        Self::read(text).ok_or_else(|| match text.trim() {
            "" => format!("the value is missing; expected {}", Self::expected()),
            _ => format!("`{}` is not {}", text::shorten(text, 60), Self::expected()),
        })
    }
}

pub fn deserialize<'de, T: Scalar, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
    struct AsText<T>(PhantomData<T>);

    impl<T: Scalar> Visitor<'_> for AsText<T> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str(&T::expected())
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
            T::parse(text).map_err(E::custom)
        }
    }

    deserializer.deserialize_str(AsText(PhantomData))
}

/// For an optional field, so that a key without a value is a mistake and not a silent default.
pub fn given<'de, T: Deserialize<'de>, D: Deserializer<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

/// Gives a [`Scalar`] its `Deserialize` and its `JsonSchema`.
macro_rules! impl_serde_and_schema {
    ($kind:ty $(, $bound:ident)*) => {
        impl<'de, $(const $bound: u64),*> serde::Deserialize<'de> for $kind {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                $crate::scalar::deserialize(deserializer)
            }
        }

        impl<$(const $bound: u64),*> schemars::JsonSchema for $kind {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                std::any::type_name::<Self>().into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                <Self as $crate::scalar::Scalar>::schema()
            }
        }
    };
}
pub(crate) use impl_serde_and_schema;

/// Names are taken in any letter case, and with dashes for underscores.
pub fn normalise(name: &str) -> String {
    name.trim().to_lowercase().replace('-', "_")
}

/// A whole number in a range, written as vLLM takes lengths.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Count<const LEAST: u64, const MOST: u64>(pub u64);
impl_serde_and_schema!(Count<LEAST, MOST>, LEAST, MOST);

impl<const LEAST: u64, const MOST: u64> Scalar for Count<LEAST, MOST> {
    fn expected() -> String {
        let examples = if MOST > 1 << 16 { ", such as `8192` or `8K`" } else { "" };
        format!("a whole number from {LEAST} to {MOST}{examples}")
    }

    fn read(text: &str) -> Option<Self> {
        number::with_suffix(text).filter(|count| (LEAST..=MOST).contains(count)).map(Self)
    }

    fn schema() -> Schema {
        json_schema!({ "type": ["integer", "string"], "minimum": LEAST, "maximum": MOST, "pattern": "^[0-9][0-9_.]*[kKmMgG]?$" })
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Positive<const MOST: u64>(pub f64);
impl_serde_and_schema!(Positive<MOST>, MOST);

impl<const MOST: u64> Scalar for Positive<MOST> {
    fn expected() -> String {
        format!("a number above 0 and at most {MOST}")
    }

    fn read(text: &str) -> Option<Self> {
        number::float(text).filter(|number| *number > 0.0 && *number <= MOST as f64).map(Self)
    }

    fn schema() -> Schema {
        json_schema!({ "type": ["number", "string"], "exclusiveMinimum": 0, "maximum": MOST, "pattern": "^[0-9.]+$" })
    }
}

/// Zero is refused where `LEAST` is 1.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Seconds<const LEAST: u64 = 1>(pub f64);
impl_serde_and_schema!(Seconds<LEAST>, LEAST);

impl<const LEAST: u64> Seconds<LEAST> {
    pub fn duration(self) -> Duration {
        Duration::from_secs_f64(self.0)
    }
}

impl<const LEAST: u64> Scalar for Seconds<LEAST> {
    fn expected() -> String {
        format!("a time{}, such as `90s` or `10m`", if LEAST > 0 { " above zero" } else { "" })
    }

    fn read(text: &str) -> Option<Self> {
        let seconds =
            number::float(text).or_else(|| Some(humantime::parse_duration(text.trim()).ok()?.as_secs_f64()))?;
        ((0.0..1e9).contains(&seconds) && (seconds > 0.0 || LEAST == 0)).then_some(Self(seconds))
    }

    fn schema() -> Schema {
        let bound = if LEAST > 0 { "exclusiveMinimum" } else { "minimum" };
        json_schema!({ "type": ["number", "string"], bound: 0, "pattern": "^[0-9]" })
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Gib(pub f64);
impl_serde_and_schema!(Gib);

impl Scalar for Gib {
    fn expected() -> String {
        "a size such as `24GiB` or `80GB`".into()
    }

    /// Cards are sold in GiB, so a bare number and `G` mean that too.
    fn read(text: &str) -> Option<Self> {
        let text = text.trim();
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let scale = match unit.to_lowercase().as_str() {
            "" | "g" | "gi" | "gib" => 1.0,
            "m" | "mi" | "mib" => 1.0 / 1024.0,
            "t" | "ti" | "tib" => 1024.0,
            "mb" => 1e6 / GIB,
            "gb" => 1e9 / GIB,
            "tb" => 1e12 / GIB,
            _ => return None,
        };
        Some(number::float(number)? * scale).filter(|gib| (0.01..1e6).contains(gib)).map(Self)
    }

    fn schema() -> Schema {
        json_schema!({ "type": ["number", "string"], "exclusiveMinimum": 0, "pattern": "^[0-9]" })
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Switch(pub bool);
impl_serde_and_schema!(Switch);

impl Scalar for Switch {
    fn expected() -> String {
        "`true` or `false`".into()
    }

    fn read(text: &str) -> Option<Self> {
        match text.trim().to_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Some(Self(true)),
            "false" | "no" | "off" | "0" => Some(Self(false)),
            _ => None,
        }
    }

    fn schema() -> Schema {
        json_schema!({ "type": "boolean" })
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Text(pub String);
impl_serde_and_schema!(Text);

impl Scalar for Text {
    fn expected() -> String {
        "a piece of text".into()
    }

    fn read(text: &str) -> Option<Self> {
        (!text.trim().is_empty() && !text.contains('\0')).then(|| Self(text.into()))
    }

    fn schema() -> Schema {
        json_schema!({ "type": "string", "minLength": 1 })
    }
}

/// Text that may be empty, as an argument or a variable may.
#[derive(Clone, Debug, Serialize)]
pub struct Word(pub String);
impl_serde_and_schema!(Word);

impl Scalar for Word {
    fn expected() -> String {
        Text::expected()
    }

    fn read(text: &str) -> Option<Self> {
        (!text.contains('\0')).then(|| Self(text.into()))
    }

    fn schema() -> Schema {
        json_schema!({ "type": ["string", "number", "boolean"] })
    }
}

/// Environment variables, in the file's order.
#[derive(Clone, Debug, Default)]
pub struct Variables(pub Vec<(String, Word)>);

impl Serialize for Variables {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}

impl JsonSchema for Variables {
    fn schema_name() -> Cow<'static, str> {
        "Variables".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "object", "additionalProperties": Word::schema() })
    }
}

impl<'de> Deserialize<'de> for Variables {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Variables {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a map of variables, such as `{ NAME: value }`")
    }

    fn visit_map<A: de::MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some(name) = entries.next_key_seed(Key(|name: &str| self.check_name(name)))? {
            self.0.push((name, entries.next_value()?));
        }
        Ok(self)
    }
}

impl Variables {
    fn check_name(&self, name: &str) -> Result<String, String> {
        const MOST: usize = 256;
        let is_name = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            && name.starts_with(|c: char| !c.is_ascii_digit());
        match self.0.iter().find(|(earlier, _)| earlier == name) {
            Some(_) => Err(repeated_key(name)),
            None if is_name && self.0.len() < MOST => Ok(name.to_owned()),
            None => Err(format!("`{name}` cannot be set: use at most {MOST} names of letters, digits and `_`")),
        }
    }
}

pub fn repeated_key(name: &str) -> String {
    format!("the key `{name}` is repeated; give it once")
}

/// Checks a key while the parser stands on it, so that an error gets the key's own line.
pub struct Key<F>(pub F);

impl<'de, T, F: FnOnce(&str) -> Result<T, String>> de::DeserializeSeed<'de> for Key<F> {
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

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        self.0(text).map_err(E::custom)
    }
}
