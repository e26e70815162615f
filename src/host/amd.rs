//! AMD's cards, from the files of the amdgpu driver.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use super::files::{self, read_text};
use super::gpus::{self, Gpu};
use super::memory::Ram;
use crate::text::GIB;

/// The driver does not say which cards are APUs. These are LLVM's targets for them, apart from gfx115x.
const APU_TARGETS: [&str; 9] =
    ["gfx902", "gfx909", "gfx90c", "gfx1013", "gfx1033", "gfx1035", "gfx1036", "gfx1037", "gfx1103"];
/// An APU whose target is that of the MI300X.
const MI300A_DEVICE_ID: u64 = 0x74a0;
/// No separate card that ROCm runs on has as little, so this also tells of an APU that is newer than the list.
const MOST_APU_VRAM_GIB: f64 = 2.0;

/// The cards that this process may open, in ROCm's order. `root` holds `sys` and `dev`.
pub fn read(root: &Path, ram: Option<Ram>) -> Vec<Gpu> {
    let may_open = |device: &str| access(root.join(device), Access::READ_OK | Access::WRITE_OK).is_ok();
    if !may_open("dev/kfd") {
        return vec![];
    }
    let nodes: Vec<_> = numbered(&root.join("sys/class/kfd/kfd/topology/nodes"))
        .iter()
        .filter_map(|(_, path)| Node::read(path))
        .collect();
    let gpu = |node: &Node| {
        let device = root.join(format!("sys/class/drm/renderD{}/device", node.get("drm_render_minor")));
        let has_siblings = nodes.iter().filter(|other| other.pci_device() == node.pci_device()).count() > 1;
        let gpu = Gpu { holders: holders(root, node), is_from_sysfs: true, ..node.identify(&device) };
        if has_siblings || node.is_partition(&device) {
            return Gpu { unread_because: Some("the card's partitions share one count of memory"), ..gpu };
        }
        match node.measure(&device, ram) {
            Some((total_gib, free_gib, is_unified)) => {
                let doubt = is_unified.then_some("the amdgpu driver's count of an APU's memory can miss allocations");
                Gpu { total_gib, free_gib, is_unified, doubt, ..gpu }
            }
            None => Gpu { unread_because: Some("the amdgpu driver does not state the card's memory"), ..gpu },
        }
    };
    nodes.iter().filter(|node| may_open(&format!("dev/dri/renderD{}", node.get("drm_render_minor")))).map(gpu).collect()
}

/// A GPU in the topology of the kernel's compute driver, KFD.
struct Node {
    gpu_id: u64,
    properties: HashMap<String, u64>,
    /// The memory that this node itself can reach.
    bank_bytes: u64,
}

impl Node {
    /// `None` for a CPU, and for a card that a container may not see.
    fn read(folder: &Path) -> Option<Self> {
        let banks = files::list(&folder.join("mem_banks"));
        let node = Self {
            gpu_id: number(&folder.join("gpu_id")).unwrap_or_default(),
            properties: properties(folder)?,
            bank_bytes: banks.iter().filter_map(|bank| properties(bank)?.remove("size_in_bytes")).sum(),
        };
        (node.get("simd_count") > 0).then_some(node)
    }

    fn get(&self, property: &str) -> u64 {
        self.properties.get(property).copied().unwrap_or_default()
    }

    /// Without the PCI function, in which partitions differ.
    fn pci_device(&self) -> (u64, u64) {
        (self.get("domain"), self.get("location_id") >> 3)
    }

    /// A container does not see the other partitions, while the device's files still count the whole card.
    fn is_partition(&self, device: &Path) -> bool {
        let mode = read_text(device.join("current_compute_partition")).unwrap_or_default();
        let card_bytes = number(&device.join("mem_info_vram_total")).unwrap_or_default();
        ["DPX", "TPX", "QPX", "CPX"].contains(&mode.trim()) || (1..card_bytes / 4 * 3).contains(&self.bank_bytes)
    }

    /// Major, minor and stepping, which the driver gives in two decimal places each.
    fn version(&self) -> [u32; 3] {
        let version = self.get("gfx_target_version") as u32;
        [version / 10_000, version / 100 % 100, version % 100]
    }

    fn target(&self) -> String {
        let [major, minor, stepping] = self.version();
        format!("gfx{major}{minor:x}{stepping:x}")
    }

    fn identify(&self, device: &Path) -> Gpu {
        let product = read_text(device.join("product_name")).map(|name| name.trim().to_owned());
        let [major, minor, _] = self.version();
        Gpu {
            uuid: match self.get("unique_id") {
                0 => format!("PCI-{:04x}-{:04x}", self.get("domain"), self.get("location_id")),
                id => format!("GPU-{id:016x}"),
            },
            name: product.filter(|name| !name.is_empty()).unwrap_or_else(|| format!("AMD {}", self.target())),
            capability: (major > 0).then_some((major, minor)),
            ..Gpu::default()
        }
    }

    /// Total and free GiB, and whether they are the host's RAM.
    fn measure(&self, device: &Path, ram: Option<Ram>) -> Option<(f64, f64, bool)> {
        let gib = |name: &str| Some(number(&device.join(format!("mem_info_{name}")))? as f64 / GIB);
        let vram = gib("vram_total")?;
        // An APU uses either the VRAM that the firmware set aside or the GTT, which is host RAM: whichever is larger.
        match gib("gtt_total").filter(|gtt| *gtt > vram && (self.is_apu() || vram <= MOST_APU_VRAM_GIB)) {
            Some(gtt) => {
                let free = (gtt - gib("gtt_used")?).clamp(0.0, ram?.available_gib);
                Some((gtt.min(ram?.total_gib), free, true))
            }
            None => Some((vram, (vram - gib("vram_used")?).max(0.0), false)).filter(|_| vram > 0.0),
        }
    }

    fn is_apu(&self) -> bool {
        let target = self.target();
        APU_TARGETS.contains(&target.as_str())
            || target.starts_with("gfx115")
            || self.get("device_id") == MI300A_DEVICE_ID
    }
}

fn properties(folder: &Path) -> Option<HashMap<String, u64>> {
    let property = |line: &str| {
        let (name, value) = line.split_once(' ')?;
        Some((name.to_owned(), value.trim().parse().ok()?))
    };
    Some(read_text(folder.join("properties"))?.lines().filter_map(property).collect())
}

fn holders(root: &Path, node: &Node) -> Vec<String> {
    let holder = |(pid, folder): (u32, PathBuf)| {
        let bytes = number(&folder.join(format!("vram_{}", node.gpu_id))).filter(|bytes| *bytes > 0)?;
        Some(gpus::describe_holder(pid, Some(bytes), "/dev/kfd"))
    };
    numbered(&root.join("sys/class/kfd/kfd/proc")).into_iter().filter_map(holder).take(gpus::MOST_HOLDERS).collect()
}

/// The entries whose names are numbers, in numeric order.
fn numbered(folder: &Path) -> Vec<(u32, PathBuf)> {
    let with_number = |path: PathBuf| Some((files::name_of(&path).parse().ok()?, path));
    let mut entries: Vec<_> = files::list(folder).into_iter().filter_map(with_number).collect();
    entries.sort();
    entries
}

fn number(path: &Path) -> Option<u64> {
    read_text(path)?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const MI300X: u64 = 90_402;
    const RADEON: u64 = 110_000;
    const STRIX_HALO: u64 = 110_501;

    struct Tree(tempfile::TempDir);

    impl Tree {
        fn new() -> Self {
            let tree = Self(tempfile::tempdir().unwrap());
            tree.write("dev/kfd", "");
            tree.write("sys/class/kfd/kfd/topology/nodes/0/properties", "cpu_cores_count 16\nsimd_count 0\n");
            tree
        }

        fn write(&self, name: &str, text: &str) {
            let path = self.0.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }

        /// The memory is VRAM's total and use, then GTT's, in GiB.
        fn add(&self, node: u64, location: u64, target: u64, memory: [u64; 4]) {
            let (folder, minor) = (format!("sys/class/kfd/kfd/topology/nodes/{node}"), 128 + node);
            let properties = format!(
                "simd_count 192\ngfx_target_version {target}\nlocation_id {location}\ndomain 0\n\
                 drm_render_minor {minor}\nunique_id {node}\n"
            );
            self.write(&format!("{folder}/properties"), &properties);
            self.write(&format!("{folder}/gpu_id"), &format!("{}\n", 1000 + node));
            self.write(&format!("dev/dri/renderD{minor}"), "");
            for (name, gib) in ["vram_total", "vram_used", "gtt_total", "gtt_used"].into_iter().zip(memory) {
                self.write(
                    &format!("sys/class/drm/renderD{minor}/device/mem_info_{name}"),
                    &format!("{}\n", gib << 30),
                );
            }
        }

        fn remove(&self, name: &str) {
            fs::remove_file(self.0.path().join(name)).unwrap();
        }

        fn read(&self) -> Vec<Gpu> {
            read(self.0.path(), Some(Ram { total_gib: 120.0, available_gib: 90.0 }))
        }
    }

    #[test]
    fn a_card_has_its_name_memory_and_holders() {
        let tree = Tree::new();
        tree.add(1, 0x300, MI300X, [192, 40, 1024, 1]);
        tree.add(2, 0x400, RADEON, [24, 0, 60, 0]);
        tree.write("sys/class/drm/renderD129/device/product_name", "AMD Instinct MI300X\n");
        tree.write("sys/class/kfd/kfd/proc/4194000/vram_1001", &(40_u64 << 30).to_string());
        tree.write("sys/class/kfd/kfd/proc/4194000/vram_1002", "0");
        let [instinct, radeon] = &tree.read()[..] else { panic!() };
        assert_eq!((&*instinct.name, &*instinct.uuid), ("AMD Instinct MI300X", "GPU-0000000000000001"));
        assert_eq!((instinct.total_gib, instinct.free_gib, instinct.is_unified), (192.0, 152.0, false));
        assert!(instinct.holders[0].starts_with("pid 4194000") && instinct.holders[0].ends_with("with 40.0 GiB"));
        assert_eq!((instinct.capability, radeon.capability), (Some((9, 4)), Some((11, 0))));
        assert_eq!((&*radeon.name, radeon.is_unified, radeon.holders.len()), ("AMD gfx1100", false, 0));
    }

    #[test]
    fn nodes_count_in_numeric_order_without_those_that_cannot_be_opened() {
        let tree = Tree::new();
        for node in [2, 3, 9, 10] {
            tree.add(node, (20 - node) << 8, MI300X, [100 + node, 0, 0, 0]);
        }
        tree.remove("dev/dri/renderD131");
        tree.remove("sys/class/kfd/kfd/topology/nodes/2/properties");
        assert_eq!(tree.read().iter().map(|gpu| gpu.total_gib).collect::<Vec<_>>(), [109.0, 110.0]);
        tree.remove("dev/kfd");
        assert_eq!(tree.read(), []);
    }

    #[test]
    fn an_apu_has_either_host_ram_or_what_the_firmware_set_aside() {
        for (target, memory, expected) in [
            (STRIX_HALO, [16, 1, 100, 30], (100.0, 70.0, true)),
            (STRIX_HALO, [1, 0, 124, 2], (120.0, 90.0, true)),
            (STRIX_HALO, [96, 6, 15, 0], (96.0, 90.0, false)),
            (130_700, [2, 0, 60, 0], (60.0, 60.0, true)),
        ] {
            let tree = Tree::new();
            tree.add(1, 0x300, target, memory);
            let gpu = tree.read().remove(0);
            assert_eq!((gpu.total_gib, gpu.free_gib, gpu.is_unified), expected);
        }
    }

    #[test]
    fn partitions_and_cards_without_counters_keep_their_place_but_are_not_measured() {
        let tree = Tree::new();
        for (node, location) in [(1, 0x300), (2, 0x301), (3, 0x400), (4, 0x500)] {
            tree.add(node, location, MI300X, [192, 0, 0, 0]);
        }
        tree.write("sys/class/drm/renderD131/device/mem_info_vram_used", "busy");
        assert_eq!(
            tree.read().iter().map(|gpu| gpu.unread_because.is_some()).collect::<Vec<_>>(),
            [true, true, true, false]
        );
    }

    #[test]
    fn a_partition_without_its_siblings_is_not_taken_for_the_card() {
        let mode = "sys/class/drm/renderD129/device/current_compute_partition";
        let bank = "sys/class/kfd/kfd/topology/nodes/1/mem_banks/0/properties";
        for (file, text, is_partition) in [
            (mode, "CPX\n", true),
            (mode, "SPX\n", false),
            (bank, "size_in_bytes 103079215104\n", true),
            (bank, "size_in_bytes 206141652992\n", false),
        ] {
            let tree = Tree::new();
            tree.add(1, 0x300, MI300X, [192, 154, 0, 0]);
            tree.write(file, text);
            assert_eq!(tree.read()[0].unread_because.is_some(), is_partition, "{text}");
        }
    }
}
