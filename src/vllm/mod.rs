//! What vLLM accepts and assumes. Nothing here does I/O.

mod bearing;
mod command;
pub mod config_file;
mod doubts;
pub mod echo;
mod endpoint;
pub mod flag;
mod flags;
mod form;
mod grammar;
pub mod number;
mod options;
pub mod program;
mod refusals;
mod release;
pub mod secrets;

pub use command::Command;
pub use doubts::{doubts, unread_release};
pub use endpoint::{Address, Endpoint, Protocol};
pub use flags::{Context, Flags, Given};
pub use form::{Form, MODULE};
pub use grammar::Use;
pub use refusals::refused_flags;
pub use release::{Feature, Regime, Release};

/// Each row of one of the `.txt` tables, as its first word and the rest.
fn table_rows(table: &'static str) -> impl Iterator<Item = (&'static str, &'static str)> {
    table.lines().filter(|row| !row.starts_with('#')).filter_map(|row| row.split_once(' '))
}

#[cfg(test)]
mod tests;
