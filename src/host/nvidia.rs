//! NVIDIA's cards, from NVML. Any call here may block.

use std::path::Path;

use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::{MemoryInfo, ProcessInfo};
use nvml_wrapper::{Device, Nvml};

use super::gpus::{Gpu, MOST_HOLDERS, describe_holder, is_integrated};
use super::memory::{self, Ram};
use crate::text::GIB;

/// The capabilities of cards that surely have memory of their own.
const SEPARATE: [(u32, u32); 9] = [(7, 0), (7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0)];

/// Every card in NVML's order. One that fails does not hide the others, and has no name if it has no handle.
pub fn read(nvml: &Nvml) -> Result<Vec<Gpu>, NvmlError> {
    let card = |index| match nvml.device_by_index(index) {
        Ok(device) => read_whole(&device).unwrap_or_else(|_| Gpu {
            unread_because: Some("NVML does not state the card's memory"),
            ..identify(&device)
        }),
        Err(_) => Gpu { unread_because: Some("NVML cannot open the card"), ..Gpu::default() },
    };
    Ok((0..nvml.device_count()?.min(256)).map(card).collect())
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
    let stated = device.memory_info().map(|info| (usable_bytes(&info), info.free));
    // Under WSL our RAM is a virtual machine's, and says nothing of what CUDA can have.
    let ram = memory::ram().filter(|_| !Path::new("/dev/dxg").exists());
    with_memory(Gpu { holders, held, ..gpu }, stated, ram)
}

/// HAMi states a slice's total, free and used memory, and leaves `reserved` at the whole card's figure.
fn usable_bytes(info: &MemoryInfo) -> u64 {
    info.free.saturating_add(info.used).clamp(info.total.saturating_sub(info.reserved), info.total)
}

/// `stated` is NVML's total and free bytes. For an integrated GPU it mostly has none, and never counts the page cache.
fn with_memory(gpu: Gpu, stated: Result<(u64, u64), NvmlError>, ram: Option<Ram>) -> Result<Gpu, NvmlError> {
    let is_separate = gpu.capability.is_some_and(|capability| SEPARATE.contains(&capability));
    let is_unified =
        gpu.capability.is_some_and(is_integrated) || !is_separate && matches!(stated, Err(NvmlError::NotSupported));
    if let Some(ram) = ram.filter(|_| is_unified) {
        return Ok(gpu.with_unified_memory(ram));
    }
    match stated? {
        (0, _) => Err(NvmlError::NoData),
        (total, free) => {
            Ok(Gpu { total_gib: total as f64 / GIB, free_gib: free.min(total) as f64 / GIB, is_unified, ..gpu })
        }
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
        assert_eq!(read(Some((8, 0)), Err(NvmlError::NotSupported)), None);
        assert_eq!(read(Some((12, 0)), Ok((31 << 30, 3 << 30))), Some((31.0, 3.0, false)));
        assert_eq!([read(Some((12, 0)), Ok((0, 0))), read(Some((12, 0)), Err(NvmlError::GpuLost))], [None, None]);
    }
}
