//! Lets as many sequences run as the user's target has. It is on every ladder, and in no file.

use super::prelude::*;
use crate::detect::{Cause, Diagnosis};

#[derive(Debug, Serialize)]
pub struct RunTarget {}

impl Step for RunTarget {
    fn about(&self) -> About {
        About {
            name: "target",
            gives_up: "nothing",
            causes: &[Cause::None, KvCapacity],
            flags: &[flag::SEQS, flag::BATCH, flag::CONTEXT],
            loss: Loss::AskedFor,
            is_risky: false,
            ..About::PLAIN
        }
    }

    fn cure(&self, scope: &Scope, _: &Diagnosis) -> Option<Cure> {
        let (target, knobs) = (scope.demands.target?, &scope.knobs);
        let is_short =
            |name, value, wanted| (value < wanted && !scope.flags.has(name)).then(|| Move::flag(name, wanted));
        // A model may take more than the length that it has by default.
        let limit = scope.facts.model().and_then(|model| model.length).map_or(0, |length| length.limit);
        let settings = [
            is_short(flag::SEQS, knobs.seqs, target.requests),
            is_short(flag::BATCH, knobs.batch, target.requests),
            is_short(flag::CONTEXT, knobs.max_len, target.tokens).filter(|_| target.tokens <= limit),
        ];
        let why = format!("the target is {target}, and vLLM would run {} of up to {}", knobs.seqs, knobs.max_len);
        Some(Cure { setting: settings.into_iter().flatten().reduce(Move::and)?, why })
    }

    fn is_taken_in(&self, _: &crate::vllm::Flags, _: &std::collections::BTreeMap<String, String>) -> bool {
        false
    }

    fn is_useless(&self, _: &Comparison) -> Option<&'static str> {
        None
    }
}
