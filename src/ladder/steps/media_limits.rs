//! Writes `--limit-mm-per-prompt`, for the steps that set it.

use serde_json::Value;

use super::prelude::*;

pub const MODALITIES: &[&str] = &["image", "video", "audio"];

/// Holds these modalities to `most`, keeping the user's lower counts and other options.
pub fn capped(scope: &Scope, modalities: &[&str], most: u64) -> Move {
    let mut limits = scope.flags.media_limits();
    for name in modalities {
        let limit = limits.entry(*name).or_insert(most.into());
        let count = if limit.is_object() { &mut limit["count"] } else { limit };
        *count = count.as_u64().unwrap_or(most).min(most).into();
    }
    if scope.facts.has(Feature::JsonMediaLimits) {
        return Move::flag(flag::MEDIA_LIMIT, Value::Object(limits));
    }
    let pairs: Vec<_> = limits.iter().map(|(name, count)| format!("{name}={count}")).collect();
    Move::flag(flag::MEDIA_LIMIT, pairs.join(","))
}
