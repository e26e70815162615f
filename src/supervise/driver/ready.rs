//! What follows a launch that answers: its proof, its record and its summary.

use std::collections::BTreeMap;
use std::ops::ControlFlow::Break;
use std::time::Duration;

use tokio::time::timeout;

use super::{Driver, Goal, Next};
use crate::config::Proof;
use crate::detect::{Diagnosis, Figure, Phase, Sign};
use crate::exit;
use crate::host::{self, files};
use crate::ladder::{Change, Layout, Sizing};
use crate::records::{BeforeUpgrade, Cost, FlagSet, Hardware, Key, Record, SCHEMA, Served, Time};
use crate::report::{Event, Load};
use crate::supervise::api;
use crate::supervise::boot::Boot;
use crate::supervise::card_use;
use crate::supervise::http::Client;
use crate::supervise::launch::Launch;
use crate::supervise::liveness::Node;
use crate::supervise::promised_context;
use crate::supervise::scrape::Metrics;
use crate::supervise::serving::{self, End};
use crate::supervise::supervisor::Supervisor;
use crate::vllm::{Context, Flags, flag, secrets};

/// With less cache than this many full-length requests, two long ones preempt each other.
const TIGHT_CONCURRENCY: f64 = 1.5;

impl Driver<'_> {
    pub(super) async fn on_ready(&mut self, mut launch: Launch, client: Option<Client>) -> Next {
        self.timeline.reach(Phase::Serving);
        launch.find_server();
        launch.client = client.map(|client| Client { api_key: launch.api_key(), ..client });
        if launch.client.is_none() && launch.node == Node::Server {
            self.supervisor
                .reporter
                .warn("vLLM says that it is up, but at no address that we can reach; going by its log");
        }
        let _ = timeout(Duration::from_millis(500), launch.relay.drained()).await;
        launch.relay.observed().detector.proved_healthy();
        let mut log = launch.diagnosis();
        if let Some(client) = launch.client.as_ref().filter(|client| client.endpoint.speaks_http()) {
            let (flags, settings) = (self.flags(), &self.supervisor.settings);
            // Without its cache, nothing shows whether a step could be given back.
            let has_changes = !self.attempt.changes.is_empty();
            let needs_cache =
                has_changes || settings.ladder.demands.target.is_some() || settings.prove == Some(Proof::Load);
            if self.supervisor.signals.unless_stopped(fill_in(&mut log, client, &flags, needs_cache)).await.is_none() {
                return self.stop(launch, libc::SIGTERM, true).await;
            }
        }
        if let Some((next, why)) = promised_context::regain(&self.boot.climb, &log, self.boot.promised_context) {
            self.supervisor.reporter.note(why);
            return self.restart(launch, next).await;
        }
        // What `find` starts has no traffic.
        match self.boot.climb.after_sizing(&log, self.goal == Goal::Find) {
            Sizing::Missed(failure) => return self.on_failure(launch, Some(*failure)).await,
            Sizing::Restart(better) => return self.restart(launch, *better).await,
            Sizing::GoOn => {}
        }
        let load = match self.prove(&mut launch, &log).await {
            Ok(load) => load,
            Err(why) => return self.on_unproved(launch, &log, why).await,
        };
        let record = self.sum_up(&launch, &log, load).await;
        if self.goal == Goal::Find {
            self.found = Some(record);
            launch.ask_to_stop(libc::SIGTERM, true, self.supervisor).await;
            launch.end(self.supervisor).await;
            return Break(exit::OK);
        }
        (self.supervisor.has_served, self.has_served_with_changes) = (true, true);
        self.boot.turn.release();
        match serving::watch(&mut launch, &self.boot, self.supervisor).await {
            End::Stop(signal) => self.stop(launch, signal, true).await,
            End::Died(silence) => self.on_death(launch, silence).await,
            End::Hung(silence) => self.on_death(launch, Some(silence)).await,
        }
    }

    /// Remembers a launch that serves, and sums it up.
    async fn sum_up(&mut self, launch: &Launch, log: &Diagnosis, load: Option<Load>) -> Record {
        let served = Served {
            context: match self.flags().context() {
                Context::Auto => log.figures.count(Figure::FittedLen),
                Context::Tokens(tokens) => Some(tokens),
                Context::Unset => log.context(),
            },
            kv_tokens: log.figures.count(Figure::KvTokens),
            concurrency: log.figure(Figure::Concurrency),
        };
        self.boot.promised_context = served.context;
        let gain = self.boot.climb.gain_at_next_boot(log);
        let Boot { climb, remembered, .. } = &mut self.boot;
        let hints = climb.way_out(served.context);
        let is_target_unchecked =
            self.supervisor.settings.ladder.demands.target.is_some() && climb.requests_held(log).is_none();
        if !climb.is_replay() {
            remembered.set_stale(None);
        }
        if let Some(why) = climb.why_stale(log) {
            self.supervisor.reporter.note(format!("{why}, so the next boot starts from your flags"));
            remembered.set_stale(Some(why));
        }
        climb.served(log);
        let mut flag_set = FlagSet::reproducing(
            &self.attempt,
            served,
            &climb.facts,
            self.supervisor.settings.ladder.demands.min_context,
        );
        if launch.api_key().is_some() {
            flag_set.require_key();
        }
        let is_kept =
            |change: &&Change| change.is_for_one_boot() || flag_set.changes.iter().any(|kept| kept.step == change.step);
        let changes = self.attempt.changes.iter().filter(is_kept).map(Change::without_secrets).collect();
        let (record, is_new_release) = self.remember(flag_set, log, gain.is_some()).await;
        self.supervisor.reporter.tell(Event::Ready {
            launches: self.launches,
            seconds: self.timeline.total(),
            seconds_by_part: self.timeline.parts(),
            upgrade_loss: record.loss_by_upgrade(),
            url: launch.client.as_ref().map(|client| client.endpoint.to_string()),
            served,
            cost: Cost::of(&self.attempt.changes, self.boot.climb.speed_bound()),
            changes,
            memory: Layout::measured(log, &self.boot.climb.facts, self.boot.climb.share()),
            load,
            logs: self.tried.iter().filter_map(|tried| tried.log.clone()).collect(),
        });
        let reporter = &self.supervisor.reporter;
        if let Some(gain) = gain {
            reporter.note(format!("{gain}; the server may have traffic by now, so the next boot takes it"));
        }
        for hint in hints {
            reporter.note(format!("hint: {hint}"));
        }
        if let Some(loss) = record.loss_by_upgrade().filter(|_| is_new_release) {
            reporter.warn(loss);
        }
        if is_target_unchecked {
            reporter.warn("the target could not be checked, because neither the log nor `/metrics` states the cache");
        }
        card_use::check_budget(launch, &self.boot, self.supervisor).await;
        self.warn_of_tight_cache(served);
        if log.shows(Sign::FellBackToV0) && !self.boot.climb.typed().flags().has(flag::CACHE_DTYPE) {
            self.supervisor.reporter.warn("the fp8 cache made this vLLM fall back to its V0 engine");
        }
        record
    }

    /// Returns the record, and whether vLLM has been upgraded. With `has_gain` the next boot climbs on from this launch.
    async fn remember(&mut self, flag_set: FlagSet, log: &Diagnosis, has_gain: bool) -> (Record, bool) {
        let (boot, Supervisor { settings, reporter, .. }) = (&mut self.boot, &*self.supervisor);
        // On a first boot the revision is known only now.
        boot.host.identify_files(boot.climb.typed()).await;
        boot.host.release_driver();
        let (typed, install, validity) = (boot.climb.typed(), &boot.host.install, boot.validity(None));
        let key = boot.key(settings);
        let mut record = Record {
            schema: SCHEMA,
            key: key.current.clone(),
            model: typed.model_name(),
            served_at: Time::now(),
            vllm: install.sure_version().map(str::to_owned).or(log.version.clone()),
            program: secrets::wrapper_with_references(&install.text_words()).0,
            bin: install.bin.as_ref().map(|bin| bin.display().to_string()),
            is_bin_added: install.missing_from_path().is_some(),
            working_dir: files::working_dir_if_used(&[install.text_words(), typed.inlined().text_words()].concat()),
            gpus: Hardware::of(boot.host.used(self.attempt.command.flags())),
            owed_to_neighbour: validity.is_owed_to_neighbour,
            model_context: boot.climb.facts.model_context(),
            flag_set,
            after_oom: None,
            ooms_while_serving: vec![],
            hangs: vec![],
            before_upgrade: None,
            caches: caches(),
            listen_port: reporter.listen_port(),
            validity,
            validity_after_oom: None,
            answer_check: boot.answer_check,
        };
        let key_on = |release: &str| Key::on_release(release, typed, &boot.host, settings);
        let earlier = boot.remembered.take_last_on_any_release(&key, key_on);
        record.before_upgrade = earlier.as_ref().and_then(|earlier| BeforeUpgrade::of(earlier, &record));
        let is_new_release = earlier.is_some_and(|earlier| earlier.vllm != record.vllm);
        let record = boot.remembered.note_served(record, boot.is_from_record && boot.climb.is_replay());
        if has_gain {
            boot.save_climb(settings, None);
        }
        boot.remembered.folder.flush().await;
        boot.tell_warnings(reporter);
        (record, is_new_release)
    }

    fn warn_of_tight_cache(&self, served: Served) {
        let by_tokens = served.kv_tokens.zip(served.context).map(|(tokens, context)| tokens as f64 / context as f64);
        let (asked, reporter) = (self.supervisor.settings.ladder.demands.min_concurrency, &self.supervisor.reporter);
        // A cut is made to fill the cache with one request, so that is no news.
        let is_cut = self.attempt.changes.iter().any(|change| change.flags().has(flag::CONTEXT));
        match served.concurrency.or(by_tokens) {
            // vLLM rounds its figure.
            Some(times) if times + 0.005 < asked && asked > 1.0 => reporter.warn(format!(
                "`--ladder-min-concurrency` asks for {asked} full-length requests, and the cache holds {times:.2}"
            )),
            None if asked > 1.0 => {
                reporter.warn("`--ladder-min-concurrency` cannot be checked, because the log does not state the cache");
            }
            Some(times) if times < TIGHT_CONCURRENCY && !is_cut && self.flags().count(flag::SEQS) != Some(1) => {
                reporter.warn(format!(
                    "the cache holds only {times:.2} full-length requests, so long ones will preempt each other"
                ));
            }
            _ => {}
        }
    }
}

/// The folders that the user has named for models and compiled kernels.
fn caches() -> BTreeMap<String, String> {
    let names = ["HF_HOME", "HF_HUB_CACHE", "VLLM_CACHE_ROOT", "XDG_CACHE_HOME"];
    names.into_iter().filter_map(|name| Some((name.to_owned(), host::variable(name)?))).collect()
}

/// Asks the server for the figures that its log does not state.
async fn fill_in(log: &mut Diagnosis, client: &Client, flags: &Flags, needs_cache: bool) {
    let is_auto = flags.context() == Context::Auto;
    // The extensible cache fits twice, and only the second fit comes with the cache.
    let has_final_fit = log.figure(Figure::FittedLen).is_some() && log.cache_tokens().is_some();
    let is_context_unknown = log.context().is_none() || is_auto && !has_final_fit;
    if is_context_unknown && let Some(tokens) = api::context(client).await {
        log.figures.set(if is_auto { Figure::FittedLen } else { Figure::MaxSeqLen }, tokens as f64);
    }
    if needs_cache && log.cache_tokens().is_none() {
        Metrics::read(client).await.state_cache(flags, &mut log.figures);
    }
}
