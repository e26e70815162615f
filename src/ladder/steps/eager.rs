use crate::detect::Cause::{GraphCapture, KvCapacity, UnknownOom, Warmup};
use crate::ladder::step::{Move, Step};
use crate::vllm::flag;

pub static STEP: Step = Step {
    name: "eager",
    gives_up: "decode speed",
    causes: &[GraphCapture, Warmup, KvCapacity, UnknownOom],
    flags: &[flag::EAGER],
    moves: |scope| if scope.typed.is_eager { vec![] } else { vec![Move::switch(flag::EAGER)] },
    helps: |_, facts| !facts.is_cpu(),
    is_risky: false,
    ..Step::PLAIN
};
