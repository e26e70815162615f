use serde_json::Value;

use super::prelude::*;

/// Drafts fewer tokens, and then stops using a draft that has weights.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SmallerDraft {}

impl Step for SmallerDraft {
    fn about(&self) -> About {
        About {
            name: "smaller_draft",
            gives_up: "decode speed",
            causes: CURED_BY_SMALLER_WEIGHTS,
            flags: &[flag::SPECULATION],
            is_slower: true,
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        let config = scope.flags.json(flag::SPECULATION);
        unless(config.is_empty() || scope.knobs.draft_tokens == 0, "no `--speculative-config` asks for a draft")?;
        let with_tokens = |tokens: u64| {
            let mut config = config.clone();
            config.insert("num_speculative_tokens".into(), tokens.into());
            Move::flag(flag::SPECULATION, Value::Object(config))
        };
        // vLLM reads this word as no config at all.
        Ok(halvings(scope.knobs.draft_tokens, 1)
            .map(with_tokens)
            .chain([Move::flag(flag::SPECULATION, "None")])
            .collect())
    }

    fn depth(&self, knobs: &Knobs) -> Option<f64> {
        Some(-(knobs.draft_tokens as f64))
    }

    fn price(&self, scope: &Scope, knobs: &Knobs) -> Option<String> {
        Some(format!("{} tokens are drafted at a time, not {}", knobs.draft_tokens, scope.knobs.draft_tokens))
    }
}
