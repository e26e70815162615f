//! The state folder: remembered flag sets, interrupted climbs, the logs of failed launches, turns, status and endings.

mod claims;
mod climbs;
mod cost;
mod endings;
mod folder;
mod import;
mod instances;
mod json_file;
mod key;
mod locked_file;
mod logs;
mod migration;
mod places;
mod record;
mod remembered;
mod spoiled;
mod starts;
mod store;
mod time;
mod turn_locks;
mod upgrade;
mod validity;

pub use climbs::{Climbs, SavedClimb};
pub use cost::Cost;
pub use endings::{Ending, Endings};
pub use folder::StateFolder;
pub use import::Import;
pub use instances::{Instance, Status, instance_file, note_killed};
pub use key::Key;
pub use places::{Places, state_dir};
pub use record::{AnswerCheck, FlagSet, Hardware, Record, SCHEMA, Served};
pub use remembered::{Recall, Remembered};
pub use spoiled::{Note, Spoiled};
pub use starts::Start;
pub use store::Store;
pub use time::Time;
pub use turn_locks::{Holder, TurnLocks};
pub use upgrade::BeforeUpgrade;
pub use validity::{HostState, Validity};

pub fn is_same_model(one: &str, other: &str) -> bool {
    one.trim_end_matches('/') == other.trim_end_matches('/')
}
