//! Describes the values that users write. One description drives the parser, the help and the JSON Schema.

use serde_json::Value;
use strum::VariantNames;

use crate::detect::Cause;
use crate::text::{self, GIB};
use crate::vllm::{flag, number};

#[derive(Clone, Copy, Debug)]
pub enum Shape {
    Scalar(Kind),
    List(&'static Shape),
    Map(&'static [Field]),
    /// Environment variables: any names, with text values.
    Variables,
    /// A step's name, or a map from its name to its limits.
    Step,
}

#[derive(Clone, Copy, Debug)]
pub struct Field {
    pub name: &'static str,
    pub shape: Shape,
    pub default: Option<&'static str>,
    pub is_required: bool,
    pub doc: &'static str,
}

impl Field {
    pub const fn new(name: &'static str, shape: Shape, doc: &'static str) -> Self {
        Self { name, shape, default: None, is_required: false, doc }
    }

    pub const fn scalar(name: &'static str, kind: Kind, doc: &'static str) -> Self {
        Self::new(name, Shape::Scalar(kind), doc)
    }

    pub const fn or(self, default: &'static str) -> Self {
        Self { default: Some(default), ..self }
    }

    pub const fn required(self) -> Self {
        Self { is_required: true, ..self }
    }

    pub fn default_value(&self) -> Option<Value> {
        let Shape::Scalar(kind) = self.shape else { return None };
        kind.parse(self.default?).ok()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Version,
    /// A whole number in a range, written as vLLM takes lengths.
    Count(u64, u64),
    /// A number above zero and up to a limit.
    Positive(f64),
    /// Held in seconds.
    Duration,
    /// Held in GiB.
    Size,
    Switch,
    Text,
    /// Text that may be empty.
    Word,
    Flag,
    Cause,
    TreatableCause,
    Regex,
}

impl Kind {
    pub fn parse(self, text: &str) -> Result<Value, String> {
        let trimmed = text.trim();
        let parsed = match self {
            Self::Version => (trimmed == "1").then(|| 1.into()),
            Self::Count(least, most) => {
                number::with_suffix(trimmed).filter(|n| (least..=most).contains(n)).map(Value::from)
            }
            Self::Positive(most) => number::float(trimmed).filter(|n| *n > 0.0 && *n <= most).map(Value::from),
            Self::Duration => seconds(trimmed).filter(|seconds| *seconds > 0.0 && *seconds < 1e9).map(Value::from),
            Self::Size => gib(trimmed).filter(|gib| (0.01..1e6).contains(gib)).map(Value::from),
            Self::Switch => match trimmed.to_lowercase().as_str() {
                "true" | "yes" | "on" | "1" => Some(true.into()),
                "false" | "no" | "off" | "0" => Some(false.into()),
                _ => None,
            },
            Self::Text => (!trimmed.is_empty() && !text.contains('\0')).then(|| text.into()),
            Self::Word => (!text.contains('\0')).then(|| text.into()),
            Self::Flag => return flag_name(trimmed).map(Value::from),
            Self::Cause | Self::TreatableCause => {
                let (name, valid) = (normalise(trimmed), self.choices());
                return if valid.contains(&name.as_str()) {
                    Ok(name.into())
                } else {
                    Err(unknown_cause(&name, &valid))
                };
            }
            Self::Regex => return check_regex(text).map(|()| text.into()),
        };
        parsed.ok_or_else(|| match trimmed {
            "" => format!("the value is missing; expected {}", self.expected()),
            _ => format!("`{}` is not {}", text::shorten(text, 60), self.expected()),
        })
    }

    pub fn expected(self) -> String {
        match self {
            Self::Version => "a version that this release reads; write `1`".into(),
            Self::Count(least, most) if most > 1 << 16 => {
                format!("a whole number from {least} to {most}, such as `8192` or `8K`")
            }
            Self::Count(least, most) => format!("a whole number from {least} to {most}"),
            Self::Positive(most) => format!("a number above 0 and at most {most}"),
            Self::Duration => "a time above zero, such as `90s` or `10m`".into(),
            Self::Size => "a size such as `24GiB` or `80GB`".into(),
            Self::Switch => "`true` or `false`".into(),
            Self::Text | Self::Word => "a piece of text".into(),
            Self::Flag => "the name of a vLLM flag".into(),
            Self::Cause | Self::TreatableCause => "the name of a cause".into(),
            Self::Regex => "a regular expression".into(),
        }
    }

    pub fn choices(self) -> Vec<&'static str> {
        match self {
            Self::Cause => Cause::VARIANTS.to_vec(),
            Self::TreatableCause => Cause::DEVICE_MEMORY.map(Into::into).to_vec(),
            _ => vec![],
        }
    }
}

/// Names are taken in any letter case, and with dashes for underscores.
pub fn normalise(name: &str) -> String {
    name.trim().to_lowercase().replace('-', "_")
}

fn unknown_cause(name: &str, valid: &[&str]) -> String {
    if Cause::VARIANTS.contains(&name) {
        return format!("no step can treat `{name}`; expected one of {}", valid.join(", "));
    }
    text::unknown_name("cause", name, valid)
}

fn check_regex(text: &str) -> Result<(), String> {
    match regex::Regex::new(text) {
        Ok(regex) if regex.is_match("") => Err("this pattern matches every line; give it some text to find".into()),
        Ok(_) => Ok(()),
        Err(error) => Err(format!(
            "bad pattern: {}",
            error.to_string().lines().last().unwrap_or_default().trim_start_matches("error: ")
        )),
    }
}

fn seconds(text: &str) -> Option<f64> {
    number::float(text).or_else(|| Some(humantime::parse_duration(text).ok()?.as_secs_f64()))
}

/// Cards are sold in GiB, so a bare number and `G` mean that too.
fn gib(text: &str) -> Option<f64> {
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
    Some(number::float(number)? * scale)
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
    match text::nearest(&name, flag::names().filter(|known| known.len().abs_diff(name.len()) <= 4))
        .filter(|near| strsim::damerau_levenshtein(near, &name) <= 4)
    {
        Some(near) => Err(format!("unknown vLLM flag `{name}`; did you mean `{near}`?")),
        None => Ok(name),
    }
}
