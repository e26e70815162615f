//! A card, as any driver describes it.

use std::collections::BTreeMap;
use std::path::Path;

use super::memory::Ram;
use super::{files, processes};
use crate::memory::Card;
use crate::text::GIB;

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
    pub unread_because: Option<&'static str>,
    /// Why vLLM may find other figures than these.
    pub doubt: Option<&'static str>,
}

impl Gpu {
    pub fn used_gib(&self) -> f64 {
        self.total_gib - self.free_gib
    }

    /// For the ledger of a server that has not started, to which all that is in use belongs to others.
    pub fn card(&self) -> Card {
        Card {
            name: self.name.clone(),
            total_gib: self.total_gib,
            others_gib: self.used_gib(),
            capability: self.capability,
            is_unified: self.is_unified,
        }
    }

    /// As vLLM counts on an integrated GPU: CUDA's total is all the RAM, and the page cache is free.
    pub(super) fn with_unified_memory(self, ram: Ram) -> Self {
        Self { total_gib: ram.total_gib, free_gib: ram.available_gib, is_unified: true, ..self }
    }

    /// Cards of one name can differ in size, as with and without ECC.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        self.name == other.name && (self.total_gib - other.total_gib).abs() < 1.0
    }
}

/// Whether this CUDA capability is one that only integrated GPUs have: Xavier, Orin, Thor (10.1, later 11.0) and GB10.
pub(super) fn is_integrated(capability: (u32, u32)) -> bool {
    [(7, 2), (8, 7), (10, 1), (11, 0), (12, 1)].contains(&capability)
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
