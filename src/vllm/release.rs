//! What differs between vLLM's releases.

use serde::Serialize;

use super::{Flags, flag};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub u32, pub u32, pub u32);

/// How vLLM accounts for memory, which decides what cures what.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Regime {
    /// CUDA graphs come on top of the share.
    GraphsOutside,
    /// An estimate of the graphs is taken out of the share.
    GraphsEstimated,
    /// The cache takes what is really free after capture and warm-up.
    Extensible,
    /// The CPU backend, where the share is one of RAM.
    Cpu,
}

impl Release {
    /// Reads `0.10.2`, `0.6.6.post1` or `0.35.0rc1+cu130`. Builds without tags call themselves 0.1 and are unknown.
    pub fn parse(version: &str) -> Option<Self> {
        let mut parts = version.split('.').map(|part| {
            let digits = part.find(|c: char| !c.is_ascii_digit()).unwrap_or(part.len());
            part[..digits].parse().ok()
        });
        let release = Self(parts.next()??, parts.next()??, parts.next().flatten().unwrap_or(0));
        release.since(2).then_some(release)
    }

    pub fn since(self, minor: u32) -> bool {
        self >= Self(0, minor, 0)
    }

    /// The regime to expect on a GPU until a log shows the real one.
    pub fn regime(self, flags: &Flags) -> Regime {
        let extensible_is_off = flags.has(flag::CACHE_BYTES)
            || flags.has("num-gpu-blocks-override")
            || flags.is_on("enable-elastic-ep")
            || flags.switch("enable-extensible-kv-cache") == Some(false);
        match () {
            () if self.since(34) && !extensible_is_off => Regime::Extensible,
            () if self.since(20) => Regime::GraphsEstimated,
            () => Regime::GraphsOutside,
        }
    }

    pub fn default_share(self, regime: Regime) -> f64 {
        match regime {
            Regime::Extensible => 1.0,
            _ if self.since(20) => 0.92,
            _ => 0.9,
        }
    }

    /// Whether start-up is refused when less is free than the share asks for.
    pub fn checks_free_memory(self, regime: Regime) -> bool {
        self.since(9) && regime != Regime::Extensible
    }

    /// `--max-model-len auto` exists from 0.14, but up to 0.17 the API server never learns the fitted length.
    pub fn has_sound_auto_length(self) -> bool {
        self.since(20)
    }
}
