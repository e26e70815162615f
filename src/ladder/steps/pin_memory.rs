use std::collections::BTreeMap;

use super::prelude::*;
use crate::detect::{Cause, Diagnosis, Sign};
use crate::vllm::Flags;

pub const VARIABLE: &str = "VLLM_WSL2_ENABLE_PIN_MEMORY";

/// Lets vLLM pin host memory under WSL2, where it failed for the lack of that.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PinMemory {}

impl Step for PinMemory {
    fn about(&self) -> About {
        About {
            name: "pin_memory",
            gives_up: "some of the RAM that Windows lets WSL2 pin",
            causes: &[Cause::Other, Cause::FlagRejected],
            is_risky: false,
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        scope.needs(Feature::PinningUnderWsl)?;
        unless(scope.variable(VARIABLE).is_some(), "its variable is already set")?;
        Ok(vec![Move::variable(VARIABLE, 1)])
    }

    fn cure(&self, scope: &Scope, log: &Diagnosis) -> Option<Cure> {
        let is_needed = log.shows(Sign::NeedsPinning) && log.shows(Sign::CannotPin);
        let setting = self.moves(scope).ok().filter(|_| is_needed)?.pop()?;
        Some(Cure { setting, why: "vLLM needs pinned memory here, and under WSL2 pins 0 GiB unless told to".into() })
    }

    fn is_taken_in(&self, _: &Flags, env: &BTreeMap<String, String>) -> bool {
        env.get(VARIABLE).is_some_and(|value| value == "1")
    }
}
