//! Tells whether a launch is downloading its model. vLLM hides the Hub's bars, so its processes must show it.

use procfs::process::{FDTarget, Process};
use tokio::time::Instant;

/// Parts of the paths that huggingface_hub and ModelScope keep open during a download, or while they wait for one.
const DOWNLOAD_PATHS: [&str; 3] = [".incomplete", "/.locks/", "/._____temp/"];
/// A guess. Before its weights are loaded, vLLM has no other reason to keep writing.
const LEAST_BYTES_PER_SECOND: f64 = 256.0 * 1024.0;

pub struct Downloads {
    /// The time of the last look, and the bytes that had been written by then.
    last: (Instant, u64),
}

impl Downloads {
    pub fn new(started: Instant) -> Self {
        Self { last: (started, 0) }
    }

    /// `output_bytes` is how much of what the processes have written went to their log.
    pub fn is_under_way(&mut self, pids: &[i32], output_bytes: u64) -> bool {
        let processes: Vec<_> = pids.iter().filter_map(|pid| Process::new(*pid).ok()).collect();
        let written: u64 = processes.iter().filter_map(|process| process.io().ok()).map(|io| io.wchar).sum();
        let written = written.saturating_sub(output_bytes);
        let (then, earlier) = std::mem::replace(&mut self.last, (Instant::now(), written));
        let is_writing = written.saturating_sub(earlier) as f64 > LEAST_BYTES_PER_SECOND * then.elapsed().as_secs_f64();
        is_writing || processes.iter().any(has_download_open)
    }
}

fn has_download_open(process: &Process) -> bool {
    process.fd().into_iter().flatten().flatten().any(|file| match file.target {
        FDTarget::Path(path) => DOWNLOAD_PATHS.iter().any(|part| path.to_string_lossy().contains(part)),
        _ => false,
    })
}
