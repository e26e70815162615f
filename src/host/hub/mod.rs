//! Reads from the Hugging Face Hub what this machine lacks to size a checkpoint. It keeps nothing on disk.

mod access;
mod client;
mod repository;

use std::path::Path;
use std::time::{Duration, Instant};

use access::Access;
use client::Client;
use repository::Repository;

use super::checkpoint::{Fetched, Incomplete};
use super::gguf;
use crate::model::Files;
use crate::vllm::Flags;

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

pub enum Outcome {
    /// Whatever is lacking belongs to a local folder.
    NotNeeded,
    /// The variable that keeps us from asking.
    RuledOut(&'static str),
    Failed(String),
    Read(Fetched),
}

/// Gets all that is lacking or nothing, so that a Hub that falters halfway changes no decision.
pub async fn fetch(mut incomplete: Vec<Incomplete>, flags: &Flags, limits: Limits) -> Outcome {
    incomplete.retain(needs_hub);
    if incomplete.is_empty() {
        return Outcome::NotNeeded;
    }
    if let Some(variable) = access::ruled_out_by() {
        return Outcome::RuledOut(variable);
    }
    let (flags, deadline) = (flags.clone(), Instant::now() + limits.time);
    let fetching = tokio::task::spawn_blocking(move || {
        let client = Client::new(Access::read(&flags)?, deadline);
        let with_name = |checkpoint: Incomplete| Ok((checkpoint.name.clone(), complete(checkpoint, &client, limits)?));
        incomplete.into_iter().map(with_name).collect()
    });
    match tokio::time::timeout_at(deadline.into(), fetching).await {
        Ok(Ok(Ok(fetched))) => Outcome::Read(fetched),
        Ok(Ok(Err(problem))) => Outcome::Failed(problem),
        _ => Outcome::Failed(client::TOO_SLOW.into()),
    }
}

fn needs_hub(checkpoint: &Incomplete) -> bool {
    match checkpoint.local {
        Some(_) => is_repository(&gguf::split(&checkpoint.name).0),
        None => is_repository(&checkpoint.config_name),
    }
}

fn complete(checkpoint: Incomplete, client: &Client, limits: Limits) -> Result<Files, String> {
    let revision = checkpoint.revision.as_deref().unwrap_or("main");
    let (name, gguf) = gguf::split(&checkpoint.name);
    let open = |name| Repository::open(client, name, revision, gguf.is_some());
    let weights = (!checkpoint.has_weights && is_repository(&name)).then(|| open(&name)).transpose()?;
    // A cached config may be of an older commit, or still lack the files beside it.
    let mut files = match (checkpoint.local, &weights) {
        (Some(local), _) if !is_repository(&checkpoint.config_name) => local,
        (_, Some(repository)) if checkpoint.config_name == name => repository.describe()?,
        _ => open(&checkpoint.config_name)?.describe()?,
    };
    files.stored = match (weights, gguf) {
        (None, _) => None,
        (Some(repository), Some(wanted)) => Some(repository.gguf(wanted)?),
        (Some(repository), None) => repository.safetensors(&files.config, limits.most_shards)?,
    };
    Ok(files)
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
