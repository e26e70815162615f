//! Reads a struct from a map whose keys may be in any case and have dashes, and suggests the key that a slip meant.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, IntoDeserializer, MapAccess, Visitor};
use serde::{Deserialize, forward_to_deserialize_any};

use super::values::TreatableCause;
use crate::scalar::{Key, normalise, repeated_key};
use crate::text;

/// Every step takes this key beside its own.
pub const CAUSES: &str = "causes";

pub type Causes = Option<Vec<TreatableCause>>;

/// With `causes`, that key is taken out of the map and stored there.
pub fn read<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    inner: D,
    causes: Option<&mut Causes>,
) -> Result<T, D::Error> {
    T::deserialize(Loose { inner, fields: &[], causes, seen: vec![] })
}

/// Wraps in turn the deserializer, the struct's visitor, and the map that this visits.
struct Loose<'a, T> {
    inner: T,
    fields: &'static [&'static str],
    causes: Option<&'a mut Causes>,
    seen: Vec<&'static str>,
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Loose<'_, D> {
    type Error = D::Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.deserialize_any(visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        self.inner.deserialize_map(Loose { inner: visitor, fields, causes: self.causes, seen: self.seen })
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Loose<'_, V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "a map with keys such as `{}`", self.fields.first().unwrap_or(&CAUSES))
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<V::Value, A::Error> {
        self.inner.visit_map(Loose { inner: entries, fields: self.fields, causes: self.causes, seen: self.seen })
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Loose<'_, A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, A::Error> {
        let names: Vec<_> = self.fields.iter().copied().chain(self.causes.is_some().then_some(CAUSES)).collect();
        loop {
            let find = |typed: &str| match names.iter().find(|name| **name == normalise(typed)) {
                None => Err(text::unknown_name("key", typed, &names)),
                Some(name) if self.seen.contains(name) => Err(repeated_key(name)),
                Some(name) => Ok(*name),
            };
            let Some(name) = self.inner.next_key_seed(Key(find))? else { return Ok(None) };
            self.seen.push(name);
            match &mut self.causes {
                Some(causes) if name == CAUSES => **causes = Some(self.inner.next_value()?),
                _ => return seed.deserialize(name.into_deserializer()).map(Some),
            }
        }
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.next_value_seed(seed)
    }
}
