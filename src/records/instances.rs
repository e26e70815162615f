//! The launchers that run now: one locked file each in `instances/` of the state folder.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::locked_file::{LockedFile, abandoned, entries, read_if_alive};
use super::{Cost, Ending, Endings, Served, Time, json_file};
use crate::ladder::Change;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Instance {
    pub model: String,
    /// The one in its flags, also while it does not serve.
    pub address: Option<String>,
    pub url: Option<String>,
    pub phase: String,
    pub served: Option<Served>,
    /// Once it serves.
    #[serde(flatten)]
    pub cost: Option<Cost>,
    pub changes: Vec<Change>,
    pub upgrade_loss: Option<String>,
    /// The number of the launch, which is 0 before the first.
    pub launch: u32,
    pub pid: u32,
    pub host: String,
    pub started_at: Time,
    /// Of the boot before this one.
    pub last_ending: Option<Ending>,
}

/// The JSON of `status`.
#[derive(Serialize)]
pub struct Status {
    schema: u32,
    /// Oldest first.
    pub instances: Vec<Instance>,
    /// Of the deployments that no longer run, newest first.
    pub last: Vec<Ending>,
}

impl Status {
    pub fn of_one(instance: Instance) -> Self {
        Self { schema: 1, instances: vec![instance], last: vec![] }
    }

    pub fn read(state_dir: &Path) -> io::Result<Self> {
        let folder = folder(state_dir);
        let is_absent =
            |error: &io::Error| [io::ErrorKind::NotFound, io::ErrorKind::NotADirectory].contains(&error.kind());
        if let Some(error) = fs::read_dir(&folder).err().filter(|error| !is_absent(error)) {
            return Err(error);
        }
        let mut instances: Vec<Instance> = entries(&folder).filter_map(|path| read_if_alive(&path)).collect();
        instances.sort_by_key(|instance| instance.started_at);
        let saved = Endings::new(state_dir).list().into_iter().map(|(_, ending)| ending);
        let mut last: Vec<_> = saved.chain(abandoned(&folder).filter_map(|path| killed(&path))).collect();
        last.sort_by_key(|ending| std::cmp::Reverse(ending.ended_at));
        let mut listed: HashSet<_> = instances.iter().map(|it| (it.model.clone(), it.address.clone())).collect();
        last.retain(|ending| listed.insert((ending.model.clone(), ending.address.clone())));
        Ok(Self { schema: 1, instances, last })
    }
}

fn folder(state_dir: &Path) -> PathBuf {
    state_dir.join("instances")
}

/// Our own entry. What killed launchers have left becomes their endings.
pub fn instance_file(state_dir: &Path) -> LockedFile {
    note_killed(state_dir);
    LockedFile::new(folder(state_dir))
}

pub fn note_killed(state_dir: &Path) {
    let endings = Endings::new(state_dir);
    for path in abandoned(&folder(state_dir)) {
        let is_newest = |ending: &Ending| {
            endings.read(&ending.model, ending.address.as_deref()).is_none_or(|saved| saved.ended_at < ending.ended_at)
        };
        let _ = killed(&path).filter(is_newest).map(|ending| endings.save(&ending));
        let _ = fs::remove_file(path);
    }
}

/// A live launcher keeps writing its file, so the file's time tells when it was killed.
fn killed(path: &Path) -> Option<Ending> {
    let Instance { model, address, phase, .. } = json_file::read(path)?;
    let ended_at = Time(path.metadata().ok()?.modified().ok()?);
    let reason = format!("vllm-ladder was killed, or its host went down, in the phase `{phase}`");
    Some(Ending { model, address, ended_at, exit_code: None, cause: None, reason, log: None })
}
