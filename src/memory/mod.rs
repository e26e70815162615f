//! What a launch takes of one GPU, item by item. Nothing here does I/O.
//!
//! [`Knobs`] are read from the flags, and the [`Ledger`] is estimated from them. Each [`Stage`] of a start has some
//! of its items alive. The logs of launches correct the estimates, and a [`Calibration`] then predicts how much each
//! stage has to spare under other knobs.

mod assumptions;
mod calibration;
mod corrections;
mod deployment;
mod estimate;
mod failed_stage;
mod goal;
mod knobs;
mod ledger;
mod observed;
mod part;
mod prediction;
mod profile;
mod shortfall;
mod stage;
mod statement;

pub use crate::amount::Amount;
pub use calibration::Calibration;
pub use deployment::{Card, Deployment, LARGEST_PARAMETER, MostOffload};
pub use estimate::offload;
pub use goal::{Budget, Target, host_reserve_gib};
pub use knobs::{CHUNKED_PREFILL, Knobs, V0_CHUNKS_ABOVE};
pub use ledger::{Item, Ledger, Source};
pub use observed::Observed;
pub use prediction::{JITTER_GIB, MANY_FAILURES, Prediction, Slack};
pub use stage::Stage;
pub use statement::Row;

#[cfg(test)]
mod measured;
#[cfg(test)]
mod tests;
