//! What a step is, and how a ladder file configures one.

use std::collections::{BTreeMap, BTreeSet};

use super::Facts;
use super::need::Need;
use super::setup::Setup;
use crate::config::Values;
use crate::config::shape::Field;
use crate::detect::Cause;
use crate::vllm::Flags;

/// One setting that a step can make.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Move {
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
}

impl Move {
    pub fn flag(name: &str, value: impl std::fmt::Display) -> Self {
        Self { args: vec![format!("--{name}"), value.to_string()], env: BTreeMap::new() }
    }

    pub fn switch(name: &str) -> Self {
        Self { args: vec![format!("--{name}")], env: BTreeMap::new() }
    }

    /// Whether a command with these flags has this setting anyway.
    pub fn is_in(&self, flags: &Flags) -> bool {
        self.env.is_empty() && flags.with(&self.args) == *flags
    }

    pub fn and(mut self, other: Self) -> Self {
        self.args.extend(other.args);
        self.env.extend(other.env);
        self
    }
}

/// The move taken for each rung of the ladder, if any.
pub type Plan = Vec<Option<Move>>;

/// What a step may look at.
pub struct Scope<'a> {
    /// As the user gave them: the ceilings.
    pub flags: &'a Flags,
    pub typed: &'a Setup,
    pub facts: &'a Facts,
    pub limits: &'a Values,
    pub min_context: u64,
    pub keep: &'a BTreeSet<String>,
}

/// How well the planner can predict what a step saves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// By arithmetic, so it may be taken on an estimate.
    Exact,
    /// By rule of thumb, so it is taken only after a launch has shown the need.
    Guessed,
    /// Not at all, so it is assumed to cure its causes until a launch shows otherwise.
    Unknown,
    /// It moves the share, which helps one need at the cost of another.
    Trades,
}

#[derive(Debug)]
pub struct Step {
    pub name: &'static str,
    pub gives_up: &'static str,
    pub causes: &'static [Cause],
    /// The flags that it sets. `--ladder-keep` on any of them turns it off.
    pub flags: &'static [&'static str],
    pub limits: &'static [Field],
    pub effect: Effect,
    /// Every setting that it could make here, mildest first.
    pub moves: fn(&Scope) -> Vec<Move>,
    /// How far a setup has gone along this step, in units of one geometric move. `None` if it is on or off.
    pub depth: Option<fn(&Setup, &Facts) -> f64>,
    /// A finer condition than the cause.
    pub helps: fn(&Need, &Facts) -> bool,
    /// Whether its limits demand a move even when nothing has failed.
    pub is_mandatory: fn(&Scope) -> bool,
    /// Refuses limits that make no sense together.
    pub check: fn(&Values) -> Result<(), String>,
    /// Steps that do not work together with this one.
    pub excludes: &'static [&'static str],
    /// Whether it can break a model in ways that no message names.
    pub is_risky: bool,
}

impl Step {
    pub const PLAIN: Self = Self {
        name: "",
        gives_up: "",
        causes: &[],
        flags: &[],
        limits: &[],
        effect: Effect::Guessed,
        moves: |_| vec![],
        depth: None,
        helps: |_, _| true,
        is_mandatory: |_| false,
        check: |_| Ok(()),
        excludes: &[],
        is_risky: true,
    };
}

/// A step in its place on a ladder, with its limits.
#[derive(Clone, Debug)]
pub struct Rung {
    pub step: &'static Step,
    pub name: String,
    pub limits: Values,
    /// The ladder file's causes, which overrule the step's own.
    pub causes: Option<Vec<Cause>>,
}

impl Rung {
    pub fn new(step: &'static Step, given: Values) -> Self {
        let limits = Values::defaults(step.limits).under(given);
        let causes = limits.list("causes").map(|names| names.iter().filter_map(|name| name.parse().ok()).collect());
        Self { step, name: limits.text("name").unwrap_or(step.name).to_owned(), causes, limits }
    }

    pub fn treats(&self, cause: Cause) -> bool {
        self.causes.as_deref().unwrap_or(self.step.causes).contains(&cause)
    }

    pub fn gives_up(&self) -> &str {
        self.limits.text("gives_up").unwrap_or(self.step.gives_up)
    }

    pub fn clashes_with(&self, other: &Self) -> bool {
        self.step.excludes.contains(&other.step.name) || other.step.excludes.contains(&self.step.name)
    }

    pub fn is(&self, step: &Step) -> bool {
        self.step.name == step.name
    }
}

#[derive(Clone, Debug)]
pub struct Ladder {
    pub rungs: Vec<Rung>,
    pub min_context: u64,
    pub min_concurrency: f64,
    pub keep: BTreeSet<String>,
    pub max_launches: u32,
}

impl Ladder {
    pub fn position(&self, step: &Step) -> Option<usize> {
        self.rungs.iter().position(|rung| rung.is(step))
    }

    /// Everything about the ladder that a climb's result depends on.
    pub fn fingerprint(&self) -> serde_json::Value {
        let rung = |rung: &Rung| (rung.step.name, rung.limits.0.clone().into_iter().collect::<BTreeMap<_, _>>());
        let rungs: Vec<_> = self.rungs.iter().map(rung).collect();
        serde_json::json!([rungs, self.min_context, self.min_concurrency, self.keep])
    }
}

/// From below `start` down to `least`, halving each time.
pub fn halvings(start: u64, least: u64) -> impl Iterator<Item = u64> {
    let powers = (0..32).rev().map(|power| 1_u64 << power).filter(move |value| *value > least);
    powers.chain([least]).filter(move |value| *value < start)
}

/// The depth of a count that a geometric move cuts to a quarter.
pub fn quarterings(count: f64) -> f64 {
    -count.max(1.0).log(4.0)
}
