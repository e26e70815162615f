//! Passes vLLM's output on, byte for byte, and shows it to the detector on the way.
//!
//! Each stream has a thread that blocks on its reader, so a slow reader slows vLLM and never the runtime. The detector
//! has one too, so that reading the log takes no time from passing it on.

use std::io::{self, PipeReader};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::sync_channel;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::Builder;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{ioctl_fionread, retry_on_intr};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::output::Output;
use super::transcript::Transcript;
use crate::detect::{Detector, Stream, UserPattern};
use crate::report::{Sink, Sinks};

const CHUNK_BYTES: usize = 128 * 1024;

pub struct Observed {
    pub detector: Detector,
    pub transcript: Transcript,
    pub output: Output,
}

pub struct Relay {
    observed: Mutex<Observed>,
    pipes: [PipeReader; 2],
    /// Chunks that have left a pipe, and have not yet reached both our reader and the detector.
    chunks_under_way: AtomicUsize,
    /// Fires when the diagnosis may have changed.
    pub news: Notify,
}

impl Relay {
    pub fn start(readers: [PipeReader; 2], sinks: &Sinks, patterns: &[UserPattern]) -> io::Result<Arc<Self>> {
        for pipe in &readers {
            // Fewer, larger reads; and vLLM keeps writing while we pass a chunk on.
            let _ = rustix::pipe::fcntl_setpipe_size(pipe, 8 * CHUNK_BYTES);
        }
        let observed = Observed {
            detector: Detector::live(patterns),
            transcript: Transcript::default(),
            output: Output::new(Instant::now()),
        };
        let relay = Arc::new(Self {
            observed: Mutex::new(observed),
            pipes: readers,
            chunks_under_way: AtomicUsize::new(0),
            news: Notify::new(),
        });
        let (sender, chunks) = sync_channel::<(Stream, Vec<u8>)>(1);
        let reading = relay.clone();
        Builder::new().name("detect".into()).spawn(move || {
            for (stream, chunk) in chunks {
                reading.observe(stream, &chunk);
                reading.chunks_under_way.fetch_sub(1, Ordering::SeqCst);
            }
        })?;
        for (stream, sink) in [(Stream::Stdout, sinks.out.clone()), (Stream::Stderr, sinks.err.clone())] {
            let (relay, sender) = (relay.clone(), sender.clone());
            Builder::new().name("relay".into()).spawn(move || {
                while let Some(chunk) = relay.pass_on(stream, &sink) {
                    let _ = sender.send((stream, chunk));
                }
            })?;
        }
        Ok(relay)
    }

    /// Returns the chunk that it passed on, or `None` once the pipe has closed.
    fn pass_on(&self, stream: Stream, sink: &Sink) -> Option<Vec<u8>> {
        let pipe = &self.pipes[stream as usize];
        let _ = retry_on_intr(|| poll(&mut [PollFd::new(pipe, PollFlags::IN)], None));
        self.chunks_under_way.fetch_add(1, Ordering::SeqCst);
        let chunk = sink.relay(pipe, CHUNK_BYTES);
        self.chunks_under_way.fetch_sub(usize::from(chunk.is_none()), Ordering::SeqCst);
        chunk
    }

    fn observe(&self, stream: Stream, bytes: &[u8]) {
        let mut observed = self.observed();
        let revision = observed.detector.revision();
        observed.output.add(Instant::now(), bytes);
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

    /// Output that waits for a slow reader counts as new now.
    pub fn last_new_line(&self) -> Instant {
        if self.is_drained() { self.observed().output.last_new_line } else { Instant::now() }
    }

    fn is_drained(&self) -> bool {
        self.pipes.iter().all(|pipe| ioctl_fionread(pipe).unwrap_or(0) == 0)
            && self.chunks_under_way.load(Ordering::SeqCst) == 0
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
