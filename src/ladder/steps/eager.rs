use super::prelude::*;

/// Runs without compiled code and CUDA graphs.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Eager {}

impl Step for Eager {
    fn about(&self) -> About {
        About {
            name: "eager",
            gives_up: "decode speed",
            causes: &[GraphCapture, Warmup, KvCapacity, UnknownOom],
            flags: &[flag::EAGER],
            loss: Loss::Speed,
            is_risky: false,
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        unless(scope.knobs.is_eager || scope.facts.is_cpu(), "no graphs are captured")?;
        let is_adaptive = scope.flags.json(flag::SPECULATION).get("enable_adaptive_verification") == Some(&true.into());
        unless(is_adaptive, "adaptive verification needs graphs")?;
        Ok(vec![Move::switch(flag::EAGER)])
    }

    fn regained(&self, now: &Knobs, next: &Knobs) -> Option<String> {
        (now.is_eager && !next.is_eager).then(|| "the card has room for CUDA graphs".into())
    }
}
