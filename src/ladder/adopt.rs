//! Fits changes from a record or an export to this ladder and command.

use std::collections::BTreeMap;

use super::plan::{Plan, Reason, Reasons};
use super::situation::Situation;
use super::step::{Effect, Move};
use super::{Change, Ladder, Rung};
use crate::detect::{Cause, Sign};
use crate::memory::Facts;
use crate::vllm::{Flags, flag};

#[derive(Default)]
pub struct Adopted {
    pub plan: Plan,
    pub reasons: Reasons,
    /// A note for each change that breaks a ceiling, a floor or a kept flag.
    pub left_out: Vec<String>,
}

pub fn adopt(situation: &Situation, changes: &[Change], are_own: bool) -> Adopted {
    let mut adopted = Adopted::default();
    for change in changes {
        // A custom step may have the name of one that is on every ladder.
        let named = situation.ladder.rungs.iter().enumerate().filter(|(_, rung)| rung.name() == change.step);
        let index = named.max_by_key(|(_, rung)| rung.is_implied == change.is_asked_for()).map(|(index, _)| index);
        let stored = Move { args: change.args.clone(), env: change.env.clone() };
        let is_typed = !stored.args.is_empty() && stored.is_in(situation.typed);
        let taken = |index: usize| {
            // A record's key covers the ladder and the command. Only a custom step is stored without its secrets.
            let is_whole = are_own && situation.ladder.rungs[index].step.custom_words().0.is_none();
            let is_whole = is_whole && !change.overrides(&situation.facts.variables);
            // Where an export supplies the whole command, its changes are in that already, and still have their price.
            (is_whole || is_typed).then(|| stored.clone()).or_else(|| allowed_move(situation, index, change))
        };
        match index.and_then(|index| Some((index, taken(index)?))) {
            Some((index, taken)) => {
                let why = if change.why.is_empty() { "it served with this before".into() } else { change.why.clone() };
                adopted.plan.insert(index, taken);
                adopted.reasons.insert(index, Reason { cause: change.cause, evidence: change.evidence.clone(), why });
            }
            None if is_typed => {}
            None => {
                adopted
                    .left_out
                    .push(format!("leaving out {}: your flags or ladder do not allow it here", change.step));
            }
        }
    }
    adopted
}

/// The facts that the launches behind a change must have shown, for its step to have applied.
fn presumed(facts: &Facts, theirs: &Flags) -> Facts {
    let mut facts = Facts { host_free_gib: Some(f64::INFINITY), ..facts.clone() };
    facts.seen.signs.extend([Sign::Multimodal, Sign::CacheTooSmall]);
    facts.seen.default_seqs = Some(if theirs.has(flag::BATCH) { 1 } else { 4096 });
    facts.seen.default_batch = Some(if theirs.count(flag::BATCH) > Some(1 << 16) { 2048 } else { 1 << 16 });
    facts
}

fn allowed_move(situation: &Situation, index: usize, change: &Change) -> Option<Move> {
    let (rung, theirs) = (&situation.ladder.rungs[index], change.flags());
    let presumed = presumed(situation.facts, &theirs);
    let mut situation = situation.clone();
    situation.facts = &presumed;
    let scope = situation.scope(&Plan::default());
    let furthest = situation.moves(index, &scope).ok()?.pop()?;
    let depth = |taken: &Move| {
        let mut plan = Plan::default();
        plan.insert(index, taken.clone());
        rung.step.depth(&situation.knobs(&plan))
    };
    let wanted = Move { args: theirs.iter().flat_map(|(flag, _)| theirs.words(flag)).collect(), ..Move::default() };
    let Some((ours, limit)) = depth(&wanted).zip(depth(&furthest)).filter(|_| rung.about.effect != Effect::Unknown)
    else {
        // A file from elsewhere names the step; what it does is up to this ladder.
        return Some(furthest);
    };
    let sets = |flag| rung.about.flags.contains(&flag) || Flags::parse(&furthest.args).has(flag);
    let is_own = theirs.iter().all(|(flag, _)| sets(flag)) && !situation.touches_kept(&wanted.args);
    let is_milder_than_typed = rung.step.depth(&scope.knobs).is_some_and(|typed| ours < typed - 1e-9 && typed < limit);
    (is_own && !is_milder_than_typed && ours <= limit + 1e-9).then_some(wanted)
}

impl Change {
    /// The memory settings of another machine's command, as changes to `ours`.
    pub fn toward(theirs: &Flags, their_env: &BTreeMap<String, String>, ours: &Flags, ladder: &Ladder) -> Vec<Self> {
        let change = |rung: &Rung| {
            let is_setting = |flag: &&&str| theirs.switch(flag) != Some(false) && theirs.text(flag) != Some("auto");
            let differing =
                rung.about.flags.iter().filter(is_setting).filter(|flag| theirs.get(flag) != ours.get(flag));
            let args: Vec<String> = differing.flat_map(|flag| theirs.words(flag)).collect();
            let sets_variables = rung.about.flags.is_empty() && !rung.step.is_taken_in(theirs, &BTreeMap::new());
            (rung.step.is_taken_in(theirs, their_env) && (!args.is_empty() || sets_variables)).then(|| Self {
                step: rung.name().into(),
                args,
                env: BTreeMap::new(),
                was: None,
                gives_up: rung.gives_up().into(),
                cause: Cause::None,
                evidence: "the export has it".into(),
                why: "the export has it".into(),
                price: None,
                loss: rung.about.loss,
            })
        };
        let mut changes: Vec<Self> = ladder.listed().filter_map(change).collect();
        // Of two steps that set the same flag, the one that says more of it is meant.
        let earlier = changes.clone();
        changes.retain(|change| {
            let first = earlier.iter().rfind(|other| !other.args.is_empty() && other.args == change.args);
            first.is_none_or(|first| first.step == change.step)
                && !earlier.iter().any(|other| {
                    other.args.len() > change.args.len()
                        && !change.args.is_empty()
                        && other.args.starts_with(&change.args)
                })
        });
        changes
    }
}
