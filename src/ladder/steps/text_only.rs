use super::limit_media;
use crate::detect::Cause::{Activations, KvCapacity, UnknownOom};
use crate::ladder::step::{Move, Scope, Step};
use crate::vllm::flag;

pub static STEP: Step = Step {
    name: "text_only",
    gives_up: "images, video and audio",
    causes: &[Activations, KvCapacity, UnknownOom],
    flags: &[flag::TEXT_ONLY, flag::MEDIA_LIMIT],
    moves,
    excludes: &["limit_media"],
    ..Step::PLAIN
};

fn moves(scope: &Scope) -> Vec<Move> {
    match scope.typed.media_limit {
        _ if !scope.facts.is_multimodal() => vec![],
        Some(0) => vec![],
        _ if scope.facts.since(17) => vec![Move::switch(flag::TEXT_ONLY)],
        _ => vec![limit_media::capped(scope, 0)],
    }
}
