//! Everything up to the first decision, which `plan` shares with `serve` and `find`.

use std::time::Duration;

use super::cards::{self, Cards};
use super::hidden_limit::HiddenLimit;
use super::turn::Turn;
use crate::config::Settings;
use crate::detect::{Cause, Diagnosis};
use crate::host::install::Install;
use crate::host::{Host, NOISE_GIB, hub};
use crate::ladder::{Change, Climb};
use crate::memory::policy::NEIGHBOUR_GIB;
use crate::records::{
    AnswerCheck, Hardware, HostState, Import, Key, Note, Recall, Remembered, SavedClimb, StateFolder, Validity,
};
use crate::report::{Event, Reporter};
use crate::text;
use crate::vllm::secrets::API_KEY_VARIABLE;
use crate::vllm::{Command, Flags, flag, unread_release};

/// What we ask of systemd for the readings before a launch, each of which has a limit of its own.
const PREPARATION: Duration = Duration::from_secs(120);

pub struct Boot {
    pub host: Host,
    pub climb: Climb,
    pub remembered: Remembered,
    /// Whether the first launch is this machine's own record.
    pub is_from_record: bool,
    /// The context that the flags in force have served before.
    pub promised_context: Option<u64>,
    pub turn: Turn,
    pub cards: Cards,
    /// Whether a card of the deployment's own record is taken, so that this boot keeps another record.
    has_fewer_cards: bool,
    pub waited_for_card: Duration,
    pub hidden_limit: HiddenLimit,
    pub answer_check: AnswerCheck,
}

impl Boot {
    /// With `will_launch` it waits for its turn and for memory that is being released, and reads only what it needs.
    pub async fn prepare(
        command: Command,
        install: Install,
        import: Option<&Import>,
        settings: &Settings,
        reporter: &Reporter,
        will_launch: bool,
    ) -> Self {
        let flags = &command.flags().clone();
        warn_of_ignored_settings(&command, reporter);
        let mut host = Host::new(install, &command, settings);
        let (mut turn, mut cards) = (Turn::default(), Cards::default());
        reporter.systemd.extend(PREPARATION);
        let mut folder = StateFolder::find(settings.state_dir.clone()).await;
        folder.unusual_place().into_iter().for_each(|place| reporter.note(place));
        if will_launch {
            // This reading only names the cards. Their memory counts once the turn is ours, so the survey reads again.
            host.read_gpus(flags).await;
            cards.claim(flags, &host, &mut folder).await;
            reporter.systemd.keeping_alive(false, turn.take(&command, &mut host, settings, reporter)).await;
            reporter.systemd.extend(PREPARATION);
        }
        host.identify_files(&command).await;
        let mut facts = host.survey(flags, !will_launch).await;
        if !host.assumes_cards() {
            cards.refresh(flags, &host, &mut folder).await;
            cards.update(flags, &host, &mut facts);
        }
        let key = Key::of(&command, &host, settings);
        let mut remembered = Remembered::open(folder, &key, &command).await;
        let has_fewer_cards = cards::is_one_taken(flags, &with_changes(flags, remembered.recorded_changes()), &facts);
        if has_fewer_cards {
            reporter.note("not replaying the remembered flags: one of their GPUs is taken; they are kept for later");
            remembered = Remembered::open(remembered.folder, &key.with_fewer_cards(), &command).await;
        }
        for Note { step, model, is_suspicion, .. } in &remembered.notes {
            facts.spoiling_steps.insert(step.clone());
            reporter.note(if *is_suspicion {
                format!("leaving out {step}, to see whether it was what spoiled the answers")
            } else {
                format!("leaving out {step}: it has spoiled this model's answers; `forget {model}` clears that")
            });
        }
        // A record is of the installed release.
        let may_recall = !settings.fresh && !flags.is_one_node_of_several() && settings.release.is_none();
        let hub_limits = if will_launch { hub::Limits::BEFORE_LAUNCH } else { hub::Limits::FOR_PLAN };
        if !will_launch || facts.card.is_some() && !(may_recall && remembered.has_record()) {
            host.ask_hub(flags, hub_limits, &mut facts).await;
        }
        let mut climb = Climb::new(settings.ladder.clone(), command, facts);
        // What is held on an assumed card was assumed too, and the plan says so.
        if !host.assumes_cards() && climb.is_held_back_by_neighbour() {
            reporter.note(
                host.holders(flags)
                    .unwrap_or_else(|| format!("other processes hold {:.1} GiB of the GPU", climb.facts.others_gib())),
            );
            if let Some(limit) = climb.release_timeout(Cause::GpuBusy).filter(|_| will_launch) {
                host.await_release(flags, limit).await;
                cards.update(flags, &host, &mut climb.facts);
            }
        }
        let mut boot = Self {
            host,
            climb,
            remembered,
            is_from_record: false,
            promised_context: None,
            turn,
            cards,
            has_fewer_cards,
            waited_for_card: Duration::ZERO,
            hidden_limit: HiddenLimit::default(),
            answer_check: AnswerCheck::Usual,
        };
        if will_launch && !settings.wait_for_card.is_zero() {
            reporter.systemd.keeping_alive(false, Box::pin(boot.wait_for_card(None, settings, reporter))).await;
        }
        boot.tell_warnings(reporter);
        if import.is_some_and(|import| import.lacks_key(flags)) {
            reporter.warn(format!("the export's server had a key, and this one runs open: set {API_KEY_VARIABLE}"));
        }
        // What this machine has shown outranks another's export.
        let has_recalled = may_recall && (boot.resume_climb(reporter) || boot.replay_record(reporter));
        if let Some(import) = import.filter(|_| !has_recalled) {
            boot.replay_import(import, flags, settings, reporter);
        }
        if let Some(text) = boot.climb.facts.release.and_then(unread_release).filter(|_| will_launch) {
            let is_as_typed = !has_recalled && import.is_none();
            reporter.warn(if is_as_typed { format!("{text}, so the first launch is as typed") } else { text });
        }
        // vLLM downloads a branch that has moved, so nothing is cut or refused for the cached commit unasked.
        if !has_recalled && boot.host.has_unchecked_branches() && boot.would_change_command() {
            boot.host.check_branches(flags, hub_limits, &mut boot.climb.facts).await;
            boot.tell_warnings(reporter);
        }
        boot
    }

    fn would_change_command(&self) -> bool {
        self.climb.peek_first().is_none_or(|attempt| !attempt.changes.is_empty())
    }

    pub fn tell_warnings(&mut self, reporter: &Reporter) {
        let warnings = self.host.new_warnings().into_iter().chain(self.remembered.folder.new_warnings());
        warnings.for_each(|warning| reporter.warn(warning));
    }

    pub fn key(&self, settings: &Settings) -> Key {
        let key = Key::of(self.climb.typed(), &self.host, settings);
        if self.has_fewer_cards { key.with_fewer_cards() } else { key }
    }

    /// Brings the facts up to the last reading, for a launch with these flags. Returns whether its cards are to be had.
    pub fn update_cards(&mut self, flags: &Flags) -> bool {
        self.cards.update(flags, &self.host, &mut self.climb.facts);
        let typed = self.climb.typed().flags().clone();
        let is_taken = cards::is_one_taken(&typed, flags, &self.climb.facts);
        if is_taken {
            self.cards.update(&typed, &self.host, &mut self.climb.facts);
        }
        !is_taken
    }

    fn host_state(&self) -> HostState {
        let flags = self.climb.typed().flags();
        HostState {
            free_gib: self.host.free_gib(flags),
            total_gib: self.host.used(flags).first().map_or(0.0, |gpu| gpu.total_gib),
            files: self.host.files.clone(),
            allotted_gpus: self.climb.facts.idle_gpus.filter(|_| self.climb.facts.are_gpus_allotted),
        }
    }

    /// What the climb so far rests on, with the log of a launch that it has not yet taken in.
    pub fn validity(&self, last: Option<&Diagnosis>) -> Validity {
        let last_neighbour = last.and_then(Diagnosis::neighbour_gib);
        let HostState { free_gib, total_gib, files, .. } = self.host_state();
        let idle_gpus = self.climb.facts.idle_gpus;
        if self.hidden_limit.is_known {
            // The logs take the limit for a neighbour, so only the driver's reading counts.
            let is_owed_to_neighbour = free_gib.is_some_and(|free| total_gib - free >= NEIGHBOUR_GIB);
            return Validity { free_gib, is_owed_to_neighbour, files, stale: None, idle_gpus };
        }
        let beside_neighbour = total_gib - self.climb.neighbour_gib().max(last_neighbour.unwrap_or(0.0));
        Validity {
            free_gib: free_gib.map(|free| text::round(free.min(beside_neighbour), 2)),
            is_owed_to_neighbour: self.climb.is_owed_to_neighbour() || last_neighbour.is_some(),
            files,
            stale: None,
            idle_gpus,
        }
    }

    /// Stores the launches so far, so that a boot that follows an interruption goes on from them.
    pub fn save_climb(&mut self, settings: &Settings, last: Option<&Diagnosis>) {
        let launches = self.climb.past_launches(last);
        if launches.is_empty() {
            return self.remembered.drop_climb();
        }
        let key = self.key(settings).current;
        let climb = SavedClimb { model: self.climb.typed().model_name(), validity: self.validity(last), launches };
        self.remembered.save_climb(&key, climb);
    }

    fn resume_climb(&mut self, reporter: &Reporter) -> bool {
        match self.remembered.recall_climb(&self.host_state()) {
            Recall::Nothing => false,
            Recall::Stale(why) => {
                reporter.note(format!("not going on from the flags of an interrupted climb: {why}"));
                false
            }
            Recall::Valid(launches) => {
                let count = text::launches(launches.len() as u32);
                reporter.note(format!("resuming a climb from the {count} of an earlier boot"));
                // Those launches ran with their steps, whatever has been held against one since.
                let spoiling_steps = std::mem::take(&mut self.climb.facts.spoiling_steps);
                self.climb.resume(launches);
                self.climb.facts.spoiling_steps = spoiling_steps;
                true
            }
        }
    }

    fn replay_record(&mut self, reporter: &Reporter) -> bool {
        let state = self.host_state();
        match self.remembered.recall_record(&state) {
            Recall::Nothing => false,
            Recall::Stale(why) => {
                reporter.note(format!("not replaying the remembered flags: {why}"));
                false
            }
            Recall::Valid((record, flag_set)) => {
                (self.is_from_record, self.answer_check) = (true, record.answer_check);
                self.climb.facts.recorded_version.clone_from(&record.vllm);
                self.climb.facts.seen.model_context = record.model_context;
                self.climb.facts.recorded_kv_tokens = flag_set.served.kv_tokens;
                let free = state.free_gib.zip(Hardware::least_free_gib(&record.gpus));
                let has_new_neighbour = free.is_some_and(|(now, then)| now < then - NOISE_GIB);
                self.promised_context = flag_set.served.context.filter(|_| !has_new_neighbour);
                let changes = flag_set.replayed_changes().to_vec();
                let source = format!("what served on {}", record.served_at.day());
                self.start_from(&changes, true, source, reporter);
                true
            }
        }
    }

    fn replay_import(&mut self, import: &Import, flags: &Flags, settings: &Settings, reporter: &Reporter) {
        if !flags.model().is_some_and(|model| import.is_for(model)) {
            return reporter.warn("ignoring `--ladder-from`: the export is for another model");
        }
        let changes = import.changes(flags, &settings.ladder);
        let spread = with_changes(flags, &changes);
        let used = Some(self.host.used(&spread)).filter(|used| !used.is_empty()).unwrap_or(self.host.used(flags));
        let (theirs, ours) = (Hardware::describe(&import.gpus), Hardware::describe(&Hardware::of(used)));
        if theirs != ours {
            reporter.warn(format!(
                "the export comes from {theirs}, and this is {ours}; the ladder climbs on if it does not fit"
            ));
        }
        let version = self.host.install.sure_version();
        if let Some((theirs, ours)) = import.vllm.as_deref().zip(version).filter(|(theirs, ours)| theirs != ours) {
            reporter.warn(format!("the export comes from vLLM {theirs}, and this is {ours}"));
        }
        let is_alike = theirs == ours && import.vllm.as_deref() == version && !import.gpus.is_empty();
        let there = Validity { free_gib: Hardware::least_free_gib(&import.gpus), ..Validity::default() };
        if !is_alike || there.why_stale(&self.host_state()).is_some() {
            self.remembered.set_stale(Some("they came from an export of a machine that may be unlike this one"));
        }
        self.start_from(&changes, false, "the export".into(), reporter);
    }

    fn start_from(&mut self, changes: &[Change], are_own: bool, source: String, reporter: &Reporter) {
        self.climb.start_from(changes, are_own);
        self.climb.take_notes().into_iter().for_each(|note| reporter.warn(note));
        let adopted: Vec<_> = self.climb.attempt().changes.iter().map(Change::without_secrets).collect();
        if !adopted.is_empty() || changes.is_empty() {
            reporter.tell(Event::Replay { source, changes: adopted });
        }
    }
}

fn with_changes(flags: &Flags, changes: &[Change]) -> Flags {
    flags.with(&changes.iter().flat_map(|change| change.args.clone()).collect::<Vec<_>>())
}

fn warn_of_ignored_settings(command: &Command, reporter: &Reporter) {
    if let Some(word) = command.ignored_model() {
        reporter.warn(format!("this module ignores `{word}`, and takes its model from `--{}` alone", flag::MODEL));
    }
    if command.names_an_ignored_config() {
        reporter
            .warn(format!("vLLM ignores its config file in this form; write `--{} FILE` as two words", flag::CONFIG));
    }
}
