//! What a cure needs to know of this machine. It is looked up only after the failure that the cure is for.

use std::time::Duration;

use super::Host;
use crate::detect::{Diagnosis, Sign};
use crate::host::checkpoint::{self, places};
use crate::host::scratch::Scratch;
use crate::host::storage::{self, Lifetime};
use crate::ladder::failures::{self, Need};
use crate::vllm::Flags;
use crate::worker::run_within;

/// A network file system must not hold up the next launch for longer.
const TIMEOUT: Duration = Duration::from_secs(10);

impl Host {
    /// The log of a failed start, with what the cures of its failure need.
    pub async fn examine(&self, log: Diagnosis, flags: &Flags) -> Diagnosis {
        let needs: Vec<_> = failures::needs(&log).collect();
        if needs.is_empty() {
            return log;
        }
        let (scratch, flags, mut examined) = (self.scratch.clone(), flags.clone(), log.clone());
        let looking = move || {
            for need in needs {
                look_up(need, &flags, &scratch, &mut examined);
            }
            examined
        };
        run_within(TIMEOUT, looking).await.unwrap_or(log)
    }
}

fn look_up(need: Need, flags: &Flags, scratch: &Scratch, log: &mut Diagnosis) {
    let folder = match need {
        Need::CachedModel => {
            log.signs.extend(checkpoint::is_whole(flags).then_some(Sign::CachedWhole));
            None
        }
        Need::EmptyFolder => scratch.empty(),
        Need::WritableFolder => {
            let is_unwritable =
                places::hub_cache().is_none_or(|cache| storage::lifetime(&cache) == Lifetime::Unwritable);
            // A model that is cached whole can be read where it is.
            log.signs.extend((is_unwritable && !checkpoint::is_whole(flags)).then_some(Sign::HubCacheUnwritable));
            scratch.lasting()
        }
    };
    log.spare_folder = log.spare_folder.take().or_else(|| folder?.into_os_string().into_string().ok());
}
