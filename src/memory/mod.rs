//! What a launch takes of one GPU, item by item. Nothing here does I/O.
//!
//! [`Knobs`] are read from the flags, and the [`Ledger`] is estimated from them and the [`Facts`]. Each [`Stage`] of a
//! start has some of its items alive. A [`Calibration`] takes in the logs of launches, and then predicts each stage's
//! [`Headroom`] under other knobs.

mod assumptions;
mod calibration;
mod estimate;
mod facts;
mod goal;
mod headroom;
mod knobs;
mod ledger;
mod observed;
mod part;
pub mod policy;
mod profile;
mod rows;
mod seen;
mod stage;
mod stated;

pub use crate::amount::Amount;
pub use calibration::Calibration;
pub use estimate::offload;
pub use facts::{Card, Facts};
pub use goal::{Budget, Goal, Target, host_reserve_gib};
pub use headroom::{Headroom, Prediction};
pub use knobs::{Knobs, V0_CHUNKS_ABOVE};
pub use ledger::{Item, Ledger, Source};
pub use observed::Observed;
pub use part::Part;
pub use rows::{Row, StageRow};
pub use stage::Stage;

use ledger::{CacheFigure, Limit};

#[cfg(test)]
mod calibration_tests;
#[cfg(test)]
mod measured_tests;
#[cfg(test)]
mod tests;
