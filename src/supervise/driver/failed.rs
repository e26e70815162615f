//! What follows a launch that failed.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Duration;

use tokio::time::sleep;

use super::{Driver, Next, or_stopped};
use crate::detect::{Cause, Diagnosis, Evidence, Figure, Phase, Sign};
use crate::exit;
use crate::host::{NOISE_GIB, RELEASE_LIMIT, RELEASE_QUIET};
use crate::ladder::{Change, Decision, VerdictKind};
use crate::report::{Event, Tried};
use crate::supervise::boot::Boot;
use crate::supervise::hidden_limit::HiddenLimit;
use crate::supervise::launch::Launch;
use crate::supervise::probe;
use crate::supervise::supervisor::Supervisor;

/// The driver frees a dead process's memory within about two seconds.
const RETURN_QUIET: Duration = Duration::from_secs(5);

impl Driver<'_> {
    pub(super) async fn on_failure(&mut self, mut launch: Launch, known: Option<Diagnosis>) -> Next {
        launch.end(self.supervisor).await;
        let log = known.unwrap_or_else(|| launch.final_diagnosis());
        // A signal for the whole unit ends vLLM too, which is no failure of its flags.
        if !log.cause.is_device_memory() {
            self.stop_if_asked().await?;
        }
        let log = self.boot.host.examine(log, &self.flags()).await;
        let log = self.tell_failure(&launch, &log).await;
        self.decide(&log, &launch).await
    }

    pub(super) async fn decide(&mut self, log: &Diagnosis, launch: &Launch) -> Next {
        let was_overtaken = self.take_turn_again().await?;
        let was_released = self.await_memory(Some(log)).await?;
        let has_lost_card = !self.boot.update_cards(&self.flags());
        let may_start_again = log.cause.is_device_memory() && self.may_repeat();
        let decision = if has_lost_card && may_start_again {
            self.do_without_card(log)
        } else if was_overtaken && may_start_again {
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
    pub(super) async fn on_stall(&mut self, mut launch: Launch, reason: String) -> Next {
        self.end(&mut launch).await?;
        let evidence = Some(Evidence::without_line(reason.clone()));
        let log = self.tell_failure(&launch, &Diagnosis { cause: Cause::Hang, evidence, ..launch.diagnosis() }).await;
        self.take_turn_again().await?;
        self.await_memory(Some(&log)).await?;
        match self.boot.climb.after_failure(&log, false) {
            Decision::Stop(mut verdict) => {
                // Without the spreading that stalled it may not fit, but a stall is what ended it.
                if verdict.kind != VerdictKind::VllmsOwn {
                    (verdict.kind, verdict.reason) = (VerdictKind::VllmsOwn, format!("{reason}; {}", verdict.reason));
                }
                Break(self.give_up_with_verdict(verdict, exit::SERVER_DIED))
            }
            next @ Decision::Launch(_) => self.follow(next, &launch).await,
        }
    }

    pub(super) async fn follow(&mut self, decision: Decision, launch: &Launch) -> Next {
        match decision {
            Decision::Stop(verdict) => Break(self.give_up_with_verdict(verdict, launch.exit_code())),
            next @ Decision::Launch(_) => {
                self.save_climb(None).await;
                Continue(next)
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
                if let Some(limit) = climb.release_timeout(cause).filter(|_| is_short) {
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
        Continue(has_neighbour_freed(failure, before, host.free_gib(&flags), hidden_limit))
    }

    /// `what` names the proof, and says how it went wrong. `start` is the log until the server was up.
    pub(super) async fn on_failed_proof(&mut self, mut launch: Launch, start: &Diagnosis, what: &str) -> Next {
        if let Some(client) = &launch.client
            && probe::health(client).await != probe::Health::Good
        {
            // The engine's traceback may still be on its way.
            sleep(Duration::from_millis(200)).await;
        }
        self.end(&mut launch).await?;
        let log = self.tell_failure(&launch, &while_serving(launch.final_diagnosis())).await;
        if log.cause.is_device_memory() {
            return self.decide(&log, &launch).await;
        }
        self.after_crash(&launch, start, what).await
    }
}

/// `before` and `now` are the GiB that NVML showed as free before and after the launch.
fn has_neighbour_freed(
    failure: Option<&Diagnosis>,
    before: Option<f64>,
    now: Option<f64>,
    hidden_limit: &mut HiddenLimit,
) -> bool {
    let has_risen_from = |then: f64| now.is_some_and(|now| now > then + 2.0 * NOISE_GIB);
    let nvml_has_risen = before.is_some_and(has_risen_from);
    match failure.and_then(free_gib_in_log) {
        Some(found) => has_risen_from(found) && (nvml_has_risen || !hidden_limit.explains(found)),
        None => nvml_has_risen,
    }
}

/// The most that NVML can have shown as free, where the log tells of a neighbour.
fn free_gib_in_log(log: &Diagnosis) -> Option<f64> {
    match log.figure(Figure::FreeGib) {
        // vLLM's own figure is lower than NVML's by its CUDA context.
        Some(free) if log.cause == Cause::GpuBusy => Some(free + 1.0),
        _ => Some(log.figure(Figure::TotalGib)? - log.neighbour_gib()? + NOISE_GIB),
    }
}

/// The server was up, so wherever the frames point, running out of GPU memory was a failure at run time.
pub(super) fn while_serving(log: Diagnosis) -> Diagnosis {
    let cause = if log.cause.is_device_memory() { Cause::RuntimeOom } else { log.cause };
    Diagnosis { cause, phase: Phase::Serving, ..log }
}
