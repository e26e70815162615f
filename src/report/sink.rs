//! Our standard output and error, shared between vLLM's bytes and our own lines.

use std::io::PipeReader;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, ioctl_fionread, read, retry_on_intr, write};
use rustix::pipe::{SpliceFlags, tee};
use rustix::stdio::{stderr, stdout};

/// How long one of our lines waits for vLLM to finish its own.
const LINE_TIMEOUT: Duration = Duration::from_millis(100);
/// Less is copied: each linked page fills a slot of the reader's pipe, however little it holds.
const BACKLOG_BYTES: u64 = 64 * 1024;

#[derive(Default)]
struct Cursor {
    line: Mutex<Line>,
    written: Condvar,
}

#[derive(Default)]
struct Line {
    is_unfinished: bool,
    /// Our own lines, which go out as soon as vLLM's has ended.
    waiting: Vec<u8>,
}

#[derive(Clone)]
pub struct Sink {
    fd: BorrowedFd<'static>,
    cursor: Arc<Cursor>,
    written: Arc<AtomicU64>,
}

#[derive(Clone)]
pub struct Sinks {
    pub out: Sink,
    pub err: Sink,
}

impl Sinks {
    /// With `all_to_stderr`, standard output stays free for a command's result.
    pub fn new(all_to_stderr: bool) -> Self {
        let err = Sink { fd: stderr(), cursor: Arc::default(), written: Arc::default() };
        let identity = |fd| rustix::fs::fstat(fd).ok().map(|file| (file.st_dev, file.st_ino));
        // A terminal or `2>&1` gives both streams one cursor.
        let cursor = if identity(stdout()) == identity(stderr()) { err.cursor.clone() } else { Arc::default() };
        Self { out: if all_to_stderr { err.clone() } else { Sink { fd: stdout(), cursor, ..err.clone() } }, err }
    }

    /// Whether both streams go to one file, so that only one pipe keeps vLLM's lines in their order.
    pub fn are_merged(&self) -> bool {
        Arc::ptr_eq(&self.out.cursor, &self.err.cursor)
    }

    /// Grows for as long as a reader takes our output.
    pub fn written(&self) -> u64 {
        self.err.written.load(Ordering::Relaxed)
    }
}

impl Sink {
    /// Passes on what waits in `pipe` and returns it; `None` at the pipe's end. Blocks for as long as our reader does.
    pub fn relay(&self, pipe: &PipeReader, most_bytes: usize) -> Option<Vec<u8>> {
        let mut line = self.cursor.line.lock().unwrap_or_else(PoisonError::into_inner);
        let linked = if line.waiting.is_empty() { self.link(pipe, most_bytes) } else { 0 };
        let mut chunk = Vec::with_capacity(if linked > 0 { linked } else { most_bytes });
        retry_on_intr(|| read(pipe, spare_capacity(&mut chunk))).ok().filter(|count| *count > 0)?;
        let mut rest = chunk.get(linked..).unwrap_or_default();
        if !line.waiting.is_empty()
            && let Some(end) = memchr::memchr(b'\n', rest)
        {
            self.write_all(&rest[..=end]);
            self.write_all(&std::mem::take(&mut line.waiting));
            self.cursor.written.notify_all();
            rest = &rest[end + 1..];
        }
        self.write_all(rest);
        line.is_unfinished = !chunk.ends_with(b"\n");
        Some(chunk)
    }

    /// Where our output is a pipe too, hands it a backlog's pages without a copy. Returns how many bytes they hold.
    fn link(&self, pipe: &PipeReader, most_bytes: usize) -> usize {
        let is_backlog = ioctl_fionread(pipe).is_ok_and(|waiting| waiting >= BACKLOG_BYTES);
        let linked = if is_backlog { tee(pipe, self.fd, most_bytes, SpliceFlags::empty()).unwrap_or(0) } else { 0 };
        self.written.fetch_add(linked as u64, Ordering::Relaxed);
        linked
    }

    /// Writes whole lines, never in the middle of a progress bar.
    pub fn own_lines(&self, lines: &[u8]) {
        let mut line = self.cursor.line.lock().unwrap_or_else(PoisonError::into_inner);
        if !line.is_unfinished {
            return self.write_all(lines);
        }
        line.waiting.extend(lines);
        let waited = self.cursor.written.wait_timeout_while(line, LINE_TIMEOUT, |line| !line.waiting.is_empty());
        let (mut line, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if !line.waiting.is_empty() {
            self.write_all(b"\n");
            self.write_all(&std::mem::take(&mut *line).waiting);
        }
    }

    /// A closed reader or a full disk costs these bytes and nothing more.
    fn write_all(&self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            match write(self.fd, &bytes[..bytes.len().min(64 * 1024)]) {
                Ok(count @ 1..) => {
                    self.written.fetch_add(count as u64, Ordering::Relaxed);
                    bytes = &bytes[count..];
                }
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => drop(poll(&mut [PollFd::new(&self.fd, PollFlags::OUT)], None)),
                _ => return,
            }
        }
    }
}
