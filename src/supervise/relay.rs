//! Passes vLLM's output on, byte for byte, and shows it to the detector on the way.
//!
//! Each stream has a thread that blocks on its reader, so a slow reader slows vLLM and never the runtime.

use std::io::{self, ErrorKind, PipeReader, Read};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::transcript::Transcript;
use crate::detect::{Detector, Stream, UserPattern};
use crate::report::Sinks;

const CHUNK_BYTES: usize = 256 * 1024;

pub struct Observed {
    pub detector: Detector,
    pub transcript: Transcript,
    last_output: Instant,
}

struct Pipe {
    reader: PipeReader,
    /// Whether a chunk has left the pipe and not yet reached our reader.
    is_busy: AtomicBool,
}

pub struct Relay {
    observed: Mutex<Observed>,
    pipes: [Pipe; 2],
    /// Fires when the diagnosis may have changed.
    pub news: Notify,
}

impl Relay {
    pub fn start(readers: [PipeReader; 2], sinks: &Sinks, patterns: &[UserPattern]) -> io::Result<Arc<Self>> {
        let observed = Observed {
            detector: Detector::live(patterns),
            transcript: Transcript::default(),
            last_output: Instant::now(),
        };
        let pipes = readers.map(|reader| Pipe { reader, is_busy: AtomicBool::new(false) });
        let relay = Arc::new(Self { observed: Mutex::new(observed), pipes, news: Notify::new() });
        for (stream, sink) in [(Stream::Stdout, sinks.out.clone()), (Stream::Stderr, sinks.err.clone())] {
            let relay = relay.clone();
            std::thread::Builder::new()
                .name("relay".into())
                .spawn(move || relay.pump(stream, |bytes| sink.relay(bytes)))?;
        }
        Ok(relay)
    }

    fn pump(&self, stream: Stream, write: impl Fn(&[u8])) {
        let pipe = &self.pipes[stream as usize];
        // Fewer, larger reads; and vLLM keeps writing while we look at a chunk.
        let _ = rustix::pipe::fcntl_setpipe_size(&pipe.reader, 4 * CHUNK_BYTES);
        let mut buffer = vec![0; CHUNK_BYTES];
        loop {
            pipe.is_busy.store(false, Ordering::SeqCst);
            if poll(&mut [PollFd::new(&pipe.reader, PollFlags::IN)], None) == Err(rustix::io::Errno::INTR) {
                continue;
            }
            pipe.is_busy.store(true, Ordering::SeqCst);
            match (&pipe.reader).read(&mut buffer) {
                Ok(count @ 1..) => {
                    write(&buffer[..count]);
                    self.observe(stream, &buffer[..count]);
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                _ => return pipe.is_busy.store(false, Ordering::SeqCst),
            }
        }
    }

    fn observe(&self, stream: Stream, bytes: &[u8]) {
        let mut observed = self.observed();
        let revision = observed.detector.revision();
        observed.last_output = Instant::now();
        // A fault in reading the log must not stop the log, or the server would block on it.
        let _ = catch_unwind(AssertUnwindSafe(|| {
            observed.transcript.add(stream, bytes);
            observed.detector.feed(stream, bytes);
        }));
        if observed.detector.revision() != revision {
            self.news.notify_one();
        }
    }

    pub fn observed(&self) -> MutexGuard<'_, Observed> {
        self.observed.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Output that waits for a slow reader counts as output now.
    pub fn last_output(&self) -> Instant {
        if self.is_drained() { self.observed().last_output } else { Instant::now() }
    }

    fn is_drained(&self) -> bool {
        self.pipes.iter().all(|pipe| {
            rustix::io::ioctl_fionread(&pipe.reader).unwrap_or(0) == 0 && !pipe.is_busy.load(Ordering::SeqCst)
        })
    }

    /// Returns when all that vLLM has written so far is passed on. It does not wait for the pipes to close.
    pub async fn drained(&self) {
        let mut pause = Duration::from_millis(1);
        while !self.is_drained() {
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(50));
        }
    }
}
