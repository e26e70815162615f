//! The state folder: remembered flag sets, interrupted climbs, and the logs of failed launches.

mod basis;
mod climbs;
mod folder;
mod import;
mod key;
mod logs;
mod record;
mod remembered;
mod store;

use std::path::PathBuf;

pub use basis::{Basis, Present};
pub use climbs::{Climbs, SavedClimb};
pub use folder::StateFolder;
pub use import::Import;
pub use key::key;
pub use record::{FlagSet, Hardware, Record, SCHEMA, Served, Time};
pub use remembered::{Recall, Remembered};
pub use store::Store;

use crate::host::variable;

pub fn state_dir(given: Option<&PathBuf>) -> Option<PathBuf> {
    // systemd lists every `StateDirectory=` of the unit.
    let of_unit = || variable("STATE_DIRECTORY")?.split(':').next().map(PathBuf::from);
    let home =
        || variable("XDG_STATE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    given.cloned().or_else(of_unit).or_else(|| Some(home()?.join("vllm-ladder")))
}

pub fn is_same_model(one: &str, other: &str) -> bool {
    one.trim_end_matches('/') == other.trim_end_matches('/')
}
