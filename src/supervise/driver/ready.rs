//! What follows a launch that answers: its proof, its record and its summary.

use std::ops::ControlFlow::Break;
use std::time::Duration;

use tokio::time::timeout;

use super::{Driver, Goal, Step};
use crate::detect::{Diagnosis, Figure, Sign};
use crate::exit;
use crate::host::files;
use crate::ladder::{Change, Layout};
use crate::records::{self, FlagSet, Hardware, Record, SCHEMA, Served, Time};
use crate::report::Event;
use crate::supervise::boot::Boot;
use crate::supervise::card_use;
use crate::supervise::http::Client;
use crate::supervise::launch::{Launch, Surroundings};
use crate::supervise::liveness::Node;
use crate::supervise::prove;
use crate::supervise::serving::{self, End};
use crate::supervise::signals::Request;
use crate::supervise::starting::seconds_since;
use crate::vllm::{Context, Flags, flag, secrets};

/// With less cache than this many full-length requests, two long ones preempt each other.
const TIGHT_CONCURRENCY: f64 = 1.5;

impl Driver<'_> {
    pub(super) async fn on_ready(&mut self, mut launch: Launch, client: Option<Client>) -> Step {
        launch.find_server();
        launch.client = client.map(|client| Client { api_key: launch.api_key(), ..client });
        if launch.client.is_none() && launch.node == Node::Server {
            self.around.reporter.warn("vLLM says that it is up, but at no address that we can reach; going by its log");
        }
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
        if let Some(failure) = self.boot.climb.miss(&log) {
            return self.on_failure(launch, Some(failure)).await;
        }
        if self.goal == Goal::Find {
            return self.prove(launch, &log).await;
        }
        self.sum_up(&launch, &log).await;
        self.around.has_served = true;
        self.boot.turn.release();
        match serving::watch(&mut launch, &self.boot, self.around).await {
            End::Stop(signal) => self.stop(launch, signal, true).await,
            End::Died => self.on_death(launch).await,
        }
    }

    /// Remembers a launch that serves, and sums it up.
    async fn sum_up(&mut self, launch: &Launch, log: &Diagnosis) -> Record {
        let flags = self.flags();
        let typed_context = if let Context::Tokens(tokens) = flags.context() { Some(tokens) } else { None };
        let fitted = log.figures.count(Figure::FittedLen);
        let served = Served {
            context: if flags.context() == Context::Auto { fitted } else { typed_context.or(log.context()) },
            kv_tokens: log.figures.count(Figure::KvTokens),
            concurrency: log.figure(Figure::Concurrency),
        };
        let Boot { climb, remembered, .. } = &mut self.boot;
        if !climb.is_replay() {
            remembered.set_lapsed(None);
        }
        if let Some(why) = climb.lapse(log) {
            self.around.reporter.note(format!("{why}, so the next boot starts from your flags"));
            remembered.set_lapsed(Some(why));
        }
        climb.served(log);
        let mut flag_set =
            FlagSet::reproducing(&self.attempt, served, &climb.facts, self.around.settings.ladder.demands.min_context);
        if launch.api_key().is_some() {
            flag_set.require_key();
        }
        let is_kept = |change: &&Change| flag_set.changes.iter().any(|kept| kept.step == change.step);
        let changes = self.attempt.changes.iter().filter(is_kept).map(Change::without_secrets).collect();
        let record = self.remember(flag_set, log).await;
        self.around.reporter.tell(Event::Ready {
            launches: self.launches,
            seconds: seconds_since(self.began),
            url: launch.client.as_ref().map(|client| client.endpoint.to_string()),
            served,
            changes,
            memory: Layout::measured(log, &self.boot.climb.facts, self.boot.climb.share()),
            logs: self.tried.iter().filter_map(|tried| tried.log.clone()).collect(),
        });
        card_use::check_budget(launch, &self.boot, self.around).await;
        self.warn_of_tight_cache(served);
        if log.shows(Sign::FellBackToV0) && !self.boot.climb.typed().flags().has(flag::CACHE_DTYPE) {
            self.around.reporter.warn("the fp8 cache made this vLLM fall back to its V0 engine");
        }
        record
    }

    async fn remember(&mut self, flag_set: FlagSet, log: &Diagnosis) -> Record {
        let (boot, Surroundings { settings, reporter, .. }) = (&mut self.boot, &*self.around);
        // On a first boot the revision is known only now.
        boot.host.identify_files(boot.climb.typed()).await;
        boot.host.release_driver();
        let (typed, install, basis) = (boot.climb.typed(), &boot.host.install, boot.basis(None));
        let record = Record {
            schema: SCHEMA,
            key: records::key(typed, &boot.host, &settings.ladder),
            model: typed.model_name(),
            served_at: Time::now(),
            vllm: install.sure_version().map(str::to_owned).or(log.version.clone()),
            program: secrets::wrapper_with_references(&install.text_words()).0,
            bin: install.bin.as_ref().map(|bin| bin.display().to_string()),
            is_bin_added: install.missing_from_path().is_some(),
            working_dir: files::base_of(&[install.text_words(), typed.inlined().text_words()].concat()),
            gpus: Hardware::of(boot.host.used(typed.flags())),
            owed_to_neighbour: basis.is_owed_to_neighbour,
            model_context: boot.climb.facts.model_context(),
            flag_set,
            after_oom: None,
            ooms_while_serving: vec![],
            basis,
        };
        let record = boot.remembered.note_served(record, boot.is_from_record && boot.climb.is_replay());
        boot.remembered.folder.flush().await;
        boot.tell_warnings(reporter);
        record
    }

    fn warn_of_tight_cache(&self, served: Served) {
        let by_tokens = served.kv_tokens.zip(served.context).map(|(tokens, context)| tokens as f64 / context as f64);
        let (asked, reporter) = (self.around.settings.ladder.demands.min_concurrency, &self.around.reporter);
        let is_cut = self.attempt.changes.iter().any(|change| Flags::parse(&change.args).has(flag::CONTEXT));
        match served.concurrency.or(by_tokens) {
            // vLLM rounds its figure.
            Some(times) if times + 0.005 < asked && asked > 1.0 => reporter.warn(format!(
                "`--ladder-min-concurrency` asks for {asked} full-length requests, and the cache holds {times:.2}"
            )),
            None if asked > 1.0 => {
                reporter.warn("`--ladder-min-concurrency` cannot be checked, because the log does not state the cache");
            }
            Some(times) if times < TIGHT_CONCURRENCY && self.flags().count(flag::SEQS) != Some(1) => {
                let cure = if is_cut { "; `--ladder-min-concurrency` trades context for room" } else { "" };
                reporter.warn(format!(
                    "the cache holds only {times:.2} full-length requests, so long ones will preempt each other{cure}"
                ));
            }
            _ => {}
        }
    }

    async fn prove(&mut self, mut launch: Launch, log: &Diagnosis) -> Step {
        let flags = self.flags();
        if let Some(client) = launch.client.clone().filter(|client| client.endpoint.speaks_http()) {
            let name = flags.text(flag::SERVED_NAME).or(flags.model()).unwrap_or_default();
            let may_generate =
                self.boot.climb.facts.model.as_ref().map_or(!flags.asks_for_pooling(), |model| model.generates_text);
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
