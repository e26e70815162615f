//! Cuts a byte stream into numbered lines in bounded memory, and skips floods that say nothing.

use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, MatchKind};
use memchr::{memchr_iter, memchr2, memrchr2};

use super::own_lines::OWN_PREFIX;

/// A longer line is read in pieces. A JSON record with its traceback fits in one.
const LONGEST_LINE: usize = 128 * 1024;
/// After this much text in which nothing mattered, only lines with a keyword are read.
const FLOOD_BYTES: usize = 32 * 1024;

/// A message is seen in a flood only if it has one of these. The vectorised search takes up to 64, and is fastest from
/// 4 bytes each.
#[rustfmt::skip]
const KEYWORDS: &[&str] = &[
    "rror", "ERROR", "CRITICAL", "xception", "Traceback", "File \"", "emory", " OOM", "OOMK", "oom-", "illed", "ailed",
    "died", "nterrupt", "version", "non-default", "Initializ", "oading", "load model", "model len", "_len",
    "batched_tokens", "architecture", "ache size", "ncoder cache", "concurrency", "blocks", "compile", "Dynamo", "warm",
    "aptur", "init engine", "Starting vLLM", "tartup", "reempt", "hutdown", "xtensible", "Falling", "ffload", "Started",
    "exited", "usage: vllm", OWN_PREFIX, "Namespace(", "nccl", "irectly load",
    // The last words of a native crash, which come without a header.
    "terminate", "bad_alloc", "egmentation", "Illegal", "corruption", "MEMORY", "ALLOC", "EXHAUSTED", "exhausted",
    "VRAM", "KILL", "SEGV", "egfault",
];

static KEYWORD_SEARCH: LazyLock<AhoCorasick> =
    LazyLock::new(|| AhoCorasick::builder().match_kind(MatchKind::LeftmostFirst).build(KEYWORDS).expect("fixed words"));

#[derive(Default)]
pub struct Lines {
    partial: Vec<u8>,
    newlines: u64,
    /// Since the last line that mattered.
    idle_bytes: usize,
    /// A user's pattern may match any line, so none can be skipped.
    reads_all: bool,
}

impl Lines {
    pub fn new(reads_all: bool) -> Self {
        Self { reads_all, ..Self::default() }
    }

    /// Calls `each` with every complete line and its number, to learn whether it mattered. Progress bars end their
    /// lines with `\r`.
    pub fn feed(&mut self, mut bytes: &[u8], each: &mut impl FnMut(&[u8], u64) -> bool) {
        while !bytes.is_empty() {
            if self.partial.is_empty() && self.is_flooded() && memchr2(b'\n', b'\r', bytes).is_some() {
                let keyword = KEYWORD_SEARCH.find(bytes).map_or(bytes.len(), |word| word.start());
                let skipped = memrchr2(b'\n', b'\r', &bytes[..keyword]).map_or(0, |end| end + 1);
                self.newlines += memchr_iter(b'\n', &bytes[..skipped]).count() as u64;
                bytes = &bytes[skipped..];
            }
            let room = (LONGEST_LINE - self.partial.len()).min(bytes.len());
            let end = memchr2(b'\n', b'\r', &bytes[..room]);
            self.partial.extend_from_slice(&bytes[..end.unwrap_or(room)]);
            if end.is_some() || self.partial.len() == LONGEST_LINE {
                self.finish(each);
            }
            self.newlines += u64::from(end.is_some_and(|end| bytes[end] == b'\n'));
            bytes = &bytes[end.map_or(room, |end| end + 1)..];
        }
    }

    /// Hands over a line that has no end yet.
    pub fn finish(&mut self, each: &mut impl FnMut(&[u8], u64) -> bool) {
        if self.partial.is_empty() {
            return;
        }
        let has_keyword = KEYWORD_SEARCH.find(&self.partial).is_some();
        let matters = (has_keyword || !self.is_flooded()) && each(&self.partial, self.newlines + 1);
        self.idle_bytes = if has_keyword && matters { 0 } else { self.idle_bytes.saturating_add(self.partial.len()) };
        self.partial.clear();
    }

    fn is_flooded(&self) -> bool {
        self.idle_bytes >= FLOOD_BYTES && !self.reads_all
    }

    #[cfg(test)]
    pub fn held_bytes(&self) -> usize {
        self.partial.capacity()
    }
}
