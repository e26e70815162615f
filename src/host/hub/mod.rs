//! Reads from the Hugging Face Hub what this machine lacks to size a checkpoint. It keeps nothing on disk.

mod access;
mod client;
mod repository;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use access::Access;
use client::Client;
use repository::Repository;

use super::checkpoint::{Branch, Described, Incomplete, gguf, layout, places};
use crate::vllm::Flags;
use crate::worker::run_within;

#[derive(Clone, Copy)]
pub struct Limits {
    time: Duration,
    /// A checkpoint in more files than this is sized from their lengths, without their headers.
    most_shards: usize,
}

impl Limits {
    pub const BEFORE_LAUNCH: Self = Self { time: Duration::from_secs(4), most_shards: 64 };
    pub const FOR_PLAN: Self = Self { time: Duration::from_secs(30), most_shards: 512 };
}

pub(super) enum Outcome {
    /// Whatever is lacking belongs to a local folder.
    NotNeeded,
    /// The variable that keeps us from asking.
    RuledOut(&'static str),
    Failed(String),
    Read(BTreeMap<String, Described>),
}

/// Gets all that is lacking or nothing, so that a Hub that falters halfway changes no decision.
pub(super) async fn fetch(mut incomplete: Vec<Incomplete>, flags: &Flags, limits: Limits) -> Outcome {
    incomplete.retain(needs_hub);
    if incomplete.is_empty() {
        return Outcome::NotNeeded;
    }
    if let Some(variable) = access::ruled_out_by() {
        return Outcome::RuledOut(variable);
    }
    let fetching = with_client(flags, limits, move |client| {
        let with_name = |checkpoint: Incomplete| Ok((checkpoint.name.clone(), complete(checkpoint, client, limits)?));
        incomplete.into_iter().map(with_name).collect()
    });
    fetching.await.map_or_else(Outcome::Failed, Outcome::Read)
}

/// Whether vLLM takes its cache as it is.
pub(super) fn is_offline() -> bool {
    access::offline_by().is_some()
}

/// The snapshots of those branches that have moved. `None` unless the Hub answers for them all.
pub(super) async fn outdated(branches: Vec<Branch>, flags: &Flags, limits: Limits) -> Option<Vec<PathBuf>> {
    if access::ruled_out_by().is_some() || !branches.iter().all(|branch| is_repository(&branch.repository)) {
        return None;
    }
    let asking = with_client(flags, limits, move |client| {
        let mut outdated = Vec::new();
        for Branch { repository, name, snapshot } in branches {
            if places::commit_of(&snapshot) != Some(&repository::commit(client, &repository, &name)?) {
                outdated.push(snapshot);
            }
        }
        Ok(outdated)
    });
    asking.await.ok()
}

async fn with_client<T: Send + 'static>(
    flags: &Flags,
    limits: Limits,
    ask: impl FnOnce(&Client) -> Result<T, String> + Send + 'static,
) -> Result<T, String> {
    let (flags, deadline) = (flags.clone(), Instant::now() + limits.time);
    let asking = move || ask(&Client::new(Access::read(&flags)?, deadline));
    run_within(limits.time, asking).await.unwrap_or_else(|| Err(client::TOO_SLOW.into()))
}

fn needs_hub(checkpoint: &Incomplete) -> bool {
    match checkpoint.local {
        Some(_) => is_repository(&gguf::split(&checkpoint.name).0),
        None => is_repository(&checkpoint.config_name),
    }
}

fn complete(checkpoint: Incomplete, client: &Client, limits: Limits) -> Result<Described, String> {
    let revision = checkpoint.revision.as_deref().unwrap_or("main");
    let (name, gguf) = gguf::split(&checkpoint.name);
    let open = |name| Repository::open(client, name, revision, gguf.is_some());
    let weights = (!checkpoint.has_weights && is_repository(&name)).then(|| open(&name)).transpose()?;
    // A cached config may be of an older commit, or still lack the files beside it.
    let mut described = match (checkpoint.local, &weights) {
        (Some(local), _) if !is_repository(&checkpoint.config_name) => local,
        (_, Some(repository)) if checkpoint.config_name == name => layout::describe(repository, checkpoint.formats)?,
        _ => layout::describe(&open(&checkpoint.config_name)?, checkpoint.formats)?,
    };
    described.files.stored = match (weights, gguf) {
        (None, _) => None,
        (Some(repository), Some(wanted)) => Some(repository.gguf(wanted)?),
        (Some(repository), None) => repository.safetensors(&mut described, checkpoint.formats, limits.most_shards)?,
    };
    Ok(described)
}

/// Whether vLLM would ask the Hub for this name: `model` or `owner/model`, where no such path exists.
fn is_repository(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.splitn(2, '/').all(is_part) && !Path::new(name).exists()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_and_addresses_are_never_sent_to_the_hub() {
        assert!(["gpt2", "Qwen/Qwen2.5-0.5B", "a_b/c-d"].into_iter().all(is_repository));
        for name in ["", "src", "/mnt/model", "./model", "../model", "a/b/c", "a/", "s3://bucket/model", "a/b?c", "~/m"]
        {
            assert!(!is_repository(name), "{name}");
        }
    }
}
