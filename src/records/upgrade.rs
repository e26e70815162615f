//! What a command has lost since it served on another release of vLLM.

use super::validity::DESKTOP_DRIFT_GIB;
use super::{Hardware, Record, Served};
use crate::text::thousands;
use crate::vllm::Release;

/// A cold and a warm start of one release differ by a few percent.
const MARKED_LOSS: f64 = 0.1;

/// `earlier` is the last record of the same command on the same cards.
pub fn loss_by_upgrade(earlier: &Record, now: &Record) -> Option<String> {
    let (old, new) = (earlier.vllm.as_deref()?, now.vllm.as_deref()?);
    let free = Hardware::least_free_gib(&earlier.gpus).zip(Hardware::least_free_gib(&now.gpus));
    let has_new_neighbour = free.is_some_and(|(then, now)| now < then - DESKTOP_DRIFT_GIB);
    if Release::parse(old) == Release::parse(new) || has_new_neighbour {
        return None;
    }
    let losses = losses(earlier.flag_set.served, now.flag_set.served, old);
    (!losses.is_empty()).then(|| format!("on vLLM {new} this command gets {}", losses.join(", and ")))
}

fn losses(then: Served, now: Served, old: &str) -> Vec<String> {
    let is_marked = |then: f64, now: f64| now < then * (1.0 - MARKED_LOSS);
    let loss = |name: &str, then: Option<u64>, now: Option<u64>| {
        let (then, now) = then.zip(now).filter(|(then, now)| is_marked(*then as f64, *now as f64))?;
        Some(format!("a {name} of {} tokens, where vLLM {old} gave {}", thousands(now), thousands(then)))
    };
    // Releases count a hybrid model's tokens differently, so the requests that the cache holds must agree.
    let held = |served: Served| Some(served.concurrency? * served.context? as f64);
    let holds_less = held(then).zip(held(now)).is_none_or(|(then, now)| is_marked(then, now));
    let cache = loss("KV cache", then.kv_tokens, now.kv_tokens).filter(|_| holds_less);
    loss("context", then.context, now.context).into_iter().chain(cache).collect()
}
