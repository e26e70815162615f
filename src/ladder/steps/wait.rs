//! Changes no flag. The climb retries, and the driver watches the memory come back.

use crate::config::shape::{Field, Kind};
use crate::detect::Cause;
use crate::ladder::step::Step;

pub static STEP: Step = Step {
    name: "wait",
    gives_up: "seconds",
    causes: &[Cause::GpuBusy, Cause::Weights, Cause::KvCapacity],
    limits: &[
        Field::scalar("timeout", Kind::Duration, "The longest wait while memory is being released").or("30s"),
        Field::scalar("retries", Kind::Count(0, 10), "Launches with unchanged flags").or("2"),
    ],
    ..Step::PLAIN
};
