//! Reads what a command is given: options, variables, the ladder file and vLLM's own config file.

use std::ffi::OsString;
use std::path::Path;

use clap::ArgMatches;
use serde_json::Value;

use crate::config::options::{LadderOption, OPTIONS, VARIABLE_PREFIX};
use crate::config::{Settings, Values, file, presets};
use crate::exit::{Error, Result};
use crate::host::{self, files};
use crate::records::Import;
use crate::vllm::{Command, config_file};
use crate::{text, yaml};

pub fn settings(command: &str, matches: &ArgMatches) -> Result<Settings> {
    let given = given(command, matches)?;
    let mut values = ladder_file(given.text("config").unwrap_or("default"))?.under(given);
    // No shell expands the tilde in a file, a unit or `--option=~/x`.
    for option in OPTIONS.iter().filter(|option| ["FILE", "DIR"].contains(&option.value_name)) {
        let below_home = values.text(option.field.name).and_then(|path| path.strip_prefix("~/"));
        if let Some((home, path)) = std::env::home_dir().zip(below_home) {
            values.0.insert(option.field.name.into(), home.join(path).to_string_lossy().into());
        }
    }
    Ok(Settings::new(values))
}

/// Options over variables. A variable that this command has no use for is ignored, so one environment suits all.
pub fn given(command: &str, matches: &ArgMatches) -> Result<Values> {
    warn_of_unknown_variables();
    let (mut variables, mut options) = (Values::default(), Values::default());
    for option in OPTIONS.iter().filter(|option| option.commands.contains(&command)) {
        let name = option.field.name.to_owned();
        let typed: Vec<&str> =
            matches.try_get_many::<String>(&name).ok().flatten().into_iter().flatten().map(String::as_str).collect();
        if !typed.is_empty() {
            options.0.insert(name.clone(), value(option, &typed, &format!("--{}", option.long()))?);
        }
        if let Some(text) = host::variable(&option.variable()).filter(|_| typed.is_empty() || option.is_list()) {
            variables.0.insert(name, value(option, &[&text], &option.variable())?);
        }
    }
    Ok(variables.under(options))
}

fn value(option: &LadderOption, texts: &[&str], source: &str) -> Result<Value> {
    let parse = |text: &str| option.kind().parse(text).map_err(|problem| Error::usage(format!("{source}: {problem}")));
    if option.is_list() {
        return texts
            .iter()
            .flat_map(|text| text.split([',', ' ']))
            .filter(|item| !item.is_empty())
            .map(parse)
            .collect();
    }
    parse(texts.last().unwrap_or(&""))
}

/// Only a near miss gets a warning: Kubernetes sets many such names for a Service called vllm-ladder.
fn warn_of_unknown_variables() {
    for (name, _) in host::variables() {
        let Some(stem) = name.strip_prefix(VARIABLE_PREFIX).map(str::to_lowercase) else { continue };
        let near = text::nearest(&stem, OPTIONS.iter().map(|option| option.field.name));
        if let Some(near) =
            near.filter(|near| (1..=3).contains(&strsim::damerau_levenshtein(near, &stem)) && !stem.starts_with("port"))
        {
            super::tell(&format!("warning: ignoring {name}; did you mean {VARIABLE_PREFIX}{}?", near.to_uppercase()));
        }
    }
}

/// A preset's name wins over a file of that name, which `./` reaches.
pub fn ladder_file(name: &str) -> Result<Values> {
    let bytes = match presets::named(name) {
        Some(preset) => preset.into(),
        None => files::read(Path::new(name), yaml::MOST_BYTES).map_err(|error| {
            let error = Error::usage(format!("cannot read the ladder file {name}: {error}"));
            match text::nearest(name, presets::names()) {
                _ if Path::new(name).exists() => error,
                Some(preset) => error.hint(format!("did you mean the preset `{preset}`?")),
                None => error.hint(format!("give a file, or one of the presets {}", presets::names().join(", "))),
            }
        })?,
    };
    file::parse(name, &bytes).map_err(Error::usage)
}

/// vLLM's arguments. Where they name no model, they go on top of an export's.
pub fn command(words: Vec<OsString>, settings: &Settings) -> Result<(Command, Option<Import>)> {
    let import = settings.from.as_deref().map(Import::read).transpose()?;
    let mut command = Command::new(words);
    if let Some(import) =
        import.as_ref().filter(|_| command.flags().model().is_none() && command.config_path().is_none())
    {
        command = Command::new(import.command()?).with(&command.text_words());
    }
    let Some(path) = command.config_path().map(Path::new) else { return Ok((command, import)) };
    match config_words(path) {
        Ok(file_words) => Ok((command.with_file(file_words), import)),
        Err(problem) => {
            let path = path.display();
            super::tell(&format!("warning: cannot read vLLM's config file {path}, so it is left to vLLM: {problem}"));
            Ok((command, import))
        }
    }
}

fn config_words(path: &Path) -> std::result::Result<Vec<String>, String> {
    if !path.extension().is_some_and(|ending| ending == "yaml" || ending == "yml") {
        return Err("vLLM takes only a name that ends `.yaml` or `.yml`".into());
    }
    // Reading a FIFO would leave nothing in it for vLLM.
    if path.exists() && !path.is_file() {
        return Err("it is not a regular file".into());
    }
    config_file::expand(&files::read(path, yaml::MOST_BYTES).map_err(|error| error.to_string())?)
}
