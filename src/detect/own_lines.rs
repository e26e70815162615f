//! Our own lines, which a journal has between vLLM's.

use super::Cause;
use crate::vllm::MODULE;

pub const OWN_PREFIX: &str = "vllm-ladder: ";

pub enum OwnLine<'a> {
    Launch,
    Failed(Cause),
    /// For the failure on the line above.
    Evidence(&'a str),
    GaveUp(Cause),
}

/// Words of a verdict, and the cause for which it is given. The first that it has counts.
const VERDICTS: [(&str, Cause); 10] = [
    ("the port", Cause::Other),
    ("host memory", Cause::HostMemory),
    ("/dev/shm", Cause::HostMemory),
    ("is using the GPU", Cause::GpuBusy),
    ("not fit while", Cause::GpuBusy),
    ("out of memory while serving", Cause::RuntimeOom),
    ("not fit", Cause::UnknownOom),
    ("refused", Cause::FlagRejected),
    ("stalled", Cause::Hang),
    (" hung", Cause::Hang),
];

impl<'a> OwnLine<'a> {
    /// `line` is without our prefix.
    pub fn read(line: &'a str) -> Option<Self> {
        if let Some(evidence) = line.trim_start().strip_prefix("evidence: ") {
            return Some(Self::Evidence(evidence));
        }
        if line.starts_with("giving up with exit code ") || line.starts_with("fatal: ") {
            let known = VERDICTS.iter().find(|(words, _)| line.contains(words));
            return Some(Self::GaveUp(known.map_or(Cause::Other, |(_, cause)| *cause)));
        }
        let (head, rest) = line.strip_prefix("launch ")?.split_once(": ")?;
        if head.contains(" failed while ") {
            return rest.split(' ').next()?.parse().ok().map(Self::Failed);
        }
        (rest.starts_with("vllm serve") || rest.contains(MODULE)).then_some(Self::Launch)
    }
}
