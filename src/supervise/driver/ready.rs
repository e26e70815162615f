//! What follows a launch that answers: its proof, its record and its summary.

use std::ops::ControlFlow::Break;
use std::time::Duration;

use tokio::time::timeout;

use super::{Driver, Goal, Step};
use crate::detect::{Diagnosis, Figure, Sign};
use crate::exit;
use crate::ladder::steps::cap_context;
use crate::ladder::{Change, Facts, Layout};
use crate::records::{self, FlagSet, Record, Served};
use crate::report::Event;
use crate::supervise::boot::Boot;
use crate::supervise::launch::{Launch, Surroundings};
use crate::supervise::prove;
use crate::supervise::serving::{self, End};
use crate::supervise::signals::Request;
use crate::supervise::starting::seconds_since;
use crate::vllm::{Context, flag};

/// With less cache than this many full-length requests, two long ones preempt each other.
const TIGHT_CONCURRENCY: f64 = 1.5;

impl Driver<'_> {
    pub(super) async fn on_ready(&mut self, mut launch: Launch) -> Step {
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
                    log.figures.set(if is_auto { Figure::FittedLen } else { Figure::MaxSeqLen }, tokens as f64);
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
        self.sum_up(&launch, &log).await;
        self.around.has_served = true;
        match serving::watch(&mut launch, self.around).await {
            End::Stop(signal) => self.stop(launch, signal, true).await,
            End::Died => self.on_death(launch).await,
        }
    }

    /// Remembers a launch that serves, and sums it up.
    async fn sum_up(&mut self, launch: &Launch, log: &Diagnosis) -> Record {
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
        if climb.has_outgrown_record(log) {
            memory.blame_neighbour();
            reporter.note("more memory is free than when these flags were found, so the next boot starts from yours");
        }
        climb.served(log);
        // On a first boot the revision is known only now.
        host.read_checkpoint(climb.typed().flags(), false, &mut Facts::default()).await;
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
            let is_cut = self.attempt.changes.iter().any(|change| change.step == cap_context::STEP.name);
            let cure = if is_cut { "; `--ladder-min-concurrency` trades context for room" } else { "" };
            reporter.warn(format!(
                "the cache holds only {times:.2} full-length requests, so long ones will preempt each other{cure}"
            ));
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
        self.found = Some(self.sum_up(&launch, log).await);
        launch.ask_to_stop(libc::SIGTERM, true, self.around).await;
        launch.end(self.around).await;
        Break(exit::OK)
    }
}
