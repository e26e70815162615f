use super::prelude::*;
use crate::scalar::Count;

const SLOTS: &str = "max-loras";

/// Keeps fewer LoRA adapters on the card at once. Their rank stays, since vLLM refuses an adapter above it.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct FewerLoras {
    /// The fewest adapters in a batch
    min: Count<1, 65_536>,
}

impl Default for FewerLoras {
    fn default() -> Self {
        Self { min: Count(1) }
    }
}

impl Step for FewerLoras {
    fn about(&self) -> About {
        About {
            name: "fewer_loras",
            gives_up: "adapters in one batch",
            causes: CURED_BY_SMALLER_WEIGHTS,
            flags: &[SLOTS],
            is_risky: false,
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        let slots = scope.knobs.lora.ok_or("LoRA is off")?.slots;
        let is_static = scope.flags.has("max-cpu-loras") && scope.knobs.split.data > 1;
        unless(is_static, "under data parallelism vLLM may need as many slots as your `--max-cpu-loras`")?;
        Ok(halvings(slots, self.min.0).map(|slots| Move::flag(SLOTS, slots)).collect())
    }

    fn depth(&self, knobs: &Knobs) -> Option<f64> {
        Some(-(knobs.lora?.slots as f64))
    }
}
