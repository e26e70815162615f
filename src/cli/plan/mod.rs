//! `plan`: the first decision of a climb, without its launch.

mod division;
mod shared;
mod single;
mod table;

use std::ffi::OsString;

use clap::ArgMatches;
use serde_json::{Value, json};

use super::definition::wants_json;
use super::inputs;
use crate::config::Settings;
use crate::exit::{self, Error, Result};
use crate::host::cards;
use crate::host::gpus::Gpu;
use crate::host::install::{self, Install};
use crate::ladder::{Climb, PlanFigures};
use crate::report::{Reporter, Sinks};
use crate::supervise::Boot;

pub use shared::run as run_shared;

pub fn run(matches: &ArgMatches, words: Vec<OsString>) -> Result<u8> {
    let settings = inputs::settings("plan", matches)?;
    let plan = single::Plan::of(prepare(&settings, words, &Reporter::console(&Sinks::new(true)))?);
    super::print(&if wants_json(matches) { plan.json() } else { plan.text() })
}

fn figures(climb: &Climb) -> PlanFigures {
    PlanFigures::of(&climb.situation(), climb.plan())
}

fn gpu_json(gpu: &Gpu) -> Value {
    json!({ "name": gpu.name, "total_gib": gpu.total_gib, "free_gib": gpu.free_gib, "holders": gpu.holders })
}

fn prepare(settings: &Settings, words: Vec<OsString>, reporter: &Reporter) -> Result<Boot> {
    cards::assumed(settings).map_err(|problem| {
        Error::usage(problem).hint("name one of these, or give only a size with `--ladder-gpu-memory`")
    })?;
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
