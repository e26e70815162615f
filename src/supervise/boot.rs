//! Everything up to the first decision, which `plan` shares with `serve` and `find`.

use std::time::Duration;

use crate::config::Settings;
use crate::detect::Cause;
use crate::host::Host;
use crate::host::install::Install;
use crate::ladder::{Change, Climb};
use crate::records::{self, Hardware, Import, Memory, Recall, Store};
use crate::report::{Event, Reporter};
use crate::vllm::{Command, Flags, flag};

/// A process that is exiting frees its memory in steps well under this far apart.
pub const RELEASE_QUIET: Duration = Duration::from_secs(1);

pub struct Boot {
    pub host: Host,
    pub climb: Climb,
    pub memory: Memory,
}

impl Boot {
    /// With `will_launch` it waits for memory that is being released, and reads no more than it needs.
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
        let mut host = Host::new(install, settings);
        let facts = host.survey(flags, !will_launch).await;
        let mut climb = Climb::new(settings.ladder.clone(), command, facts);
        if climb.is_held_back_by_neighbour() {
            reporter.note(
                host.holders(flags)
                    .unwrap_or_else(|| format!("other processes hold {:.1} GiB of the GPU", climb.facts.others_gib())),
            );
            if let Some(limit) = climb.patience(Cause::GpuBusy).filter(|_| will_launch) {
                host.await_memory(flags, climb.facts.total_gib(), RELEASE_QUIET, limit).await;
                host.update(flags, &mut climb.facts);
            }
        }
        let store = records::state_dir(settings.state_dir.as_ref()).map(|folder| Store::new(&folder));
        let (memory, warnings) = Memory::open(store, &records::key(climb.typed(), &host, &settings.ladder));
        let mut boot = Self { host, climb, memory };
        boot.host.new_warnings().into_iter().chain(warnings).for_each(|warning| reporter.warn(warning));
        // This machine's own record outranks another's export.
        let is_replaying = !settings.fresh && !flags.is_one_node_of_several() && boot.replay_record(flags, reporter);
        if let Some(import) = import.filter(|_| !is_replaying) {
            boot.replay_import(import, flags, settings, reporter);
        }
        boot
    }

    fn replay_record(&mut self, flags: &Flags, reporter: &Reporter) -> bool {
        match self.memory.recall(self.host.free_gib(flags)) {
            Recall::Nothing => false,
            Recall::Stale(why) => {
                reporter.note(format!("not replaying the remembered flags: {why}"));
                false
            }
            Recall::Replay(record, flag_set) => {
                let (changes, time) = (flag_set.changes.clone(), String::from(record.served_at));
                self.climb.facts.seen.model_context = record.model_context;
                self.climb.facts.recorded_kv_tokens = flag_set.served.kv_tokens;
                self.start_from(
                    &changes,
                    true,
                    format!("what served on {}", time.split('T').next().unwrap_or_default()),
                    reporter,
                );
                true
            }
        }
    }

    fn replay_import(&mut self, import: &Import, flags: &Flags, settings: &Settings, reporter: &Reporter) {
        if !flags.model().is_some_and(|model| import.is_for(model)) {
            return reporter.warn("ignoring `--ladder-from`: the export is for another model");
        }
        let (theirs, ours) =
            (Hardware::describe(&import.gpus), Hardware::describe(&Hardware::of(self.host.used(flags))));
        if theirs != ours {
            reporter.warn(format!(
                "the export comes from {theirs}, and this is {ours}; the ladder climbs on if it does not fit"
            ));
        }
        if let Some((theirs, ours)) =
            import.vllm.as_ref().zip(self.host.install.version.as_ref()).filter(|(theirs, ours)| theirs != ours)
        {
            reporter.warn(format!("the export comes from vLLM {theirs}, and this is {ours}"));
        }
        self.start_from(&import.changes(flags, &settings.ladder), false, "the export".into(), reporter);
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

fn warn_of_ignored_settings(command: &Command, reporter: &Reporter) {
    if command.names_an_ignored_config() {
        reporter
            .warn(format!("vLLM ignores its config file in this form; write `--{} FILE` as two words", flag::CONFIG));
    }
}
