//! The ladder file, options and variables, resolved into settings. Nothing here does I/O.

pub mod file;
pub mod options;
pub mod presets;
pub mod schema;
mod settings;
pub mod shape;

pub use settings::{Settings, Values};

#[cfg(test)]
mod tests;
