//! Tells a start-up that is slow from one that is stuck. It is told the time.

use std::time::Duration;

use tokio::time::Instant;

use crate::host::processes::Work;
use crate::text;

/// An idle Python process still wakes up now and then, and vLLM's processes poll one another.
const IDLE_CPU_SHARE: f64 = 0.03;
const IDLE_BYTES_PER_SECOND: f64 = 2048.0;

pub struct Stall {
    idle_timeout: Duration,
    spin_timeout: Duration,
    sampled: (Instant, Work),
    /// Output or I/O.
    last_progress: Instant,
    last_cpu: Instant,
}

impl Stall {
    pub fn new(now: Instant, idle_timeout: Duration, spin_timeout: Duration) -> Self {
        Self { idle_timeout, spin_timeout, sampled: (now, Work::default()), last_progress: now, last_cpu: now }
    }

    pub fn sample(&mut self, now: Instant, work: Work, last_output: Instant) {
        let (then, earlier) = std::mem::replace(&mut self.sampled, (now, work));
        let seconds = (now - then).as_secs_f64();
        // CPU time comes in ticks of 10 ms, so one tick proves nothing.
        if work.cpu_seconds - earlier.cpu_seconds > (IDLE_CPU_SHARE * seconds).max(0.015) {
            self.last_cpu = now;
        }
        let did_io = work.io_bytes.saturating_sub(earlier.io_bytes) as f64 > IDLE_BYTES_PER_SECOND * seconds;
        self.last_progress = if did_io { now } else { self.last_progress.max(last_output) };
    }

    /// When the launch counts as stuck, if nothing happens until then.
    pub fn deadline(&self) -> Instant {
        let spinning = (self.last_cpu + self.idle_timeout).min(self.last_progress + self.spin_timeout);
        spinning.max(self.last_progress + self.idle_timeout)
    }

    pub fn verdict(&self, now: Instant) -> Option<String> {
        let what =
            if self.last_cpu + self.idle_timeout > now { "nothing but CPU use" } else { "no output, CPU use or I/O" };
        (now >= self.deadline())
            .then(|| format!("the launch stalled: it showed {what} for {}", text::duration(now - self.last_progress)))
    }

    pub fn idle_for(&self, now: Instant) -> Duration {
        now - self.last_progress
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The minute at which a launch that works at these rates is ended, within two hours.
    fn ends_at(cpu_share: f64, bytes_per_second: u64) -> Option<u64> {
        let start = Instant::now();
        let mut stall = Stall::new(start, Duration::from_secs(600), Duration::from_secs(1800));
        (1..120).find(|minute| {
            let now = start + Duration::from_secs(minute * 60);
            stall.sample(
                now,
                Work { cpu_seconds: cpu_share * (minute * 60) as f64, io_bytes: bytes_per_second * minute * 60 },
                start,
            );
            stall.verdict(now).is_some()
        })
    }

    #[test]
    fn idling_ends_a_launch_and_spinning_ends_it_later_and_downloading_never() {
        assert_eq!([ends_at(0.01, 100), ends_at(1.0, 100), ends_at(0.0, 100_000)], [Some(10), Some(30), None]);
    }
}
