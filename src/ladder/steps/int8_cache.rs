use std::collections::BTreeMap;

use super::fp8_cache::check_uncompressed;
use super::prelude::*;
use crate::vllm::Flags;

const DTYPE: &str = "int8_per_token_head";

/// Stores the cache in 8 bits with a scale for each head and token, which needs no calibration.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Int8Cache {}

impl Step for Int8Cache {
    fn about(&self) -> About {
        About {
            name: "int8_cache",
            gives_up: "a little accuracy, and the faster attention kernels",
            causes: &[KvCapacity, UnknownOom],
            flags: &[flag::CACHE_DTYPE],
            is_lossy: true,
            is_slower: true,
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        scope.needs(Feature::PerTokenHeadCache)?;
        check_uncompressed(scope)?;
        unless(scope.facts.model().is_some_and(|model| model.has_latent_attention), "latent attention lacks it")?;
        unless(scope.facts.is_cpu(), "the CPU backend lacks it")?;
        Ok(vec![Move::flag(flag::CACHE_DTYPE, DTYPE)])
    }

    fn is_taken_in(&self, flags: &Flags, _: &BTreeMap<String, String>) -> bool {
        flags.text(flag::CACHE_DTYPE) == Some(DTYPE)
    }
}
