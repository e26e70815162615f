//! What a log says about one launch.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::trace::{has_any, squeeze};
use super::{Cause, Figure, Figures, Phase, Sign, Site, Trace};
use crate::text;
use crate::vllm::{Flags, Regime, Release};

/// Less than this stays reserved in any healthy process.
const FRAGMENTATION_FLOOR_GIB: f64 = 0.35;
const MOST_EVIDENCE_CHARS: usize = 2000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Evidence {
    pub line: u64,
    pub text: String,
}

impl Evidence {
    /// For what we saw ourselves, and no line of vLLM's says.
    pub fn without_line(text: String) -> Self {
        Self { line: 0, text }
    }

    pub(super) fn new(line: u64, text: &str) -> Self {
        Self { line, text: text::shorten(text, MOST_EVIDENCE_CHARS) }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Diagnosis {
    pub cause: Cause,
    pub phase: Phase,
    pub evidence: Option<Evidence>,
    /// Whether the evidence only says that something failed.
    pub is_only_a_pointer: bool,
    pub figures: Figures,
    pub signs: BTreeSet<Sign>,
    pub site: Option<Site>,
    /// The flag that a known rejection is about.
    pub rejected_flag: Option<String>,
    pub version: Option<String>,
    /// vLLM's echo of its arguments, which may hold secrets and so is never stored.
    #[serde(skip)]
    pub echoed_args: Option<String>,
    /// The errors around the evidence, which may hold secrets too.
    #[serde(skip)]
    pub trace: Trace,
    /// The cures that those errors call for, so that a stored diagnosis still does.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub calls_for: BTreeSet<String>,
    /// A folder that the host has found for a cure's caches.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spare_folder: Option<String>,
}

impl Diagnosis {
    pub fn shows(&self, sign: Sign) -> bool {
        self.signs.contains(&sign)
    }

    /// Whether the evidence, or an error chained to it, has one of these `|`-separated texts.
    pub fn says(&self, texts: &str) -> bool {
        self.trace.says(texts)
            || self.evidence.as_ref().is_some_and(|evidence| has_any(&squeeze(&evidence.text), texts))
    }

    /// Whether a frame of the traceback, as in `vllm/envs.py in get_vllm_port`, has one of them.
    pub fn ran(&self, texts: &str) -> bool {
        self.trace.ran(texts)
    }

    /// Whether several ranks are connecting, and none has begun to load its weights.
    pub fn is_in_nccl_setup(&self) -> bool {
        self.shows(Sign::SeveralRanks) && self.phase < Phase::Weights
    }

    pub fn figure(&self, figure: Figure) -> Option<f64> {
        self.figures.get(figure)
    }

    pub fn release(&self) -> Option<Release> {
        Release::parse(self.version.as_deref()?)
    }

    /// The regime that the log proves, else the one that the release defaults to.
    pub fn regime(&self, release: Option<Release>, flags: &Flags) -> Option<Regime> {
        if self.shows(Sign::Cpu) {
            return Some(Regime::Cpu);
        }
        let proven = [
            (Sign::GraphsNotEstimated, Regime::GraphsOutside),
            (Sign::NotExtensible, Regime::GraphsEstimated),
            (Sign::Extensible, Regime::Extensible),
            (Sign::GraphsEstimated, Regime::GraphsEstimated),
            (Sign::V0Engine, Regime::GraphsOutside),
        ];
        let proven = proven.into_iter().find(|(sign, _)| self.shows(*sign)).map(|(_, regime)| regime);
        proven.or_else(|| Some(self.release().or(release)?.regime(flags)))
    }

    /// Whether memory that torch held but did not use would have made up what the failed request lacked.
    pub fn is_fragmented(&self) -> bool {
        let figures = self.figure(Figure::ReservedUnallocatedGib).zip(self.figure(Figure::TriedGib));
        let free = self.free_for_torch_gib().unwrap_or(0.0);
        figures.is_some_and(|(idle, tried)| idle + free >= tried && idle > FRAGMENTATION_FLOOR_GIB)
    }

    /// Once the extensible cache has grown, vLLM keeps torch from the last 0.5 GiB, or 1 GiB on ROCm.
    fn free_for_torch_gib(&self) -> Option<f64> {
        let is_capped = self.shows(Sign::AfterWarmup) && self.phase >= Phase::EngineUp;
        let kept = if self.says("HIP out of memory") { 1.0 } else { 0.5 };
        Some((self.figure(Figure::FreeGib)? - if is_capped { kept } else { 0.0 }).max(0.0))
    }

    /// The longest request that the server takes.
    pub fn context(&self) -> Option<u64> {
        self.figures.count(Figure::FittedLen).or(self.figures.count(Figure::MaxSeqLen))
    }

    /// The cache in tokens. Hybrid models print a count that misleads, so the concurrency comes first.
    pub fn cache_tokens(&self) -> Option<f64> {
        let tokens = self.figure(Figure::KvTokens);
        let by_concurrency =
            self.figure(Figure::Concurrency).zip(self.context()).map(|(times, len)| times * len as f64);
        match (tokens, by_concurrency) {
            (Some(tokens), Some(rounded)) if (tokens / rounded - 1.0).abs() < 0.02 => Some(tokens),
            _ => by_concurrency.or(tokens),
        }
        .filter(|tokens| *tokens >= 1.0)
    }

    /// How much more the failed allocation asked for than was free.
    pub fn lacked_gib(&self) -> Option<f64> {
        let asked = self.figure(Figure::TriedGib).or(self.figure(Figure::KvRequestedGib))?;
        Some((asked - self.free_for_torch_gib()?).max(0.0))
    }

    pub fn has_cache_figure(&self) -> bool {
        [Figure::KvAvailableGib, Figure::KvTokens, Figure::EstimatedMaxLen]
            .iter()
            .any(|size| self.figure(*size).is_some())
    }

    /// What another process held when this launch failed, where that is more than the error of our arithmetic.
    pub fn neighbour_gib(&self) -> Option<f64> {
        // Without the process's own figure, its context and NCCL's buffers pass for a neighbour.
        let own = self.figure(Figure::ProcessGib).filter(|own| Some(*own) <= self.figure(Figure::TotalGib));
        let is_exact = self.cause == Cause::GpuBusy || own.is_some();
        self.others_gib().filter(|gib| *gib >= if is_exact { 1.0 } else { 3.0 })
    }

    /// The memory that other processes hold, where the error shows it.
    pub fn others_gib(&self) -> Option<f64> {
        let used = self.figure(Figure::TotalGib)? - self.figure(Figure::FreeGib)?;
        let stated = self.figure(Figure::ProcessGib).filter(|own| *own <= used + 0.1);
        // The constants stand for what the process holds outside torch, such as its CUDA context. They are guesses.
        let by_torch = || Some(self.figure(Figure::AllocatedGib)? + self.figure(Figure::ReservedUnallocatedGib)? + 1.0);
        let own = match self.cause {
            Cause::GpuBusy => 0.5,
            _ => stated.or_else(by_torch)?,
        };
        Some((used - own).max(0.0))
    }
}
