use super::prelude::*;
use crate::ladder::step::Waiting;
use crate::scalar::{Count, Seconds};

/// Changes no flag: tries again while another process is releasing memory.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Wait {
    /// The longest wait while memory is being released
    timeout: Seconds,
    /// Launches with unchanged flags
    retries: Count<0, 10>,
}

impl Default for Wait {
    fn default() -> Self {
        Self { timeout: Seconds(30.0), retries: Count(2) }
    }
}

impl Step for Wait {
    fn about(&self) -> About {
        About {
            name: "wait",
            gives_up: "seconds",
            causes: &[GpuBusy, Weights, Activations, KvCapacity, KvAllocation, GraphCapture, Warmup, UnknownOom],
            waiting: Some(Waiting { timeout: self.timeout.duration(), retries: self.retries.0 }),
            ..About::PLAIN
        }
    }
}
