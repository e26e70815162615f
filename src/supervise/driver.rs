//! Carries out the climb: launches, watches, tells, and asks the ladder what comes next.

use std::io::ErrorKind;
use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::boot::{Boot, RELEASE_QUIET};
use super::launch::{Launch, Surroundings};
use super::serving::{self, End};
use super::signals::{self, Request};
use super::starting::{self, Start, seconds_since};
use super::{probe, prove};
use crate::detect::{Cause, Diagnosis, Figure, Sign};
use crate::host::install::Install;
use crate::host::{self, NOISE_GIB, ports};
use crate::ladder::forecast::Layout;
use crate::ladder::{Attempt, Change, Decision, Ending, Verdict, advice};
use crate::records::{self, FlagSet, Import, Record, Served};
use crate::report::{Event, Tried};
use crate::vllm::secrets::Redactor;
use crate::vllm::{Command, Context, Endpoint, Flags, flag};
use crate::{exit, text};

/// The driver frees a dead process's memory within about two seconds.
const RETURN_QUIET: Duration = Duration::from_secs(5);
const RETURN_LIMIT: Duration = Duration::from_secs(30);
/// With less cache than this many full-length requests, two long ones preempt each other.
const TIGHT_CONCURRENCY: f64 = 1.5;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    Serve,
    /// Prove the server with a request, and stop it.
    Find,
}

/// Returns the exit code and, for `find`, what was found.
pub async fn drive(
    goal: Goal,
    command: Command,
    install: Install,
    import: Option<Import>,
    mut around: Surroundings,
) -> (u8, Option<Record>) {
    let began = Instant::now();
    let Surroundings { settings, reporter, signals, .. } = &mut around;
    reporter.systemd.extend(Duration::from_secs(120));
    let boot = signals.unless_stopped(Boot::prepare(command, install, import.as_ref(), settings, reporter, true)).await;
    let (code, found) = match boot {
        None => (stopped(&mut around, false), None),
        Some(boot) => {
            let attempt = boot.climb.attempt();
            let mut driver =
                Driver { goal, boot, around: &mut around, attempt, began, launches: 0, tried: vec![], found: None };
            (driver.run().await, driver.found)
        }
    };
    Surroundings::await_reader(&mut around.signals, &around.sinks, around.reporter.flush()).await;
    signals::reap();
    (code, found)
}

fn stopped(around: &mut Surroundings, was_announced: bool) -> u8 {
    if !was_announced {
        announce_stop(around);
    }
    around.reporter.tell(Event::Stopped);
    exit::OK
}

fn announce_stop(around: &Surroundings) {
    let reason = around.signals.stopped_by().map_or("the command is found".into(), |name| format!("got {name}"));
    around.reporter.tell(Event::Stopping { reason });
}

/// The next decision, or our exit code.
type Step = ControlFlow<u8, Decision>;

struct Driver<'a> {
    goal: Goal,
    boot: Boot,
    around: &'a mut Surroundings,
    /// The launch in force, or the last one.
    attempt: Attempt,
    began: Instant,
    /// Of this boot. A relaunch after the server has served begins another.
    launches: u32,
    tried: Vec<Tried>,
    found: Option<Record>,
}

impl Driver<'_> {
    async fn run(&mut self) -> u8 {
        let mut decision = self.boot.climb.first();
        loop {
            self.boot.climb.take_notes().into_iter().for_each(|note| self.around.reporter.note(note));
            let step = match decision {
                Decision::Launch(attempt) => self.launch(attempt).await,
                Decision::Stop(verdict) => Break(self.pronounce(verdict, exit::FAILED)),
            };
            match step {
                Continue(next) => decision = next,
                Break(code) => return code,
            }
        }
    }

    async fn launch(&mut self, attempt: Attempt) -> Step {
        if self.around.signals.unless_stopped(async {}).await.is_none() {
            return Break(stopped(self.around, false));
        }
        if let Some(obstacle) =
            Endpoint::of(attempt.command.flags()).and_then(|endpoint| ports::obstacle(&endpoint.address))
        {
            return Break(self.give_up(
                exit::TRY_LATER,
                obstacle,
                vec!["free it, or give vLLM another address".into()],
            ));
        }
        self.announce(attempt);
        let mut launch = match Launch::spawn(self.launches, &self.boot.host.install, &self.attempt, self.around).await {
            Ok(launch) => launch,
            Err(error) => {
                let is_passing = [ErrorKind::WouldBlock, ErrorKind::OutOfMemory].contains(&error.kind());
                let reason = format!("cannot start {}: {error}", self.boot.host.install.words[0].display());
                let hint = "check that it is executable, and that the interpreter on its first line exists";
                return Break(self.give_up(
                    if is_passing { exit::TRY_LATER } else { exit::NO_VLLM },
                    reason,
                    vec![hint.into()],
                ));
            }
        };
        let start = starting::watch(&mut launch, &self.boot.climb, self.around).await;
        match start {
            Start::Ready => self.on_ready(launch).await,
            Start::Stop(signal) => self.stop(launch, signal, false).await,
            Start::Failed => self.on_failure(launch, None).await,
            Start::BelowFloor(failure) => self.on_failure(launch, Some(*failure)).await,
            Start::Refit(better) => {
                self.end(&mut launch).await?;
                self.boot.climb = *better;
                self.await_memory(None).await?;
                Continue(Decision::Launch(self.boot.climb.attempt()))
            }
            Start::Stalled(reason) => {
                self.end(&mut launch).await?;
                self.tell_failure(&launch, &Diagnosis { cause: Cause::Other, evidence: None, ..launch.diagnosis() });
                let hint = "if it is only slow, raise `--ladder-stall-timeout` or `--ladder-spin-timeout`";
                Break(self.give_up(exit::SERVER_DIED, reason, vec![hint.into()]))
            }
            Start::PortLost(holder) => {
                self.end(&mut launch).await?;
                Break(self.give_up(
                    exit::TRY_LATER,
                    format!("{holder} began to listen on vLLM's address while it was starting"),
                    vec![],
                ))
            }
        }
    }

    fn announce(&mut self, attempt: Attempt) {
        let reporter = &self.around.reporter;
        let is_new = |change: &&Change| {
            !self.attempt.changes.iter().any(|earlier| (&earlier.step, &earlier.args) == (&change.step, &change.args))
        };
        let mut reasons: Vec<&String> = Vec::new();
        for change in attempt.changes.iter().filter(is_new) {
            if self.launches == 0 && !self.around.has_served && !reasons.contains(&&change.evidence) {
                reporter.note(format!("before launching: {}", change.evidence));
                reasons.push(&change.evidence);
            }
            reporter.tell(Event::Change(change.without_secrets()));
        }
        self.launches += 1;
        let FlagSet { args, env, changes, .. } = FlagSet::of(&attempt.command, &attempt.changes);
        reporter.tell(Event::Launch { launch: self.launches, args, env, changes });
        self.attempt = attempt;
    }

    fn flags(&self) -> Flags {
        self.attempt.command.flags().clone()
    }

    fn redactor(&self) -> Redactor {
        Redactor::new(&self.attempt.command, host::variables().chain(self.attempt.env()))
    }

    /// Ends the launch, and everything else if we were asked to stop meanwhile.
    async fn end(&mut self, launch: &mut Launch) -> ControlFlow<u8> {
        launch.end(self.around).await;
        self.unless_stopped(async {}).await
    }

    async fn unless_stopped<T>(&mut self, work: impl Future<Output = T>) -> ControlFlow<u8, T> {
        self.around.signals.unless_stopped(work).await.map_or_else(|| Break(stopped(self.around, false)), Continue)
    }

    async fn stop(&mut self, mut launch: Launch, signal: i32, is_serving: bool) -> Step {
        announce_stop(self.around);
        // It may have begun to serve since we last asked.
        let is_serving = is_serving || launch.diagnosis().shows(Sign::AboutToListen);
        launch.ask_to_stop(signal, is_serving, self.around).await;
        launch.end(self.around).await;
        Break(stopped(self.around, true))
    }

    async fn on_failure(&mut self, mut launch: Launch, known: Option<Diagnosis>) -> Step {
        self.end(&mut launch).await?;
        let log = self.tell_failure(&launch, &known.unwrap_or_else(|| launch.post_mortem()));
        self.decide(&log, &launch).await
    }

    async fn decide(&mut self, log: &Diagnosis, launch: &Launch) -> Step {
        let was_released = self.await_memory(Some(log)).await?;
        match self.boot.climb.after_failure(log, was_released) {
            Decision::Stop(verdict) => Break(self.pronounce(verdict, launch.exit_code())),
            launch => Continue(launch),
        }
    }

    /// Tells of the failure and saves its log. Returns the diagnosis without secrets, fit to be stored.
    fn tell_failure(&mut self, launch: &Launch, log: &Diagnosis) -> Diagnosis {
        let (redactor, mut log) = (self.redactor(), log.clone());
        log.evidence.iter_mut().for_each(|evidence| evidence.text = redactor.redact(&evidence.text));
        let transcript = redactor.redact(&launch.relay.observed().transcript.text());
        let saved = records::state_dir(self.around.settings.state_dir.as_ref())
            .map(|folder| records::logs::save(&folder, launch.number, &transcript));
        let path = saved.as_ref().and_then(|saved| Some(saved.as_ref().ok()?.display().to_string()));
        let Diagnosis { cause, phase, figures, evidence, .. } = log.clone();
        let evidence = evidence.map(|evidence| evidence.text);
        self.around.reporter.tell(Event::Failed {
            launch: launch.number,
            cause,
            phase,
            evidence,
            figures,
            log: path.clone(),
        });
        if let Some(Err(error)) = saved.filter(|_| self.tried.is_empty()) {
            self.around.reporter.warn(format!("cannot save the log of this launch: {error}"));
        }
        let changes = self.attempt.changes.iter().map(Change::without_secrets).collect();
        self.tried.push(Tried { launch: launch.number, changes, cause, log: path });
        log
    }

    /// Waits for the dead launch's memory and looks at the host again. Returns whether a neighbour has freed some.
    async fn await_memory(&mut self, failure: Option<&Diagnosis>) -> ControlFlow<u8, bool> {
        let (flags, Boot { host, climb, .. }) = (self.flags(), &mut self.boot);
        let before = host.free_gib(&flags);
        let cause = failure.map_or(Cause::None, |log| log.cause);
        let reporter = &self.around.reporter;
        let look = async {
            if let Some(before) = before {
                // A neighbour that has grown will not give its memory back.
                let quiet = if cause == Cause::GpuBusy || cause == Cause::Other { RELEASE_QUIET } else { RETURN_QUIET };
                host.await_memory(&flags, before, quiet, RETURN_LIMIT).await;
                let is_short = cause == Cause::GpuBusy && !failure.is_some_and(|log| log.shows(Sign::ProfilingRace));
                if let Some(limit) = climb.patience(cause).filter(|_| is_short) {
                    host.await_memory(&flags, climb.facts.total_gib(), RELEASE_QUIET, limit).await;
                }
            }
            host.update(&flags, &mut climb.facts);
            // A failed launch leaves the config, and often the weights, in the cache.
            host.read_checkpoint(&flags, true, &mut climb.facts).await;
        };
        if self
            .around
            .signals
            .unless_stopped(reporter.systemd.keeping_alive(self.around.has_served, look))
            .await
            .is_none()
        {
            return Break(stopped(self.around, false));
        }
        host.new_warnings().into_iter().for_each(|warning| reporter.warn(warning));
        if let Some(holders) = host.holders(&flags).filter(|_| cause == Cause::GpuBusy) {
            reporter.note(holders);
        }
        // vLLM's own figure is lower than NVML's by its CUDA context.
        let seen = failure
            .filter(|_| cause == Cause::GpuBusy)
            .and_then(|log| log.figure(Figure::FreeGib))
            .map(|free| free + 1.0);
        Continue(seen.or(before).zip(host.free_gib(&flags)).is_some_and(|(then, now)| now > then + 2.0 * NOISE_GIB))
    }

    async fn on_ready(&mut self, mut launch: Launch) -> Step {
        let _ = timeout(Duration::from_millis(500), launch.relay.drained()).await;
        launch.relay.observed().detector.proved_healthy();
        let mut log = launch.diagnosis();
        let is_auto = self.flags().context() == Context::Auto;
        let is_context_unknown = log.context().is_none() || is_auto && log.figure(Figure::FittedLen).is_none();
        if let Some(client) =
            launch.client.as_ref().filter(|client| is_context_unknown && client.endpoint.speaks_http())
        {
            match self.around.signals.unless_stopped(prove::context(client)).await {
                None => return self.stop(launch, libc::SIGTERM, true).await,
                Some(Some(tokens)) => {
                    log.figures.set(if is_auto { Figure::FittedLen } else { Figure::MaxSeqLen }, tokens as f64)
                }
                Some(None) => {}
            }
        }
        if let Some(failure) = self.boot.climb.hold_to_floor(&log) {
            return self.on_failure(launch, Some(failure)).await;
        }
        if self.goal == Goal::Find {
            return self.prove(launch, &log).await;
        }
        self.celebrate(&launch, &log).await;
        self.around.has_served = true;
        match serving::watch(&mut launch, self.around).await {
            End::Stop(signal) => self.stop(launch, signal, true).await,
            End::Died => self.on_death(launch).await,
        }
    }

    /// Remembers a launch that serves, and sums it up.
    async fn celebrate(&mut self, launch: &Launch, log: &Diagnosis) -> Record {
        let flags = self.flags();
        let (Boot { host, climb, memory }, Surroundings { settings, reporter, .. }) = (&mut self.boot, &*self.around);
        let typed_context = if let Context::Tokens(tokens) = flags.context() { Some(tokens) } else { None };
        let fitted = log.figures.count(Figure::FittedLen);
        let context = if flags.context() == Context::Auto { fitted } else { typed_context.or(log.context()) };
        let served = Served {
            context,
            kv_tokens: log.figures.count(Figure::KvTokens),
            concurrency: log.figure(Figure::Concurrency),
        };
        climb.served(log);
        // On a first boot the revision is known only now.
        host.read_checkpoint(climb.typed().flags(), false, &mut crate::ladder::Facts::default()).await;
        host.release_driver();
        let flag_set = FlagSet::reproducing(&self.attempt, served, &climb.facts, settings.ladder.min_context);
        let is_kept = |change: &&Change| flag_set.changes.iter().any(|kept| kept.step == change.step);
        let changes = self.attempt.changes.iter().filter(is_kept).map(Change::without_secrets).collect();
        let version = host.install.version.clone().or(log.version.clone());
        let record = memory
            .note_served(records::key(climb.typed(), host, &settings.ladder), flag_set, climb, host, version)
            .clone();
        memory.save().unwrap_or_else(|warning| reporter.warn(warning));
        reporter.tell(Event::Ready {
            launches: self.launches,
            seconds: seconds_since(self.began),
            url: launch.client.as_ref().map(|client| client.endpoint.to_string()),
            served,
            changes,
            memory: Layout::measured(log, &climb.facts, climb.share()),
            logs: self.tried.iter().filter_map(|tried| tried.log.clone()).collect(),
        });
        if let Some(times) =
            served.concurrency.filter(|times| *times < TIGHT_CONCURRENCY && flags.count(flag::SEQS) != Some(1))
        {
            reporter.warn(format!("the cache holds only {times:.2} full-length requests, so long ones will preempt each other; `--ladder-min-concurrency` trades context for room"));
        }
        if log.shows(Sign::FellBackToV0) && !climb.typed().flags().has(flag::CACHE_DTYPE) {
            reporter.warn("the fp8 cache made this vLLM fall back to its V0 engine");
        }
        record
    }

    async fn prove(&mut self, mut launch: Launch, log: &Diagnosis) -> Step {
        let flags = self.flags();
        if let Some(client) = launch.client.clone().filter(|client| client.endpoint.speaks_http()) {
            let name = flags.text(flag::SERVED_NAME).or(flags.model()).unwrap_or_default();
            let may_generate = self
                .boot
                .climb
                .facts
                .checkpoint
                .as_ref()
                .map_or(!flags.asks_for_pooling(), |model| model.generates_text);
            let proof = timeout(self.around.settings.stall_timeout, prove::prove(&client, name, may_generate));
            tokio::pin!(proof);
            let outcome = loop {
                tokio::select! {
                    request = self.around.signals.next() => if let Request::Stop(signal) = request {
                        return self.stop(launch, signal, true).await;
                    },
                    outcome = &mut proof => break outcome.unwrap_or_else(|_| Err("it gave no answer in time".into())),
                }
            };
            match outcome {
                Ok(path) => self.around.reporter.note(format!("proved with a request to {path}")),
                Err(complaint) => return self.on_failed_proof(launch, &complaint, &client).await,
            }
        } else {
            self.around.reporter.warn("this server takes no plain HTTP requests, so only its start is proved");
        }
        self.found = Some(self.celebrate(&launch, log).await);
        launch.ask_to_stop(libc::SIGTERM, true, self.around).await;
        launch.end(self.around).await;
        Break(exit::OK)
    }

    async fn on_failed_proof(&mut self, mut launch: Launch, complaint: &str, client: &super::http::Client) -> Step {
        if probe::health(client).await != probe::Health::Good {
            // The engine's traceback may still be on its way.
            sleep(Duration::from_millis(200)).await;
        }
        self.end(&mut launch).await?;
        let log = self.tell_failure(&launch, &while_serving(launch.post_mortem()));
        if log.cause.is_device_memory() {
            return self.decide(&log, &launch).await;
        }
        let reason = format!("the server started, but failed its first request: {}", self.redactor().redact(complaint));
        Break(self.give_up(exit::SERVER_DIED, reason, vec![]))
    }

    async fn on_death(&mut self, mut launch: Launch) -> Step {
        self.end(&mut launch).await?;
        self.tried.clear();
        let log = self.tell_failure(&launch, &while_serving(launch.post_mortem()));
        let (recent, allowed) = (self.boot.memory.recent_ooms(), self.around.settings.runtime_relaunches);
        if log.cause != Cause::RuntimeOom {
            let is_host_oom = log.cause == Cause::HostMemory && log.shows(Sign::KilledByKernel);
            let (code, reason) = if is_host_oom {
                (exit::TRY_LATER, "host memory ran out while serving")
            } else {
                (exit::SERVER_DIED, "the server died")
            };
            return Break(self.give_up(code, reason.into(), advice::beyond_the_ladder(&log)));
        }
        if recent >= allowed {
            let reason = format!(
                "the GPU ran out of memory while serving, and `--ladder-runtime-relaunches` allows {allowed} relaunches in 24 hours"
            );
            let hint = "look for the request that does it; prompt logprobs and large images are the usual ones";
            return Break(self.give_up(
                exit::SERVER_DIED,
                reason,
                [vec![hint.into()], advice::beyond_the_ladder(&log)].concat(),
            ));
        }
        self.boot.memory.note_oom().unwrap_or_else(|warning| self.around.reporter.warn(warning));
        let decision = self.decide(&log, &launch).await?;
        let pause = self.around.settings.runtime_backoff * 2_u32.pow(recent.min(10) as u32);
        self.around.reporter.note(format!(
            "relaunching in {} ({} of {allowed} in 24 hours)",
            text::duration(pause),
            recent + 1
        ));
        (self.launches, self.began) = (0, Instant::now());
        let paused =
            self.around.signals.unless_stopped(self.around.reporter.systemd.keeping_alive(true, sleep(pause))).await;
        paused.map_or_else(|| Break(stopped(self.around, false)), |()| Continue(decision))
    }

    fn pronounce(&mut self, verdict: Verdict, vllms_code: u8) -> u8 {
        self.boot.climb.take_notes().into_iter().for_each(|note| self.around.reporter.note(note));
        let exit_code = match verdict.ending {
            Ending::TryLater => exit::TRY_LATER,
            _ if self.around.has_served => exit::SERVER_DIED,
            Ending::DoesNotFit => exit::DOES_NOT_FIT,
            Ending::VllmsOwn => vllms_code,
        };
        let holders = self.boot.host.holders(&self.flags()).filter(|_| verdict.ending == Ending::TryLater);
        let Verdict { reason, missing_gib, hints, .. } = verdict;
        let reason = [reason].into_iter().chain(holders).collect::<Vec<_>>().join("; ");
        self.around.reporter.tell(Event::GaveUp {
            exit_code,
            reason,
            missing_gib,
            hints,
            tried: std::mem::take(&mut self.tried),
        });
        exit_code
    }

    fn give_up(&mut self, exit_code: u8, reason: String, hints: Vec<String>) -> u8 {
        self.around.reporter.tell(Event::GaveUp {
            exit_code,
            reason,
            missing_gib: None,
            hints,
            tried: std::mem::take(&mut self.tried),
        });
        exit_code
    }
}

/// The server was up, so wherever the frames point, running out of GPU memory was a failure at run time.
fn while_serving(log: Diagnosis) -> Diagnosis {
    let cause = if log.cause.is_device_memory() { Cause::RuntimeOom } else { log.cause };
    Diagnosis { cause, phase: crate::detect::Phase::Serving, ..log }
}
