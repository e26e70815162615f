//! When a record may be replayed, and what replaces it.

use super::record::{SCHEMA, Time};
use super::{FlagSet, Hardware, Record, Store};
use crate::detect::Cause;
use crate::host::{self, Host};
use crate::ladder::Climb;

/// What one process remembers of its deployment. Without a store it still keeps the bound on relaunches.
#[derive(Default)]
pub struct Memory {
    store: Option<Store>,
    record: Option<Record>,
    ooms: Vec<Time>,
    /// Whether the flags in force include a step taken after an OOM while serving.
    is_after_oom: bool,
}

pub enum Recall<'a> {
    Nothing,
    Replay(&'a Record, &'a FlagSet),
    /// There is a record, and this is why it would hold the server back.
    Stale(&'static str),
}

impl Memory {
    /// Also returns warnings about files that were left aside.
    pub fn open(store: Option<Store>, key: &str) -> (Self, Vec<String>) {
        let listing = store.as_ref().map(|store| store.list(key)).unwrap_or_default();
        let warnings = listing.warnings().collect();
        let record = listing.records.into_iter().next().map(|(_, record)| record);
        let ooms = record.as_ref().map(|record| record.ooms_while_serving.clone()).unwrap_or_default();
        (Self { store, record, ooms, is_after_oom: false }, warnings)
    }

    pub fn recall(&mut self, free_gib: Option<f64>) -> Recall<'_> {
        let Some(record) = &self.record else { return Recall::Nothing };
        let (now, then) = (Time::now(), record.gpus.iter().map(|gpu| gpu.free_gib).reduce(f64::min));
        let flag_set = record.in_force(now);
        let clearly = record.gpus.first().map_or(0.0, |gpu| (gpu.total_gib * 0.02).max(0.75));
        match free_gib.zip(then) {
            _ if flag_set.changes.is_empty() => {}
            Some((free, then)) if free > then + clearly => {
                return Recall::Stale("more memory is free than when they were found");
            }
            None if record.owed_to_neighbour || flag_set.has_cause(Cause::GpuBusy) => {
                return Recall::Stale("another process made them necessary, and it may be gone");
            }
            _ => {}
        }
        self.is_after_oom = record.is_after_oom(now);
        Recall::Replay(record, flag_set)
    }

    /// The record's changes turn out to have been made for another process, which has left.
    pub fn blame_neighbour(&mut self) {
        self.record.iter_mut().for_each(|record| record.owed_to_neighbour = true);
    }

    pub fn recent_ooms(&self) -> usize {
        self.ooms.iter().filter(|time| time.is_recent(Time::now())).count()
    }

    /// Saved at once, so that the bound holds even if we are restarted before the next launch serves.
    pub fn note_oom(&mut self) -> Result<(), String> {
        self.ooms.retain(|time| time.is_recent(Time::now()));
        self.ooms.push(Time::now());
        self.is_after_oom = true;
        self.record.iter_mut().for_each(|record| record.ooms_while_serving.clone_from(&self.ooms));
        self.save()
    }

    /// Takes note of a launch that is serving; [`Self::save`] writes it.
    pub fn note_served(
        &mut self,
        key: String,
        flag_set: FlagSet,
        climb: &Climb,
        host: &Host,
        version: Option<String>,
    ) -> &Record {
        let flags = climb.typed().flags();
        let mut record = Record {
            schema: SCHEMA,
            key,
            model: climb.typed().model_name(),
            served_at: Time::now(),
            vllm: version,
            program: host.install.words.iter().map(|word| word.to_string_lossy().into_owned()).collect(),
            working_dir: host::files::base_of(&climb.typed().inlined().text_words()),
            gpus: Hardware::of(host.used(flags)),
            owed_to_neighbour: climb.is_owed_to_neighbour(),
            model_context: climb.facts.model_context(),
            flag_set,
            after_oom: None,
            ooms_while_serving: self.ooms.clone(),
        };
        if let Some(earlier) = self.record.take() {
            if climb.is_replay() || self.is_after_oom {
                // The changes date from the memory that was free back then.
                (record.gpus, record.owed_to_neighbour) = (earlier.gpus, earlier.owed_to_neighbour);
            }
            if self.is_after_oom {
                record.after_oom = Some(std::mem::replace(&mut record.flag_set, earlier.flag_set));
            }
        }
        self.record.insert(record)
    }

    pub fn save(&self) -> Result<(), String> {
        let Some((store, record)) = self.store.as_ref().zip(self.record.as_ref()) else { return Ok(()) };
        store
            .save(record)
            .map_err(|error| format!("cannot remember these flags in {}: {error}", store.folder().display()))
    }
}
