//! Fits changes from a record or an export to this ladder and command.

use std::collections::BTreeMap;

use super::ground::Ground;
use super::step::{Effect, Move};
use super::steps::{custom, defragment, fewer_graphs, fp8_cache, other_model, raise_share, smaller_batches, text_only};
use super::{Change, Facts, Ladder, Rung};
use crate::detect::{Cause, Sign};
use crate::vllm::{Flags, Regime, flag};

/// The rungs to take, and a note for each change that breaks a ceiling, a floor or a kept flag.
pub fn adopt<'a>(
    ground: Ground,
    changes: &'a [Change],
    are_own: bool,
) -> (Vec<(usize, Move, &'a Change)>, Vec<String>) {
    let (mut adopted, mut left_out) = (Vec::new(), Vec::new());
    for change in changes {
        let index = ground.ladder.rungs.iter().position(|rung| rung.name == change.step);
        let stored = Move { args: change.args.clone(), env: change.env.clone() };
        let is_typed = !stored.args.is_empty() && stored.is_in(ground.typed);
        let taken = |index: usize| {
            // A record's key covers the ladder and the command. Only a custom step is stored without its secrets.
            let is_whole = are_own && !ground.ladder.rungs[index].is(&custom::STEP);
            // Where an export supplies the whole command, its changes are in that already, and still have their price.
            (is_whole || is_typed)
                .then(|| stored.clone())
                .or_else(|| allowed_move(Ground { facts: &presumed(ground, change), ..ground }, index, change))
        };
        match index.and_then(|index| Some((index, taken(index)?))) {
            Some((index, taken)) => adopted.push((index, taken, change)),
            None if is_typed => {}
            None => left_out.push(format!("leaving out {}: your flags or ladder do not allow it here", change.step)),
        }
    }
    (adopted, left_out)
}

/// The facts that the launches behind a change must have shown, for its step to have applied.
fn presumed(ground: Ground, change: &Change) -> Facts {
    let mut facts = Facts { host_free_gib: None, ..ground.facts.clone() };
    facts.seen.signs.insert(Sign::Multimodal);
    facts.seen.regime = facts.known_regime(ground.typed).or(Some(Regime::GraphsEstimated));
    facts.seen.default_seqs = Some(if change.step == smaller_batches::STEP.name { 1 } else { 4096 });
    facts.seen.default_batch = Some(1 << 16);
    facts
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
    let is_unknown_length = !ground.setup([]).knows_context && flags.has(flag::CONTEXT);
    let is_milder_than_typed = depth(Some(&theirs)) < depth(None) - 1e-9 && !is_unknown_length;
    let is_past_limit = deepest.is_none_or(|deepest| depth(Some(&theirs)) > ground.depth(index, Some(&deepest)) + 1e-9);
    (is_own && !is_milder_than_typed && !is_past_limit)
        .then(|| Move { args: flags.iter().flat_map(|(flag, _)| flags.words(flag)).collect(), ..theirs })
}

impl Change {
    /// The memory settings of another machine's command, as changes to `ours`.
    pub fn toward(theirs: &Flags, their_env: &BTreeMap<String, String>, ours: &Flags, ladder: &Ladder) -> Vec<Self> {
        let change = |rung: &Rung| {
            let is_setting = |flag: &&&str| theirs.switch(flag) != Some(false) && theirs.text(flag) != Some("auto");
            let differing = rung.step.flags.iter().filter(is_setting).filter(|flag| theirs.get(flag) != ours.get(flag));
            // These own a flag that another step owns first, or one that says nothing of memory.
            let is_indirect = [&raise_share::STEP, &other_model::STEP].into_iter().any(|step| rung.is(step))
                || rung.is(&text_only::STEP) && !theirs.is_on(flag::TEXT_ONLY)
                || rung.is(&fewer_graphs::STEP) && fewer_graphs::limit(theirs).is_none()
                || rung.is(&fp8_cache::STEP) && !theirs.has_compressed_cache();
            let args: Vec<String> = differing.flat_map(|flag| theirs.words(flag)).collect();
            let defragments = rung.is(&defragment::STEP) && defragment::is_set_by(their_env);
            (!args.is_empty() && !is_indirect || defragments).then(|| Self {
                step: rung.name.clone(),
                args,
                env: BTreeMap::new(),
                was: None,
                gives_up: rung.gives_up().to_owned(),
                cause: Cause::None,
                evidence: "the export has it".into(),
            })
        };
        ladder.rungs.iter().filter_map(change).collect()
    }
}
