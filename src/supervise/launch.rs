//! One run of vLLM, from its spawn until all of it is gone.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::http::Client;
use super::relay::Relay;
use super::signals::Signals;
use super::tree::Tree;
use crate::config::Settings;
use crate::detect::{Cause, Diagnosis, Evidence, Sign};
use crate::exit;
use crate::host::install::Install;
use crate::host::{self, memory};
use crate::ladder::Attempt;
use crate::report::{Reporter, Sinks};
use crate::vllm::{Endpoint, flag};

/// A starting vLLM has no requests to finish, and may swallow the signal.
const STARTING_STOP_TIMEOUT: Duration = Duration::from_secs(3);
/// Once asked to stop, we wait no longer than this for a reader that takes nothing.
const READER_PATIENCE: Duration = Duration::from_secs(2);
/// Nor longer than this for a process that SIGKILL does not end, such as one stuck in a driver.
const KILL_PATIENCE: Duration = Duration::from_secs(30);

/// What every launch needs from its surroundings.
pub struct Surroundings {
    pub settings: Settings,
    pub reporter: Reporter,
    pub sinks: Sinks,
    pub signals: Signals,
    pub has_served: bool,
}

impl Surroundings {
    /// Waits for output to reach a slow reader: without limit, until we are asked to stop.
    pub async fn await_reader(signals: &mut Signals, sinks: &Sinks, done: impl Future<Output = ()>) {
        let given_up = async {
            signals.asked(1).await;
            let mut written = None;
            while written.replace(sinks.written()) != Some(sinks.written()) {
                tokio::select! {
                    () = signals.asked(2) => return sleep(Duration::from_millis(200)).await,
                    () = sleep(READER_PATIENCE) => {}
                }
            }
        };
        tokio::select! {
            biased;
            () = done => {}
            () = given_up => {}
        }
    }
}

pub struct Launch {
    pub number: u32,
    pub started: Instant,
    pub tree: Tree,
    pub relay: Arc<Relay>,
    /// `None` for a node without a port.
    pub client: Option<Client>,
    drain_timeout: Duration,
    oom_kills: Option<u64>,
}

impl Launch {
    pub async fn spawn(number: u32, install: &Install, attempt: &Attempt, around: &Surroundings) -> io::Result<Self> {
        let flags = attempt.command.flags();
        let endpoint = Endpoint::of(flags);
        let oom_kills = memory::oom_kills();
        let (tree, pipes) = Tree::spawn(install, attempt, endpoint.as_ref()).await?;
        let api_key = flags.text(flag::API_KEY).map(str::to_owned).or_else(|| host::variable("VLLM_API_KEY"));
        let drain_seconds = flags.float("shutdown-timeout").unwrap_or(0.0).clamp(0.0, 1e8);
        Ok(Self {
            number,
            started: Instant::now(),
            tree,
            relay: Relay::start(pipes, &around.sinks, &around.settings.patterns)?,
            client: endpoint.map(|endpoint| Client { endpoint, api_key }),
            drain_timeout: Duration::from_secs_f64(drain_seconds),
            oom_kills,
        })
    }

    pub fn diagnosis(&self) -> Diagnosis {
        self.relay.observed().detector.diagnosis()
    }

    /// Asks once, and waits until vLLM has gone, its time is up, or we are asked again.
    pub async fn ask_to_stop(&mut self, signal: i32, is_serving: bool, around: &mut Surroundings) {
        let stop_timeout = around.settings.stop_timeout;
        let grace =
            if is_serving { stop_timeout + self.drain_timeout } else { stop_timeout.min(STARTING_STOP_TIMEOUT) };
        around.reporter.systemd.extend(grace + KILL_PATIENCE);
        self.tree.signal(signal);
        tokio::select! {
            () = self.tree.exited() => {}
            () = around.signals.asked(2) => around.reporter.note("asked again: killing vLLM"),
            () = sleep(grace) => around.reporter.note(format!("vLLM has not stopped in {}: killing it", crate::text::duration(grace))),
        }
    }

    /// Kills whatever is left, and returns when it is gone and its output is passed on.
    pub async fn end(&mut self, around: &mut Surroundings) {
        let Surroundings { signals, sinks, reporter, .. } = around;
        let remind = async {
            loop {
                sleep(KILL_PATIENCE).await;
                reporter.warn("a vLLM process has outlived SIGKILL; it may be stuck in the GPU driver");
            }
        };
        let given_up = async {
            signals.asked(1).await;
            sleep(KILL_PATIENCE).await;
        };
        tokio::select! {
            () = self.tree.kill() => {}
            () = given_up => {}
            () = remind => {}
        }
        Surroundings::await_reader(signals, sinks, self.relay.drained()).await;
        self.relay.observed().detector.finish();
    }

    /// Why a launch that has ended failed, from its log and the kernel's count of OOM kills.
    pub fn post_mortem(&self) -> Diagnosis {
        let kills = self.oom_kills.zip(memory::oom_kills()).map(|(before, after)| after.saturating_sub(before));
        explain_end(self.diagnosis(), kills, &self.how_it_ended())
    }

    fn how_it_ended(&self) -> String {
        match self.tree.status.map(|status| (status.code(), status.signal())) {
            Some((Some(code), _)) => format!("vLLM exited with code {code} and gave no reason"),
            Some((_, Some(signal))) => format!("vLLM was killed by signal {signal}"),
            _ => "vLLM ended and gave no reason".into(),
        }
    }

    /// vLLM's own code for a start that failed, which is never 0.
    pub fn exit_code(&self) -> u8 {
        let code = self.tree.status.and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal)));
        code.filter(|code| *code != 0).map_or(exit::FAILED, |code| code as u8)
    }
}

fn explain_end(mut log: Diagnosis, oom_kills: Option<u64>, how_it_ended: &str) -> Diagnosis {
    let is_unexplained = log.cause == Cause::None || log.is_only_a_pointer;
    let mut text = log.evidence.as_ref().map_or(how_it_ended, |evidence| &evidence.text).to_owned();
    match oom_kills {
        Some(kills @ 1..) if is_unexplained || log.cause == Cause::HostMemory => {
            text = format!("the cgroup's oom_kill count rose by {kills}: {text}");
            log.cause = Cause::HostMemory;
            log.signs.insert(Sign::KilledByKernel);
        }
        // Killers in user space, such as earlyoom and Ray's monitor, leave the count alone.
        Some(0) if log.shows(Sign::Killed) && log.cause == Cause::HostMemory => {
            text.push_str(" (the cgroup's oom_kill count did not rise)");
        }
        _ if log.cause == Cause::None => log.cause = Cause::Other,
        _ => {}
    }
    Diagnosis { evidence: Some(Evidence { line: 0, text }), ..log }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_count_explains_only_what_the_log_does_not() {
        let cause = |cause, is_only_a_pointer, kills| {
            explain_end(Diagnosis { cause, is_only_a_pointer, ..Diagnosis::default() }, kills, "").cause
        };
        assert_eq!(cause(Cause::None, false, Some(1)), Cause::HostMemory);
        assert_eq!(cause(Cause::Other, true, Some(1)), Cause::HostMemory);
        assert_eq!(cause(Cause::Other, false, Some(1)), Cause::Other);
        assert_eq!(cause(Cause::Weights, false, Some(1)), Cause::Weights);
        assert_eq!(cause(Cause::None, false, None), Cause::Other);
    }
}
