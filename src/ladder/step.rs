//! What a step is. Each is one file in `steps/`, and nothing outside that folder knows one by name.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use super::failures::Failure;
use super::{Demands, Loss};
use crate::detect::{Cause, Diagnosis, Figure};
use crate::memory::policy::MARGIN_FLOOR_GIB;
use crate::memory::{Facts, Knobs, Part, Prediction, Stage};
use crate::vllm::{Feature, Flags, flag};

/// One setting that a step can make.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Move {
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
}

impl Move {
    pub fn flag(name: &str, value: impl fmt::Display) -> Self {
        Self { args: vec![format!("--{name}"), value.to_string()], ..Self::default() }
    }

    pub fn switch(name: &str) -> Self {
        Self { args: vec![format!("--{name}")], ..Self::default() }
    }

    pub fn variable(name: &str, value: impl fmt::Display) -> Self {
        Self { env: [(name.to_owned(), value.to_string())].into(), ..Self::default() }
    }

    pub fn and(mut self, other: Self) -> Self {
        self.args.extend(other.args);
        self.env.extend(other.env);
        self
    }

    /// Whether a command with these flags has this setting anyway.
    pub fn is_in(&self, flags: &Flags) -> bool {
        self.env.is_empty() && flags.with(&self.args) == *flags
    }
}

/// A step's settings, mildest first, or why it has none here.
pub type Moves = Result<Vec<Move>, &'static str>;

/// How the planner uses a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// The ledger shows what each of its moves frees.
    Frees,
    /// The same, for the context, which a relaunch can fit again once the cache is measured.
    Shortens,
    /// It keeps the cache within the room that the other steps leave, and so is worked out after them.
    ShrinksCache,
    /// It gives the cache more of that room.
    GrowsCache,
    /// The ledger cannot see it, so it is taken to cure its causes until a launch shows otherwise.
    Unknown,
}

#[derive(Clone, Copy, Debug)]
pub struct About {
    pub name: &'static str,
    pub gives_up: &'static str,
    pub causes: &'static [Cause],
    /// The flags that it sets. `--ladder-keep` on any of them turns it off, or for the cache's size the moves that set it.
    pub flags: &'static [&'static str],
    pub effect: Effect,
    pub loss: Loss,
    /// Steps that do not work together with this one.
    pub excludes: &'static [&'static str],
    /// Steps that are tried before this one after an OOM in capture, wherever they stand.
    pub yields_in_capture: &'static [&'static str],
    /// Whether it can break a model in ways that no message names.
    pub is_risky: bool,
    /// Whether it changes the answers, which must then be checked.
    pub is_lossy: bool,
    /// Whether it costs some speed, though too little for its `loss` to say so.
    pub is_slower: bool,
    /// Whether it is so cheap that it is also taken for a quarter more context.
    pub joins_for_gain: bool,
    /// Whether a launch with it must pass the load proof before it is recorded.
    pub needs_load_proof: bool,
    pub waiting: Option<Waiting>,
}

impl About {
    pub const PLAIN: Self = Self {
        name: "",
        gives_up: "",
        causes: &[],
        flags: &[],
        effect: Effect::Frees,
        loss: Loss::Capacity,
        excludes: &[],
        yields_in_capture: &[],
        is_risky: true,
        is_lossy: false,
        is_slower: false,
        joins_for_gain: false,
        needs_load_proof: false,
        waiting: None,
    };
}

/// What a step may look at.
pub struct Scope<'a> {
    /// The user's flags, with any moves that must stay. They are the ceilings.
    pub flags: Flags,
    /// The variables of those moves.
    pub env: BTreeMap<String, String>,
    pub knobs: Knobs,
    pub facts: &'a Facts,
    pub demands: &'a Demands,
    /// The steps that this climb may use.
    pub steps: Vec<&'static str>,
    /// Whether nothing fits otherwise, so that a step may go beyond what is safe to what is possible.
    pub is_last_resort: bool,
}

impl Scope<'_> {
    pub fn needs(&self, feature: Feature) -> Result<(), &'static str> {
        unless(!self.facts.has(feature), "this release of vLLM lacks it")
    }

    pub fn capability(&self) -> Option<(u32, u32)> {
        self.facts.card()?.capability
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.env.get(name).or(self.facts.variables.get(name)).map(String::as_str)
    }

    /// The value that a move's flag has in these flags, or by default where that is sure.
    pub fn replaced_value(&self, taken: &Move) -> Option<String> {
        let (flags, knobs) = (Flags::parse(&taken.args), &self.knobs);
        let mut valued = flags.iter().map(|(name, _)| name).filter(|name| !flags.values(name).is_empty());
        let name = valued.next().filter(|_| valued.next().is_none() && !taken.is_in(&self.flags))?;
        let default = match name {
            flag::CONTEXT => knobs.knows_max_len.then(|| knobs.max_len.to_string()),
            flag::SHARE => knobs.knows_share.then(|| knobs.share.to_string()),
            flag::SEQS => self.facts.knows_batch_defaults().then(|| knobs.seqs.to_string()),
            flag::BATCH => self.facts.knows_batch_defaults().then(|| knobs.batch.to_string()),
            _ => None,
        };
        self.flags.text(name).filter(|value| value.len() <= 16).map(str::to_owned).or(default)
    }
}

pub fn unless(is_barred: bool, why: &'static str) -> Result<(), &'static str> {
    if is_barred { Err(why) } else { Ok(()) }
}

/// How large the cache may be under the other steps of a plan.
pub struct Room<'a> {
    /// The plan so far.
    pub flags: &'a Flags,
    pub prediction: &'a Prediction,
    /// The most that leaves every later stage enough.
    pub most_gib: f64,
    /// The most that the budget allows; infinite without one.
    pub budget_gib: f64,
    /// The least that is sure to hold what it must.
    pub wanted_gib: f64,
    /// Whether a stage that this step treats lacks memory which the cache or the share has.
    pub is_short: bool,
}

impl Room<'_> {
    /// The highest share that vLLM's check of free memory accepts, with the margin unless that is dropped.
    pub fn checked_share(&self, drops_margin: bool) -> f64 {
        let ledger = &self.prediction.ledger;
        // A step that fixes the cache brings the check in.
        let by_estimate = ledger.free().likely - (ledger.free().likely - ledger.free().low).max(MARGIN_FLOOR_GIB);
        let gib = self.prediction.headroom[Stage::FreeCheck].map_or(by_estimate, |check| {
            ledger.requested().likely + check.likely - if drops_margin { 0.0 } else { check.margin }
        });
        gib / ledger.likely(Part::Card)
    }
}

/// A move that cures a failure by itself, and then stays.
pub struct Cure {
    pub setting: Move,
    pub why: String,
}

/// Two launches in a row, the second of which was the first with this step.
pub struct Comparison<'a> {
    pub before: &'a Diagnosis,
    pub after: &'a Diagnosis,
    /// Whether no other step changed, apart from the context.
    pub is_alone: bool,
}

impl Comparison<'_> {
    pub fn both(&self, figure: Figure) -> Option<(f64, f64)> {
        self.before.figure(figure).zip(self.after.figure(figure))
    }

    pub fn is_same(&self, figure: Figure) -> bool {
        self.both(figure).is_some_and(|(before, after)| (before - after).abs() < 0.004)
    }

    /// Whether the second launch failed just as the first did, figure for figure.
    pub fn is_unchanged(&self) -> bool {
        let same_cache = self.is_same(Figure::KvAvailableGib)
            && self.after.figure(Figure::KvAvailableGib) != Some(0.0)
            && self.after.figure(Figure::MambaBlocks).is_none()
            && [Figure::EstimatedMaxLen, Figure::KvNeededGib]
                .iter()
                .all(|f| self.before.figure(*f) == self.after.figure(*f));
        let same_oom =
            [Figure::TriedGib, Figure::FreeGib, Figure::ReservedUnallocatedGib].iter().all(|f| self.is_same(*f));
        self.before.cause == self.after.cause
            && if self.after.cause == Cause::KvCapacity { same_cache } else { same_oom }
    }
}

/// How long, and how often, the same flags get another chance while memory is being released.
#[derive(Clone, Copy, Debug)]
pub struct Waiting {
    pub timeout: Duration,
    pub retries: u64,
}

/// A type that implements this holds the step's limits, as the ladder file gives them.
pub trait Step: fmt::Debug + Send + Sync {
    fn about(&self) -> About;

    /// Every setting that it could make. A step that sizes the cache lists only its furthest.
    fn moves(&self, _: &Scope) -> Moves {
        Err("it cures a failure that has not occurred")
    }

    /// The setting of a step that sizes the cache.
    fn sized(&self, _: &Scope, _: &Room) -> Option<Move> {
        None
    }

    /// A move that leaves the value to vLLM, for when we would have to estimate it.
    fn delegated(&self, _: &Scope) -> Option<Move> {
        None
    }

    /// For a failure that the ledger has no item for. Before the first launch the log is empty.
    fn cure(&self, _: &Scope, _: &Diagnosis) -> Option<Cure> {
        None
    }

    /// The row of the table that this step is the cure of.
    fn known_failure(&self) -> Option<&'static Failure> {
        None
    }

    /// How far these knobs have gone along the step; `None` if it is only on or off.
    fn depth(&self, _: &Knobs) -> Option<f64> {
        None
    }

    /// Whether another machine's command, with these variables, has taken the step.
    fn is_taken_in(&self, _: &Flags, _: &BTreeMap<String, String>) -> bool {
        true
    }

    /// Why the step is to be undone, if it had no effect.
    fn is_useless(&self, launches: &Comparison) -> Option<&'static str> {
        launches.is_unchanged().then_some("it changed nothing")
    }

    /// Why the step is to be undone, if it took more than it gave.
    fn is_harmful(&self, _launches: &Comparison) -> Option<&'static str> {
        None
    }

    /// What going from one set of knobs to the other gives back of this step, if that is worth a launch.
    fn regained(&self, _now: &Knobs, _next: &Knobs) -> Option<String> {
        None
    }

    /// What it gives up, in figures.
    fn price(&self, _: &Scope, _: &Knobs) -> Option<String> {
        None
    }

    /// The name and the price that the ladder file gives it.
    fn custom_words(&self) -> (Option<&str>, Option<&str>) {
        (None, None)
    }

    /// Refuses limits that make no sense together.
    fn check(&self) -> Result<(), String> {
        Ok(())
    }
}

/// From below `start` down to `least`, halving each time.
pub fn halvings(start: u64, least: u64) -> impl Iterator<Item = u64> {
    let powers = (0..32).rev().map(|power| 1_u64 << power).filter(move |value| *value > least);
    powers.chain([least]).filter(move |value| *value < start)
}
