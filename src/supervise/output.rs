//! What a starting launch's output shows of its progress, whatever the words.

use std::collections::HashSet;
use std::hash::BuildHasher;
use std::sync::LazyLock;
use std::time::Duration;

use regex::bytes::Regex;
use tokio::time::Instant;

/// A larger chunk is part of a flood. Only its end is read, and only once in each period, so that a flood is passed
/// on at full speed.
const MOST_READ_BYTES: usize = 4096;
const FLOOD_PERIOD: Duration = Duration::from_millis(20);
const MOST_LINES: usize = 4096;

/// Dates, times, durations and rates, which change while a line repeats. A count or a percentage is progress.
static CLOCKS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?-u)\d+([-:]\d+)+([.,]\d+)?|\d[\d.]* ?(ms|s|secs?|seconds?|m|mins?|minutes?|[A-Za-z]+/s)\b")
        .expect("the pattern is valid")
});
/// The lines and bars of huggingface_hub and ModelScope.
static DOWNLOAD: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?-u)Downloading|Fetching \d+ files|\.(safetensors|bin|gguf): +\d+%").expect("the pattern is valid")
});

pub struct Output {
    /// The hashes of the lines so far, until the launch is up.
    seen: Option<HashSet<u64>>,
    next_flood_reading: Instant,
    pub bytes: u64,
    pub last_line: Instant,
    pub last_new_line: Instant,
    pub is_about_download: bool,
}

impl Output {
    pub fn new(now: Instant) -> Self {
        Self {
            seen: Some(HashSet::new()),
            next_flood_reading: now,
            bytes: 0,
            last_line: now,
            last_new_line: now,
            is_about_download: false,
        }
    }

    pub fn add(&mut self, now: Instant, chunk: &[u8]) {
        let Some(seen) = &mut self.seen else { return };
        (self.bytes, self.last_line) = (self.bytes + chunk.len() as u64, now);
        if chunk.len() > MOST_READ_BYTES {
            if now < self.next_flood_reading {
                return;
            }
            self.next_flood_reading = now + FLOOD_PERIOD;
        }
        if seen.len() > MOST_LINES {
            seen.clear();
        }
        let end = &chunk[chunk.len().saturating_sub(MOST_READ_BYTES)..];
        for line in end.split(|byte| b"\r\n".contains(byte)).filter(|line| !line.trim_ascii().is_empty()) {
            if seen.insert(seen.hasher().hash_one(CLOCKS.replace_all(line, &b""[..]))) {
                self.last_new_line = now;
            }
            self.is_about_download = DOWNLOAD.is_match(line);
        }
    }

    pub fn stop_reading(&mut self) {
        self.seen = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_new(first: &str, second: &str) -> bool {
        let start = Instant::now();
        let mut output = Output::new(start);
        output.add(start, first.as_bytes());
        output.add(start + Duration::from_secs(1), second.as_bytes());
        output.last_new_line > start
    }

    #[test]
    fn a_flood_still_shows_its_progress() {
        let flood = |line: &str| line.repeat(MOST_READ_BYTES);
        assert!(is_new(&flood("shard 1\n"), &flood("shard 2\n")));
        assert!(!is_new(&flood("shard 1\n"), &flood("shard 1\n")));
    }

    #[test]
    fn a_line_is_new_only_if_more_than_its_clocks_has_changed() {
        assert!(!is_new("INFO 01-02 03:04:05 [a.py:1] Waiting\n", "INFO 01-02 03:05:05 [a.py:1] Waiting\n"));
        assert!(!is_new("rank 0 waits\nrank 1 waits\n", "rank 0 waits\n"));
        assert!(!is_new("no placement group for 10 seconds\n", "no placement group for 30 seconds\n"));
        assert!(!is_new("\r3/30 [00:10<01:00, 1.20it/s]", "\r3/30 [00:20<03:00, 0.31it/s]"));
        assert!(is_new("\r3/30 [00:10<01:00, 1.20it/s]", "\r4/30 [00:10<01:00, 1.20it/s]"));
        assert!(is_new("Loading: 10%\n", "Loading: 11%\n"));
    }
}
