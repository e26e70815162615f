//! Exit codes, and the error that carries one.

use std::fmt;

use crate::vllm::secrets;

pub const OK: u8 = 0;
/// A result could not be written, or vLLM failed without a code of its own.
pub const FAILED: u8 = 1;
pub const USAGE: u8 = 2;
pub const DOES_NOT_FIT: u8 = 69;
pub const SERVER_DIED: u8 = 70;
pub const TRY_LATER: u8 = 75;
pub const NO_VLLM: u8 = 127;

/// As a shell reports a command that this signal has ended.
pub fn killed_by(signal: i32) -> u8 {
    (128 + signal) as u8
}

/// A refusal that names its cause and, in the hint, its cure.
#[derive(Debug)]
pub struct Error {
    pub code: u8,
    pub message: String,
    pub hint: Option<String>,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// The message may quote what the user typed, so its secrets are masked.
    pub fn new(code: u8, message: impl Into<String>) -> Self {
        Self { code, message: secrets::mask(&message.into()), hint: None }
    }

    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(USAGE, message)
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "vllm-ladder: fatal: {}", self.message)?;
        self.hint.iter().try_for_each(|hint| write!(f, "\nvllm-ladder: hint: {hint}"))
    }
}
