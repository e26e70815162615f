//! The ladder file, options and variables, resolved into settings. Nothing here does I/O.

pub mod file;
mod keys;
pub mod options;
mod patterns;
pub mod policy;
pub mod presets;
mod settings;
mod step_list;
mod values;

pub use options::Given;
pub use settings::Settings;
pub use values::Proof;

#[cfg(test)]
mod tests;
