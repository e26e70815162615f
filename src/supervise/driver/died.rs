//! What follows a server that has died or hung.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Duration;

use tokio::time::sleep;

use super::failed::while_serving;
use super::{Driver, Next, or_stopped};
use crate::detect::{Cause, Diagnosis, Evidence, Phase, Sign};
use crate::ladder::{Decision, advice};
use crate::supervise::launch::Launch;
use crate::supervise::serving::describe_silence;
use crate::supervise::supervisor::Supervisor;
use crate::supervise::timeline::Timeline;
use crate::{exit, text};

impl Driver<'_> {
    /// `silence` is how long it had served nobody before its end.
    pub(super) async fn on_death(&mut self, mut launch: Launch, silence: Option<Duration>) -> Next {
        self.supervisor.reporter.withdraw();
        self.end(&mut launch).await?;
        self.tried.clear();
        let mut log = while_serving(launch.final_diagnosis());
        // When one rank runs out of memory the others wait for it, and that is no hang to repeat.
        if let Some(time) = silence.filter(|_| log.cause != Cause::RuntimeOom && !log.shows(Sign::KilledByKernel)) {
            let evidence = Some(Evidence::without_line(format!("the server hung: {}", describe_silence(time))));
            log = Diagnosis { cause: Cause::Hang, phase: Phase::Serving, evidence, ..log };
        }
        let log = self.tell_failure(&launch, &log).await;
        match log.cause {
            Cause::RuntimeOom => self.after_oom(&log, &launch).await,
            Cause::Hang => self.after_hang().await,
            _ => Break(self.give_up_for_death(&log)),
        }
    }

    async fn after_oom(&mut self, log: &Diagnosis, launch: &Launch) -> Next {
        let hint = "look for the request that does it; prompt logprobs and large images are the usual ones";
        let hints = [vec![hint.into()], advice::for_log(log, self.boot.climb.ladder())].concat();
        let earlier = self.allow_relaunch("the GPU ran out of memory while serving", hints)?;
        self.boot.remembered.note_oom();
        self.take_turn(&self.attempt.command.clone()).await?;
        let decision = self.decide(log, launch).await?;
        self.back_off(earlier).await?;
        Continue(decision)
    }

    async fn after_hang(&mut self) -> Next {
        if self.is_one_node() {
            let reason = "the server hung, and this is one node of several, which cannot be relaunched alone";
            return Break(self.give_up(exit::SERVER_DIED, reason.into(), vec!["restart every node".into()]));
        }
        let hint = "look for an Xid in the kernel's log; if the server is only slow, raise `--ladder-hang-timeout`";
        let earlier = self.allow_relaunch("the server hung", vec![hint.into()])?;
        self.boot.remembered.note_hang();
        self.take_turn(&self.attempt.command.clone()).await?;
        self.await_memory(None).await?;
        self.back_off(earlier).await?;
        Continue(Decision::Launch(self.attempt.clone()))
    }

    fn give_up_for_death(&mut self, log: &Diagnosis) -> u8 {
        if self.boot.climb.risky_step().is_some() && !log.cause.is_memory() {
            self.boot.remembered.ask_for_check();
        }
        let (code, reason) = if log.cause == Cause::HostMemory && log.shows(Sign::KilledByKernel) {
            (exit::TRY_LATER, "host memory ran out while serving")
        } else {
            (exit::SERVER_DIED, "the server died")
        };
        self.give_up(code, reason.into(), advice::for_log(log, self.boot.climb.ladder()))
    }

    /// Returns the relaunches of the last day, or gives up if they are all that is allowed.
    fn allow_relaunch(&mut self, what: &str, hints: Vec<String>) -> ControlFlow<u8, usize> {
        let (recent, allowed) = (self.boot.remembered.recent_relaunches(), self.supervisor.settings.runtime_relaunches);
        if recent < allowed {
            return Continue(recent);
        }
        let reason = format!("{what}, and `--ladder-runtime-relaunches` allows {allowed} relaunches in 24 hours");
        Break(self.give_up(exit::SERVER_DIED, reason, hints))
    }

    async fn back_off(&mut self, earlier: usize) -> ControlFlow<u8> {
        let Supervisor { reporter, signals, settings, .. } = &mut *self.supervisor;
        let (pause, allowed) =
            (settings.runtime_backoff * 2_u32.pow(earlier.min(10) as u32), settings.runtime_relaunches);
        reporter.note(format!("relaunching in {} ({} of {allowed} in 24 hours)", text::duration(pause), earlier + 1));
        (self.launches, self.timeline) = (0, Timeline::begin());
        or_stopped(signals, reporter, reporter.systemd.keeping_alive(true, sleep(pause))).await
    }
}
