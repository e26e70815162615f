//! Decides what to launch next. Nothing here does I/O or reads a clock.
//!
//! After each failure the [`search`] starts again from the user's flags, and finds the plan whose most costly step is
//! cheapest and that the ledger, corrected by the launches so far, expects to start. That is also how a step that has
//! become needless is given back. Each module imports only those above it in this list.

mod change;
mod demands;

pub mod failures;
mod step;
pub mod steps;

mod rung;

mod plan;
mod situation;

mod cache_size;

mod search;

mod adopt;
mod blame;
mod hardware;
mod layout;
pub mod reasons;

pub mod advice;

mod verdict;

pub mod figures;

mod climb;

mod alternative;
mod neighbour;

pub use alternative::{Alternative, Sacrifice};
pub use change::{Attempt, Change, Loss, PastLaunch};
pub use climb::{Climb, Sizing};
pub use demands::Demands;
pub use figures::PlanFigures;
pub use layout::Layout;
pub use rung::{Ladder, Rung};
pub use step::Step;
pub use verdict::{Decision, Verdict, VerdictKind};

#[cfg(test)]
mod choice_tests;
#[cfg(test)]
mod fleet_tests;
#[cfg(test)]
mod tests;
