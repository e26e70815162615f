use super::prelude::*;
use crate::memory::policy::WORTHWHILE_GAIN;
use crate::memory::{Budget, V0_CHUNKS_ABOVE};
use crate::text::thousands;
use crate::vllm::{Context, Flags};

/// Shortens the context, which also helps the profiling run where that follows the length.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CapContext {}

/// The round length at or below `tokens`.
pub fn round_down(tokens: u64) -> u64 {
    let grain = match tokens {
        ..16_384 => 64,
        16_384..262_144 => 256,
        _ => tokens.next_power_of_two() / 256,
    };
    tokens / grain * grain
}

/// vLLM refuses a context below either of these.
fn least_accepted(flags: &Flags) -> u64 {
    let of_draft = flags.json(flag::SPECULATION).get("max_model_len").and_then(serde_json::Value::as_u64);
    flags.count("long-prefill-token-threshold").max(of_draft).unwrap_or(0)
}

/// V0 would stop chunking at a short length, and then profile a whole request, at a cost of far more cache.
fn cut(scope: &Scope, tokens: u64) -> Move {
    let is_chunked_by_default = scope.knobs.is_v0 && scope.knobs.is_chunked && !scope.flags.has(flag::CHUNKED_PREFILL);
    let length = Move::flag(flag::CONTEXT, tokens);
    if is_chunked_by_default && tokens <= V0_CHUNKS_ABOVE && !scope.demands.keep.contains(flag::CHUNKED_PREFILL) {
        return Move::switch(flag::CHUNKED_PREFILL).and(length);
    }
    length
}

impl Step for CapContext {
    fn about(&self) -> About {
        About {
            name: "cap_context",
            gives_up: "long prompts",
            causes: &[KvCapacity, Activations, UnknownOom],
            flags: &[flag::CONTEXT],
            effect: Effect::Shortens,
            is_risky: false,
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        unless(scope.flags.context() == Context::Auto, "vLLM already fits the context")?;
        let floor = scope.demands.context_floor().max(least_accepted(&scope.flags));
        // Anything above the floor might also be above the model's own limit.
        if !scope.knobs.knows_max_len {
            return Ok(vec![Move::flag(flag::CONTEXT, floor)]);
        }
        unless(scope.knobs.max_len <= floor, "the context is at its floor")?;
        let shorter = |tokens: &u64| (*tokens > floor).then(|| round_down(tokens - 1).max(floor));
        let lengths = std::iter::successors(Some(scope.knobs.max_len.min(1 << 32)), shorter).skip(1);
        Ok(lengths.map(|tokens| cut(scope, tokens)).collect())
    }

    /// `auto` fills the cache with one request, and could exceed a length that the user gave.
    fn delegated(&self, scope: &Scope) -> Option<Move> {
        let (facts, demands) = (scope.facts, scope.demands);
        let is_sound =
            facts.release.is_some_and(|release| release.has(Feature::SoundAutoLength)) && !facts.seen.refuses_auto;
        let is_free = scope.flags.context() == Context::Unset && least_accepted(&scope.flags) == 0;
        let wants_longest = demands.min_concurrency <= 1.0 && demands.budget != Some(Budget::Needed);
        (is_sound && is_free && wants_longest).then(|| Move::flag(flag::CONTEXT, "auto"))
    }

    fn depth(&self, knobs: &Knobs) -> Option<f64> {
        Some(if knobs.knows_max_len { -(knobs.max_len as f64) } else { f64::MIN })
    }

    fn is_useless(&self, _: &Comparison) -> Option<&'static str> {
        None
    }

    fn regained(&self, now: &Knobs, next: &Knobs) -> Option<String> {
        let (longer, context) = (thousands(next.max_len), thousands(now.max_len));
        (next.knows_max_len && next.max_len as f64 >= WORTHWHILE_GAIN * now.max_len as f64)
            .then(|| format!("the cache has room for a context of {longer} tokens, not just {context}"))
    }

    fn price(&self, scope: &Scope, knobs: &Knobs) -> Option<String> {
        let (left, whole) = (knobs.max_len, scope.knobs.max_len);
        (knobs.knows_max_len && scope.knobs.knows_max_len).then(|| {
            format!("{} of {} tokens are left ({}%)", thousands(left), thousands(whole), 100 * left / whole.max(1))
        })
    }
}
