//! The moves taken, rung by rung, and the launches that were made with them.

use std::collections::BTreeMap;

use super::Ladder;
use super::step::{Effect, Move};
use crate::detect::{Cause, Diagnosis};
use crate::vllm::Flags;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan(BTreeMap<usize, Move>);

/// Why a rung was taken.
#[derive(Clone, Debug)]
pub struct Reason {
    pub cause: Cause,
    /// vLLM's words, or ours where no launch has failed.
    pub evidence: String,
    pub why: String,
}

pub type Reasons = BTreeMap<usize, Reason>;

#[derive(Clone, Debug)]
pub struct Launched {
    /// Within its boot, from 1.
    pub number: u32,
    pub plan: Plan,
    pub log: Diagnosis,
    /// What other processes held at the time, where that is known.
    pub others_gib: Option<f64>,
    /// Whether it was ended because it took more than the user's budget.
    pub is_over_budget: bool,
}

impl Launched {
    pub fn has_failed(&self) -> bool {
        self.log.cause != Cause::None || self.is_over_budget
    }
}

impl Plan {
    pub fn get(&self, rung: usize) -> Option<&Move> {
        self.0.get(&rung)
    }

    pub fn has(&self, rung: usize) -> bool {
        self.0.contains_key(&rung)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Cheapest first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (usize, &Move)> {
        self.0.iter().map(|(rung, taken)| (*rung, taken))
    }

    pub fn rungs(&self) -> impl DoubleEndedIterator<Item = usize> {
        self.0.keys().copied()
    }

    pub fn only(&self, is_kept: impl Fn(usize) -> bool) -> Self {
        Self(self.iter().filter(|(rung, _)| is_kept(*rung)).map(|(rung, taken)| (rung, taken.clone())).collect())
    }

    pub fn without(&self, rung: usize) -> Self {
        self.only(|other| other != rung)
    }

    /// Every move but the one that shortens the context.
    pub fn without_cut(&self, ladder: &Ladder) -> Self {
        self.only(|rung| ladder.rungs[rung].about.effect != Effect::Shortens)
    }

    pub fn insert(&mut self, rung: usize, taken: Move) {
        self.0.insert(rung, taken);
    }

    /// Takes a move in place of those that clash with its rung or set one of its flags.
    pub fn take(&mut self, ladder: &Ladder, rung: usize, taken: Move) {
        let names = |taken: &Move| taken.args.iter().filter(|word| word.starts_with("--")).cloned().collect::<Vec<_>>();
        let (ours, mut taken) = (names(&taken), taken);
        let displaced = |other: &usize, theirs: &Move| {
            names(theirs).iter().any(|name| ours.contains(name))
                || ladder.rungs[*other].clashes_with(&ladder.rungs[rung])
        };
        for (other, theirs) in
            self.0.clone().into_iter().filter(|(other, theirs)| *other == rung || displaced(other, theirs))
        {
            self.0.remove(&other);
            // The share and the size of the cache go together, so the one that is not set anew is carried over.
            if ladder.rungs[other].sizes_cache() && ladder.rungs[rung].sizes_cache() {
                let left = theirs.args.chunks(2).filter(|pair| !ours.contains(&pair[0]));
                taken.args.extend(left.flatten().cloned());
            }
        }
        self.0.insert(rung, taken);
    }

    pub fn over(&self, typed: &Flags) -> Flags {
        typed.with(&self.0.values().flat_map(|taken| taken.args.clone()).collect::<Vec<_>>())
    }

    pub fn env(&self) -> BTreeMap<String, String> {
        self.0.values().flat_map(|taken| taken.env.clone()).collect()
    }
}
