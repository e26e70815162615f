//! What the options, variables and ladder file mean together.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use super::values::LogLevel;
use super::{Given, Proof, file, policy, presets};
use crate::detect::UserPattern;
use crate::ladder::steps::budget::KeepToBudget;
use crate::ladder::steps::target::RunTarget;
use crate::ladder::{Demands, Ladder, Rung};
use crate::scalar::Text;
use crate::vllm::Release;

#[derive(Clone, Debug)]
pub struct Settings {
    pub ladder: Ladder,
    /// The name of the built-in ladder in force, or `None` if a file lists the steps.
    pub preset: Option<&'static str>,
    pub skip: BTreeSet<String>,
    pub allow: BTreeSet<String>,
    pub traces: bool,
    pub explains: bool,
    pub checks: bool,
    pub patterns: Vec<UserPattern>,
    pub vllm: Option<String>,
    /// `None` leaves it to the command and the steps taken.
    pub prove: Option<Proof>,
    pub wait_for_card: Duration,
    pub state_dir: Option<PathBuf>,
    pub fresh: bool,
    pub from: Option<PathBuf>,
    pub events: Option<PathBuf>,
    pub metrics: Option<PathBuf>,
    pub termination_log: Option<PathBuf>,
    pub stall_timeout: Duration,
    pub spin_timeout: Duration,
    pub hang_timeout: Duration,
    pub listen: Option<String>,
    pub stop_timeout: Duration,
    pub runtime_relaunches: usize,
    pub runtime_backoff: Duration,
    pub host_memory_gib: Option<f64>,
    pub gpu: Option<String>,
    pub release: Option<Release>,
    pub gpu_memory_gib: Option<f64>,
    pub gpus: Option<u64>,
}

impl Settings {
    /// Fills in the built-in defaults under what the user gave.
    pub fn new(mut given: Given) -> Self {
        let (steps, patterns) = (given.steps.take(), std::mem::take(&mut given.patterns));
        let values = Given::defaults().under(given);
        let implied = [Rung::new(RunTarget {}, None), Rung::new(KeepToBudget {}, None)];
        let implied = implied.map(|rung| Rung { is_implied: true, ..rung });
        let path = |path: Option<Text>| path.map(|path| PathBuf::from(path.0));
        Self {
            preset: steps.is_none().then_some("default"),
            ladder: Ladder {
                rungs: implied.into_iter().chain(steps.map_or_else(default_steps, |steps| steps.0)).collect(),
                demands: Demands {
                    min_context: values.min_context.unwrap_or_default().0,
                    min_concurrency: values.min_concurrency.unwrap_or_default().0,
                    keep: values.keep.unwrap_or_default().0.into_iter().map(|name| name.0).collect(),
                    target: values.target,
                    budget: values.budget,
                    min_speed: values.min_speed.map(|speed| speed.0),
                },
                ruled_out: BTreeSet::new(),
                max_launches: values.max_launches.unwrap_or_default().0 as u32,
            },
            skip: values.skip.unwrap_or_default().set(),
            allow: values.allow.unwrap_or_default().set(),
            traces: values.log == Some(LogLevel::Debug),
            explains: values.explain.unwrap_or_default().0,
            checks: values.check.unwrap_or_default().0,
            patterns: patterns.compiled(),
            vllm: values.vllm.map(|command| command.0),
            prove: values.prove,
            wait_for_card: values.wait_for_card.unwrap_or_default().duration(),
            state_dir: path(values.state_dir),
            fresh: values.fresh.unwrap_or_default().0,
            from: path(values.from),
            events: path(values.events),
            metrics: path(values.metrics),
            termination_log: path(values.termination_log),
            stall_timeout: values.stall_timeout.unwrap_or_default().duration(),
            spin_timeout: values.spin_timeout.unwrap_or_default().duration(),
            hang_timeout: values.hang_timeout.unwrap_or_default().duration(),
            listen: values.listen.map(|address| address.0),
            stop_timeout: values.stop_timeout.unwrap_or_default().duration(),
            runtime_relaunches: values.runtime_relaunches.unwrap_or_default().0 as usize,
            runtime_backoff: values.runtime_backoff.unwrap_or_default().duration(),
            host_memory_gib: values.host_memory.map(|size| size.0),
            gpu: values.gpu.map(|name| name.0),
            release: values.release,
            gpu_memory_gib: values.gpu_memory.map(|size| size.0),
            gpus: values.gpus.map(|count| count.0),
        }
    }

    /// Applies `skip` and `allow`, to the steps of this preset or of a file.
    pub fn with_policy(mut self, preset: Option<&'static str>) -> Result<Self, String> {
        let (implied, listed): (Vec<_>, Vec<_>) = self.ladder.rungs.into_iter().partition(|rung| rung.is_implied);
        self.ladder.rungs = [implied, policy::apply(listed, &self.skip, &self.allow)?].concat();
        self.ladder.ruled_out.clone_from(&self.skip);
        // What a preset lacks, it leaves out on purpose. A file may only be older than the step.
        if preset.is_some_and(|name| name != "default") {
            let is_missing = |usual: &Rung| !self.ladder.rungs.iter().any(|rung| rung.name() == usual.name());
            let missing: Vec<_> =
                default_steps().into_iter().filter(is_missing).map(|rung| rung.name().to_owned()).collect();
            self.ladder.ruled_out.extend(missing);
        }
        Ok(Self { preset: preset.or(self.preset), ..self })
    }
}

fn default_steps() -> Vec<Rung> {
    let built_in = file::parse("default", presets::DEFAULT.as_bytes()).expect("the default ladder is valid");
    built_in.steps.unwrap_or_default().0
}
