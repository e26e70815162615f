//! Changes no flag. The climb retries, and the driver watches the memory come back.

use crate::config::shape::{Field, Kind};
use crate::detect::Cause::{Activations, GpuBusy, GraphCapture, KvAllocation, KvCapacity, UnknownOom, Warmup, Weights};
use crate::ladder::step::Step;

pub static STEP: Step = Step {
    name: "wait",
    gives_up: "seconds",
    causes: &[GpuBusy, Weights, Activations, KvCapacity, KvAllocation, GraphCapture, Warmup, UnknownOom],
    limits: &[
        Field::scalar("timeout", Kind::Duration, "The longest wait while memory is being released").or("30s"),
        Field::scalar("retries", Kind::Count(0, 10), "Launches with unchanged flags").or("2"),
    ],
    ..Step::PLAIN
};
