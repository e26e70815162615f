//! Which cards a boot may spread its model over: those that are idle, and that no other launcher holds or waits for.

use tracing::debug;

use crate::host::{Host, card_names};
use crate::memory::Facts;
use crate::records::StateFolder;
use crate::vllm::{Flags, flag};

/// More than any one machine has.
const MOST_CARDS: u64 = 64;

#[derive(Default)]
pub struct Cards {
    /// How many we have claimed, from the first on. The user's own flags take theirs whoever else wants them.
    claimed: u64,
    /// The index of the first card beyond ours that another launcher has claimed.
    first_taken: Option<u64>,
}

impl Cards {
    /// Claims the cards of these flags, and looks which of the others are taken.
    pub async fn claim(&mut self, flags: &Flags, host: &Host, folder: &mut StateFolder) {
        self.look(Some(card_names::of(flags, host.visible(), &host.install)), flags, host, folder).await;
        self.claimed = flags.ranks().min(self.first_taken.unwrap_or(u64::MAX));
    }

    /// Looks which cards are taken, without claiming any.
    pub async fn refresh(&mut self, flags: &Flags, host: &Host, folder: &mut StateFolder) {
        self.look(None, flags, host, folder).await;
    }

    async fn look(&mut self, ours: Option<Vec<String>>, flags: &Flags, host: &Host, folder: &mut StateFolder) {
        if self.claimed == 0 {
            self.claimed = flags.ranks();
        }
        let widest = flags.with(&[format!("--{}", flag::TENSOR_PARALLEL), MOST_CARDS.to_string()]);
        let all = card_names::of(&widest, host.visible(), &host.install);
        let further = all.get(self.claimed as usize..).unwrap_or_default();
        let taken = folder.claim(ours, further.to_vec()).await;
        self.first_taken = further.iter().position(|card| taken.contains(card)).map(|at| self.claimed + at as u64);
    }

    /// Brings `facts` up to the host's last reading of the cards of these flags, and to the claims.
    pub fn update(&self, flags: &Flags, host: &Host, facts: &mut Facts) {
        host.update(flags, facts);
        facts.idle_gpus = facts.idle_gpus.into_iter().chain(self.first_taken).min();
        facts.are_gpus_allotted &= facts.idle_gpus > Some(1);
        for (index, gpu) in host.visible().iter().enumerate() {
            debug!("GPU {index}: {} has {:.2} of {:.2} GiB free", gpu.name, gpu.free_gib, gpu.total_gib);
        }
        debug!(
            "idle GPUs: {:?}; allotted: {}; free RAM: {:.1?} GiB",
            facts.idle_gpus, facts.are_gpus_allotted, facts.host_free_gib
        );
    }
}

/// Whether our steps spread `launch` over a card that is no longer to be had.
pub fn is_one_taken(typed: &Flags, launch: &Flags, facts: &Facts) -> bool {
    launch.ranks() > typed.ranks() && facts.idle_gpus.is_some_and(|idle| idle < launch.ranks())
}
