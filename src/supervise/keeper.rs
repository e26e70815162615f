//! A second copy of this program that stands between us and vLLM for the length of one launch.
//!
//! It is a subreaper, so every process that vLLM starts stays below it, even one that leaves its group or loses its
//! parent; and nothing else is ever below it. It reads orders from a socket. When that closes, because we were killed
//! or panicked, it ends them all, which the parent-death signal alone would not: vLLM's engine does not inherit it.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions};

use crate::host::{ports, processes};

/// Its name in `ps`. `pkill vllm-ladder` must not take it along.
pub const NAME: &str = "ladder-keeper";
pub(super) const KILL_ALL: u8 = libc::SIGKILL as u8;
pub(super) const STARTED: &str = "started";
const NOT_STARTED: &str = "failed";
pub(super) const EXITED: &str = "exited";

/// Python's resource tracker unlinks vLLM's shared memory once the others are dead, if it gets a moment.
const TRACKER_GRACE: Duration = Duration::from_millis(250);

/// vLLM's first process, until it is reaped and its number may name another.
static LEADER: Mutex<Option<Pid>> = Mutex::new(None);

fn lock_leader() -> MutexGuard<'static, Option<Pid>> {
    LEADER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `words` are the Unix socket to clean up (or nothing), then the command.
pub fn main(words: &[OsString]) -> ExitCode {
    let [socket, program, args @ ..] = words else { return ExitCode::FAILURE };
    match keep(Command::new(program).args(args), Path::new(socket)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(_) => ExitCode::FAILURE,
    }
}

fn keep(command: &mut Command, socket: &Path) -> io::Result<()> {
    let mut reports = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let _ = rustix::thread::set_name(c"ladder-keeper");
    // Sandboxes may lack this; the process group then has to do.
    let _ = process::set_child_subreaper(Some(process::getpid()));
    let socket_was_there = socket.symlink_metadata().is_ok();
    let leader = match spawn(command) {
        Ok(leader) => leader,
        Err(error) => return writeln!(reports, "{NOT_STARTED} {}", error.raw_os_error().unwrap_or(libc::EINVAL)),
    };
    ignore_signals();
    *lock_leader() = Some(leader);
    let _ = writeln!(reports, "{STARTED} {}", leader.as_raw_nonzero());
    std::thread::Builder::new().spawn(move || follow_orders(leader))?;
    reap(leader, &mut reports);
    if !socket_was_there && ports::is_dead_socket(socket) {
        std::fs::remove_file(socket)?;
    }
    Ok(())
}

fn spawn(command: &mut Command) -> io::Result<Pid> {
    // A child outside the terminal's foreground group is stopped if it reads from it.
    command.stdin(Stdio::null()).process_group(0);
    // SAFETY: the closure makes one system call and allocates nothing, which is safe between fork and exec.
    unsafe {
        command.pre_exec(|| {
            let _ = process::set_parent_process_death_signal(Some(Signal::KILL));
            Ok(())
        });
    }
    Ok(Pid::from_child(&command.spawn()?))
}

/// systemd's default is to signal every process of a unit. Done after the spawn, or vLLM would inherit it.
fn ignore_signals() {
    for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGQUIT, libc::SIGUSR1, libc::SIGUSR2] {
        // SAFETY: ignoring a signal installs no handler, so no code of ours runs in one.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}

fn reap(leader: Pid, reports: &mut File) {
    // Look first and reap under the lock, so that no signal goes to a number that was just set free.
    while let Ok(_) | Err(Errno::INTR) = process::waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT) {
        let mut unreaped = lock_leader();
        if let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG)
            && pid == leader
            && unreaped.take().is_some()
        {
            let _ = writeln!(reports, "{EXITED} {}", status.as_raw());
        }
    }
}

/// Each order is a signal for the leader alone: workers quit at once on their own SIGTERM, and would not drain.
fn follow_orders(group: Pid) {
    let mut order = [0];
    while io::stdin().read_exact(&mut order).is_ok() && order[0] != KILL_ALL {
        let leader = lock_leader();
        if let Some((leader, signal)) = leader.zip(Signal::from_named_raw(order[0].into())) {
            let _ = process::kill_process(leader, signal);
        }
    }
    let mut only_tracker_since = None;
    // The main thread ends the process once nothing is left.
    loop {
        let spares_tracker = only_tracker_since.is_none_or(|since: Instant| since.elapsed() < TRACKER_GRACE);
        if kill_descendants(group, spares_tracker) == 0 {
            only_tracker_since.get_or_insert_with(Instant::now);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Returns how many were signalled.
fn kill_descendants(group: Pid, spares_tracker: bool) -> usize {
    let _no_reaping = lock_leader();
    if !processes::are_visible() {
        let _ = process::kill_process_group(group, Signal::KILL);
    }
    let is_tracker =
        |pid: &i32| processes::command_line(*pid).iter().any(|word| word.contains("multiprocessing.resource_tracker"));
    let targets = processes::descendants(process::getpid().as_raw_nonzero().get())
        .into_iter()
        .filter(|pid| !(spares_tracker && is_tracker(pid)));
    targets.filter_map(Pid::from_raw).filter(|pid| process::kill_process(*pid, Signal::KILL).is_ok()).count()
}
