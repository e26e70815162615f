//! The user's command on this host, and what the rungs of the ladder would make of it.

use super::setup::Setup;
use super::step::{Effect, Move, Plan, Scope};
use super::steps::defragment;
use super::usage::Point;
use super::{Facts, Ladder};
use crate::vllm::Flags;

#[derive(Clone, Copy)]
pub struct Ground<'a> {
    pub ladder: &'a Ladder,
    pub typed: &'a Flags,
    pub facts: &'a Facts,
}

impl Ground<'_> {
    pub fn flags<'m>(&self, moves: impl IntoIterator<Item = &'m Move>) -> Flags {
        self.typed.with(&moves.into_iter().flat_map(|taken| taken.args.iter().cloned()).collect::<Vec<_>>())
    }

    pub fn setup<'m>(&self, moves: impl IntoIterator<Item = &'m Move> + Clone) -> Setup {
        let setup = Setup::read(&self.flags(moves.clone()), self.typed, self.facts, self.ladder.min_context);
        Setup { is_defragmented: moves.into_iter().any(|taken| defragment::is_set_by(&taken.env)), ..setup }
    }

    pub fn point(&self, plan: &Plan) -> Point {
        Point::new(self.setup(plan.iter().flatten()), self.facts)
    }

    pub fn with_scope<T>(&self, index: usize, read: impl FnOnce(&Scope) -> T) -> T {
        let (ladder, typed) = (self.ladder, self.setup([]));
        let limits = &ladder.rungs[index].limits;
        read(&Scope {
            flags: self.typed,
            typed: &typed,
            facts: self.facts,
            limits,
            min_context: ladder.min_context,
            keep: &ladder.keep,
        })
    }

    /// The moves of a rung that touch no kept flag.
    pub fn moves(&self, index: usize) -> Vec<Move> {
        let (step, keep) = (self.ladder.rungs[index].step, &self.ladder.keep);
        if step.effect != Effect::Trades && step.flags.iter().any(|flag| keep.contains(*flag)) {
            return vec![];
        }
        let mut moves = self.with_scope(index, step.moves);
        moves.retain(|one| keep.is_empty() || Flags::parse(&one.args).iter().all(|(flag, _)| !keep.contains(flag)));
        moves
    }

    /// How far `taken` goes along its rung. Only differences mean anything.
    pub fn depth(&self, index: usize, taken: Option<&Move>) -> f64 {
        match self.ladder.rungs[index].step.depth {
            Some(depth) => depth(&self.setup(taken), self.facts),
            None => f64::from(taken.is_some()),
        }
    }
}
