//! What a launch takes of one GPU, item by item. Nothing here does I/O.

mod assumptions;
mod deployment;
mod estimate;
mod knobs;
mod ledger;
mod profile;

pub use crate::amount::Amount;
pub use deployment::{Card, Deployment};
pub use estimate::{offload, request};
pub use knobs::Knobs;
pub use ledger::{Item, Ledger, Source};
pub use profile::encoder_run;
