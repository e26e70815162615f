//! What one boot remembers of its deployment: when a record or a saved climb may be used, and what replaces them.

use super::folder::Stored;
use super::{AnswerCheck, FlagSet, HostState, Key, Note, Record, SavedClimb, Start, StateFolder, Time, Validity};
use crate::ladder::{Change, PastLaunch};
use crate::vllm::Command;

/// Without a state folder it still keeps the bound on relaunches.
pub struct Remembered {
    pub folder: StateFolder,
    record: Option<Record>,
    /// With its key, which changes when a first launch downloads the model.
    climb: Option<(String, SavedClimb)>,
    /// The records of this model when the boot began, newest first.
    of_model: Vec<Record>,
    /// On the steps that have spoiled this checkpoint's answers.
    pub notes: Vec<Note>,
    pub killed_starts: Vec<Start>,
    ooms: Vec<Time>,
    hangs: Vec<Time>,
    /// Whether the flags in force include a step taken after an OOM while serving.
    is_after_oom: bool,
    /// Why the flags in force are not to be replayed, if that is known already.
    stale: Option<String>,
}

pub enum Recall<T> {
    Nothing,
    Valid(T),
    /// There is something, and this is why it would hold the server back.
    Stale(String),
}

impl Remembered {
    pub async fn open(mut folder: StateFolder, key: &Key, command: &Command) -> Self {
        let Stored { record, climb, of_model, notes, killed_starts } = folder.read(key, command).await;
        tracing::debug!("deployment {}: record: {}; saved climb: {}", key.current, record.is_some(), climb.is_some());
        let ooms = record.as_ref().map(|record| record.ooms_while_serving.clone()).unwrap_or_default();
        let hangs = record.as_ref().map(|record| record.hangs.clone()).unwrap_or_default();
        Self { folder, record, hangs, climb, of_model, notes, killed_starts, ooms, is_after_oom: false, stale: None }
    }

    /// The changes of the record, whether or not they still apply.
    pub fn recorded_changes(&self) -> &[Change] {
        self.record.as_ref().map_or(&[], |record| &record.in_force(Time::now()).changes)
    }

    pub fn has_record(&self) -> bool {
        self.record.is_some()
    }

    pub fn recall_record(&mut self, state: &HostState) -> Recall<(&Record, &FlagSet)> {
        let Some(record) = &self.record else { return Recall::Nothing };
        let is_stale = |validity: &Validity| validity.why_stale(state).is_some();
        let is_after_oom =
            record.is_after_oom(Time::now()) && !record.validity_after_oom.as_ref().is_some_and(is_stale);
        let flag_set = record.after_oom.as_ref().filter(|_| is_after_oom).unwrap_or(&record.flag_set);
        if let Some(why) = record.validity.why_stale(state).filter(|_| !flag_set.changes.is_empty()) {
            return Recall::Stale(why);
        }
        if let Some(note) = self.notes.iter().find(|note| flag_set.changes.iter().any(|it| it.step == note.step)) {
            return Recall::Stale(format!("{} has spoiled this model's answers", note.step));
        }
        self.is_after_oom = is_after_oom;
        Recall::Valid((record, flag_set))
    }

    /// The last record of this deployment. `key_on` gives its key on a release.
    pub fn take_last_on_any_release(&mut self, key: &Key, key_on: impl Fn(&str) -> Key) -> Option<Record> {
        let is_ours = |record: &Record| {
            let has = |key: &Key| key.all().contains(&record.key);
            has(key) || record.vllm.as_deref().is_some_and(|release| has(&key_on(release)))
        };
        std::mem::take(&mut self.of_model).into_iter().find(is_ours).or_else(|| self.record.clone())
    }

    pub fn recall_climb(&self, state: &HostState) -> Recall<&[PastLaunch]> {
        let Some((_, climb)) = &self.climb else { return Recall::Nothing };
        climb.validity.why_stale(state).map_or(Recall::Valid(&climb.launches), Recall::Stale)
    }

    /// Keeps the flags in force from being replayed, or with `None` lets them be again.
    pub fn set_stale(&mut self, why: Option<&str>) {
        self.stale = why.map(str::to_owned);
    }

    pub fn save_climb(&mut self, key: &str, climb: SavedClimb) {
        self.folder.save_climb(key.to_owned(), climb.clone());
        if let Some((earlier, _)) = self.climb.replace((key.to_owned(), climb)).filter(|(earlier, _)| earlier != key) {
            self.folder.drop_climb(earlier);
        }
    }

    pub fn drop_climb(&mut self) {
        if let Some((key, _)) = self.climb.take() {
            self.folder.drop_climb(key);
        }
    }

    /// After an OOM while serving, or a hang.
    pub fn recent_relaunches(&self) -> usize {
        self.ooms.iter().chain(&self.hangs).filter(|time| time.is_recent(Time::now())).count()
    }

    /// Saved at once, so that the bound holds even if we are restarted before the next launch serves.
    pub fn note_oom(&mut self) {
        self.ooms.retain(|time| time.is_recent(Time::now()));
        self.ooms.push(Time::now());
        self.is_after_oom = true;
        // A gain that was left for the next boot would only bring the OOM closer.
        self.drop_climb();
        if let Some(record) = &mut self.record {
            record.ooms_while_serving.clone_from(&self.ooms);
            self.folder.save_record(record.clone(), None);
        }
    }

    pub fn note_hang(&mut self) {
        self.hangs.retain(|time| time.is_recent(Time::now()));
        self.hangs.push(Time::now());
        if let Some(record) = &mut self.record {
            record.hangs.clone_from(&self.hangs);
            self.folder.save_record(record.clone(), None);
        }
    }

    /// Has the next boot check the answers before it reports that it is ready.
    pub fn ask_for_check(&mut self) {
        if let Some(record) = self.record.as_mut().filter(|record| record.answer_check == AnswerCheck::Usual) {
            record.answer_check = AnswerCheck::Due;
            self.folder.save_record(record.clone(), None);
        }
    }

    /// Saves the record of a launch that is serving. `is_replay` says that its changes came from the earlier record.
    pub fn note_served(&mut self, mut record: Record, is_replay: bool) -> Record {
        record.ooms_while_serving.clone_from(&self.ooms);
        record.hangs.clone_from(&self.hangs);
        let former_key = self.record.as_ref().map(|earlier| earlier.key.clone()).filter(|key| *key != record.key);
        if let Some(earlier) = self.record.take() {
            let is_cut = !earlier.flag_set.changes.is_empty();
            if self.is_after_oom {
                record.after_oom = Some(std::mem::replace(&mut record.flag_set, earlier.flag_set));
                record.validity_after_oom = Some(match earlier.validity_after_oom {
                    Some(validity) if is_replay => validity,
                    Some(validity) => validity.and(&record.validity),
                    None => record.validity.clone(),
                });
            }
            if is_replay || self.is_after_oom {
                // The changes date from the memory and the files of back then, and this launch may have downloaded others.
                let files = earlier.validity.files.clone().filter(|_| is_cut).or(record.validity.files);
                record.validity = Validity { files, ..earlier.validity };
                (record.gpus, record.owed_to_neighbour) = (earlier.gpus, earlier.owed_to_neighbour);
            }
        }
        record.validity.stale = self.stale.take().or(record.validity.stale);
        self.folder.forget_killed_starts(record.key.clone());
        self.folder.save_record(record.clone(), former_key);
        self.drop_climb();
        self.record.insert(record).clone()
    }
}
