use super::prelude::*;
use crate::scalar::{self, Text, Variables, Word};

/// The names that version 1 of the ladder file reserves. A file may already have given any later one to a custom step.
const RESERVED_NAMES: [&str; 17] = [
    "wait",
    "defragment",
    "lower_share",
    "cap_context",
    "raise_share",
    "fp8_cache",
    "fewer_seqs",
    "smaller_batches",
    "fewer_graphs",
    "limit_media",
    "eager",
    "cpu_offload",
    "tensor_parallel",
    "quantize",
    "text_only",
    "other_model",
    "custom",
];

/// Any flags and variables, for the causes that you name.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Custom {
    /// What to call this step
    name: Text,
    /// vLLM arguments, one word an item
    #[serde(default, deserialize_with = "scalar::given", skip_serializing_if = "Option::is_none")]
    args: Option<Vec<Word>>,
    /// Environment variables
    #[serde(default, deserialize_with = "scalar::given", skip_serializing_if = "Option::is_none")]
    env: Option<Variables>,
    /// Its price, for the summary
    #[serde(default, deserialize_with = "scalar::given", skip_serializing_if = "Option::is_none")]
    gives_up: Option<Text>,
}

impl Custom {
    fn setting(&self) -> Move {
        Move {
            args: self.args.iter().flatten().map(|word| word.0.clone()).collect(),
            env: self.env.iter().flat_map(|env| &env.0).map(|(name, value)| (name.clone(), value.0.clone())).collect(),
        }
    }
}

impl Step for Custom {
    fn about(&self) -> About {
        About { name: "custom", gives_up: "what your ladder file intends", effect: Effect::Unknown, ..About::PLAIN }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        let setting = self.setting();
        let has_env = setting.env.iter().all(|(name, value)| scope.env.get(name) == Some(value));
        unless(has_env && scope.flags.with(&setting.args) == scope.flags, "the command has it already")?;
        Ok(vec![setting])
    }

    fn custom_words(&self) -> (Option<&str>, Option<&str>) {
        (Some(&self.name.0), self.gives_up.as_ref().map(|words| words.0.as_str()))
    }

    fn check(&self) -> Result<(), String> {
        let (Move { args, env }, name) = (self.setting(), self.name.0.as_str());
        let has_value_inside =
            |word: &&String| word.starts_with('-') && word.split('=').next().is_some_and(|name| name.contains(' '));
        match (args.first(), args.iter().find(has_value_inside)) {
            (None, _) if env.is_empty() => Err("this step changes nothing; give it `args` or `env`".into()),
            (Some(first), _) if !first.starts_with('-') => Err(format!("`args` must begin with a flag, not `{first}`")),
            (_, Some(word)) => Err(format!("`{word}` is two words; make the value its own item")),
            _ if RESERVED_NAMES.contains(&name) => Err("a built-in step has this name; choose another".into()),
            _ => Ok(()),
        }
    }
}
