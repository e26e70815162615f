//! Splits the words after `vllm serve` into uses of flags, as vLLM's argparse does.

use std::ops::Range;

use super::Given;
use super::flag::{self, Arity, Known};

/// One occurrence of a flag. A positional model counts as a use of `model`.
#[derive(Clone, Debug)]
pub struct Use {
    pub flag: String,
    pub words: Range<usize>,
    /// The flag as typed, without any `=value`. Empty for a positional model.
    pub spelling: String,
    pub given: Given,
    /// The path of a dotted JSON key such as `-cc.mode`; empty otherwise.
    pub keys: Vec<String>,
}

impl Use {
    pub(super) fn is_positional(&self) -> bool {
        self.spelling.is_empty()
    }

    /// The spelling without its dotted keys, and with dashes for underscores.
    pub(super) fn typed_name(&self) -> String {
        name_in(&self.spelling)
    }
}

fn name_in(spelling: &str) -> String {
    spelling.split('.').next().unwrap_or_default().replace('_', "-")
}

pub fn parse(words: &[String]) -> Vec<Use> {
    let mut uses: Vec<Use> = Vec::new();
    let mut at = 0;
    let mut options_ended = false;
    while let Some(word) = words.get(at) {
        if word == "--" && !options_ended {
            options_ended = true;
        } else if is_option(word) && !options_ended {
            let option = option_at(words, at);
            at = option.words.end - 1;
            uses.push(option);
        } else if !uses.iter().any(Use::is_positional) {
            let given = Given::Values(vec![word.clone()]);
            uses.push(Use {
                flag: flag::MODEL.into(),
                words: at..at + 1,
                spelling: String::new(),
                given,
                keys: vec![],
            });
        }
        at += 1;
    }
    uses
}

fn is_option(word: &str) -> bool {
    let name = word.split('=').next().unwrap_or_default();
    word.len() > 1 && word.starts_with('-') && !name.contains(' ') && word.parse::<f64>().is_err()
}

fn option_at(words: &[String], at: usize) -> Use {
    let (spelling, attached) = split_attached_value(&words[at]);
    let name = name_in(spelling);
    let keys: Vec<String> = spelling.split('.').skip(1).map(str::to_owned).collect();
    let following = &words[at + 1..];
    let before_next_option = following.iter().take_while(|word| !is_option(word)).count();

    let known = if name == "-O" {
        // Up to 0.11 this is the compilation config; later it is a level.
        let is_json = attached.or(following.first().map(String::as_str)).is_some_and(|value| value.starts_with('{'));
        let name = if is_json || !keys.is_empty() { flag::COMPILATION } else { "optimization-level" };
        Some(Known { name, arity: Arity::One, negated: false })
    } else {
        flag::resolve(&name)
    };
    let taken = match known.map(|known| known.arity) {
        _ if attached.is_some() => 0,
        _ if !keys.is_empty() => following.len().min(1),
        // In 0.6 some switches take an optional `true` or `false`.
        Some(Arity::Switch) => usize::from(following.first().is_some_and(|word| boolean(word).is_some())),
        Some(Arity::One | Arity::Optional) => before_next_option.min(1),
        Some(Arity::Many) | None => before_next_option,
    };
    let values: Vec<String> = attached.map_or_else(|| following[..taken].to_vec(), |value| vec![value.to_owned()]);
    let given = match known {
        Some(Known { arity: Arity::Switch, negated, .. }) => {
            Given::Switch(values.first().and_then(|word| boolean(word)).unwrap_or(true) != negated)
        }
        _ => Given::Values(values),
    };
    let flag = known.map_or(name.trim_start_matches('-'), |known| known.name).to_owned();
    Use { flag, words: at..at + 1 + taken, spelling: spelling.to_owned(), given, keys }
}

fn split_attached_value(word: &str) -> (&str, Option<&str>) {
    let glued = ["-q", "-n", "-r", "-O"].into_iter().find_map(|short| {
        let rest = word.strip_prefix(short)?;
        (!rest.is_empty() && !rest.starts_with(['=', '.'])).then_some((short, Some(rest)))
    });
    glued.unwrap_or_else(|| word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value))))
}

fn boolean(word: &str) -> Option<bool> {
    word.to_ascii_lowercase().parse().ok()
}
