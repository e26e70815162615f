//! Asks the drivers for their cards, on another thread, because a sick driver can hang any call.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper::{Device, Nvml};
use tokio::sync::oneshot;

use super::memory::{self, Ram};
use super::{amd, files, processes};
use crate::text::GIB;

/// Opening a driver without persistence mode takes a few seconds.
const PATIENCE: Duration = Duration::from_secs(5);
pub(super) const MOST_HOLDERS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gpu {
    pub uuid: String,
    pub name: String,
    /// Without what the driver reserves, as CUDA counts it.
    pub total_gib: f64,
    pub free_gib: f64,
    pub capability: Option<(u32, u32)>,
    /// Whether its memory is the host's RAM.
    pub is_unified: bool,
    pub is_slice: bool,
    pub holders: Vec<String>,
    /// The GiB that each process holds, where NVML states it.
    pub held: BTreeMap<u32, f64>,
    /// Whether it was read from the kernel's files, as AMD cards and some Jetsons are, and not from NVML.
    pub is_from_sysfs: bool,
    /// Its MIG instances, if it is partitioned.
    pub slices: Option<Vec<Gpu>>,
    /// Why its memory is not known. Such a card still takes a number among the visible ones.
    pub doubt: Option<&'static str>,
}

impl Gpu {
    /// As vLLM counts on an integrated GPU: CUDA's total is all the RAM, and the page cache is free.
    pub(super) fn sharing(self, ram: Ram) -> Self {
        Self { total_gib: ram.total_gib, free_gib: ram.available_gib, is_unified: true, ..self }
    }
}

/// Whether this CUDA capability is one that only integrated GPUs have: Xavier, Orin, Thor (10.1, later 11.0) and GB10.
pub(super) fn is_integrated(capability: (u32, u32)) -> bool {
    [(7, 2), (8, 7), (10, 1), (11, 0), (12, 1)].contains(&capability)
}

type Reading = Result<Vec<Gpu>, NvmlError>;

#[derive(Default)]
pub struct Driver {
    requests: Option<mpsc::Sender<oneshot::Sender<Reading>>>,
    is_nvml_given_up: bool,
    is_amdgpu_given_up: bool,
}

impl Driver {
    /// Every GPU in NVML's order. An error is worth a warning, and is given only once.
    pub async fn read_nvidia(&mut self) -> Result<Vec<Gpu>, String> {
        if self.is_nvml_given_up {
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
        self.is_nvml_given_up = true;
        problem.map_or(Ok(vec![]), |problem| Err(format!("{problem}; going by vLLM's log alone")))
    }

    /// Every GPU in ROCm's order, with errors as for NVIDIA's.
    pub async fn read_amd(&mut self) -> Result<Vec<Gpu>, String> {
        // Most machines are spared the thread.
        if self.is_amdgpu_given_up || !Path::new("/dev/kfd").exists() {
            return Ok(vec![]);
        }
        let reading = tokio::task::spawn_blocking(|| amd::read(Path::new("/"), memory::ram()));
        let gpus = tokio::time::timeout(PATIENCE, reading).await.ok().and_then(Result::ok);
        self.is_amdgpu_given_up = gpus.is_none();
        gpus.ok_or_else(|| "the amdgpu driver does not answer; going by vLLM's log alone".into())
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
    let bytes = |process: &ProcessInfo| match process.used_gpu_memory {
        UsedGpuMemory::Used(bytes) => Some(bytes),
        UsedGpuMemory::Unavailable => None,
    };
    let processes = device.running_compute_processes().unwrap_or_default();
    let holder = |process: &ProcessInfo| describe_holder(process.pid, bytes(process), "/dev/nvidiactl");
    let holders = processes.iter().take(MOST_HOLDERS).map(holder).collect();
    let held = processes.iter().filter_map(|process| Some((process.pid, bytes(process)? as f64 / GIB))).collect();
    let stated = device.memory_info().map(|info| (info.total.saturating_sub(info.reserved), info.free));
    // Under WSL our RAM is a virtual machine's, and says nothing of what CUDA can have.
    let ram = memory::ram().filter(|_| !Path::new("/dev/dxg").exists());
    with_memory(Gpu { holders, held, ..gpu }, stated, ram)
}

/// `stated` is NVML's total and free bytes. For an integrated GPU it mostly has none, and never counts the page cache.
fn with_memory(gpu: Gpu, stated: Result<(u64, u64), NvmlError>, ram: Option<Ram>) -> Result<Gpu, NvmlError> {
    let is_unified = gpu.capability.is_some_and(is_integrated) || matches!(stated, Err(NvmlError::NotSupported));
    if let Some(ram) = ram.filter(|_| is_unified) {
        return Ok(gpu.sharing(ram));
    }
    match stated? {
        (0, _) => Err(NvmlError::NoData),
        (total, free) => {
            Ok(Gpu { total_gib: total as f64 / GIB, free_gib: free.min(total) as f64 / GIB, is_unified, ..gpu })
        }
    }
}

/// `control_device` is the file that every user of this driver has open.
pub(super) fn describe_holder(pid: u32, bytes: Option<u64>, control_device: &str) -> String {
    // In a container the driver gives the host's numbers, which here name nothing or something else.
    let namespace = std::fs::read_link("/proc/self/ns/pid").unwrap_or_default();
    let is_host = namespace.as_os_str() == "pid:[4026531836]";
    let control_device = Path::new(control_device);
    let uses_gpu = || {
        let descriptors = files::list(format!("/proc/{pid}/fd").as_ref());
        descriptors.iter().any(|descriptor| descriptor.read_link().is_ok_and(|file| file == control_device))
    };
    let who = if is_host || uses_gpu() || !control_device.exists() {
        processes::describe(pid.cast_signed())
    } else {
        format!("pid {pid} on the host")
    };
    match bytes {
        Some(bytes) => format!("{who} with {:.1} GiB", bytes as f64 / GIB),
        None => who,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_integrated_gpu_has_the_hosts_ram_whatever_nvml_says() {
        let read = |capability, stated| {
            let ram = Ram { total_gib: 121.0, available_gib: 110.0 };
            let gpu = with_memory(Gpu { capability, ..Gpu::default() }, stated, Some(ram)).ok()?;
            Some((gpu.total_gib, gpu.free_gib, gpu.is_unified))
        };
        for stated in [Err(NvmlError::NotSupported), Err(NvmlError::Unknown), Ok((0, 0)), Ok((121 << 30, 3 << 30))] {
            assert_eq!(read(Some((12, 1)), stated), Some((121.0, 110.0, true)));
        }
        assert_eq!(read(None, Err(NvmlError::NotSupported)), Some((121.0, 110.0, true)));
        assert_eq!(read(Some((12, 0)), Ok((31 << 30, 3 << 30))), Some((31.0, 3.0, false)));
        assert_eq!([read(Some((12, 0)), Ok((0, 0))), read(Some((12, 0)), Err(NvmlError::GpuLost))], [None, None]);
    }
}
