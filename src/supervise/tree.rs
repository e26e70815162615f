//! Our end of the keeper: vLLM's processes as one thing to signal and to wait for.

use std::ffi::OsString;
use std::io::{self, PipeReader};
use std::os::fd::OwnedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, test_kill_process_group, waitpid};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

use super::keeper;
use crate::config::options::VARIABLE_PREFIX;
use crate::host::install::Install;
use crate::ladder::Attempt;
use crate::vllm::{Address, Endpoint};

pub struct Tree {
    reports: Lines<BufReader<OwnedReadHalf>>,
    orders: OwnedWriteHalf,
    pub keeper: i32,
    leader: Option<Pid>,
    pub status: Option<ExitStatus>,
    is_keeper_gone: bool,
    was_killed: bool,
}

impl Tree {
    /// Also returns vLLM's standard output and error, which with `merges_streams` both go to the first.
    pub async fn spawn(
        install: &Install,
        attempt: &Attempt,
        endpoint: Option<&Endpoint>,
        merges_streams: bool,
    ) -> io::Result<(Self, [PipeReader; 2])> {
        let ((out, out_end), (err, err_end)) = (io::pipe()?, io::pipe()?);
        let err_end = if merges_streams { out_end.try_clone()? } else { err_end };
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let socket = match endpoint.map(|endpoint| &endpoint.address) {
            Some(Address::Unix(path)) => path.into(),
            _ => OsString::new(),
        };
        // This path stays good when an upgrade replaces our file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0(keeper::NAME).arg(socket).args(&install.words).args(attempt.command.form().subcommand());
        command.args(attempt.command.words());
        // Its own group keeps the keeper alive when ours is killed.
        command.process_group(0).stdin(OwnedFd::from(theirs)).stdout(out_end).stderr(err_end);
        command.envs(install.child_variables());
        set_environment(&mut command, attempt);
        // `Signals` reaps every child of ours.
        #[allow(clippy::zombie_processes)]
        let keeper = command.spawn()?.id().cast_signed();
        drop(command);

        ours.set_nonblocking(true)?;
        let (reports, orders) = UnixStream::from_std(ours)?.into_split();
        let reports = BufReader::new(reports).lines();
        let mut tree =
            Self { reports, orders, keeper, leader: None, status: None, is_keeper_gone: false, was_killed: false };
        match tree.next_report().await {
            Some((word, pid)) if word == keeper::STARTED => tree.leader = Pid::from_raw(pid),
            Some((_, errno)) => return Err(io::Error::from_raw_os_error(errno)),
            // A signal for the whole unit got there first; that reads as vLLM's end.
            None => {}
        }
        Ok((tree, [out, err]))
    }

    async fn next_report(&mut self) -> Option<(String, i32)> {
        let line = self.reports.next_line().await.ok().flatten();
        self.is_keeper_gone |= line.is_none();
        let (word, number) = line.as_ref()?.split_once(' ')?;
        Some((word.to_owned(), number.parse().ok()?))
    }

    /// Returns when vLLM's first process has ended. Others may live on.
    pub async fn exited(&mut self) {
        while self.status.is_none() && !self.is_keeper_gone {
            if let Some((_, raw)) = self.next_report().await.filter(|(word, _)| word == keeper::EXITED) {
                self.status = Some(ExitStatus::from_raw(raw))
                    .filter(|status| !self.was_killed || status.signal() != Some(libc::SIGKILL));
                return;
            }
        }
    }

    pub fn signal(&self, signal: i32) {
        let _ = self.orders.try_write(&[signal as u8]);
    }

    /// Ends every process and returns when all are gone.
    pub async fn kill(&mut self) {
        self.was_killed = true;
        let _ = self.orders.writable().await;
        self.signal(keeper::KILL_ALL.into());
        while !self.is_keeper_gone {
            self.exited().await;
            if self.status.is_some() {
                self.next_report().await;
            }
        }
        // Its socket closes a moment before it can be reaped.
        while Pid::from_raw(self.keeper)
            .is_some_and(|keeper| matches!(waitpid(Some(keeper), WaitOptions::NOHANG), Ok(None)))
        {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        // Only a keeper that was itself killed leaves anything. We are a subreaper too, so zombies do not linger.
        while let Some(group) = self.leader.filter(|group| test_kill_process_group(*group).is_ok()) {
            let _ = kill_process_group(group, Signal::KILL);
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        self.leader = None;
    }
}

fn set_environment(command: &mut Command, attempt: &Attempt) {
    for (name, _) in std::env::vars_os() {
        // vLLM complains of `VLLM_*` names that it does not know, and systemd is to hear from us alone.
        if [VARIABLE_PREFIX, "NOTIFY_SOCKET", "WATCHDOG_"]
            .iter()
            .any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
        {
            command.env_remove(name);
        }
    }
    // Python holds back plain prints when they go to a pipe.
    if std::env::var_os("PYTHONUNBUFFERED").is_none() {
        command.env("PYTHONUNBUFFERED", "1");
    }
    command.envs(attempt.env());
    for name in attempt.unset() {
        command.env_remove(name);
    }
}
