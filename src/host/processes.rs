//! The process table, through `/proc`.

use std::collections::HashMap;

use procfs::process::{Process, all_processes};

/// In a PID namespace that kept its parent's `/proc`, the numbers there name other processes than ours.
pub fn are_visible() -> bool {
    std::fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == std::process::id().to_string().as_str())
}

/// Everything below `root`, parents first.
pub fn descendants(root: i32) -> Vec<i32> {
    let mut children: HashMap<i32, Vec<i32>> = HashMap::new();
    let all = all_processes().ok().filter(|_| are_visible());
    for stat in all.into_iter().flatten().flatten().filter_map(|process| process.stat().ok()) {
        children.entry(stat.ppid).or_default().push(stat.pid);
    }
    let mut found = children.remove(&root).unwrap_or_default();
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(parent).unwrap_or_default());
        next += 1;
    }
    found
}

pub fn command_line(pid: i32) -> Vec<String> {
    Process::new(pid).and_then(|process| process.cmdline()).unwrap_or_default()
}

/// The short name only: a command line may hold another server's key.
pub fn describe(pid: i32) -> String {
    let name = Process::new(pid).and_then(|process| process.stat()).ok();
    name.map_or_else(|| format!("pid {pid}"), |stat| format!("{} (pid {pid})", stat.comm))
}

pub fn has_ancestor_named(name: &str) -> bool {
    let parent = |stat: &procfs::process::Stat| Process::new(stat.ppid).ok()?.stat().ok();
    let own = Process::myself().and_then(|process| process.stat()).ok();
    std::iter::successors(own, parent).take(64).any(|stat| stat.comm == name)
}

/// Work done so far by a set of processes and the children that they have reaped.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    pub cpu_seconds: f64,
    pub io_bytes: u64,
}

pub fn work(pids: &[i32]) -> Work {
    let mut work = Work::default();
    for process in pids.iter().filter_map(|pid| Process::new(*pid).ok()) {
        let ticks =
            process.stat().map_or(0.0, |stat| (stat.utime + stat.stime) as f64 + (stat.cutime + stat.cstime) as f64);
        work.cpu_seconds += ticks / procfs::ticks_per_second() as f64;
        // Weights are mapped rather than read, which shows in `read_bytes` alone.
        work.io_bytes += process.io().map_or(0, |io| io.rchar + io.wchar + io.read_bytes);
    }
    work
}
