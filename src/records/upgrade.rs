//! What a command has lost since it served on another release of vLLM.

use serde::{Deserialize, Serialize};

use super::validity::DESKTOP_DRIFT_GIB;
use super::{Hardware, Record, Served};
use crate::text::thousands;
use crate::vllm::Release;

/// A cold and a warm start of one release differ by a few percent.
const MARKED_LOSS: f64 = 0.1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BeforeUpgrade {
    vllm: String,
    served: Served,
}

impl BeforeUpgrade {
    /// What the command served on another release, if `now` has markedly less. `earlier` is its last record.
    pub fn of(earlier: &Record, now: &Record) -> Option<Self> {
        let free = Hardware::least_free_gib(&earlier.gpus).zip(Hardware::least_free_gib(&now.gpus));
        let has_new_neighbour = free.is_some_and(|(then, now)| now < then - DESKTOP_DRIFT_GIB);
        let last = earlier.vllm.clone().map(|vllm| Self { vllm, served: earlier.flag_set.served });
        let mut candidates = last.filter(|_| !has_new_neighbour).into_iter().chain(earlier.before_upgrade.clone());
        candidates.find(|before| before.loss(now).is_some())
    }

    fn loss(&self, now: &Record) -> Option<String> {
        let new = now.vllm.as_deref().filter(|new| Release::parse(new) != Release::parse(&self.vllm))?;
        let losses = losses(self.served, now.flag_set.served, &self.vllm);
        (!losses.is_empty()).then(|| format!("on vLLM {new} this command gets {}", losses.join(", and ")))
    }
}

impl Record {
    pub fn loss_by_upgrade(&self) -> Option<String> {
        self.before_upgrade.as_ref()?.loss(self)
    }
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
