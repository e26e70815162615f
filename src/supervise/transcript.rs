//! The start and the end of a launch's output, kept in case it fails.

use std::collections::VecDeque;

use memchr::{memchr, memrchr, memrchr2};

use crate::detect::Stream;

const HEAD_BYTES: usize = 256 * 1024;
const TAIL_BYTES: usize = 512 * 1024;
const LONGEST_LINE: usize = 128 * 1024;

/// It holds whole lines only, so that no cut or interleaving splits a secret and hides it from the redactor.
pub struct Transcript {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    has_gap: bool,
    /// Per stream; `None` while the rest of an overlong line is being dropped.
    partial: [Option<Vec<u8>>; 2],
}

impl Default for Transcript {
    fn default() -> Self {
        Self { head: vec![], tail: VecDeque::new(), has_gap: false, partial: [Some(vec![]), Some(vec![])] }
    }
}

impl Transcript {
    pub fn add(&mut self, stream: Stream, mut bytes: &[u8]) {
        let index = stream as usize;
        let mut partial = self.partial[index].take();
        if let Some(last) = memrchr2(b'\n', b'\r', bytes) {
            let skipped = if partial.is_some() { 0 } else { memchr(b'\n', bytes).unwrap_or(last) };
            self.keep(partial.as_deref().unwrap_or(b"[a very long line]"));
            self.keep(&bytes[skipped..=last]);
            (partial, bytes) = (Some(vec![]), &bytes[last + 1..]);
        }
        self.partial[index] =
            partial.filter(|start| start.len() + bytes.len() <= LONGEST_LINE).map(|start| [&start, bytes].concat());
    }

    fn keep(&mut self, bytes: &[u8]) {
        let (head, rest) = bytes.split_at(bytes.len().min(HEAD_BYTES - self.head.len()));
        self.head.extend_from_slice(head);
        let excess = (self.tail.len() + rest.len()).saturating_sub(TAIL_BYTES);
        self.has_gap |= excess > 0;
        self.tail.drain(..excess.min(self.tail.len()));
        self.tail.extend(&rest[rest.len().saturating_sub(TAIL_BYTES)..]);
    }

    pub fn text(&mut self) -> String {
        let (mut head, mut tail, mut gap): (&[u8], &[u8], &[u8]) = (&self.head, self.tail.make_contiguous(), b"");
        if self.has_gap {
            head = &head[..memrchr(b'\n', head).map_or(0, |end| end + 1)];
            tail = &tail[memchr(b'\n', tail).map_or(tail.len(), |end| end + 1)..];
            gap = b"[lines left out]\n";
        }
        let mut text = [head, gap, tail].concat();
        for unfinished in self.partial.iter().flatten().filter(|line| !line.is_empty()) {
            text.extend(unfinished);
            text.push(b'\n');
        }
        String::from_utf8_lossy(&text).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_of_two_streams_stay_whole() {
        let mut transcript = Transcript::default();
        transcript.add(Stream::Stdout, b"key sk-");
        transcript.add(Stream::Stderr, b"other\nlast");
        transcript.add(Stream::Stdout, b"123\n");
        assert_eq!(transcript.text(), "other\nkey sk-123\nlast\n");
    }

    #[test]
    fn the_middle_and_overlong_lines_are_left_out() {
        let mut transcript = Transcript::default();
        (0..200_000).for_each(|n| transcript.add(Stream::Stdout, format!("line {n}\n").as_bytes()));
        (0..100).for_each(|_| transcript.add(Stream::Stdout, &[b'x'; 9000]));
        transcript.add(Stream::Stdout, b"x\nend\n");
        let text = transcript.text();
        assert!(text.starts_with("line 0\n") && text.ends_with("line 199999\n[a very long line]\nend\n"));
        assert!(text.len() < 800 * 1024 && text.lines().all(|line| line.starts_with(['l', '[', 'e'])));
    }
}
