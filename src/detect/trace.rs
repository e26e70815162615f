//! The text of one traceback, or of a chain of them, by which a failure can be recognised.

/// A chain through torch's compiler takes about a third of this.
const MOST_BYTES: usize = 16 * 1024;
const MOST_ERROR_CHARS: usize = 1000;

/// It holds no white space, so that a text is found however it was wrapped.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    frames: String,
    errors: String,
}

impl Trace {
    /// Keeps the path below the packages' folder, whose own name may be that of a library.
    pub(super) fn add_frame(&mut self, line: &str, function: &str) {
        let path = line.split('"').nth(1).unwrap_or_default();
        let path = path.rsplit_once("-packages/").map_or(path, |(_, below)| below);
        append(&mut self.frames, &format!("{path}in{function}"));
    }

    pub(super) fn add_error(&mut self, line: &str) {
        append(&mut self.errors, &crate::text::shorten(line, MOST_ERROR_CHARS));
    }

    /// Whether this is the same chain, further on.
    pub(super) fn continues(&self, earlier: &Self) -> bool {
        !earlier.errors.is_empty()
            && self.errors.starts_with(&earlier.errors)
            && self.frames.starts_with(&earlier.frames)
    }

    pub(super) fn says(&self, texts: &str) -> bool {
        has_any(&self.errors, texts)
    }

    pub(super) fn ran(&self, texts: &str) -> bool {
        has_any(&self.frames, texts)
    }

    pub fn has_frames(&self) -> bool {
        !self.frames.is_empty()
    }

    #[cfg(test)]
    pub(super) fn bytes(&self) -> usize {
        self.frames.len() + self.errors.len()
    }
}

fn append(lines: &mut String, line: &str) {
    if lines.len() + line.len() < MOST_BYTES && !lines.contains(line) {
        lines.extend([line, "\n"]);
    }
}

pub(super) fn squeeze(text: &str) -> String {
    text.split_whitespace().collect()
}

pub(super) fn has_any(squeezed: &str, texts: &str) -> bool {
    texts.split('|').any(|text| squeezed.contains(&squeeze(text)))
}
