//! Bytes of a vLLM log in; phase, figures and diagnosis out. Nothing here does I/O.

mod cause;
mod detector;
mod diagnosis;
mod envelope;
mod figures;
mod findings;
mod frames;
mod launch;
mod lines;
mod messages;
mod own_lines;
mod record;
mod trace;

pub use cause::{Cause, Phase, Sign, Site};
pub use detector::{Detector, Stream, UserPattern};
pub use diagnosis::{Diagnosis, Evidence};
pub use figures::{Figure, Figures};
pub use launch::Trouble;
pub use trace::Trace;

#[cfg(test)]
mod tests;
