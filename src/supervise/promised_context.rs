//! Keeps a restart from serving less context than the last boot did.
//!
//! A length that vLLM fitted is replayed as `auto`, since a number would miss its compile cache. The cache's size is
//! not in that key, so where `auto` comes out shorter, one more launch asks for the size that served before.

use crate::detect::{Diagnosis, Figure};
use crate::ladder::Climb;
use crate::memory::policy::{FREED_GIB, PRINTED_GIB};
use crate::text::{GIB, thousands};
use crate::vllm::{Context, flag};

/// The climb whose next launch serves `promised` tokens, with the reason, if the launch of this log would serve fewer.
pub fn regain(climb: &Climb, log: &Diagnosis, promised: Option<u64>) -> Option<(Climb, String)> {
    let fitted = log.figures.count(Figure::FittedLen).filter(|_| log.cache_tokens().is_some())?;
    let (promised, cache_gib) = (promised.filter(|promised| fitted < *promised)?, log.figure(Figure::KvAvailableGib)?);
    let needed_gib = (cache_gib + PRINTED_GIB / 2.0) * promised as f64 / fitted as f64;
    let (attempt, demands) = (climb.attempt(), &climb.ladder().demands);
    let is_size_ours = !attempt.command.flags().has(flag::CACHE_BYTES)
        && !demands.keep.contains(flag::CACHE_BYTES)
        && demands.budget.is_none();
    // A larger loss is not that of a cold start, so the machine has changed.
    if !is_size_ours || needed_gib - cache_gib >= FREED_GIB || climb.why_stale(log).is_some() {
        return None;
    }
    let mut changes = attempt.changes;
    let cut = changes.iter_mut().find(|change| change.flags().context() == Context::Auto)?;
    cut.args.extend([format!("--{}", flag::CACHE_BYTES), ((needed_gib * GIB).ceil() as u64).to_string()]);
    let mut next = climb.clone();
    next.start_from(&changes, true);
    let why = format!(
        "vLLM fitted {} tokens, and {} were served before, so the next launch asks for the cache that it had then",
        thousands(fitted),
        thousands(promised)
    );
    Some((next, why))
}
