//! A `libnvidia-ml.so.1` that describes the stand-in's world. A handle is the GPU's index plus one.
//!
//! Every function trusts its pointers as NVML does: the caller passes valid ones of the documented size.
#![allow(non_snake_case, unsafe_op_in_unsafe_fn, clippy::missing_safety_doc)]

use testkit::world::{Fault, GIB, World};

const OK: u32 = 0;
const NOT_SUPPORTED: u32 = 3;
const NOT_FOUND: u32 = 6;
const INSUFFICIENT_SIZE: u32 = 7;
const GPU_IS_LOST: u32 = 15;
const RESERVED_GIB: f64 = 0.44;
/// A partitioned card has two instances of half its size, whose handles start here.
const FIRST_SLICE: usize = 100;

#[repr(C)]
pub struct Memory {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

#[repr(C)]
pub struct Process {
    pid: u32,
    used: u64,
    instances: [u32; 2],
}

unsafe fn put<T>(out: *mut T, value: T) -> u32 {
    out.write(value);
    OK
}

unsafe fn put_text(out: *mut u8, text: &str) -> u32 {
    out.copy_from(format!("{text}\0").as_ptr(), text.len() + 1);
    OK
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInit_v2() -> u32 {
    while World::load().has(&Fault::NvmlHangs) {
        std::thread::park();
    }
    OK
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlShutdown() -> u32 {
    OK
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetCount_v2(count: *mut u32) -> u32 {
    // Memory that is being released comes back a little with each reading.
    if World::lingering_gib() > 0.0 {
        std::fs::write(World::file("lingering"), (World::lingering_gib() - 2.0).max(0.0).to_string()).unwrap();
    }
    put(count, World::load().gpu.count)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: u32, handle: *mut usize) -> u32 {
    put(handle, index as usize + 1)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetName(_: usize, name: *mut u8, _: u32) -> u32 {
    put_text(name, &World::load().gpu.name)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetUUID(handle: usize, uuid: *mut u8, _: u32) -> u32 {
    put_text(uuid, &format!("{}-{handle:04}-feed", if handle < FIRST_SLICE { "GPU" } else { "MIG" }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetCudaComputeCapability(_: usize, major: *mut i32, minor: *mut i32) -> u32 {
    let world = World::load();
    // Only an integrated GPU, such as the GB10, states no memory.
    let capability = if world.has(&Fault::NvmlUnified) { (12, 1) } else { world.gpu.capability };
    put(major, capability.0) | put(minor, capability.1)
}

/// The neighbour and the server are on the first card.
fn holders(world: &World, handle: usize) -> Vec<(u32, f64)> {
    let all = [(world.gpu.neighbour_pid, world.gpu.neighbour_gib)].into_iter().chain(world.shown_server());
    all.filter(|(_, gib)| handle == 1 && *gib > 0.0).collect()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetMemoryInfo_v2(handle: usize, memory: *mut Memory) -> u32 {
    let world = World::load();
    if world.has(&Fault::NvmlFails) {
        return GPU_IS_LOST;
    }
    if world.has(&Fault::NvmlUnified) {
        return NOT_SUPPORTED;
    }
    let usable = if handle < FIRST_SLICE { world.gpu.total_gib } else { world.gpu.total_gib / 2.0 };
    let used: f64 = holders(&world, handle).iter().map(|(_, gib)| gib).sum();
    let [total, reserved, free, used] =
        [usable + RESERVED_GIB, RESERVED_GIB, usable - used, used].map(|gib| (gib * GIB) as u64);
    put(memory, Memory { version: 0, total, reserved, free, used })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(
    handle: usize,
    count: *mut u32,
    processes: *mut Process,
) -> u32 {
    let holders = holders(&World::load(), handle);
    if (count.replace(holders.len() as u32) as usize) < holders.len() {
        return INSUFFICIENT_SIZE;
    }
    for (index, (pid, gib)) in holders.into_iter().enumerate() {
        put(processes.add(index), Process { pid, used: (gib * GIB) as u64, instances: [u32::MAX; 2] });
    }
    OK
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetMigMode(_: usize, current: *mut u32, _: *mut u32) -> u32 {
    if World::load().has(&Fault::NvmlMig) { put(current, 1) } else { NOT_SUPPORTED }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetMaxMigDeviceCount(_: usize, count: *mut u32) -> u32 {
    put(count, 7)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetMigDeviceHandleByIndex(_: usize, index: u32, handle: *mut usize) -> u32 {
    if index < 2 { put(handle, FIRST_SLICE + index as usize) } else { NOT_FOUND }
}
