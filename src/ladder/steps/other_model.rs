use crate::config::shape::{Field, Kind};
use crate::detect::Cause::{Activations, GraphCapture, KvCapacity, UnknownOom, Warmup, Weights};
use crate::ladder::step::{Effect, Move, Scope, Step};
use crate::vllm::flag;

pub static STEP: Step = Step {
    name: "other_model",
    gives_up: "the model",
    causes: &[Weights, Activations, KvCapacity, GraphCapture, Warmup, UnknownOom],
    flags: &[flag::MODEL],
    limits: &[
        Field::scalar("model", Kind::Text, "The checkpoint to serve instead").required(),
        Field::scalar("revision", Kind::Text, "Its revision"),
    ],
    effect: Effect::Unknown,
    moves,
    ..Step::PLAIN
};

fn moves(scope: &Scope) -> Vec<Move> {
    let Some(model) = scope.limits.text("model").filter(|model| Some(*model) != scope.flags.model()) else {
        return vec![];
    };
    let mut taken = Move::flag(flag::MODEL, model);
    // Clients go on asking for the name that they know.
    if let Some(original) = scope.flags.model().filter(|_| !scope.flags.has(flag::SERVED_NAME)) {
        taken = taken.and(Move::flag(flag::SERVED_NAME, original));
    }
    // The user's revision names a commit of the other repository.
    if let Some(revision) = scope.limits.text("revision").or(scope.flags.has("revision").then_some("main")) {
        taken = taken.and(Move::flag("revision", revision));
    }
    vec![taken]
}
