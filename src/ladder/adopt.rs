//! Fits changes from a record or an export to this ladder and command.

use super::planner::Ground;
use super::step::{Effect, Move};
use super::{Change, Ladder};
use crate::detect::Cause;
use crate::vllm::Flags;

/// The rungs to take, and a note for each change that breaks a ceiling, a floor or a kept flag.
pub fn adopt<'a>(ground: Ground, changes: &'a [Change]) -> (Vec<(usize, Move, &'a Change)>, Vec<String>) {
    let (mut adopted, mut left_out) = (Vec::new(), Vec::new());
    for change in changes {
        let index = ground.ladder.rungs.iter().position(|rung| rung.name == change.step);
        let is_in_force = ground.typed.with(&change.args) == *ground.typed && change.env.is_empty();
        match index.and_then(|index| Some((index, allowed_move(ground, index, change)?))) {
            Some((index, taken)) => adopted.push((index, taken, change)),
            None if is_in_force => {}
            None => left_out.push(format!("leaving out {}: your flags or ladder do not allow it here", change.step)),
        }
    }
    (adopted, left_out)
}

fn allowed_move(ground: Ground, index: usize, change: &Change) -> Option<Move> {
    let step = ground.ladder.rungs[index].step;
    let theirs = Move { args: change.args.clone(), ..Move::default() };
    let flags = Flags::parse(&theirs.args);
    let is_own = flags.iter().all(|(flag, _)| step.flags.contains(&flag) && !ground.ladder.keep.contains(flag));
    let deepest = ground.moves(index).pop();
    if step.depth.is_none() || step.effect == Effect::Unknown {
        // A file from elsewhere names the step; what it does is up to this ladder.
        return deepest;
    }
    let depth = |taken| ground.depth(index, taken);
    let is_unknown_length = !ground.setup([]).knows_context && flags.has(crate::vllm::flag::CONTEXT);
    let is_milder_than_typed = depth(Some(&theirs)) < depth(None) - 1e-9 && !is_unknown_length;
    let is_past_limit = deepest.is_none_or(|deepest| depth(Some(&theirs)) > ground.depth(index, Some(&deepest)) + 1e-9);
    (is_own && !is_milder_than_typed && !is_past_limit)
        .then(|| Move { args: flags.iter().flat_map(|(flag, _)| flags.words(flag)).collect(), ..theirs })
}

impl Change {
    /// The memory settings of another machine's command, as changes to `ours`.
    pub fn toward(theirs: &Flags, ours: &Flags, ladder: &Ladder, evidence: &str) -> Vec<Self> {
        let change = |rung: &super::Rung| {
            let differing =
                rung.step.flags.iter().filter(|flag| theirs.has(flag) && theirs.get(flag) != ours.get(flag));
            let args: Vec<String> = differing.flat_map(|flag| theirs.words(flag)).collect();
            let is_neutral = theirs.switch(rung.step.flags.first()?) == Some(false)
                || args.last().is_some_and(|value| value == "auto");
            let is_direct = rung.step.effect != Effect::Unknown && !rung.is(&super::steps::raise_share::STEP);
            (!args.is_empty() && !is_neutral && is_direct).then(|| Self {
                step: rung.name.clone(),
                args,
                env: std::collections::BTreeMap::new(),
                was: None,
                gives_up: rung.gives_up().to_owned(),
                cause: Cause::None,
                evidence: evidence.to_owned(),
            })
        };
        ladder.rungs.iter().filter_map(change).collect()
    }
}
