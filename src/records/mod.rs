//! Remembered flag sets, and the logs of failed launches.

mod import;
mod key;
pub mod logs;
mod memory;
mod record;
mod store;

use std::path::PathBuf;

pub use import::Import;
pub use key::key;
pub use memory::{Memory, Recall};
pub use record::{FlagSet, Hardware, Record, Served, Time};
pub use store::Store;

use crate::host::variable;

pub fn state_dir(given: Option<&PathBuf>) -> Option<PathBuf> {
    // systemd lists every `StateDirectory=` of the unit.
    let of_unit = || variable("STATE_DIRECTORY")?.split(':').next().map(PathBuf::from);
    let home =
        || variable("XDG_STATE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    given.cloned().or_else(of_unit).or_else(|| Some(home()?.join("vllm-ladder")))
}
