//! One message of a log, without its header.

use super::envelope::Level;

pub struct Record {
    pub id: u64,
    pub line: u64,
    pub level: Option<Level>,
    pub text: String,
    /// The text without white space.
    pub squeezed: Vec<u8>,
    pub is_exception: bool,
    pub is_indented: bool,
}

impl Record {
    pub fn new(id: u64, line: u64, level: Option<Level>, body: &str, is_exception: bool) -> Self {
        let squeezed = body.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect();
        Self {
            id,
            line,
            level,
            text: body.trim().to_owned(),
            squeezed,
            is_exception,
            is_indented: body.starts_with("  "),
        }
    }

    /// Whether it is the engine's repeat of a worker's error.
    pub fn is_relayed(&self) -> bool {
        self.text.contains("Worker failed")
    }
}
