//! What follows a launch that failed, or a server that died.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Driver, Step, or_stopped};
use crate::detect::{Cause, Diagnosis, Evidence, Figure, Phase, Sign};
use crate::host::{NOISE_GIB, RELEASE_LIMIT, RELEASE_QUIET};
use crate::ladder::{Change, Decision, Ending, advice};
use crate::report::{Event, Tried};
use crate::supervise::boot::Boot;
use crate::supervise::launch::{Launch, Supervisor};
use crate::supervise::probe;
use crate::{exit, text};

/// The driver frees a dead process's memory within about two seconds.
const RETURN_QUIET: Duration = Duration::from_secs(5);

impl Driver<'_> {
    pub(super) async fn on_failure(&mut self, mut launch: Launch, known: Option<Diagnosis>) -> Step {
        launch.end(self.supervisor).await;
        let log = known.unwrap_or_else(|| launch.post_mortem());
        // A signal for the whole unit ends vLLM too, which is no failure of its flags.
        if !log.cause.is_device_memory() {
            self.mind_signals().await?;
        }
        let log = self.tell_failure(&launch, &log).await;
        self.decide(&log, &launch).await
    }

    async fn decide(&mut self, log: &Diagnosis, launch: &Launch) -> Step {
        let was_overtaken = self.take_turn_again().await?;
        let was_released = self.await_memory(Some(log)).await?;
        let decision = if !self.boot.update_cards(&self.flags()) && log.cause.is_device_memory() && self.may_repeat() {
            self.do_without_card(log)
        } else if was_overtaken && log.cause.is_device_memory() && self.may_repeat() {
            self.supervisor
                .reporter
                .note("another server started during the download, so this launch's figures do not count");
            self.boot.climb.start_again(log)
        } else {
            self.after_wait_for_card(log, was_released).await?
        };
        self.follow(decision, launch).await
    }

    /// A start that stopped making progress. The climb may know a cure, or undo our spreading.
    pub(super) async fn on_stall(&mut self, mut launch: Launch, reason: String) -> Step {
        self.end(&mut launch).await?;
        let evidence = Some(Evidence { line: 0, text: reason.clone() });
        let log = self.tell_failure(&launch, &Diagnosis { cause: Cause::Hang, evidence, ..launch.diagnosis() }).await;
        self.take_turn_again().await?;
        self.await_memory(Some(&log)).await?;
        match self.boot.climb.after_failure(&log, false) {
            Decision::Stop(mut verdict) => {
                verdict
                    .hints
                    .push("if it is only slow, raise `--ladder-stall-timeout` or `--ladder-spin-timeout`".into());
                let is_all_said = verdict.ending == Ending::VllmsOwn;
                verdict.reason = if is_all_said { reason } else { format!("{reason}; {}", verdict.reason) };
                verdict.ending = Ending::VllmsOwn;
                Break(self.pronounce(verdict, exit::SERVER_DIED))
            }
            next @ Decision::Launch(_) => self.follow(next, &launch).await,
        }
    }

    pub(super) async fn follow(&mut self, decision: Decision, launch: &Launch) -> Step {
        match decision {
            Decision::Stop(verdict) => Break(self.pronounce(verdict, launch.exit_code())),
            launch @ Decision::Launch(_) => {
                self.save_climb(None).await;
                Continue(launch)
            }
        }
    }

    /// Tells of the failure and stores it. Returns the diagnosis without secrets.
    pub(super) async fn tell_failure(&mut self, launch: &Launch, log: &Diagnosis) -> Diagnosis {
        let (redactor, mut log) = (self.redactor(launch), log.clone());
        log.evidence.iter_mut().for_each(|evidence| evidence.text = redactor.redact(&evidence.text));
        if log.cause.is_device_memory() {
            // We may be ended before the next decision, which waits for the card.
            self.save_climb(Some(&log)).await;
        }
        let transcript = redactor.redact(&launch.relay.observed().transcript.text());
        let saved = self.boot.remembered.folder.save_log(launch.number, transcript).await;
        let path = saved.map(|path| path.display().to_string());
        let Diagnosis { cause, phase, figures, evidence, .. } = log.clone();
        let evidence = evidence.map(|evidence| evidence.text);
        self.supervisor.reporter.tell(Event::Failed {
            launch: launch.number,
            cause,
            phase,
            evidence,
            figures,
            log: path.clone(),
        });
        self.boot.tell_warnings(&self.supervisor.reporter);
        let changes = self.attempt.changes.iter().map(Change::without_secrets).collect();
        self.tried.push(Tried { launch: launch.number, changes, cause, log: path });
        log
    }

    /// Waits for the dead launch's memory and looks at the host again. Returns whether a neighbour has freed some.
    pub(super) async fn await_memory(&mut self, failure: Option<&Diagnosis>) -> ControlFlow<u8, bool> {
        let (flags, Boot { host, climb, hidden_limit, cards, remembered, .. }) = (self.flags(), &mut self.boot);
        let before = host.free_gib(&flags);
        let cause = failure.map_or(Cause::None, |log| log.cause);
        let Supervisor { reporter, signals, has_served, .. } = &mut *self.supervisor;
        let look = async {
            if let Some(before) = before {
                // A neighbour that has grown will not give its memory back.
                let quiet = if cause == Cause::GpuBusy || cause == Cause::Other { RELEASE_QUIET } else { RETURN_QUIET };
                host.await_memory(&flags, before, quiet, RELEASE_LIMIT).await;
                let is_short = cause == Cause::GpuBusy && !failure.is_some_and(|log| log.shows(Sign::ProfilingRace));
                if let Some(limit) = climb.patience(cause).filter(|_| is_short) {
                    host.await_release(&flags, limit).await;
                }
            }
            cards.refresh(&flags, host, &mut remembered.folder).await;
            cards.update(&flags, host, &mut climb.facts);
            // A failed launch leaves the config, and often the weights, in the cache.
            host.read_checkpoint(&flags, true, &mut climb.facts).await;
        };
        or_stopped(signals, reporter, reporter.systemd.keeping_alive(*has_served, look)).await?;
        host.new_warnings().into_iter().for_each(|warning| reporter.warn(warning));
        if let Some(holders) = host.holders(&flags).filter(|_| cause == Cause::GpuBusy) {
            reporter.note(holders);
        }
        // vLLM's own figure is lower than NVML's by its CUDA context.
        let while_busy =
            failure.filter(|_| cause == Cause::GpuBusy).and_then(|log| Some(log.figure(Figure::FreeGib)? + 1.0));
        let beside_neighbour =
            failure.and_then(|log| Some(log.figure(Figure::TotalGib)? - log.neighbour_gib()? + NOISE_GIB));
        let now = host.free_gib(&flags);
        let has_risen_from = |then: f64| now.is_some_and(|now| now > then + 2.0 * NOISE_GIB);
        let nvml_has_risen = before.is_some_and(has_risen_from);
        Continue(match while_busy.or(beside_neighbour) {
            Some(found) => has_risen_from(found) && (nvml_has_risen || !hidden_limit.explains(found)),
            None => nvml_has_risen,
        })
    }

    /// `what` names the proof, and says how it went wrong. `start` is the log until the server was up.
    pub(super) async fn on_failed_proof(&mut self, mut launch: Launch, start: &Diagnosis, what: &str) -> Step {
        if let Some(client) = &launch.client
            && probe::health(client).await != probe::Health::Good
        {
            // The engine's traceback may still be on its way.
            sleep(Duration::from_millis(200)).await;
        }
        self.end(&mut launch).await?;
        let log = self.tell_failure(&launch, &while_serving(launch.post_mortem())).await;
        if log.cause.is_device_memory() {
            return self.decide(&log, &launch).await;
        }
        self.after_crash(&launch, start, what).await
    }

    pub(super) async fn on_death(&mut self, mut launch: Launch) -> Step {
        self.end(&mut launch).await?;
        self.tried.clear();
        let log = self.tell_failure(&launch, &while_serving(launch.post_mortem())).await;
        let (recent, allowed) = (self.boot.remembered.recent_ooms(), self.supervisor.settings.runtime_relaunches);
        if log.cause != Cause::RuntimeOom {
            if self.boot.climb.risky_step().is_some() && !log.cause.is_memory() {
                self.boot.remembered.ask_for_check();
            }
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
            let hints = [vec![hint.into()], advice::beyond_the_ladder(&log)].concat();
            return Break(self.give_up(exit::SERVER_DIED, reason, hints));
        }
        self.boot.remembered.note_oom();
        self.take_turn(&self.attempt.command.clone()).await?;
        let decision = self.decide(&log, &launch).await?;
        let pause = self.supervisor.settings.runtime_backoff * 2_u32.pow(recent.min(10) as u32);
        let Supervisor { reporter, signals, .. } = &mut *self.supervisor;
        reporter.note(format!("relaunching in {} ({} of {allowed} in 24 hours)", text::duration(pause), recent + 1));
        (self.launches, self.began) = (0, Instant::now());
        or_stopped(signals, reporter, reporter.systemd.keeping_alive(true, sleep(pause))).await?;
        Continue(decision)
    }
}

/// The server was up, so wherever the frames point, running out of GPU memory was a failure at run time.
fn while_serving(log: Diagnosis) -> Diagnosis {
    let cause = if log.cause.is_device_memory() { Cause::RuntimeOom } else { log.cause };
    Diagnosis { cause, phase: Phase::Serving, ..log }
}
