//! What a cure needs to know of this machine. It is looked up only after the failure that the cure is for.

use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Host;
use crate::detect::{Diagnosis, Sign};
use crate::host::checkpoint::{self, places};
use crate::host::scratch::Scratch;
use crate::host::storage::{self, Lifetime};
use crate::ladder::failures::{self, Need};
use crate::vllm::Flags;

/// A network file system must not hold up the next launch for longer.
const PATIENCE: Duration = Duration::from_secs(10);

impl Host {
    /// The log of a failed start, with what the cures of its failure need.
    pub async fn examine(&mut self, log: Diagnosis, flags: &Flags) -> Diagnosis {
        let needs: Vec<_> = failures::needs(&log).collect();
        if needs.is_empty() {
            return log;
        }
        let (mut scratch, flags, mut examined) = (std::mem::take(&mut self.scratch), flags.clone(), log.clone());
        let looking = spawn_blocking(move || {
            for need in needs {
                look_up(need, &flags, &mut scratch, &mut examined);
            }
            (scratch, examined)
        });
        let Ok(Ok((scratch, examined))) = timeout(PATIENCE, looking).await else { return log };
        self.scratch = scratch;
        examined
    }
}

fn look_up(need: Need, flags: &Flags, scratch: &mut Scratch, log: &mut Diagnosis) {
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
