//! A machine, a model and a vLLM release, as the stand-ins read them from a file.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use crate::model::Model;

/// Names the folder with `world.json`, the journal and the gates.
pub const FOLDER_VARIABLE: &str = "STAND_IN_FOLDER";
pub const GIB: f64 = (1_u64 << 30) as f64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct World {
    pub version: String,
    pub gpu: Gpu,
    pub model: Model,
    pub habits: Habits,
    pub host_gib: f64,
    /// As with `VLLM_LOGGING_LEVEL=WARNING`.
    pub is_quiet: bool,
    /// An OOM comes in new words and without a traceback.
    pub is_cryptic: bool,
    /// From the cache's size being logged until the port opens. The real vLLM takes a second or more.
    pub port_delay_ms: u64,
    pub faults: Vec<Fault>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gpu {
    pub name: String,
    pub total_gib: f64,
    pub capability: (i32, i32),
    pub count: u32,
    pub neighbour_gib: f64,
    pub neighbour_pid: u32,
}

/// What differs between models, kernels and drivers in ways that no config file shows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Habits {
    pub context_gib: f64,
    pub buffers_gib: f64,
    pub weight_overhead: f64,
    pub forward_factor: f64,
    pub logit_copies: f64,
    pub graphs_gib: f64,
    /// vLLM's estimate of the graphs, as a part of their real size.
    pub graph_estimate: f64,
    pub autotune_gib: f64,
    pub fragmented_gib: f64,
    pub jitter_gib: f64,
    /// Extra memory that a demanding request takes at the default batch size.
    pub request_gib: f64,
    pub refuses_fp8: bool,
    pub refuses_offload: bool,
    pub ignores_offload: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fault {
    /// The engine logs its OOM and stays, as a worker does.
    HangsAfterOom,
    EngineLeavesGroup,
    IgnoresSigterm,
    SwallowsSigtermWhileStarting,
    /// Waits while loading until the file `gate` exists, and meanwhile does this.
    Gate(Pastime),
    /// Prints this on standard error while loading, and goes on.
    Says(String),
    /// Prints this many numbered lines, on its two streams in turn.
    Alternates(u32),
    /// A neighbour holds this much during the first launch, unseen by NVML before and after.
    PassingNeighbour(f64),
    /// CUDA has this much less than NVML shows, as under an MPS limit.
    HiddenLimit(f64),
    /// Dies with this text and code before loading anything.
    Crashes(String, i32),
    /// The engine raises this once loading is done, if the command has this flag.
    RaisesWith(String, String),
    /// Prints this many bytes of this kind before loading.
    Floods(Flood, u64),
    /// Its GPU memory comes back only over several readings of NVML.
    MemoryLingers,
    /// A neighbour frees memory during profiling, once.
    ProfilingRace,
    /// Stays up and unhealthy when the engine dies.
    KeepsAlive,
    EveryRequestIsDemanding,
    /// Answers nonsense if the command has this flag.
    NonsenseWith(String),
    /// The engine dies of a completion if the command has this flag.
    CrashesOnRequestWith(String),
    /// `/metrics` shows requests of other clients.
    HasTraffic,
    /// Ends each completion's body early.
    BreaksOff,
    /// While the file `busy` exists, `/health` takes this many seconds.
    SlowHealth(f64),
    /// Gives every completion this status and body.
    Replies(u16, String),
    /// Holds a completion of this many prompt tokens or more, until the file `gate` exists.
    HoldsPrompts(usize),
    /// Preempts long requests, unless the command has this flag.
    PreemptsWithout(String),
    NoMetrics,
    NvmlHangs,
    NvmlFails,
    NvmlUnified,
    NvmlMig,
    /// NVML counts the engine's memory, and this many GiB more that vLLM does not know of.
    NvmlShowsServer(f64),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Pastime {
    Sleep,
    Spin,
    Download,
    /// Takes bytes from a TCP connection and keeps none.
    Receive,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Flood {
    Lines,
    OneLine,
    Binary,
}

pub const GPUS: [(&str, f64, (i32, i32)); 9] = [
    ("Tesla T4", 14.58, (7, 5)),
    ("NVIDIA A10G", 22.07, (8, 6)),
    ("NVIDIA L4", 22.05, (8, 9)),
    ("NVIDIA GeForce RTX 4090", 23.55, (8, 9)),
    ("NVIDIA A100-SXM4-40GB", 39.39, (8, 0)),
    ("NVIDIA L40S", 44.39, (8, 9)),
    ("NVIDIA A100-SXM4-80GB", 79.15, (8, 0)),
    ("NVIDIA H100 80GB HBM3", 79.18, (9, 0)),
    ("NVIDIA H200", 139.8, (9, 0)),
];

impl Gpu {
    pub fn named(part: &str) -> Self {
        let (name, total_gib, capability) = GPUS.into_iter().find(|(name, ..)| name.contains(part)).unwrap();
        Self { name: name.into(), total_gib, capability, count: 1, neighbour_gib: 0.0, neighbour_pid: 1 }
    }
}

impl Default for World {
    /// An 8B model on a 24 GiB card, whose full context does not fit.
    fn default() -> Self {
        Self {
            version: "0.11.2".into(),
            gpu: Gpu::named("4090"),
            model: Model::billions(8),
            habits: Habits {
                context_gib: 0.4,
                buffers_gib: 0.12,
                weight_overhead: 1.005,
                forward_factor: 1.0,
                logit_copies: 8.0,
                graphs_gib: 0.7,
                graph_estimate: 1.0,
                autotune_gib: 0.0,
                fragmented_gib: 0.0,
                jitter_gib: 0.0,
                request_gib: 0.0,
                refuses_fp8: false,
                refuses_offload: false,
                ignores_offload: false,
            },
            host_gib: 128.0,
            is_quiet: false,
            is_cryptic: false,
            port_delay_ms: 0,
            faults: vec![],
        }
    }
}

impl World {
    /// One in which the plain command works.
    pub fn roomy() -> Self {
        Self { gpu: Gpu::named("H100"), ..Self::default() }
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub fn fault(self, fault: Fault) -> Self {
        self.with(|world| world.faults.push(fault))
    }

    pub fn has(&self, fault: &Fault) -> bool {
        self.faults.contains(fault)
    }

    pub fn minor(&self) -> u32 {
        self.version.split('.').nth(1).unwrap().parse().unwrap()
    }

    pub fn file(name: &str) -> PathBuf {
        PathBuf::from(std::env::var_os(FOLDER_VARIABLE).unwrap()).join(name)
    }

    /// The world as it is now, with the memory that a dying process still holds counted as a neighbour's.
    pub fn load() -> Self {
        let world: Self = serde_json::from_slice(&std::fs::read(Self::file("world.json")).unwrap()).unwrap();
        world.with(|world| {
            world.gpu.neighbour_gib = (world.gpu.neighbour_gib + Self::lingering_gib()).min(world.gpu.total_gib);
        })
    }

    /// The pid and GiB of the engine that serves, if NVML shows it.
    pub fn shown_server(&self) -> Option<(u32, f64)> {
        let more = self
            .faults
            .iter()
            .find_map(|fault| if let Fault::NvmlShowsServer(gib) = fault { Some(gib) } else { None })?;
        let journal = std::fs::read_to_string(Self::file("journal")).ok()?;
        let entry =
            journal.lines().filter_map(|line| line.parse::<Value>().ok()).rfind(|entry| entry["event"] == "holds")?;
        std::fs::read_link(format!("/proc/{}/cwd", entry["pid"])).ok()?;
        Some((entry["pid"].as_u64()? as u32, entry["gib"].as_f64()? + more))
    }

    pub fn lingering_gib() -> f64 {
        std::fs::read_to_string(Self::file("lingering")).ok().and_then(|text| text.parse().ok()).unwrap_or(0.0)
    }
}
