//! Decides what to launch next. Nothing here does I/O or reads a clock.
//!
//! Each failure becomes a [`need::Need`]. The [`planner`] then starts again from the user's flags and finds the
//! cheapest plan that meets every need so far, which is also how a step that has become needless is given back.
//! What no log states is drawn from [`beliefs`], and a [`gauge`] scores a plan against a need under each of them.

mod adopt;
pub mod advice;
mod beliefs;
mod blame;
mod change;
mod choice;
mod climb;
mod facts;
pub mod forecast;
mod foresight;
mod gauge;
mod ground;
mod guess;
mod layout;
mod need;
mod planner;
mod refit;
mod setup;
mod step;
pub mod steps;
mod undo;
mod usage;

pub use change::{Attempt, Change, PastLaunch};
pub use climb::{Climb, Decision, Ending, NEIGHBOUR_GIB, Verdict};
pub use facts::{Card, Facts};
pub use layout::Layout;
pub use step::{Ladder, Rung};

#[cfg(test)]
mod tests;
