//! Reads what a command is given: options, variables, the ladder file and vLLM's own config file.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::ArgMatches;

use crate::config::options::{OPTIONS, VARIABLE_PREFIX};
use crate::config::{Given, Settings, file, policy, presets};
use crate::exit::{Error, Result};
use crate::host::gpus::Gpu;
use crate::host::{self, cards, files};
use crate::records::Import;
use crate::vllm::{Command, config_file};
use crate::{report, text, yaml};

pub fn settings(command: &str, matches: &ArgMatches) -> Result<Settings> {
    let given = given(command, matches)?;
    let name = given.config.as_ref().map_or("default", |name| &name.0);
    let preset = presets::find(name).map(|(name, _)| name);
    if let Some(problem) = kept_step(&given) {
        return Err(Error::usage(problem));
    }
    let mut values = ladder_file(name)?.under(given);
    for path in values.paths() {
        *path = expand_tilde(path).to_string_lossy().into();
    }
    let settings = Settings::new(values).with_policy(preset).map_err(Error::usage)?;
    if settings.traces {
        report::enable_debug();
    }
    Ok(settings)
}

fn kept_step(given: &Given) -> Option<String> {
    given.keep.iter().flat_map(|names| &names.0).find_map(|name| policy::kept_step(&name.0))
}

/// The card of `--ladder-gpu` and `--ladder-gpu-memory`.
pub fn assumed_gpu(settings: &Settings) -> Result<Option<Gpu>> {
    if settings.gpu.as_ref().is_some_and(|name| name.contains(',')) {
        return Err(
            Error::usage("`--ladder-gpu` takes only one card here").hint("`plan` compares several for one server")
        );
    }
    cards::assumed(settings).map_err(|problem| {
        Error::usage(problem).hint("name one of these, or give only a size with `--ladder-gpu-memory`")
    })
}

/// No shell expands the tilde in a file, a unit or `--option=~/x`.
fn expand_tilde(path: &str) -> PathBuf {
    std::env::home_dir().zip(path.strip_prefix("~/")).map_or_else(|| path.into(), |(home, below)| home.join(below))
}

/// Where to report a mistake in the settings, and so without the ladder file.
pub fn termination_log(matches: &ArgMatches) -> Option<PathBuf> {
    let option = OPTIONS.iter().find(|option| option.name == "termination_log")?;
    let given = matches.get_one::<String>(option.name).cloned().or_else(|| host::variable(&option.variable()));
    given.as_deref().or(option.default).map(expand_tilde)
}

/// Options over variables. A variable that this command has no use for is ignored, so one environment suits all.
pub fn given(command: &str, matches: &ArgMatches) -> Result<Given> {
    warn_of_unknown_variables();
    let (mut variables, mut options) = (Given::default(), Given::default());
    for option in OPTIONS.iter().filter(|option| option.commands.contains(&command)) {
        let set = |given: &mut Given, text: &str, source: String| {
            (option.set)(given, text).map_err(|problem| Error::usage(format!("{source}: {problem}")))
        };
        // `config check` has only one of these options, and under the name `vllm` none was parsed.
        let typed = matches.try_get_many::<String>(option.name).unwrap_or_default();
        let typed: Vec<&str> = typed.unwrap_or_default().map(String::as_str).collect();
        if option.name == "config" && typed.iter().any(|name| *name != typed[0]) {
            let error = Error::usage("`--ladder-config` is given twice, and only one ladder can be in force");
            return Err(error.hint("give one, and change it with `--ladder-skip` and `--ladder-allow`"));
        }
        if let Some(last) = typed.last() {
            let text = if option.is_list() { typed.join(",") } else { (*last).to_owned() };
            set(&mut options, &text, format!("--{}", option.long()))?;
        }
        if let Some(text) = host::variable(&option.variable()).filter(|_| typed.is_empty() || option.is_list()) {
            set(&mut variables, &text, option.variable())?;
        }
    }
    Ok(variables.under(options))
}

/// Only a near miss gets a warning: Kubernetes sets many such names for a Service called vllm-ladder.
fn warn_of_unknown_variables() {
    for (name, _) in host::variables() {
        let Some(stem) = name.strip_prefix(VARIABLE_PREFIX).map(str::to_lowercase) else { continue };
        let near = text::nearest(&stem, OPTIONS.iter().map(|option| option.name));
        if let Some(near) =
            near.filter(|near| (1..=3).contains(&strsim::damerau_levenshtein(near, &stem)) && !stem.starts_with("port"))
        {
            super::tell(&format!("warning: ignoring {name}; did you mean {VARIABLE_PREFIX}{}?", near.to_uppercase()));
        }
    }
}

/// A preset's name wins over a file of that name, which `./` reaches.
pub fn ladder_file(name: &str) -> Result<Given> {
    let path = expand_tilde(name);
    let bytes = match presets::named(name) {
        Some(preset) => preset.into(),
        None => files::read(&path, yaml::MOST_BYTES).map_err(|error| {
            let error = Error::usage(format!("cannot read the ladder file {name}: {error}"));
            match text::nearest(name, presets::names()) {
                _ if path.exists() => error,
                Some(preset) => error.hint(format!("did you mean the preset `{preset}`?")),
                None => error.hint(format!("give a file, or one of the presets {}", presets::names().join(", "))),
            }
        })?,
    };
    let given = file::parse(name, &bytes).map_err(Error::usage)?;
    // A file that has opened before must still open.
    if let Some(problem) = kept_step(&given) {
        super::tell(&format!("warning: {name}: {problem}"));
    }
    Ok(given)
}

/// vLLM's arguments. Where they name no model, they go on top of an export's.
pub fn command(words: Vec<OsString>, settings: &Settings) -> Result<(Command, Option<Import>)> {
    let import = settings.from.as_deref().map(Import::read).transpose()?;
    let mut command = Command::typed(words);
    if let Some(import) =
        import.as_ref().filter(|_| command.flags().model().is_none() && command.config_path().is_none())
    {
        command = Command::new(import.command()?).in_form(command.form().clone()).with(&command.text_words());
    }
    let command = with_config_file(command);
    match settings.ladder.demands.target.and_then(|target| target.forbidden_by(command.flags())) {
        Some(conflict) => Err(Error::usage(conflict).hint("raise that flag, leave it out, or lower `--ladder-target`")),
        None => Ok((command, import)),
    }
}

fn with_config_file(command: Command) -> Command {
    let Some(path) = command.config_path().map(Path::new) else { return command };
    match config_words(path) {
        Ok(file_words) => command.with_file(file_words),
        Err(problem) => {
            let path = path.display();
            super::tell(&format!("warning: cannot read vLLM's config file {path}, so it is left to vLLM: {problem}"));
            command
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
