use serde_json::{Map, Value};

use crate::config::shape::{Field, Kind};
use crate::detect::Cause::{Activations, KvCapacity, UnknownOom};

use crate::ladder::step::{Move, Scope, Step, quarterings};
use crate::vllm::{Flags, flag};

pub static STEP: Step = Step {
    name: "limit_media",
    gives_up: "many-image prompts",
    causes: &[Activations, KvCapacity, UnknownOom],
    flags: &[flag::MEDIA_LIMIT],
    limits: &[Field::scalar("min", Kind::Count(1, 999), "The fewest items of each kind in a prompt").or("1")],
    moves,
    depth: Some(|setup, _| quarterings(setup.media_limit.unwrap_or(16) as f64)),
    ..Step::PLAIN
};

const MODALITIES: [&str; 3] = ["image", "video", "audio"];

/// Up to 0.9 the limits may be written `image=2,video=0`.
fn given(flags: &Flags) -> Map<String, Value> {
    let pair = |pair: &str| {
        pair.split_once('=').and_then(|(name, count)| Some((name.trim().to_owned(), count.trim().parse().ok()?)))
    };
    let pairs = flags.text(flag::MEDIA_LIMIT).filter(|text| !text.trim_start().starts_with('{'));
    pairs.map_or_else(|| flags.json(flag::MEDIA_LIMIT), |pairs| pairs.split(',').filter_map(pair).collect())
}

fn count(limit: &Value) -> Option<u64> {
    limit.as_u64().or(limit["count"].as_u64())
}

/// The most items of one kind that the flags allow. Images dominate, so without a limit on them there is none.
pub fn limit(flags: &Flags) -> Option<u64> {
    if flags.is_on(flag::TEXT_ONLY) {
        return Some(0);
    }
    let limits = given(flags);
    count(limits.get("image")?)?;
    let unlimited = MODALITIES.iter().any(|name| !limits.contains_key(*name));
    limits.values().filter_map(count).max().map(|most| most.max(u64::from(unlimited)))
}

/// Holds every modality to `most`, keeping the user's lower counts and other options.
pub fn capped(scope: &Scope, most: u64) -> Move {
    let mut limits = given(scope.flags);
    for name in MODALITIES {
        limits.entry(name).or_insert(most.into());
    }
    for limit in limits.values_mut() {
        let lowered = count(limit).unwrap_or(most).min(most).into();
        if limit.is_object() { limit["count"] = lowered } else { *limit = lowered }
    }
    if scope.facts.since(8) {
        return Move::flag(flag::MEDIA_LIMIT, Value::Object(limits));
    }
    Move::flag(
        flag::MEDIA_LIMIT,
        limits.iter().map(|(name, count)| format!("{name}={count}")).collect::<Vec<_>>().join(","),
    )
}

fn moves(scope: &Scope) -> Vec<Move> {
    let default = if scope.typed.is_v0 { 1 } else { 999 };
    let start = scope.typed.media_limit.unwrap_or(default);
    let least = scope.limits.count("min").unwrap_or(1);
    let counts = [4].into_iter().filter(|count| *count > least).chain([least]);
    counts.filter(|count| *count < start && scope.facts.is_multimodal()).map(|count| capped(scope, count)).collect()
}
