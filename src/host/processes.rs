//! The process table, through `/proc`.

use std::collections::{HashMap, HashSet};

use procfs::net::UnixState;
use procfs::process::{FDTarget, Process, all_processes};

use super::traffic;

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

pub fn is_alive(pid: i32) -> bool {
    Process::new(pid).is_ok_and(|process| process.is_alive())
}

/// The inodes of its sockets, apart from its standard streams. `None` if we may not look; a zombie has none.
pub(super) fn sockets_of(process: &Process) -> Option<HashSet<u64>> {
    let Ok(fds) = process.fd() else { return (!process.is_alive()).then(HashSet::new) };
    let targets = fds.flatten().filter(|fd| fd.fd > 2).map(|fd| fd.target);
    Some(targets.filter_map(|target| if let FDTarget::Socket(inode) = target { Some(inode) } else { None }).collect())
}

/// Work done so far by a set of processes and the children that they have reaped.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    pub cpu_seconds: f64,
    /// Through files, pipes and TCP.
    pub io_bytes: u64,
    /// Of the processes that have a connected Unix socket. Linux counts no bytes on those, so this is the only sign
    /// that data may be arriving.
    pub socket_wakeups: u64,
}

pub fn work(pids: &[i32]) -> Work {
    let unix = procfs::net::unix().unwrap_or_default();
    let connected: HashSet<u64> =
        unix.iter().filter(|socket| socket.state == UnixState::CONNECTED).map(|socket| socket.inode).collect();
    let (mut work, mut sockets) = (Work::default(), HashSet::new());
    for process in pids.iter().filter_map(|pid| Process::new(*pid).ok()) {
        let ticks =
            process.stat().map_or(0.0, |stat| (stat.utime + stat.stime) as f64 + (stat.cutime + stat.cstime) as f64);
        work.cpu_seconds += ticks / procfs::ticks_per_second() as f64;
        // Weights are mapped rather than read, which shows in `read_bytes` alone.
        work.io_bytes += process.io().map_or(0, |io| io.rchar + io.wchar + io.read_bytes);
        let own = sockets_of(&process).unwrap_or_default();
        if !own.is_disjoint(&connected) {
            work.socket_wakeups += process.status().ok().and_then(|status| status.voluntary_ctxt_switches).unwrap_or(0);
        }
        sockets.extend(own);
    }
    work.io_bytes += traffic::received_bytes(&sockets);
    work
}
