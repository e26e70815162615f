//! Parts our options from vLLM's arguments.

use std::ffi::OsString;
use std::path::Path;

use clap::ArgMatches;

use super::definition::{AND, FORMAT};
use crate::config::options::{LAUNCHING, LadderOption, OPTION_PREFIX, OPTIONS};
use crate::exit::{Error, Result};
use crate::text;
use crate::vllm::{Form, MODULE};

/// The options that describe the machine or the result, and so hold for every server of a plan.
const OF_WHOLE_PLAN: [&str; 9] = [
    "ladder-gpu",
    "ladder-gpu-memory",
    "ladder-gpus",
    "ladder-release",
    "ladder-host-memory",
    "ladder-explain",
    "ladder-check",
    "ladder-log",
    FORMAT,
];

/// One server of a plan that has several.
pub struct Part {
    pub matches: ArgMatches,
    /// For vLLM.
    pub words: Vec<OsString>,
    /// Our options that its `serve` command takes as they were typed.
    pub own_options: Vec<OsString>,
}

/// The servers of `plan A --ladder-and B`; none if the words have no `--ladder-and`.
pub fn parts(words: &[OsString], parse: impl Fn(Vec<OsString>) -> Result<ArgMatches>) -> Result<Vec<Part>> {
    let is_and = |word: &OsString| word.to_string_lossy().replace('_', "-") == format!("--{AND}");
    if !words.iter().any(is_and) || words.iter().any(|word| word == "--help" || word == "-h") {
        return Ok(vec![]);
    }
    let with_command = |(index, part): (usize, &[OsString])| {
        split((index > 0).then(|| "plan".into()).into_iter().chain(part.iter().cloned()).collect())
    };
    let parts = words.split(is_and).enumerate().map(with_command).collect::<Result<Vec<_>>>()?;
    if parts[0].0.first().is_none_or(|command| command != "plan") {
        return Err(
            Error::usage(format!("`--{AND}` is an option of `plan`")).hint("it prints the command for each server")
        );
    }
    let is_among = |word: &OsString, list: &[&str]| {
        names(std::slice::from_ref(word)).iter().any(|name| list.contains(&name.as_str()))
    };
    let all = parts.iter().flat_map(|(ours, _)| ours);
    let common: Vec<_> = all.filter(|word| is_among(word, &OF_WHOLE_PLAN)).cloned().collect();
    let part = |(ours, words): (Vec<OsString>, Vec<OsString>)| {
        let is_own =
            |word: &&OsString| !is_among(word, &OF_WHOLE_PLAN) && !is_among(word, &["ladder-budget", "ladder-vllm"]);
        let own_options = ours[1..].iter().filter(is_own).cloned().collect();
        Ok(Part { matches: parse([ours, common.clone()].concat())?, words, own_options })
    };
    parts.into_iter().map(part).collect()
}

/// Returns the words for clap, and the words for vLLM, which for the module begin with its program.
pub fn split(mut words: Vec<OsString>) -> Result<(Vec<OsString>, Vec<OsString>)> {
    // Our options may stand even before the command.
    let mut ours = Vec::new();
    take_options(&mut words, &mut ours, true)?;
    refuse_assignment(&words)?;
    drop_pasted(&mut words, &["vllm"]);
    if words.starts_with(&["-m".into(), MODULE.into()]) {
        let error = Error::usage("`-m` is an option of Python");
        return Err(error.hint(format!("name the interpreter too, as in `vllm-ladder python3 -m {MODULE}`")));
    }
    if Form::of(&words) != Form::Serve && !LAUNCHING.iter().any(|name| words[0] == *name) {
        words.insert(0, "serve".into());
    }
    let Some(command) = words.first().and_then(|word| LAUNCHING.iter().copied().find(|name| word == name)) else {
        return Ok(([words, ours].concat(), vec![]));
    };
    words.remove(0);
    if command == "plan" {
        // vLLM has no flag of this name, and the commands that take none of its flags spell it so.
        for word in
            words.iter_mut().filter(|word| word.to_str().is_some_and(|word| word.split('=').next() == Some("--format")))
        {
            *word = word.to_string_lossy().replacen("--format", &format!("--{FORMAT}"), 1).into();
        }
    }
    take_options(&mut words, &mut ours, false)?;
    refuse_assignment(&words)?;
    drop_pasted(&mut words, &["vllm", "serve"]);
    for name in &names(&ours) {
        let option = OPTIONS.iter().find(|option| option.long() == *name);
        let commands = option.map_or(&["find", "plan"][..], |option| option.commands);
        if !commands.contains(&command) {
            return Err(Error::usage(format!(
                "`--{name}` is an option of `{}`, not of `{command}`",
                commands.join("` and `")
            )));
        }
    }
    if Form::of(&words) == Form::Serve {
        ours.extend(words.iter().find(|word| *word == "--help" || *word == "-h").cloned());
    }
    Ok(([vec![command.into()], ours].concat(), words))
}

/// A shell sets a variable only in front of the whole command. Its value may be a secret, and is not repeated.
fn refuse_assignment(words: &[OsString]) -> Result<()> {
    let first = words.first().filter(|word| !Path::new(word).exists()).map(|word| word.to_string_lossy());
    let Some(name) = first.as_deref().and_then(crate::vllm::program::assigned_name) else { return Ok(()) };
    Err(Error::usage(format!("`{name}` is set after `vllm-ladder`, where the shell does not see it"))
        .hint(format!("move it to the front, as in `{name}=... vllm-ladder serve ...`")))
}

/// People paste the whole old command. `vllm` is dropped only in front of `serve`, since it could be a model's folder.
fn drop_pasted(words: &mut Vec<OsString>, dropped: &[&str]) {
    if words.len() >= 2 && Path::new(&words[0]).file_name().is_some_and(|name| name == "vllm") && words[1] == "serve" {
        words.drain(..dropped.len());
    }
}

fn names(ours: &[OsString]) -> Vec<String> {
    ours.iter().filter_map(|word| Some(word.to_str()?.strip_prefix("--")?.split('=').next()?.to_owned())).collect()
}

/// Moves each of our options to `ours` as one `--name=value` word.
fn take_options(words: &mut Vec<OsString>, ours: &mut Vec<OsString>, only_leading: bool) -> Result<()> {
    let mut at = 0;
    while let Some(word) = words.get(at).map(|word| word.to_string_lossy().into_owned()) {
        let (typed, value) = word.split_once('=').map_or((word.as_str(), None), |(name, value)| (name, Some(value)));
        let name = typed.replace('_', "-");
        if !name.starts_with(OPTION_PREFIX) {
            if only_leading {
                break;
            }
            at += 1;
            continue;
        }
        let takes_value = takes_value(&name[2..])?;
        let exact = words.remove(at);
        let mut joined = OsString::from(&name);
        if value.is_some() {
            exact.to_str().ok_or_else(|| Error::usage(format!("the value of `{name}` is not UTF-8")))?;
            joined.push(&word[typed.len()..]);
        } else if takes_value {
            // A flag may be the value of `--ladder-keep`; for the others it shows that the value was forgotten.
            let is_value = |next: &OsString| name == "--ladder-keep" || !next.as_encoded_bytes().starts_with(b"--");
            words
                .get(at)
                .filter(|next| is_value(next))
                .ok_or_else(|| Error::usage(format!("`{name}` needs a value")))?;
            joined.extend(["=".into(), words.remove(at)]);
        }
        ours.push(joined);
    }
    Ok(())
}

fn takes_value(name: &str) -> Result<bool> {
    match OPTIONS.iter().find(|option| option.long() == name) {
        Some(option) => Ok(!option.value_name.is_empty()),
        None if name == FORMAT => Ok(true),
        None if name == AND => Ok(false),
        None => {
            let known: Vec<_> = OPTIONS.iter().map(LadderOption::long).chain([FORMAT.into(), AND.into()]).collect();
            let stems = known.iter().map(|long| &long["ladder-".len()..]);
            let hint = match text::nearest(&name["ladder-".len()..], stems) {
                Some(stem) => format!("did you mean `{OPTION_PREFIX}{stem}`?"),
                None => "`vllm-ladder serve --help` lists our options".into(),
            };
            Err(Error::usage(format!("unknown option `--{name}`")).hint(hint))
        }
    }
}
