use std::collections::BTreeMap;

use super::prelude::*;
use crate::detect::{Cause, Diagnosis, Sign};
use crate::vllm::Flags;

pub const VARIABLE: &str = "MAX_JOBS";
/// The RAM for one compiler of a large kernel. It is a guess.
const GIB_FOR_A_JOB: f64 = 8.0;
const MOST_JOBS: u64 = 4;

/// Builds kernels with fewer compilers at once, after the host killed one.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FewerJobs {}

impl Step for FewerJobs {
    fn about(&self) -> About {
        About {
            name: "fewer_jobs",
            gives_up: "the speed of the first start",
            causes: &[Cause::HostMemory],
            is_risky: false,
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        let now = scope.variable(VARIABLE).and_then(|jobs| jobs.trim().parse::<u64>().ok());
        unless(now.is_some_and(|jobs| jobs <= 1), "kernels are already built one at a time")?;
        let by_ram = scope.facts.host_free_gib.map_or(MOST_JOBS, |free| (free / GIB_FOR_A_JOB) as u64);
        Ok(vec![Move::variable(VARIABLE, now.map_or(by_ram, |jobs| by_ram.min(jobs / 4)).clamp(1, MOST_JOBS))])
    }

    fn cure(&self, scope: &Scope, log: &Diagnosis) -> Option<Cure> {
        let setting = self.moves(scope).ok().filter(|_| log.shows(Sign::BuildKilled))?.pop()?;
        let why = format!("the host killed a compiler, of which each can take about {GIB_FOR_A_JOB} GiB of RAM");
        Some(Cure { setting, why })
    }

    fn is_taken_in(&self, _: &Flags, env: &BTreeMap<String, String>) -> bool {
        env.contains_key(VARIABLE)
    }
}
