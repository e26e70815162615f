//! The survey's knowledge of the checkpoint, from this machine and from the Hub.

use std::time::Duration;

use super::Host;
use crate::host::hub::{self, Limits, Outcome};
use crate::host::{checkpoint, fingerprint, variables};
use crate::memory::Facts;
use crate::vllm::{self, Command, Flags};
use crate::worker::run_within;

/// A checkpoint on a network file system must not hold up the launch for longer.
const CHECKPOINT_TIMEOUT: Duration = Duration::from_secs(10);
const IDENTITY_TIMEOUT: Duration = Duration::from_secs(2);

impl Host {
    /// Sets the model and all the doubts anew.
    pub async fn read_checkpoint(&mut self, flags: &Flags, reads_headers: bool, facts: &mut Facts) {
        let (own_flags, release, from_hub) = (flags.clone(), facts.release, self.from_hub.clone());
        let reading =
            move || (checkpoint::find(&own_flags, release, reads_headers, &from_hub), checkpoint::revision(&own_flags));
        let Some((found, revision)) = run_within(CHECKPOINT_TIMEOUT, reading).await else {
            facts.doubts.push("the checkpoint could not be read in time".into());
            return self.warn("the checkpoint could not be read in time, so nothing is sized from it".into());
        };
        (self.revision, self.incomplete, self.branches) = (revision, found.incomplete, found.branches);
        found.warnings.into_iter().for_each(|warning| self.warn(warning));
        facts.model = found.model.filter(|_| self.knows_command);

        let of_command = vllm::doubts(flags, &variables().collect::<Vec<_>>(), release);
        let of_model = facts.model.iter().flat_map(|model| model.doubts().iter().cloned().chain(found.doubts.clone()));
        facts.doubts.clear();
        for doubt in self.host_doubts(flags, release).into_iter().chain(of_command).chain(of_model) {
            if !facts.doubts.contains(&doubt) {
                facts.doubts.push(doubt);
            }
        }
    }

    /// Fills in from the Hub what the last reading of the checkpoint lacked. Later readings use the same answer.
    pub async fn ask_hub(&mut self, flags: &Flags, limits: Limits, facts: &mut Facts) {
        if !self.knows_command {
            return;
        }
        match hub::fetch(std::mem::take(&mut self.incomplete), flags, limits).await {
            Outcome::NotNeeded => {
                let is_address = flags.model().is_some_and(|model| model.contains("://"));
                self.hub_problem = is_address.then(|| "the model is in object storage, which only vLLM reads".into());
            }
            Outcome::RuledOut(variable) => {
                self.hub_problem =
                    Some(format!("the model is not on this machine, and {variable} keeps us from asking the Hub"));
            }
            Outcome::Failed(problem) => {
                self.warn(format!("cannot size the model before its download: {problem}"));
                (self.hub_problem, self.has_hub_failed) = (Some(problem), true);
            }
            Outcome::Read(fetched) => {
                self.from_hub.fetched.extend(fetched);
                self.read_checkpoint(flags, true, facts).await;
            }
        }
    }

    /// Whether the model was sized from a cached branch that vLLM may find to have moved.
    pub fn has_unchecked_branches(&self) -> bool {
        self.knows_command && !self.branches.is_empty() && !hub::is_offline()
    }

    /// Sizes the new commit of a branch that has moved, and doubts a branch for which the Hub does not answer.
    pub async fn check_branches(&mut self, flags: &Flags, limits: Limits, facts: &mut Facts) {
        let branches = std::mem::take(&mut self.branches);
        let outdated = if self.has_hub_failed { None } else { hub::outdated(branches, flags, limits).await };
        match outdated {
            Some(snapshots) if snapshots.is_empty() => {}
            Some(snapshots) => {
                self.from_hub.outdated.extend(snapshots);
                self.read_checkpoint(flags, true, facts).await;
                self.ask_hub(flags, limits, facts).await;
            }
            None => facts.doubts.push("the Hub did not confirm that the cached copy of the model is current".into()),
        }
    }

    /// Reads what tells this checkpoint from another: its revision, and the fingerprint of its files.
    pub async fn identify_files(&mut self, command: &Command) {
        let (command, install) = (command.clone(), self.install.clone());
        let reading = move || (checkpoint::revision(command.flags()), fingerprint::of_files(&command, &install));
        if let Some((revision, files)) = run_within(IDENTITY_TIMEOUT, reading).await {
            (self.revision, self.files) = (revision, Some(files));
        }
    }
}
