//! Where the state folder is. In a container the home folder is seldom kept, and a cache is what people mount.

use std::path::PathBuf;

use crate::host::storage::{self, Lifetime};
use crate::host::variable;

const NAME: &str = "vllm-ladder";

#[derive(Clone, Debug)]
pub struct Places {
    pub folder: PathBuf,
    /// The usual folder, where another has taken its place. Its records still count.
    pub passed_over: Option<PathBuf>,
}

impl Places {
    /// It looks at file systems, and so may block.
    pub fn find(given: Option<&PathBuf>) -> Option<Self> {
        // systemd lists every `StateDirectory=` of the unit.
        let of_unit = || variable("STATE_DIRECTORY")?.split(':').next().map(PathBuf::from);
        if let Some(folder) = given.cloned().or_else(of_unit) {
            return Some(Self { folder, passed_over: None });
        }
        let usual = below_home("XDG_STATE_HOME", ".local/state").map(|state| state.join(NAME));
        match better_cache(usual.as_deref().map_or(Lifetime::Unwritable, storage::lifetime)) {
            Some(folder) => Some(Self { folder, passed_over: usual }),
            None => usual.map(|folder| Self { folder, passed_over: None }),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.folder].into_iter().chain(&self.passed_over)
    }
}

pub fn state_dir(given: Option<&PathBuf>) -> Option<PathBuf> {
    Places::find(given).map(|places| places.folder)
}

fn below_home(name: &str, default: &str) -> Option<PathBuf> {
    variable(name).map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(default)))
}

/// The first of the caches that last longest, if that is better than the usual folder.
fn better_cache(usual: Lifetime) -> Option<PathBuf> {
    if usual == Lifetime::Lasting {
        return None;
    }
    let named = ["HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "VLLM_CACHE_ROOT"];
    let named = named.into_iter().filter_map(variable).map(|folder| (PathBuf::from(folder), true));
    let defaults = below_home("XDG_CACHE_HOME", ".cache")
        .into_iter()
        .flat_map(|cache| ["huggingface", "huggingface/hub", "vllm"].map(|name| (cache.join(name), false)));
    let (mut best, mut best_rank) = (None, (usual, false));
    for (cache, is_named) in named.chain(defaults) {
        let folder = cache.join(NAME);
        let lifetime = storage::lifetime(&folder);
        // Some runtimes hide what is mounted. A cache that a pod's author has named is the likelier volume.
        let rank = (lifetime, is_named && storage::is_pod());
        if rank > best_rank && lifetime > Lifetime::Unwritable {
            (best, best_rank) = (Some(folder), rank);
        }
    }
    best
}
