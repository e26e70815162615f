//! Host RAM, within the limits of our control group.

use std::path::{Path, PathBuf};

use procfs::{Current, Meminfo};

use super::files::{self, read_text};
use crate::text::GIB;

#[derive(Clone, Copy, Debug)]
pub(super) struct Ram {
    pub total_gib: f64,
    /// With the page cache that can be reclaimed.
    pub available_gib: f64,
}

/// The whole machine's, whatever our control group allows.
pub(super) fn ram() -> Option<Ram> {
    let info = Meminfo::current().ok()?;
    Some(Ram { total_gib: info.mem_total as f64 / GIB, available_gib: info.mem_available? as f64 / GIB })
}

pub fn free_gib() -> Option<f64> {
    let limits = groups().into_iter().filter_map(|group| room_in(&group));
    limits.chain(ram().map(|ram| ram.available_gib - card_memory_gib())).reduce(f64::min)
}

/// Grace's kernel counts a card's free memory as RAM, on a NUMA node without processors.
fn card_memory_gib() -> f64 {
    if cfg!(target_arch = "aarch64") { free_without_processors("/sys/devices/system/node".as_ref()) } else { 0.0 }
}

fn free_without_processors(nodes: &Path) -> f64 {
    let free_kib = |node: &PathBuf| {
        read_text(node.join("cpulist")).filter(|list| list.trim().is_empty())?;
        read_text(node.join("meminfo"))?.split_once("MemFree:")?.1.split_whitespace().next()?.parse::<f64>().ok()
    };
    files::list(nodes).iter().filter_map(free_kib).sum::<f64>() * 1024.0 / GIB
}

/// How many processes the kernel has killed in our group for lack of memory.
pub fn oom_kills() -> Option<u64> {
    groups().iter().find_map(|group| oom_kills_in(group))
}

/// Our memory group and its ancestors, innermost first, under either version of cgroups.
fn groups() -> Vec<PathBuf> {
    let membership = read_text("/proc/self/cgroup").unwrap_or_default();
    let root_and_path = |line: &str| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
        [_, "", path] => Some(("/sys/fs/cgroup", path.to_owned())),
        [_, controllers, path] if controllers.split(',').any(|name| name == "memory") => {
            Some(("/sys/fs/cgroup/memory", path.to_owned()))
        }
        _ => None,
    };
    let ancestors = |(root, path): (&str, String)| -> Vec<_> {
        Path::new(path.trim_start_matches('/')).ancestors().map(|part| Path::new(root).join(part)).collect()
    };
    membership.lines().filter_map(root_and_path).flat_map(ancestors).collect()
}

fn room_in(group: &Path) -> Option<f64> {
    let number = |name: &str| read_text(group.join(name))?.trim().parse::<f64>().ok();
    // Above `memory.high` a group is throttled, and pinned memory cannot be reclaimed.
    let limit =
        ["memory.max", "memory.high", "memory.limit_in_bytes"].into_iter().filter_map(number).reduce(f64::min)?;
    let used = ["memory.current", "memory.usage_in_bytes"].into_iter().find_map(number).unwrap_or(0.0);
    // In version 1 only the `total_` keys include child groups, as the usage does.
    let stat =
        |key: &&str| entry(group, "memory.stat", &format!("total_{key}")).or_else(|| entry(group, "memory.stat", key));
    // The page cache counts as used, but can be reclaimed.
    let cached: u64 = ["inactive_file", "active_file"].iter().filter_map(stat).sum();
    Some((limit - (used - cached as f64).max(0.0)).max(0.0) / GIB)
}

fn oom_kills_in(group: &Path) -> Option<u64> {
    ["memory.events", "memory.oom_control"].iter().find_map(|file| entry(group, file, "oom_kill"))
}

fn entry(group: &Path, file: &str, key: &str) -> Option<u64> {
    read_text(group.join(file))?.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_versions_of_cgroups_are_read() {
        for [limit, used, events] in [
            ["memory.max", "memory.current", "memory.events"],
            ["memory.limit_in_bytes", "memory.usage_in_bytes", "memory.oom_control"],
        ] {
            let group = tempfile::tempdir().unwrap();
            let write = |name, text: String| std::fs::write(group.path().join(name), text).unwrap();
            write(limit, "max\n".into());
            assert_eq!(room_in(group.path()), None);
            write(limit, format!("{}\n", 16_u64 << 30));
            write(used, format!("{}\n", 10_u64 << 30));
            write("memory.stat", format!("anon 1\ninactive_file {}\n", 4_u64 << 30));
            write(events, "oom_kill_disable 0\noom_kill 3\n".into());
            assert_eq!((room_in(group.path()), oom_kills_in(group.path())), (Some(10.0), Some(3)));
            write("memory.stat", format!("inactive_file 0\ntotal_inactive_file {}\n", 7_u64 << 30));
            assert_eq!(room_in(group.path()), Some(13.0));
            write("memory.high", format!("{}\n", 12_u64 << 30));
            assert_eq!(room_in(group.path()), Some(9.0));
        }
    }

    #[test]
    fn a_node_without_processors_is_a_cards_memory() {
        let nodes = tempfile::tempdir().unwrap();
        for (node, processors, gib) in [("node0", "0-71\n", 400), ("node1", "\n", 94)] {
            let node = nodes.path().join(node);
            std::fs::create_dir(&node).unwrap();
            std::fs::write(node.join("cpulist"), processors).unwrap();
            std::fs::write(node.join("meminfo"), format!("Node 1 MemFree:   {} kB\n", gib << 20)).unwrap();
        }
        assert_eq!(free_without_processors(nodes.path()).round() as u32, 94);
    }
}
