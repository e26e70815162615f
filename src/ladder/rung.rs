//! The steps in the order that a ladder file gives them.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::{Map, Value};

use super::Demands;
use super::step::{About, Effect, Step};
use crate::detect::Cause;

/// A step in its place on a ladder.
#[derive(Clone, Debug)]
pub struct Rung {
    pub step: Arc<dyn Step>,
    pub about: About,
    /// The step's limits, with their defaults filled in.
    pub limits: Map<String, Value>,
    /// The ladder file's causes, which overrule the step's own.
    pub causes: Option<Vec<Cause>>,
    /// Whether it is there for the user's target or budget, and not from the file.
    pub is_implied: bool,
}

impl Rung {
    pub fn new(step: impl Step + serde::Serialize + 'static, causes: Option<Vec<Cause>>) -> Self {
        let mut limits = serde_json::json!(step).as_object().cloned().unwrap_or_default();
        limits.retain(|_, value| !value.is_null());
        Self { about: step.about(), step: Arc::new(step), limits, causes, is_implied: false }
    }

    pub fn name(&self) -> &str {
        self.step.custom_words().0.unwrap_or(self.about.name)
    }

    pub fn gives_up(&self) -> &str {
        self.step.custom_words().1.unwrap_or(self.about.gives_up)
    }

    pub fn treats(&self, cause: Cause) -> bool {
        self.causes.as_deref().unwrap_or(self.about.causes).contains(&cause)
    }

    /// Whether it treats the cause only on its author's word, in a way that the ledger does not show.
    pub fn is_trusted_for(&self, cause: Cause) -> bool {
        self.treats(cause) && (self.about.effect == Effect::Unknown || !self.about.causes.contains(&cause))
    }

    pub fn sizes_cache(&self) -> bool {
        matches!(self.about.effect, Effect::ShrinksCache | Effect::GrowsCache)
    }

    pub fn clashes_with(&self, other: &Self) -> bool {
        self.about.excludes.contains(&other.about.name) || other.about.excludes.contains(&self.about.name)
    }
}

#[derive(Clone, Debug)]
pub struct Ladder {
    pub rungs: Vec<Rung>,
    pub demands: Demands,
    /// The steps that the user has decided against, and that no hint may therefore lead to.
    pub ruled_out: BTreeSet<String>,
    pub max_launches: u32,
}

impl Ladder {
    /// The rungs that the ladder file lists.
    pub fn listed(&self) -> impl Iterator<Item = &Rung> {
        self.rungs.iter().filter(|rung| !rung.is_implied)
    }

    /// Whether the user's policy lets a hint advise what this step does with this flag.
    pub fn may_advise(&self, step: &str, flag: &str) -> bool {
        !self.ruled_out.contains(step) && !self.demands.keep.contains(flag)
    }
}
