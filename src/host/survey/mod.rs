//! Gathers what the ladder may know about this host into [`Facts`].

mod checkpoint;
mod failure;

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::checkpoint::{Branch, FromHub, Incomplete};
use super::driver::Driver;
use super::gpus::Gpu;
use super::install::Install;
use super::scratch::Scratch;
use super::{allotment, cards, limits, memory, platform, variable};
use crate::config::Settings;
use crate::ladder::steps;
use crate::memory::Facts;
use crate::vllm::{Command, Flags, Release};

const POLL: Duration = Duration::from_millis(50);
/// Smaller movements of free memory are noise.
pub const NOISE_GIB: f64 = 0.25;
/// A process that is exiting frees its memory in steps well under this far apart.
pub const RELEASE_QUIET: Duration = Duration::from_secs(1);
/// The longest wait for the memory of a process that has begun to exit.
pub const RELEASE_LIMIT: Duration = Duration::from_secs(30);

pub struct Host {
    pub install: Install,
    /// The visible GPUs, in vLLM's order; empty if unknown.
    visible: Vec<Gpu>,
    /// Whether vLLM gets the command, folder and variables that we see. Otherwise only its log counts.
    pub knows_command: bool,
    pub revision: Option<String>,
    /// The fingerprint of the model's files.
    pub files: Option<String>,
    /// Why the Hub did not give what this machine lacks of the checkpoint.
    pub hub_problem: Option<String>,
    incomplete: Vec<Incomplete>,
    branches: Vec<Branch>,
    from_hub: FromHub,
    has_hub_failed: bool,
    driver: Driver,
    /// Whether a driver answered, and left in doubt which cards vLLM will get.
    are_gpus_in_doubt: bool,
    assumed_release: Option<Release>,
    /// A plan for a named card is seldom made where vLLM is installed.
    release_without_install: Option<Release>,
    assumed_host_gib: Option<f64>,
    assumed_gpu: Option<Gpu>,
    assumed_gpus: Option<u64>,
    scratch: Scratch,
    warnings: Vec<String>,
    warned: usize,
}

impl Host {
    pub fn new(install: Install, command: &Command, settings: &Settings) -> Self {
        // `plan` has refused a name that is not known.
        let assumed_gpu = cards::assumed(settings).unwrap_or_default();
        Self {
            knows_command: (!install.is_wrapped || assumed_gpu.is_some()) && !command.has_unread_config(),
            files: None,
            install,
            visible: vec![],
            revision: None,
            hub_problem: None,
            incomplete: vec![],
            branches: vec![],
            from_hub: FromHub::default(),
            has_hub_failed: false,
            driver: Driver::default(),
            are_gpus_in_doubt: false,
            assumed_release: settings.release,
            release_without_install: settings.gpu.as_ref().map(|_| Release::NEWEST),
            assumed_host_gib: settings.host_memory_gib,
            assumed_gpu,
            assumed_gpus: settings.gpus,
            scratch: Scratch::new(settings.state_dir.clone()),
            warnings: vec![],
            warned: 0,
        }
    }

    /// The release to plan for, if it is assumed or sure.
    pub fn version(&self) -> Option<String> {
        let assumed = self.assumed_release.map(|release| release.to_string());
        assumed.or(self.install.sure_version().map(str::to_owned))
    }

    /// Whether options describe the cards or their number, in place of this machine's.
    pub fn assumes_cards(&self) -> bool {
        self.assumed_gpu.is_some() || self.assumed_gpus.is_some()
    }

    /// What was assumed in place of a reading, in sentences.
    pub fn assumptions(&self) -> Vec<String> {
        let Some(gpu) = &self.assumed_gpu else { return vec![] };
        let memory = if gpu.is_unified {
            let (free, total) = (gpu.free_gib, gpu.total_gib);
            Some(format!("{free:.0} of the {total:.0} GiB of unified memory are free, as on an idle machine"))
        } else {
            let ram = self.typical_ram_gib().filter(|_| self.assumed_host_gib.is_none());
            ram.map(|gib| format!("the host has {gib:.0} GiB of free RAM; set that with `--ladder-host-memory`"))
        };
        let release = self.release_without_install.filter(|_| self.version().is_none());
        let release = release.map(|release| format!("vLLM is {release}; set that with `--ladder-release`"));
        memory.into_iter().chain(release).collect()
    }

    /// This machine's RAM says nothing of the one that has an assumed card.
    fn typical_ram_gib(&self) -> Option<f64> {
        let gpu = self.assumed_gpu.as_ref()?;
        Some(if gpu.is_unified { gpu.free_gib } else { cards::typical_ram_gib(gpu) * self.visible.len() as f64 })
    }

    /// Reads the cards and the checkpoint anew.
    pub async fn survey(&mut self, flags: &Flags, is_plan: bool) -> Facts {
        let mut facts = Facts {
            release: self.version().as_deref().and_then(Release::parse).or(self.release_without_install),
            variables: steps::variables().filter_map(|name| Some((name.to_owned(), variable(name)?))).collect(),
            may_hide_flags: !self.knows_command,
            has_cpu_cache_variable: variable("VLLM_CPU_KVCACHE_SPACE").is_some(),
            is_wsl: platform::is_wsl(),
            ..Facts::default()
        };
        self.read_gpus(flags).await;
        // A launch shows its own limit, so only a plan needs the variable's word.
        if is_plan && self.assumed_gpu.is_none() {
            limits::apply_mps_limit(&mut self.visible);
        }
        self.update(flags, &mut facts);
        self.read_checkpoint(flags, is_plan || facts.card.is_some(), &mut facts).await;
        facts
    }

    /// Brings the figures for memory up to the last reading of the GPUs.
    pub fn update(&self, flags: &Flags, facts: &mut Facts) {
        facts.card = self.tightest(flags).map(Gpu::card);
        facts.idle_gpus = self.idle_gpus(flags).map(|count| count as u64);
        facts.are_gpus_allotted =
            facts.idle_gpus > Some(1) && (self.assumes_cards() || allotment::is_explicit(self.visible.len()));
        facts.host_free_gib = self.assumed_host_gib.or_else(|| self.typical_ram_gib()).or_else(memory::free_gib);
    }

    /// The card in use with the least free. Ray takes cards that no other actor has, so the freest stand for them.
    fn tightest(&self, flags: &Flags) -> Option<&Gpu> {
        let used = self.used(flags);
        let mut candidates: Vec<_> = if flags.uses_ray() { &self.visible } else { used }.iter().collect();
        candidates.sort_by(|a, b| b.free_gib.total_cmp(&a.free_gib));
        candidates.get(used.len().checked_sub(1)?).copied()
    }

    /// How many cards, from the first on, a command may be spread over.
    fn idle_gpus(&self, flags: &Flags) -> Option<usize> {
        let is_chosen_by_others = self.install.is_wrapped || !self.knows_command || flags.uses_ray();
        let is_limited = self.assumed_gpu.is_none() && limits::limiter(&self.visible).is_some();
        let count = allotment::idle_count(&self.visible);
        if is_chosen_by_others || is_limited || self.are_gpus_in_doubt || flags.has("device-ids") {
            return Some(count.unwrap_or(1).min(1));
        }
        count
    }

    /// Why vLLM may not be the one that we assume, or find the cards as we read them.
    fn host_doubts(&self, flags: &Flags, release: Option<Release>) -> Vec<String> {
        let used = self.used(flags);
        if self.assumed_gpu.is_some() || used.is_empty() {
            return vec![];
        }
        let doubts = [
            (release.is_none() && !self.install.words.is_empty()).then_some("the release of vLLM is not known"),
            flags.uses_ray().then_some("Ray chooses the cards"),
            used.iter().any(|gpu| !gpu.is_like(&used[0])).then_some("the cards differ from one another"),
            used.iter().find_map(|gpu| gpu.doubt),
        ];
        let limit = limits::limiter(used).map(|name| format!("{name} may limit the card's memory"));
        doubts.into_iter().flatten().map(str::to_owned).chain(limit).collect()
    }

    pub fn visible(&self) -> &[Gpu] {
        &self.visible
    }

    /// The GPUs that the command occupies, where we are sure of them.
    pub fn used(&self, flags: &Flags) -> &[Gpu] {
        if self.knows_command { self.presumed(flags) } else { &[] }
    }

    /// The GPUs that the command would occupy without a wrapper. None if some of them are on other machines.
    pub fn presumed(&self, flags: &Flags) -> &[Gpu] {
        self.visible.get(..flags.ranks() as usize).filter(|_| flags.size("nnodes") == 1).unwrap_or_default()
    }

    pub fn free_gib(&self, flags: &Flags) -> Option<f64> {
        self.used(flags).iter().map(|gpu| gpu.free_gib).reduce(f64::min)
    }

    /// Who holds memory on the GPUs in use, as a sentence.
    pub fn holders(&self, flags: &Flags) -> Option<String> {
        let on = |(index, gpu): (usize, &Gpu)| {
            (!gpu.holders.is_empty()).then(|| format!("GPU {index} is held by {}", gpu.holders.join(", ")))
        };
        let sentences: Vec<_> = self.used(flags).iter().enumerate().filter_map(on).collect();
        (!sentences.is_empty()).then(|| sentences.join("; "))
    }

    pub async fn read_gpus(&mut self, flags: &Flags) {
        self.visible = if self.assumed_gpu.is_some() { vec![] } else { self.real_gpus(flags).await };
        let like_first = || {
            self.visible.first().filter(|_| self.assumed_gpus.is_some()).map(|gpu| Gpu {
                free_gib: if gpu.is_unified { gpu.free_gib } else { gpu.total_gib },
                holders: vec![],
                ..gpu.clone()
            })
        };
        if let Some(gpu) = self.assumed_gpu.clone().or_else(like_first) {
            self.visible = vec![gpu; self.assumed_gpus.unwrap_or(flags.ranks()).min(4096) as usize];
        }
    }

    /// The GPUs of [`Self::used`] as they are now. The last reading stays as it was, and the driver is let go again.
    pub async fn peek_gpus(&self, flags: &Flags) -> Option<Vec<Gpu>> {
        let count = Some(self.used(flags).len()).filter(|count| *count > 0)?;
        let gpus = platform::visible_gpus(&mut Driver::default(), &self.install, flags).await.ok()?;
        gpus.get(..count).map(<[Gpu]>::to_vec)
    }

    async fn real_gpus(&mut self, flags: &Flags) -> Vec<Gpu> {
        let gpus = platform::visible_gpus(&mut self.driver, &self.install, flags).await;
        self.are_gpus_in_doubt |= gpus.is_err();
        gpus.unwrap_or_else(|warning| {
            self.warn(warning);
            vec![]
        })
    }

    /// Reads the GPUs until `wanted_gib` are free, free memory has not risen for `quiet`, or `limit` is up.
    pub async fn await_memory(&mut self, flags: &Flags, wanted_gib: f64, quiet: Duration, limit: Duration) {
        let start = Instant::now();
        let (mut best, mut last_rise) = (None, start);
        loop {
            self.read_gpus(flags).await;
            let Some(free) = self.free_gib(flags).filter(|free| *free < wanted_gib - NOISE_GIB) else { return };
            if best.is_none_or(|best| free > best + 0.01) {
                (best, last_rise) = (Some(free), Instant::now());
            }
            if last_rise.elapsed() >= quiet || start.elapsed() >= limit {
                return;
            }
            sleep(POLL).await;
        }
    }

    /// Waits, for at most `limit`, while another process gives its memory back.
    pub async fn await_release(&mut self, flags: &Flags, limit: Duration) {
        let whole_gib = self.used(flags).iter().map(|gpu| gpu.total_gib).fold(f64::INFINITY, f64::min);
        self.await_memory(flags, whole_gib, RELEASE_QUIET, limit).await;
    }

    pub fn release_driver(&mut self) {
        self.driver.close();
    }

    fn warn(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    pub fn new_warnings(&mut self) -> Vec<String> {
        let told = std::mem::replace(&mut self.warned, self.warnings.len());
        self.warnings[told..].to_vec()
    }
}
