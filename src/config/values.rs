//! The values of options and keys that are particular to the ladder.

use std::collections::BTreeSet;

use schemars::{JsonSchema, Schema, json_schema};
use serde::Deserialize;
use strum::VariantNames;

use crate::detect::Cause;
use crate::memory::{Budget, Target};
use crate::scalar::{Gib, Scalar, Text, impl_serde_and_schema, normalise};
use crate::text;
use crate::vllm::{Release, flag, number};

#[derive(Clone, Copy, Debug)]
pub struct Version;
impl_serde_and_schema!(Version);

impl Scalar for Version {
    fn expected() -> String {
        "a version that this release reads; write `1`".into()
    }

    fn read(text: &str) -> Option<Self> {
        (text.trim() == "1").then_some(Self)
    }

    fn schema() -> Schema {
        json_schema!({ "enum": [1, "1"] })
    }
}

impl Scalar for Release {
    fn expected() -> String {
        "a release of vLLM, such as `0.36.0` or `0.11`".into()
    }

    fn read(text: &str) -> Option<Self> {
        Self::parse(text.trim().trim_start_matches('v'))
    }

    fn schema() -> Schema {
        json_schema!({ "type": "string" })
    }
}

impl_serde_and_schema!(Target);

impl Scalar for Target {
    fn expected() -> String {
        "a target such as `8x32K`: a number of requests, `x`, and their length in tokens".into()
    }

    fn read(text: &str) -> Option<Self> {
        let (requests, tokens) = text.split_once(['x', 'X', '×'])?;
        let requests = number::integer(requests).filter(|count| (1..=65_536).contains(count))?;
        Some(Self { requests, tokens: number::with_suffix(tokens).filter(|tokens| (1..=1 << 32).contains(tokens))? })
    }

    fn schema() -> Schema {
        json_schema!({ "type": "string", "pattern": "^[0-9]+ *[xX×] *[0-9][0-9_.]*[kKmM]?$" })
    }
}

impl_serde_and_schema!(Budget);

impl Scalar for Budget {
    fn expected() -> String {
        "a budget: a size such as `10GiB`, a part of the card such as `40%`, or `needed`".into()
    }

    fn read(text: &str) -> Option<Self> {
        match text.trim().strip_suffix('%') {
            Some(percent) => number::float(percent)
                .filter(|part| *part > 0.0 && *part <= 100.0)
                .map(|part| Self::Share(part / 100.0)),
            None if normalise(text) == "needed" => Some(Self::Needed),
            // A bare `0.4` is more likely a share, as vLLM writes one, than 0.4 GiB.
            None if number::float(text).is_some_and(|bare| bare <= 1.0) => None,
            None => Gib::read(text).map(|size| Self::Gib(size.0)),
        }
    }

    fn schema() -> Schema {
        json_schema!({ "type": ["number", "string"], "exclusiveMinimum": 1, "pattern": "^([0-9]|needed$)" })
    }
}

/// What a launch must pass before it counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Proof {
    None,
    Answer,
    Load,
}
impl_serde_and_schema!(Proof);

impl Scalar for Proof {
    fn expected() -> String {
        "`none`, `answer` or `load`".into()
    }

    fn read(text: &str) -> Option<Self> {
        let proofs = [("none", Self::None), ("answer", Self::Answer), ("load", Self::Load)];
        proofs.into_iter().find(|(name, _)| *name == normalise(text)).map(|(_, proof)| proof)
    }

    fn schema() -> Schema {
        json_schema!({ "enum": ["none", "answer", "load"] })
    }
}

impl_serde_and_schema!(AnyCause);

#[derive(Clone, Copy, Debug)]
pub struct AnyCause(pub Cause);

impl Scalar for AnyCause {
    fn expected() -> String {
        "the name of a cause".into()
    }

    fn read(text: &str) -> Option<Self> {
        normalise(text).parse().ok().map(Self)
    }

    fn parse(text: &str) -> Result<Self, String> {
        Self::read(text).ok_or_else(|| text::unknown_name("cause", &normalise(text), Cause::VARIANTS))
    }

    fn schema() -> Schema {
        json_schema!({ "enum": Cause::VARIANTS })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct TreatableCause(pub Cause);
impl_serde_and_schema!(TreatableCause);

impl Scalar for TreatableCause {
    fn expected() -> String {
        AnyCause::expected()
    }

    fn read(text: &str) -> Option<Self> {
        AnyCause::read(text).map(|cause| Self(cause.0)).filter(|cause| cause.0.is_device_memory())
    }

    fn parse(text: &str) -> Result<Self, String> {
        let valid: [&str; 9] = Cause::DEVICE_MEMORY.map(Into::into);
        Self::read(text).ok_or_else(|| match AnyCause::read(text) {
            Some(cause) => format!("no step can treat `{}`; expected one of {}", cause.0, valid.join(", ")),
            None => text::unknown_name("cause", &normalise(text), &valid),
        })
    }

    fn schema() -> Schema {
        json_schema!({ "enum": Cause::DEVICE_MEMORY })
    }
}

#[derive(Clone, Debug)]
pub struct FlagName(pub String);
impl_serde_and_schema!(FlagName);

impl Scalar for FlagName {
    fn expected() -> String {
        "the name of a vLLM flag".into()
    }

    fn read(text: &str) -> Option<Self> {
        Self::parse(text).ok()
    }

    fn parse(text: &str) -> Result<Self, String> {
        flag_name(text.trim()).map(Self)
    }

    fn schema() -> Schema {
        json_schema!({ "type": "string", "minLength": 1 })
    }
}

/// A list in a file. In an option or a variable, commas or spaces separate the names.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct FlagNames(pub Vec<FlagName>);

impl Scalar for FlagNames {
    fn expected() -> String {
        "names of vLLM flags".into()
    }

    fn read(text: &str) -> Option<Self> {
        Self::parse(text).ok()
    }

    fn parse(text: &str) -> Result<Self, String> {
        text.split([',', ' ']).filter(|name| !name.is_empty()).map(FlagName::parse).collect::<Result<_, _>>().map(Self)
    }

    fn schema() -> Schema {
        json_schema!({ "type": "array", "items": FlagName::schema() })
    }
}

/// A list in a file. In an option or a variable, commas or spaces separate the names.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct StepNames(Vec<Text>);

impl StepNames {
    pub fn set(&self) -> BTreeSet<String> {
        self.0.iter().map(|name| normalise(&name.0)).collect()
    }

    /// These and a weaker source's, except those of the weaker that are `overruled`.
    pub fn over(mut self, weaker: Self, overruled: &BTreeSet<String>) -> Self {
        self.0.extend(weaker.0.into_iter().filter(|name| !overruled.contains(&normalise(&name.0))));
        self
    }
}

impl Scalar for StepNames {
    fn expected() -> String {
        "names of steps".into()
    }

    fn read(text: &str) -> Option<Self> {
        Some(Self(text.split([',', ' ']).filter(|name| !name.is_empty()).map(|name| Text(name.into())).collect()))
    }

    fn schema() -> Schema {
        json_schema!({ "type": "array", "items": Text::schema() })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogLevel {
    Info,
    Debug,
}
impl_serde_and_schema!(LogLevel);

impl Scalar for LogLevel {
    fn expected() -> String {
        "`info` or `debug`".into()
    }

    fn read(text: &str) -> Option<Self> {
        let levels = [("info", Self::Info), ("debug", Self::Debug)];
        levels.into_iter().find(|(name, _)| *name == normalise(text)).map(|(_, level)| level)
    }

    fn schema() -> Schema {
        json_schema!({ "enum": ["info", "debug"] })
    }
}

/// A flag that we do not know may belong to a newer vLLM, unless it is a slip away from one that we do.
fn flag_name(text: &str) -> Result<String, String> {
    let name = text.trim_start_matches('-').to_lowercase().replace('_', "-");
    let is_short = name.len() <= 3;
    let known =
        [if is_short { "-" } else { "--" }, "--"].iter().find_map(|dashes| flag::resolve(&format!("{dashes}{name}")));
    if let Some(known) = known {
        return Ok(known.name.into());
    }
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
        return Err(format!("`{}` is not the name of one vLLM flag, such as `max-model-len`", text::shorten(text, 60)));
    }
    if super::policy::kept_step(&name).is_some() {
        return Ok(name);
    }
    match text::nearest(&name, flag::names().filter(|known| known.len().abs_diff(name.len()) <= 4))
        .filter(|near| strsim::damerau_levenshtein(near, &name) <= 4)
    {
        Some(near) => Err(format!("unknown vLLM flag `{name}`; did you mean `{near}`?")),
        None => Ok(name),
    }
}
