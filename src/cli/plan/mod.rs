//! `plan`: the first decision of a climb, without its launch.

mod division;
mod shared;
mod single;
mod table;
mod text;

use std::ffi::OsString;

use clap::ArgMatches;
use serde_json::{Value, json};
use strum::Display;

use super::definition::wants_json;
use super::inputs;
use crate::config::Settings;
use crate::exit::{self, Error, Result};
use crate::host::gpus::Gpu;
use crate::host::install::{self, Install};
use crate::ladder::{Climb, PlanFigures};
use crate::report::{Reporter, Sinks};
use crate::supervise::Boot;

pub use shared::run as run_shared;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
enum Answer {
    #[default]
    Fits,
    NeedsChanges,
    DoesNotFit,
    Unknown,
}

pub fn run(matches: &ArgMatches, words: &[OsString]) -> Result<u8> {
    let settings = inputs::settings("plan", matches)?;
    let reporter = Reporter::console(&Sinks::new(true));
    let names: Vec<&str> =
        settings.gpu.iter().flat_map(|list| list.split(',')).map(str::trim).filter(|name| !name.is_empty()).collect();
    let with_table = wants_json(matches) || settings.explains && names.len() <= 1;
    let plan_for = |gpu: Option<&str>| {
        let settings = Settings { gpu: gpu.map(str::to_owned), ..settings.clone() };
        Ok(single::Plan::of(prepare(&settings, words.to_vec(), &reporter)?, &settings, with_table))
    };
    let cards = if names.is_empty() { vec![None] } else { names.iter().copied().map(Some).collect() };
    let plans = cards.into_iter().map(plan_for).collect::<Result<Vec<_>>>()?;
    super::flush(&reporter)?;
    super::print(&match (plans.as_slice(), wants_json(matches)) {
        ([plan], true) => format!("{:#}\n", plan.json()),
        ([plan], false) => text::of_plan(plan, settings.explains),
        (_, true) => {
            let card = |(name, plan): (&&str, &single::Plan)| {
                let mut card = json!({ "gpu": name });
                crate::json::merge(&mut card, plan.json());
                card
            };
            format!("{:#}\n", json!({ "schema": 1, "cards": names.iter().zip(&plans).map(card).collect::<Vec<_>>() }))
        }
        (_, false) => text::of_cards(&names, &plans),
    })?;
    let is_refused = plans.iter().any(|plan| !plan.problems.is_empty());
    Ok(exit_code(&settings, is_refused, plans.iter().any(|plan| plan.fit == Answer::DoesNotFit)))
}

fn exit_code(settings: &Settings, is_refused: bool, is_too_large: bool) -> u8 {
    if settings.checks && is_refused {
        exit::USAGE
    } else if settings.checks && is_too_large {
        exit::DOES_NOT_FIT
    } else {
        exit::OK
    }
}

fn figures(climb: &Climb) -> PlanFigures {
    PlanFigures::of(&climb.situation(), climb.plan())
}

fn gpu_json(gpu: &Gpu) -> Value {
    json!({ "name": gpu.name, "total_gib": gpu.total_gib, "free_gib": gpu.free_gib, "holders": gpu.holders })
}

fn prepare(settings: &Settings, words: Vec<OsString>, reporter: &Reporter) -> Result<Boot> {
    inputs::assumed_gpu(settings)?;
    let (command, import) = inputs::command(words, settings)?;
    // Planning needs no vLLM; without one the release is unknown.
    let install = match install::find_for(&command, settings.vllm.as_deref()) {
        Err(error) if error.code == exit::NO_VLLM && settings.vllm.is_none() => Install::default(),
        found => found?,
    };
    let ranks = command.flags().ranks();
    if let Some(gpus) = settings.gpus.filter(|gpus| *gpus < ranks) {
        return Err(Error::usage(format!("the command needs {ranks} GPUs, and `--ladder-gpus` gives it {gpus}")));
    }
    super::block_on(async {
        let boot = Boot::prepare(command, install, import.as_ref(), settings, reporter, false).await;
        reporter.flush().await;
        Ok(boot)
    })
}
