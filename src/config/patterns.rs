//! The messages that a ladder file adds to the detector's.

use std::cell::Cell;

use schemars::{JsonSchema, Schema, json_schema};
use serde::{Deserialize, Deserializer};

use super::keys;
use super::values::AnyCause;
use crate::detect::UserPattern;
use crate::scalar::{Scalar, impl_serde_and_schema};

/// For all the patterns of a file together. Compiling is the costly part, and a short pattern can compile to much.
const MOST_TEXT_BYTES: usize = 16 << 10;
const MOST_COMPILED_BYTES: usize = 16 << 20;

thread_local! {
    /// The text and the compiled size of the patterns read so far. serde has no other place for it.
    static SPENT: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

#[derive(Clone, Debug, Default, JsonSchema)]
#[schemars(transparent)]
pub struct Patterns(Vec<Pattern>);

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Pattern {
    /// Searched for in each line of vLLM's output
    regex: Expression,
    /// What such a line means; `none` makes it harmless
    cause: AnyCause,
}

impl Patterns {
    pub fn compiled(self) -> Vec<UserPattern> {
        self.0.into_iter().map(|pattern| UserPattern { regex: pattern.regex.0, cause: pattern.cause.0 }).collect()
    }
}

impl<'de> Deserialize<'de> for Patterns {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(transparent)]
        struct Item(#[serde(deserialize_with = "read")] Pattern);

        fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Pattern, D::Error> {
            keys::read(deserializer, None)
        }

        SPENT.set((0, 0));
        Ok(Self(Vec::<Item>::deserialize(deserializer)?.into_iter().map(|item| item.0).collect()))
    }
}

#[derive(Clone, Debug)]
struct Expression(regex_automata::meta::Regex);
impl_serde_and_schema!(Expression);

impl Scalar for Expression {
    fn expected() -> String {
        "a regular expression".into()
    }

    fn read(text: &str) -> Option<Self> {
        Self::parse(text).ok()
    }

    fn parse(text: &str) -> Result<Self, String> {
        let (text_bytes, compiled_bytes) = SPENT.get();
        if text_bytes + text.len() > MOST_TEXT_BYTES {
            return Err("the patterns are longer than 16 KiB together; keep only a few words of each message".into());
        }
        let too_large = "the patterns compile to more than 16 MiB together; use shorter repeats, and `[a-z]` for `\\w`";
        let regex = regex_automata::meta::Regex::new(text).map_err(|error| match error.syntax_error() {
            Some(error) => format!(
                "bad pattern: {}",
                error.to_string().lines().last().unwrap_or_default().trim_start_matches("error: ")
            ),
            None => too_large.into(),
        })?;
        let compiled_bytes = compiled_bytes + regex.memory_usage();
        SPENT.set((text_bytes + text.len(), compiled_bytes));
        if compiled_bytes > MOST_COMPILED_BYTES {
            return Err(too_large.into());
        }
        if regex.is_match("") {
            return Err("this pattern matches every line; give it some text to find".into());
        }
        Ok(Self(regex))
    }

    fn schema() -> Schema {
        json_schema!({ "type": "string", "minLength": 1 })
    }
}
