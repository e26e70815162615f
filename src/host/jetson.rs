//! The GPU of a Jetson whose NVML is absent or lists nothing.

use std::path::Path;

use super::files::read_text;
use super::gpus::Gpu;
use super::memory::Ram;

/// NVIDIA's container runtime passes these on, where the device tree is hidden.
const SIGNS: [&str; 3] = ["dev/nvgpu", "dev/nvhost-gpu", "etc/nv_tegra_release"];
/// The chip's name in the device tree, the product, and its compute capability.
const CHIPS: [(&str, &str, (u32, u32)); 3] = [
    ("nvidia,tegra194", "NVIDIA Jetson Xavier", (7, 2)),
    ("nvidia,tegra234", "NVIDIA Jetson Orin", (8, 7)),
    ("nvidia,tegra264", "NVIDIA Jetson Thor", (11, 0)),
];

/// `root` holds `dev`, `etc` and `proc`.
pub fn read(root: &Path, ram: Option<Ram>) -> Option<Gpu> {
    let ram = ram.filter(|_| SIGNS.iter().any(|sign| root.join(sign).exists()))?;
    let compatible = read_text(root.join("proc/device-tree/compatible")).unwrap_or_default();
    let chip = CHIPS.iter().find(|(chip, ..)| compatible.contains(chip));
    let gpu = Gpu {
        uuid: "jetson".into(),
        name: chip.map_or("NVIDIA Jetson", |(_, name, _)| name).into(),
        capability: chip.map(|(.., capability)| *capability),
        is_from_sysfs: true,
        ..Gpu::default()
    };
    Some(gpu.with_unified_memory(ram))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_jetson_has_the_hosts_ram() {
        let root = tempfile::tempdir().unwrap();
        let read = || read(root.path(), Some(Ram { total_gib: 61.0, available_gib: 55.0 }));
        assert_eq!(read(), None);
        fs::create_dir_all(root.path().join("dev/nvgpu")).unwrap();
        let gpu = read().unwrap();
        assert_eq!((gpu.total_gib, gpu.free_gib, gpu.is_unified, gpu.capability), (61.0, 55.0, true, None));
        fs::create_dir_all(root.path().join("proc/device-tree")).unwrap();
        fs::write(root.path().join("proc/device-tree/compatible"), "nvidia,p3701-0005\0nvidia,tegra234\0").unwrap();
        assert_eq!(read().unwrap().capability, Some((8, 7)));
    }
}
