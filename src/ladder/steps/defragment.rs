use std::collections::BTreeMap;

use super::prelude::*;
use crate::detect::{Diagnosis, Figure, Sign};
use crate::vllm::Flags;

/// torch up to 2.9 reads only the first name, and vLLM 0.35 prefers the second.
pub const VARIABLES: [&str; 2] = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"];
pub const ROCM_VARIABLE: &str = "PYTORCH_HIP_ALLOC_CONF";
const OPTION: &str = "expandable_segments:True";

/// Lets torch use the memory that it holds in pieces, where the figures show fragmentation.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Defragment {}

impl Step for Defragment {
    fn about(&self) -> About {
        About {
            name: "defragment",
            gives_up: "custom all-reduce, under tensor parallelism",
            causes: &[Weights, Activations, KvAllocation, GraphCapture, Warmup, RuntimeOom],
            excludes: &["allotted_gpus", "tensor_parallel", "pipeline_parallel"],
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        unless(scope.facts.is_wsl || scope.facts.shows(Sign::Wsl), "expandable segments break under WSL")?;
        let users = [VARIABLES[1], VARIABLES[0], ROCM_VARIABLE].into_iter().filter_map(|name| scope.variable(name));
        let mut options: Vec<&str> = Vec::new();
        for value in users.map(str::trim).filter(|value| !value.is_empty()) {
            if !options.contains(&value) {
                options.push(value);
            }
        }
        let is_chosen = |options: &&str| options.contains("expandable_segments") || options.contains("cudaMallocAsync");
        unless(options.iter().any(is_chosen), "the allocator's mode is already set")?;
        let is_refused = scope.flags.has("kv-transfer-config")
            || scope.flags.is_on("enable-sleep-mode") && !scope.facts.has(Feature::ExpandableWithSleep);
        unless(is_refused, "vLLM refuses it with these flags")?;
        options.push(OPTION);
        let env = VARIABLES.map(|name| (name.to_owned(), options.join(","))).into();
        // vLLM's own all-reduce cannot share memory that was mapped this way.
        let is_parallel = scope.knobs.split.tensor > 1 && !scope.flags.is_on("disable-custom-all-reduce");
        Ok(vec![Move { env, ..if is_parallel { Move::switch("disable-custom-all-reduce") } else { Move::default() } }])
    }

    fn cure(&self, scope: &Scope, log: &Diagnosis) -> Option<Cure> {
        let setting = self.moves(scope).ok().filter(|_| log.is_fragmented())?.pop()?;
        let why = format!(
            "torch held {:.2} GiB unused, and the allocation lacked {:.2}",
            log.figure(Figure::ReservedUnallocatedGib)?,
            log.lacked_gib().or(log.figure(Figure::TriedGib))?
        );
        Some(Cure { setting, why })
    }

    fn is_taken_in(&self, _: &Flags, env: &BTreeMap<String, String>) -> bool {
        env.get(VARIABLES[0]).is_some_and(|options| options.contains(OPTION))
    }
}
