use std::collections::BTreeMap;

use super::offload::{self, PARAMETERS};
use super::prelude::*;
use crate::detect::{Figure, Sign};
use crate::memory::policy::RAM_FOR_A_RANK_GIB;
use crate::model::EMBEDDINGS;
use crate::vllm::Flags;

const PINS_UNDER_WSL: &str = "VLLM_WSL2_ENABLE_PIN_MEMORY";

/// Keeps the input embeddings in the host's RAM. A token reads only one row of them.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OffloadEmbeddings {}

impl Step for OffloadEmbeddings {
    fn about(&self) -> About {
        About {
            name: "offload_embeddings",
            gives_up: "some of the host's RAM",
            causes: CURED_BY_SMALLER_WEIGHTS,
            flags: &[flag::OFFLOAD, PARAMETERS],
            // vLLM has one amount, and spends it on the layers first.
            excludes: &["offload_experts", "cpu_offload"],
            is_slower: true,
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        let (facts, knobs) = (scope.facts, &scope.knobs);
        unless(!facts.surely_has(Feature::EmbeddingOffload), "this release of vLLM lacks it")?;
        offload::check_possible(scope)?;
        unless(knobs.offload_gib > 0.0 || scope.flags.has(PARAMETERS), "an offload in force says what moves")?;
        let may_pin = !facts.is_wsl && !facts.shows(Sign::CannotPin) || scope.variable(PINS_UNDER_WSL) == Some("1");
        unless(!may_pin, "it needs pinned memory, which is off under WSL2")?;
        let table_gib =
            facts.model().ok_or("no config tells whether the embeddings are tied")?.embeddings_gib(&knobs.load())?;
        // vLLM moves the table only if all of it fits the amount, with the rows that pad it.
        let amount_gib = (table_gib * 10.0 + 0.1).ceil() / 10.0;
        // torch hands out pinned memory in powers of two.
        let pinned_gib = table_gib.log2().ceil().exp2();
        let lacks_ram = offload::ram_for_a_rank(scope).is_some_and(|gib| gib - RAM_FOR_A_RANK_GIB < pinned_gib);
        let was_too_large = facts.seen.offload_too_large_gib.is_some_and(|gib| gib <= amount_gib);
        unless(lacks_ram || was_too_large, "the host has no RAM for it")?;
        Ok(vec![Move::flag(PARAMETERS, EMBEDDINGS).and(Move::flag(flag::OFFLOAD, amount_gib))])
    }

    fn is_taken_in(&self, flags: &Flags, _: &BTreeMap<String, String>) -> bool {
        flags.values(PARAMETERS) == [EMBEDDINGS]
    }

    fn is_useless(&self, launches: &Comparison) -> Option<&'static str> {
        launches.is_same(Figure::WeightsGib).then_some("it changed nothing")
    }

    fn price(&self, _: &Scope, _: &Knobs) -> Option<String> {
        Some("one row crosses the bus for each token, at a cost in speed that was not measured".into())
    }
}
