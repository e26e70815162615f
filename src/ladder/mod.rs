//! Decides what to launch next. Nothing here does I/O or reads a clock.
//!
//! After each failure the [`search`] starts again from the user's flags, and finds the plan whose dearest step is
//! cheapest and that the ledger, corrected by all launches so far, expects to start. That is also how a step that has
//! become needless is given back. Each module imports only those above it in this list.

mod demands;
mod facts;

mod step;
pub mod steps;

mod change;
mod rung;

mod plan;
mod situation;

mod search;

mod adopt;
pub mod advice;
mod blame;
mod layout;
mod reasons;
mod safe_context;
mod verdict;

mod climb;

pub use change::{Attempt, Change, PastLaunch};
pub use climb::{Climb, Outlook, Sacrifice, forecast};
pub use demands::{Demands, LARGE_GAIN, WORTHWHILE_GAIN};
pub use facts::{Facts, NEIGHBOUR_GIB};
pub use layout::Layout;
pub use reasons::PassedOver;
pub use rung::{Ladder, Rung};
pub use step::Step;
pub use verdict::{Decision, Ending, Verdict};

#[cfg(test)]
mod fleet_tests;
#[cfg(test)]
mod tests;
