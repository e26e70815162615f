//! What a launch that answers must pass before it counts, and what follows when it does not.

use std::cell::Cell;
use std::time::Duration;

use tokio::time::{Instant, interval_at, sleep};

use super::comparison::Retrial;
use super::{Driver, Goal, Next};
use crate::config::Proof;
use crate::detect::{Cause, Diagnosis, Evidence, Figure, Phase, Sign};
use crate::memory::Target;
use crate::records::AnswerCheck;
use crate::report::Load;
use crate::supervise::answer::{self, Answer};
use crate::supervise::api::{self, RequestError};
use crate::supervise::first_request;
use crate::supervise::http::Client;
use crate::supervise::launch::Launch;
use crate::supervise::load::{Outcome, Workload};
use crate::supervise::probe::{self, Health};
use crate::supervise::signals::Request;
use crate::supervise::supervisor::Supervisor;
use crate::text::{self, thousands};
use crate::vllm::flag;

const PROGRESS_PERIOD: Duration = Duration::from_secs(10);
/// vLLM's smallest default on a GPU.
const USUAL_BATCH: u64 = 2048;

/// Why a launch does not count.
pub(super) enum Unproved {
    Stopped(i32),
    /// With what it failed, in words.
    Failed(String),
    Retry(Box<Retrial>),
    Preempted(Target),
}

impl Driver<'_> {
    fn proof(&self) -> Proof {
        let is_in_doubt = match self.boot.answer_check {
            AnswerCheck::AlwaysCrashes => false,
            AnswerCheck::Due => true,
            _ => self.boot.climb.lossy_step().is_some() || !self.suspects.is_empty(),
        };
        let is_replay = self.boot.is_from_record && self.boot.climb.is_replay();
        let needs_load = self.boot.climb.needs_load_proof()
            && !is_replay
            && !self.has_served_with_changes
            && self.boot.answer_check != AnswerCheck::AlwaysCrashes;
        match self.supervisor.settings.prove {
            Some(Proof::None) => Proof::None,
            _ if needs_load => Proof::Load,
            Some(asked_for) => asked_for,
            None if self.goal == Goal::Find || is_in_doubt => Proof::Answer,
            None => Proof::None,
        }
    }

    /// Returns what the load proof measured, if it ran to its end.
    pub(super) async fn prove(&mut self, launch: &mut Launch, log: &Diagnosis) -> Result<Option<Load>, Unproved> {
        let (proof, flags, limit) = (self.proof(), self.flags(), self.supervisor.settings.stall_timeout);
        if proof == Proof::None {
            return Ok(None);
        }
        let Some(client) = launch.client.clone().filter(|client| client.endpoint.speaks_http()) else {
            self.supervisor.reporter.warn("this server takes no plain HTTP requests, so only its start is proved");
            return Ok(None);
        };
        if api::takes_only_proxied_requests(launch.flags()) {
            self.supervisor
                .reporter
                .warn("this server takes requests only from its proxy, so only its start is proved");
            return Ok(None);
        }
        let listed = self.watch(launch, "the model's name", limit, api::model_name(&client)).await?.flatten();
        let model =
            listed.unwrap_or_else(|| flags.text(flag::SERVED_NAME).or(flags.model()).unwrap_or_default().into());
        // The flags may rule out generating text. Where they do not, the checkpoint says whether to expect it.
        let mut may_generate = !flags.asks_for_pooling();
        let mut generates = may_generate && self.boot.climb.facts.model.as_ref().is_none_or(|it| it.generates_text);
        if self.goal == Goal::Find {
            let outcome = self
                .watch(launch, "a first request", limit, first_request::send(&client, &model, may_generate))
                .await?;
            let path = outcome.unwrap_or_else(|| Err("it gave no answer in time".into()));
            let path = path.map_err(|complaint| Unproved::Failed(format!("its first request: {complaint}")))?;
            self.supervisor.reporter.note(format!("proved with a request to {path}"));
            may_generate = path == api::COMPLETIONS;
            generates = may_generate;
        }
        let mut is_sound = false;
        // A class's name does not always tell that it generates text, so the server is asked in any case.
        if may_generate && launch.flag("load-format") != Some("dummy") {
            let answer = self.check_answer(launch, &client, &model, generates).await?;
            generates |= !matches!(answer, Answer::Unknown(_));
            is_sound = answer == Answer::Sound;
            if let Answer::Nonsense(reply) = answer {
                retry_if(self.after_nonsense(&reply, log))?;
            }
        }
        let load =
            if proof == Proof::Load { self.prove_load(launch, &client, model, generates, log).await? } else { None };
        if is_sound || self.boot.answer_check != AnswerCheck::AlwaysFails {
            self.boot.answer_check = AnswerCheck::Usual;
        }
        retry_if(self.after_pass(is_sound, log))?;
        Ok(load)
    }

    async fn check_answer(
        &mut self,
        launch: &mut Launch,
        client: &Client,
        model: &str,
        is_expected: bool,
    ) -> Result<Answer, Unproved> {
        let limit = self.supervisor.settings.stall_timeout;
        let answer = self.watch(launch, "the answer check", limit, answer::check(client, model)).await?;
        let answer = answer.unwrap_or_else(|| Answer::Unknown(format!("no reply came in {}", text::duration(limit))));
        match &answer {
            Answer::Sound => self.supervisor.reporter.note("the answers are sound: it continued a text that repeats"),
            Answer::Unknown(why) if is_dead(client).await => {
                return Err(Unproved::Failed(format!("its first request: {why}")));
            }
            Answer::Unknown(why) if is_expected => {
                let why = self.redactor(launch).redact(why);
                self.supervisor.reporter.note(format!("the answers are not checked: {why}"));
            }
            _ => {}
        }
        Ok(answer)
    }

    fn workload(&self, model: String, generates: bool, log: &Diagnosis) -> Option<Workload> {
        let context = log.context()?;
        let fitting = log.cache_tokens().map_or(1, |tokens| tokens as u64 / context);
        let most = Target { requests: fitting.min(self.boot.climb.seqs()).max(1), tokens: context };
        let at_once = self.supervisor.settings.ladder.demands.target.unwrap_or(most);
        let batch = log.figures.count(Figure::BatchTokens).or(self.flags().count(flag::BATCH));
        Some(Workload { model, generates, context, at_once, batch: batch.unwrap_or(USUAL_BATCH).max(1) })
    }

    async fn prove_load(
        &mut self,
        launch: &mut Launch,
        client: &Client,
        model: String,
        generates: bool,
        log: &Diagnosis,
    ) -> Result<Option<Load>, Unproved> {
        let Some(workload) = self.workload(model, generates, log) else {
            self.supervisor.reporter.warn("the load is not proved, because the server does not state its context");
            return Ok(None);
        };
        let (limit, at_once) = (self.supervisor.settings.stall_timeout, workload.at_once);
        self.supervisor.reporter.note(format!(
            "proving the load, for at most {}: a prompt of {} tokens, then {at_once} at once",
            text::duration(limit),
            thousands(workload.context)
        ));
        let answered = Cell::new(0);
        let progress = || format!("the load ({} of {} requests answered)", answered.get(), at_once.requests + 1);
        let outcome = self.watch_with_progress(launch, progress, limit, workload.run(client, &answered)).await?;
        let why = match outcome {
            Some(Ok(Outcome { load, was_preempted, had_traffic })) => {
                match self.supervisor.settings.ladder.demands.target.filter(|_| was_preempted) {
                    None => return Ok(Some(load)),
                    Some(_) if had_traffic => "requests were preempted while others used the server too".into(),
                    Some(target) => return Err(Unproved::Preempted(target)),
                }
            }
            Some(Err(RequestError::Failed(why))) => return Err(Unproved::Failed(format!("the load: {why}"))),
            Some(Err(RequestError::Refused(why) | RequestError::Unanswered(why))) => why,
            None => format!("{} outlasted `--ladder-stall-timeout`", progress()),
        };
        // When one rank runs out of memory the others wait for it, and the server still calls itself healthy.
        if is_dead(client).await || launch.diagnosis().cause.is_device_memory() {
            return Err(Unproved::Failed(format!("the load: {why}")));
        }
        self.supervisor.reporter.warn(format!("the load is not proved: {}", self.redactor(launch).redact(&why)));
        Ok(None)
    }

    async fn watch<T>(
        &mut self,
        launch: &mut Launch,
        what: &str,
        limit: Duration,
        work: impl Future<Output = T>,
    ) -> Result<Option<T>, Unproved> {
        self.watch_with_progress(launch, || what.into(), limit, work).await
    }

    /// Runs `work` while watching signals, systemd and the server's life. Returns `None` when the time is up.
    async fn watch_with_progress<T>(
        &mut self,
        launch: &mut Launch,
        what: impl Fn() -> String,
        limit: Duration,
        work: impl Future<Output = T>,
    ) -> Result<Option<T>, Unproved> {
        let Supervisor { signals, reporter, has_served, .. } = &mut *self.supervisor;
        let (began, period) = (Instant::now(), (limit / 4).clamp(Duration::from_millis(50), PROGRESS_PERIOD));
        let mut ticks = interval_at(began + period, period);
        let (work, time_up) = (reporter.systemd.keeping_alive(*has_served, work), sleep(limit));
        tokio::pin!(work, time_up);
        loop {
            tokio::select! {
                biased;
                request = signals.next() => match request {
                    Request::Stop(signal) => return Err(Unproved::Stopped(signal)),
                    Request::Forward(signal) => {
                        launch.signal(signal);
                    }
                },
                outcome = &mut work => return Ok(Some(outcome)),
                () = launch.tree.exited() => return Err(Unproved::Failed(format!("{}: it exited", what()))),
                () = &mut time_up => return Ok(None),
                _ = ticks.tick() => {
                    reporter.note(format!("still waiting for {} after {}", what(), text::duration(began.elapsed())));
                }
            }
        }
    }

    pub(super) async fn on_unproved(&mut self, launch: Launch, log: &Diagnosis, why: Unproved) -> Next {
        match why {
            Unproved::Stopped(signal) => self.stop(launch, signal, true).await,
            Unproved::Failed(what) => self.on_failed_proof(launch, log, &what).await,
            Unproved::Preempted(target) => {
                let mut miss = Diagnosis { cause: Cause::KvCapacity, phase: Phase::FinalSizing, ..log.clone() };
                miss.signs.insert(Sign::MissedTarget);
                let text = format!("requests were preempted under the target of {target}");
                miss.evidence = Some(Evidence::without_line(text));
                self.on_failure(launch, Some(miss)).await
            }
            Unproved::Retry(retrial) => Box::pin(self.retry(launch, log, *retrial)).await,
        }
    }
}

fn retry_if(retrial: Option<Retrial>) -> Result<(), Unproved> {
    retrial.map_or(Ok(()), |retrial| Err(Unproved::Retry(Box::new(retrial))))
}

/// A server that is only slow to answer is not.
async fn is_dead(client: &Client) -> bool {
    match probe::health(client).await {
        Health::Good => false,
        Health::Bad => true,
        Health::NoAnswer => probe::is_refused(client).await,
    }
}
