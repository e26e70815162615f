//! What the steps that spread a model over more GPUs have in common.

use super::prelude::*;
use crate::memory::Facts;

/// A model's split over GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spread {
    pub tensor: u64,
    pub pipeline: u64,
}

impl Spread {
    /// As much tensor parallelism as the heads allow, since a pipeline's stages wait for one another.
    pub fn over(gpus: u64, facts: &Facts) -> Self {
        let tensor = (2..=gpus).rfind(|size| gpus.is_multiple_of(*size) && divides_heads(*size, facts)).unwrap_or(1);
        Self { tensor, pipeline: gpus / tensor }
    }

    pub fn setting(self) -> Move {
        let sizes = [(flag::TENSOR_PARALLEL, self.tensor), (flag::PIPELINE_PARALLEL, self.pipeline)];
        sizes
            .into_iter()
            .filter(|(_, size)| *size > 1)
            .map(|(name, size)| Move::flag(name, size))
            .fold(Move::default(), Move::and)
    }
}

fn divides_heads(size: u64, facts: &Facts) -> bool {
    match facts
        .model()
        .map(|model| (model.heads, model.kv_heads))
        .filter(|(heads, kv_heads)| *heads > 0 && *kv_heads > 0)
    {
        Some((heads, kv_heads)) => {
            heads.is_multiple_of(size) && (kv_heads.is_multiple_of(size) || size.is_multiple_of(kv_heads))
        }
        None => size.is_power_of_two(),
    }
}

/// The most GPUs that the command may be spread over. `limit` also stands for a count that the host cannot give.
pub fn most_gpus(scope: &Scope, limit: Option<u64>) -> Result<u64, &'static str> {
    let (flags, facts) = (&scope.flags, scope.facts);
    let sizes = [flag::TENSOR_PARALLEL, flag::PIPELINE_PARALLEL, flag::DATA_PARALLEL, "nnodes"];
    unless(sizes.iter().any(|name| flags.has(name)), "you set a parallel size")?;
    unless(flags.has("device-ids") || flags.has("device"), "you chose the devices")?;
    unless(
        flags.text("distributed-executor-backend").is_some_and(|name| name != "mp"),
        "your executor places the ranks",
    )?;
    unless(scope.demands.budget.is_some(), "a server with a budget shares its card")?;
    unless(facts.is_cpu(), "there are no GPUs")?;
    unless(facts.is_preloaded(), "the weights are preloaded")?;
    limit.into_iter().chain(facts.idle_gpus).min().filter(|most| *most > 1).ok_or("we know of no other idle GPU")
}

/// The same, for the steps that take cards which are merely idle.
pub fn most_unallotted_gpus(scope: &Scope, limit: Option<u64>) -> Result<u64, &'static str> {
    let most = most_gpus(scope, limit)?;
    unless(scope.facts.are_gpus_allotted && scope.steps.contains(&"allotted_gpus"), "allotted_gpus has them")?;
    Ok(most)
}

/// The sizes of tensor parallelism that the heads allow.
pub fn tensor_sizes(most: u64, facts: &Facts) -> impl Iterator<Item = Spread> {
    (2..=most).filter(|size| divides_heads(*size, facts)).map(|tensor| Spread { tensor, pipeline: 1 })
}

pub fn check_pipeline(scope: &Scope) -> Result<(), &'static str> {
    unless(scope.knobs.draft_tokens > 0, "most drafts do not work in a pipeline")
}

pub fn depth(knobs: &Knobs) -> f64 {
    knobs.split.gpus() as f64
}

pub fn price(knobs: &Knobs) -> String {
    format!("the model is spread over {} GPUs", depth(knobs))
}
