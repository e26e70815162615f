//! One run of vLLM, from its spawn until all of it is gone.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tokio::time::{Instant, sleep};

use super::http::Client;
use super::liveness::Node;
use super::relay::Relay;
use super::supervisor::Supervisor;
use super::tree::Tree;
use crate::detect::{Cause, Diagnosis, Evidence, Sign};
use crate::exit;
use crate::host::server::{self, Server};
use crate::host::{self, Host, memory, processes};
use crate::ladder::Attempt;
use crate::vllm::secrets::{self, API_KEY_VARIABLE};
use crate::vllm::{Endpoint, Flags, flag, number};

/// A starting vLLM has no requests to finish, and may swallow the signal.
const STARTING_STOP_TIMEOUT: Duration = Duration::from_secs(3);
/// Once asked to stop, we wait no longer than this for a process that SIGKILL does not end, such as one stuck in a driver.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Launch {
    pub number: u32,
    pub started: Instant,
    pub tree: Tree,
    pub relay: Arc<Relay>,
    pub node: Node,
    /// For the address in the user's flags until the server answers, and then for the one at which it did.
    pub client: Option<Client>,
    /// Whether vLLM gets the command and variables that we know of.
    pub is_as_typed: bool,
    /// vLLM's own process behind a wrapper, once it has been seen.
    pub server: Option<Server>,
    is_wrapped: bool,
    flags: Flags,
    /// The key in the variables that we or a wrapper's words give it.
    key_variable: Option<String>,
    oom_kills: Option<u64>,
}

impl Launch {
    pub async fn spawn(number: u32, host: &Host, attempt: &Attempt, supervisor: &Supervisor) -> io::Result<Self> {
        let flags = attempt.command.flags();
        let endpoint = Endpoint::of(flags);
        let oom_kills = memory::oom_kills();
        let (tree, pipes) =
            Tree::spawn(&host.install, attempt, endpoint.as_ref(), supervisor.sinks.are_merged()).await?;
        let variables = host::variables().chain(attempt.env()).chain(secrets::in_wrapper(&host.install.text_words()));
        Ok(Self {
            number,
            started: Instant::now(),
            tree,
            relay: Relay::start(pipes, &supervisor.sinks, &supervisor.settings.patterns)?,
            node: match flags.count("node-rank") {
                _ if !flags.is_headless() => Node::Server,
                Some(1..) => Node::Follower,
                _ => Node::Headless,
            },
            client: endpoint.map(|endpoint| Client { endpoint, api_key: None }),
            is_as_typed: host.knows_command,
            server: None,
            is_wrapped: host.install.is_wrapped,
            flags: flags.clone(),
            key_variable: variables.filter(|(name, _)| name == API_KEY_VARIABLE).map(|(_, key)| key).last(),
            oom_kills,
        })
    }

    pub fn find_server(&mut self) {
        if self.is_wrapped && self.server.is_none() {
            self.server = Server::below(self.tree.keeper);
        }
    }

    /// A flag's value in the server's own words, where a wrapper has changed them, else in the user's.
    pub fn flag(&self, name: &str) -> Option<&str> {
        self.server.as_ref().and_then(|server| server.command.flags().text(name)).or(self.flags.text(name))
    }

    /// The server's own flags, as far as we know them.
    pub fn flags(&self) -> &Flags {
        self.server.as_ref().map_or(&self.flags, |server| server.command.flags())
    }

    pub fn api_key(&self) -> Option<String> {
        let variable = self.server.as_ref().and_then(|server| server.variables.get(API_KEY_VARIABLE));
        let key = self.flag(flag::API_KEY).or(variable.or(self.key_variable.as_ref()).map(String::as_str));
        key.filter(|key| !key.is_empty()).map(str::to_owned)
    }

    /// Signals vLLM's own first process, since a wrapper may die of a signal without passing it on. Returns that
    /// process where it is not the one that we started.
    pub fn signal(&self, signal: i32) -> Option<i32> {
        let behind_wrapper = || {
            let keeper = self.tree.keeper;
            let pid = Server::below(keeper).map(|server| server.pid).or_else(|| server::likeliest_below(keeper))?;
            kill_process(Pid::from_raw(pid)?, Signal::from_named_raw(signal)?).ok().map(|()| pid)
        };
        let signalled = self.is_wrapped.then(behind_wrapper).flatten();
        if signalled.is_none() {
            self.tree.signal(signal);
        }
        signalled
    }

    pub fn diagnosis(&self) -> Diagnosis {
        self.relay.observed().detector.diagnosis()
    }

    /// Asks once, and waits until vLLM has gone, its time is up, or we are asked again.
    pub async fn ask_to_stop(&mut self, signal: i32, is_serving: bool, supervisor: &mut Supervisor) {
        self.find_server();
        let stop_timeout = supervisor.settings.stop_timeout;
        let drain_seconds = self.flag("shutdown-timeout").and_then(number::float).unwrap_or(0.0).clamp(0.0, 1e8);
        let grace = if is_serving {
            stop_timeout + Duration::from_secs_f64(drain_seconds)
        } else {
            stop_timeout.min(STARTING_STOP_TIMEOUT)
        };
        supervisor.reporter.systemd.extend(grace + KILL_TIMEOUT);
        let server = self.signal(signal);
        let gone = async {
            self.tree.exited().await;
            // A signal for the whole unit ends a wrapper at once, while the server is still draining.
            while server.is_some_and(processes::is_alive) {
                sleep(Duration::from_millis(20)).await;
            }
        };
        tokio::select! {
            () = gone => {}
            () = supervisor.signals.asked(2) => supervisor.reporter.note("asked again: killing vLLM"),
            () = sleep(grace) => supervisor.reporter.note(format!("vLLM has not stopped in {}: killing it", crate::text::duration(grace))),
        }
    }

    /// Kills whatever is left, and returns when it is gone and its output is passed on.
    pub async fn end(&mut self, supervisor: &mut Supervisor) {
        let Supervisor { signals, sinks, reporter, .. } = supervisor;
        let remind = async {
            loop {
                sleep(KILL_TIMEOUT).await;
                reporter.warn("a vLLM process has outlived SIGKILL; it may be stuck in the GPU driver");
            }
        };
        let given_up = async {
            signals.asked(1).await;
            sleep(KILL_TIMEOUT).await;
        };
        tokio::select! {
            () = self.tree.kill() => {}
            () = given_up => {}
            () = remind => {}
        }
        Supervisor::await_reader(signals, sinks, self.relay.drained()).await;
        self.relay.observed().detector.finish();
    }

    /// Why a launch that has ended failed, from its log and the kernel's count of OOM kills.
    pub fn final_diagnosis(&self) -> Diagnosis {
        let kills = self.oom_kills.zip(memory::oom_kills()).map(|(before, after)| after.saturating_sub(before));
        explain_end(self.diagnosis(), kills, &self.how_it_ended())
    }

    fn how_it_ended(&self) -> String {
        match self.tree.status.map(|status| (status.code(), status.signal())) {
            Some((Some(code), _)) => format!("vLLM exited with code {code} and gave no reason"),
            Some((_, Some(libc::SIGSEGV))) => format!("vLLM was killed by signal {} (SIGSEGV)", libc::SIGSEGV),
            Some((_, Some(signal))) => format!("vLLM was killed by signal {signal}"),
            _ => "vLLM ended and gave no reason".into(),
        }
    }

    /// vLLM's own code for a start that failed, which is never 0.
    pub fn exit_code(&self) -> u8 {
        match self.tree.status.map(|status| (status.code(), status.signal())) {
            Some((Some(code @ 1..), _)) => code as u8,
            Some((_, Some(signal))) => exit::killed_by(signal),
            _ => exit::FAILED,
        }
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
    Diagnosis { evidence: Some(Evidence::without_line(text)), ..log }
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
