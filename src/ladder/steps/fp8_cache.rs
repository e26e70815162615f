use std::collections::BTreeMap;

use super::prelude::*;
use crate::detect::{Figure, Sign};
use crate::scalar::Text;
use crate::vllm::Flags;

/// The longest context for which an fp8 cache is trusted on Hopper in older releases. It is a guess: retrieval fell
/// from 91% to 13% at 128K, and no shorter length was published.
const SOUND_ON_HOPPER: u64 = 32_768;

/// Stores the cache in 8 bits.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Fp8Cache {
    /// The 8-bit cache type
    dtype: Text,
}

impl Default for Fp8Cache {
    fn default() -> Self {
        Self { dtype: Text("fp8".into()) }
    }
}

pub fn check_uncompressed(scope: &Scope) -> Result<(), &'static str> {
    unless(scope.knobs.cache_type.is_compressed(), "the cache is compressed already")?;
    unless(scope.facts.is_preloaded(), "preloaded weights are tied to their cache type")?;
    unless(scope.flags.has("num-gpu-blocks-override"), "the cache is fixed in blocks")
}

/// The answer check is short, and cannot see the damage that these are published to do.
fn check_long_answers(scope: &Scope) -> Result<(), &'static str> {
    let facts = scope.facts;
    let is_long = scope.knobs.profiled_len.is_none_or(|tokens| tokens > SOUND_ON_HOPPER);
    let is_at_risk = facts.may_be_hopper() && is_long && !facts.has(Feature::SoundFp8CacheOnHopper);
    unless(is_at_risk, "on Hopper this release loses the thread of long prompts with it")?;
    let is_glm_flash = facts.model().is_some_and(|model| model.family == "glm4_moe_lite");
    unless(
        is_glm_flash && !facts.has(Feature::SoundFp8CacheForGlmFlash),
        "this release ruins this model's answers with it",
    )
}

impl Step for Fp8Cache {
    fn about(&self) -> About {
        About {
            name: "fp8_cache",
            gives_up: "a little accuracy",
            causes: &[KvCapacity, UnknownOom],
            flags: &[flag::CACHE_DTYPE],
            is_lossy: true,
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        check_uncompressed(scope)?;
        let (facts, model) = (scope.facts, scope.facts.model());
        // A checkpoint that has scales turns the fp8 cache on by itself.
        let is_qwen2 = model.map_or(scope.facts.shows(Sign::Qwen2), |model| model.family.starts_with("qwen2"));
        unless(is_qwen2, "Qwen2 and 2.5 answer nonsense with an fp8 cache that has no scales")?;
        let is_supported = scope.capability().is_none_or(|capability| match capability {
            // Elsewhere these releases fall back to the V0 engine, which is another server than the user asked for.
            _ if facts.has(Feature::V1Engine) && !facts.has(Feature::Fp8CacheOnV1) => capability.0 == 9,
            // Latent attention needs the Triton back end, which has fp8 from 8.9.
            _ if model.is_some_and(|model| model.has_latent_attention) => capability >= (8, 9),
            _ => capability >= (8, 0),
        });
        unless(!is_supported, "this release has no fp8 cache on this card")?;
        check_long_answers(scope)?;
        Ok(vec![Move::flag(flag::CACHE_DTYPE, &self.dtype.0)])
    }

    fn is_taken_in(&self, flags: &Flags, _: &BTreeMap<String, String>) -> bool {
        flags.text(flag::CACHE_DTYPE).is_some_and(|dtype| dtype.starts_with("fp8"))
    }

    fn is_useless(&self, launches: &Comparison) -> Option<&'static str> {
        let needs_as_much = launches.is_same(Figure::MaxSeqLen)
            && launches.both(Figure::KvNeededGib).is_some_and(|(before, after)| after > 0.95 * before);
        needs_as_much.then_some("it changed nothing")
    }

    fn is_harmful(&self, launches: &Comparison) -> Option<&'static str> {
        let is_same_figure = launches.before.shows(Sign::AfterWarmup) == launches.after.shows(Sign::AfterWarmup);
        let holds_fewer = launches.both(Figure::EstimatedMaxLen).is_some_and(|(before, after)| after < before);
        (holds_fewer && is_same_figure && launches.is_alone).then_some("its backend took more than it saved")
    }

    fn check(&self) -> Result<(), String> {
        match self.dtype.0.as_str() {
            dtype if dtype.starts_with("fp8") => Ok(()),
            dtype => Err(format!("`{dtype}` is not an fp8 type, such as `fp8` or `fp8_e5m2`")),
        }
    }
}
