//! The user's terms, which hold whichever steps are taken.

use std::collections::BTreeSet;

use crate::memory::{Budget, Target};

/// A quarter more context is worth one more launch.
pub const WORTHWHILE_GAIN: f64 = 1.25;
/// Nearly twice the context is worth one more move of a dearer step, or one more launch in a climb that is long already.
pub const LARGE_GAIN: f64 = 1.8;

#[derive(Clone, Debug)]
pub struct Demands {
    pub min_context: u64,
    pub min_concurrency: f64,
    pub keep: BTreeSet<String>,
    pub target: Option<Target>,
    pub budget: Option<Budget>,
}

impl Demands {
    /// The shortest context that a step may set.
    pub fn context_floor(&self) -> u64 {
        self.min_context.max(self.target.map_or(0, |target| target.tokens))
    }

    pub fn seqs_floor(&self) -> u64 {
        self.target.map_or(1, |target| target.requests)
    }
}
