//! Finds out whether a step is to blame for a failed proof, by comparing launches with and without it.
//!
//! Suspects are undone one at a time. If the proof then passes, the last is to blame and the others come back. If it
//! fails without any of them, they all come back.

use std::ops::ControlFlow::{Break, Continue};

use super::{Driver, Goal, Next};
use crate::detect::{Cause, Diagnosis, Evidence, Phase};
use crate::exit;
use crate::ladder::{Climb, Decision};
use crate::records::AnswerCheck;
use crate::supervise::answer::Reply;
use crate::supervise::boot::Boot;
use crate::supervise::launch::Launch;
use crate::text;
use crate::vllm::Command;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Symptom {
    Nonsense,
    Crash,
}

/// A step that is undone until a launch shows whether that helped.
pub(super) struct Suspect {
    step: String,
    symptom: Symptom,
    /// It names the checkpoint.
    command: Command,
}

impl Suspect {
    /// Those of a comparison that an earlier boot did not finish.
    pub(super) fn left_over(boot: &Boot) -> Vec<Self> {
        let suspect = |step| Self { step, symptom: Symptom::Nonsense, command: boot.climb.typed().clone() };
        boot.remembered.notes.iter().filter(|note| note.is_suspicion).map(|note| suspect(note.step.clone())).collect()
    }
}

/// Why a launch that answers is ended, each with the climb that goes on from there.
pub(super) enum Retrial {
    Nonsense { step: String, reply: String, climb: Climb, decision: Decision },
    Cleared(Climb),
}

impl Driver<'_> {
    /// The proof has passed. `is_sound` says that the answers were judged too.
    pub(super) fn after_pass(&mut self, is_sound: bool, log: &Diagnosis) -> Option<Retrial> {
        let last = self.suspects.pop()?;
        if last.symptom == Symptom::Nonsense && !is_sound {
            self.suspects.push(last);
            self.drop_suspects();
            return None;
        }
        if last.symptom == Symptom::Nonsense {
            self.boot.remembered.folder.save_spoiling_step(last.command, last.step, false);
        }
        let cleared = self.clear_suspects(last.symptom);
        self.with_steps_back(&cleared, log).map(Retrial::Cleared)
    }

    pub(super) fn after_nonsense(&mut self, reply: &Reply, log: &Diagnosis) -> Option<Retrial> {
        let quoted = format!("{:?}", text::shorten(&reply.text, 80));
        let step = self.boot.climb.lossy_step().filter(|_| self.boot.answer_check != AnswerCheck::AlwaysFails);
        let Some(step) = step.map(str::to_owned) else {
            self.boot.answer_check = AnswerCheck::AlwaysFails;
            let cleared = self.clear_suspects(Symptom::Nonsense);
            for step in &cleared {
                self.supervisor.reporter.note(format!("the answers are no better without {step}, so it is not blamed"));
            }
            let better = self.with_steps_back(&cleared, log);
            if better.is_none() {
                self.supervisor.reporter.warn(format!(
                    "the answers look like nonsense, and no step of ours is to blame: a text that repeats was \
                     continued with {quoted}; check the checkpoint and your own flags"
                ));
            }
            return better.map(Retrial::Cleared);
        };
        let mut climb = self.boot.climb.clone();
        let decision = climb.undo_step(&step, "it spoiled the answers", log);
        if reply.has_ended_turn && matches!(decision, Decision::Stop(_)) {
            self.supervisor.reporter.warn(format!(
                "the answers are not checked: the model replied {quoted} and ended its turn, and no launch can show \
                 what it does without {step}"
            ));
            self.drop_suspects();
            return None;
        }
        Some(Retrial::Nonsense { step, reply: quoted, climb, decision })
    }

    /// `log` is that of a good start, and the climb has taken it as one.
    pub(super) async fn retry(&mut self, mut launch: Launch, log: &Diagnosis, retrial: Retrial) -> Next {
        let (step, reply, climb, decision) = match retrial {
            Retrial::Cleared(climb) => return self.restart(launch, climb).await,
            Retrial::Nonsense { step, reply, climb, decision } => (step, reply, climb, decision),
        };
        let text = format!("with {step} the answers are nonsense: a text that repeats was continued with {reply}");
        let command = self.attempt.command.clone();
        // Stored first, since we may be ended at any moment.
        self.boot.remembered.folder.save_spoiling_step(command.clone(), step.clone(), true);
        self.boot.remembered.folder.flush().await;
        self.suspects.push(Suspect { step, symptom: Symptom::Nonsense, command });
        launch.end(self.supervisor).await;
        let evidence = Some(Evidence::without_line(text));
        let failure = Diagnosis { cause: Cause::Other, phase: Phase::Serving, evidence, ..log.clone() };
        self.tell_failure(&launch, &failure).await;
        self.boot.climb = climb;
        self.await_memory(None).await?;
        self.follow(decision, &launch).await
    }

    /// The launch has ended, because a proof failed for a reason other than memory. `log` is that of its good start.
    pub(super) async fn after_crash(&mut self, launch: &Launch, log: &Diagnosis, what: &str) -> Next {
        let reason = format!("the server started, but failed {}", self.redactor(launch).redact(what));
        let mut climb = self.boot.climb.clone();
        if let Some(step) = self.boot.climb.risky_step().map(str::to_owned)
            && let decision @ Decision::Launch(_) = climb.undo_step(&step, "the server failed a request with it", log)
        {
            self.suspects.push(Suspect { step, symptom: Symptom::Crash, command: self.attempt.command.clone() });
            self.boot.climb = climb;
            self.await_memory(None).await?;
            return self.follow(decision, launch).await;
        }
        let cleared = self.clear_suspects(Symptom::Crash);
        let is_asked_for = self.goal == Goal::Find || self.supervisor.settings.prove.is_some();
        if is_asked_for || cleared.is_empty() {
            self.drop_suspects();
            let hint = "if this server takes only a proxy's requests, give `--ladder-prove none`";
            return Break(self.give_up(exit::SERVER_DIED, reason, vec![hint.into()]));
        }
        self.supervisor
            .reporter
            .warn(format!("{reason}; no step of ours is to blame, so it gets no more requests from us"));
        self.boot.answer_check = AnswerCheck::AlwaysCrashes;
        self.await_memory(None).await?;
        match self.boot.climb.bring_back(&cleared, log) {
            Decision::Stop(verdict) => Break(self.give_up_with_verdict(verdict, exit::SERVER_DIED)),
            decision @ Decision::Launch(_) => Continue(decision),
        }
    }

    /// Ends a comparison that has shown nothing, and so blames nothing.
    pub(super) fn drop_suspects(&mut self) {
        self.clear_suspects(Symptom::Nonsense);
        self.suspects.clear();
    }

    /// Stops suspecting steps of this symptom, and returns them.
    fn clear_suspects(&mut self, symptom: Symptom) -> Vec<String> {
        let cleared: Vec<_> = self.suspects.extract_if(.., |suspect| suspect.symptom == symptom).collect();
        for Suspect { command, step, .. } in cleared.iter().filter(|_| symptom == Symptom::Nonsense) {
            self.boot.remembered.folder.drop_spoiling_step(command.clone(), step.clone());
        }
        cleared.into_iter().map(|suspect| suspect.step).collect()
    }

    /// The climb with these steps allowed again, if its next launch takes one of them.
    fn with_steps_back(&self, steps: &[String], log: &Diagnosis) -> Option<Climb> {
        if steps.is_empty() {
            return None;
        }
        let mut climb = self.boot.climb.clone();
        let Decision::Launch(next) = climb.bring_back(steps, log) else { return None };
        next.changes.iter().any(|change| steps.contains(&change.step)).then_some(climb)
    }
}
