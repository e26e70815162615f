//! NVIDIA's management library, on a thread of its own, because a sick driver can hang any call.

use std::sync::mpsc;
use std::time::Duration;

use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use tokio::sync::oneshot;

use super::{memory, processes};
use crate::text::GIB;

/// Opening a driver without persistence mode takes a few seconds.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gpu {
    pub uuid: String,
    pub name: String,
    /// Without what the driver reserves, as CUDA counts it.
    pub total_gib: f64,
    pub free_gib: f64,
    pub capability: Option<(u32, u32)>,
    pub is_unified: bool,
    pub is_slice: bool,
    pub holders: Vec<String>,
    /// Its MIG instances, if it is partitioned.
    pub slices: Option<Vec<Gpu>>,
}

type Reading = Result<Vec<Gpu>, NvmlError>;

#[derive(Default)]
pub struct Driver {
    requests: Option<mpsc::Sender<oneshot::Sender<Reading>>>,
    is_given_up: bool,
}

impl Driver {
    /// Every GPU in NVML's order. An error is worth a warning, and is given only once.
    pub async fn read(&mut self) -> Result<Vec<Gpu>, String> {
        if self.is_given_up {
            return Ok(vec![]);
        }
        let (reply, answer) = oneshot::channel();
        let _ = self.requests.get_or_insert_with(spawn).send(reply);
        let problem = match tokio::time::timeout(PATIENCE, answer).await {
            Ok(Ok(Ok(gpus))) => return Ok(gpus),
            Ok(Ok(Err(NvmlError::LibloadingError(_) | NvmlError::DriverNotLoaded | NvmlError::LibraryNotFound))) => {
                None
            }
            Ok(Ok(Err(error))) => Some(format!("NVML failed ({error})")),
            _ => Some("NVML does not answer".into()),
        };
        self.is_given_up = true;
        problem.map_or(Ok(vec![]), |problem| Err(format!("{problem}; going by vLLM's log alone")))
    }

    /// Lets go of the driver, so that a GPU can be reset while we idle.
    pub fn close(&mut self) {
        self.requests = None;
    }
}

fn spawn() -> mpsc::Sender<oneshot::Sender<Reading>> {
    let (sender, requests) = mpsc::channel::<oneshot::Sender<Reading>>();
    // If no thread can start, the request is dropped and reads as no answer.
    let _ = std::thread::Builder::new().name("nvml".into()).spawn(move || match Nvml::init() {
        Ok(nvml) => requests.iter().for_each(|reply| drop(reply.send(read_all(&nvml)))),
        Err(error) => drop(requests.recv().map(|reply| reply.send(Err(error)))),
    });
    sender
}

fn read_all(nvml: &Nvml) -> Reading {
    (0..nvml.device_count()?.min(256)).map(|index| read_whole(&nvml.device_by_index(index)?)).collect()
}

fn read_whole(device: &Device) -> Result<Gpu, NvmlError> {
    let mut gpu = identify(device);
    if device.mig_mode().is_ok_and(|mode| mode.current == 1) {
        // A partitioned card gives its totals only to root, so ask the instances.
        let instances =
            (0..device.mig_device_count()?.min(64)).filter_map(|index| device.mig_device_by_index(index).ok());
        let slice = |instance: Device| {
            measure(Gpu { is_slice: true, capability: gpu.capability, ..identify(&instance) }, &instance)
        };
        gpu.slices = Some(instances.map(slice).collect::<Result<_, _>>()?);
        return Ok(gpu);
    }
    measure(gpu, device)
}

fn identify(device: &Device) -> Gpu {
    Gpu {
        uuid: device.uuid().unwrap_or_default(),
        name: device.name().unwrap_or_else(|_| "NVIDIA GPU".into()),
        capability: device.cuda_compute_capability().ok().map(|cuda| (cuda.major as u32, cuda.minor as u32)),
        ..Gpu::default()
    }
}

fn measure(gpu: Gpu, device: &Device) -> Result<Gpu, NvmlError> {
    let holders = device.running_compute_processes().unwrap_or_default().iter().take(16).map(describe).collect();
    let (total_gib, free_gib, is_unified) = match (device.memory_info(), memory::ram_gib()) {
        (Ok(info), _) if info.total > info.reserved => {
            let total = info.total - info.reserved;
            (total as f64 / GIB, info.free.min(total) as f64 / GIB, false)
        }
        (Err(NvmlError::NotSupported), Some((total, available))) => (total, available, true),
        (info, _) => return Err(info.err().unwrap_or(NvmlError::NoData)),
    };
    Ok(Gpu { total_gib, free_gib, is_unified, holders, ..gpu })
}

fn describe(process: &nvml_wrapper::struct_wrappers::device::ProcessInfo) -> String {
    let pid = process.pid.cast_signed();
    // In a container NVML gives the host's numbers, which here name nothing or something else.
    let namespace = std::fs::read_link("/proc/self/ns/pid").unwrap_or_default();
    let is_host = namespace.as_os_str() == "pid:[4026531836]";
    let uses_gpu = || {
        super::files::list(format!("/proc/{pid}/fd").as_ref())
            .iter()
            .filter_map(|fd| fd.read_link().ok())
            .any(|file| file.to_string_lossy().starts_with("/dev/nvidia"))
    };
    let who = if is_host || uses_gpu() || !std::path::Path::new("/dev/nvidiactl").exists() {
        processes::describe(pid)
    } else {
        format!("pid {pid} on the host")
    };
    match process.used_gpu_memory {
        UsedGpuMemory::Used(bytes) => format!("{who} with {:.1} GiB", bytes as f64 / GIB),
        UsedGpuMemory::Unavailable => who,
    }
}
