//! The signals that we get, and the reaping of every child, adopted or our own.

use std::io;

use rustix::process::{self, WaitOptions};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// With the signal that asks vLLM for the same.
    Stop(i32),
    /// Not ours to interpret.
    Forward(i32),
}

pub struct Signals {
    received: UnboundedReceiver<i32>,
    /// The name and number of the first signal that asked us to stop.
    stopped_by: Option<(&'static str, i32)>,
    stops: u32,
}

impl Signals {
    pub fn listen() -> io::Result<Self> {
        let _ = process::set_child_subreaper(Some(process::getpid()));
        let (sender, received) = unbounded_channel();
        // `nohup` ignores SIGHUP for us, and so for vLLM.
        let hangup = (!is_ignored(libc::SIGHUP)).then_some(libc::SIGHUP);
        for number in
            [libc::SIGTERM, libc::SIGINT, libc::SIGQUIT, libc::SIGUSR1, libc::SIGUSR2].into_iter().chain(hangup)
        {
            let (mut stream, sender) = (signal(SignalKind::from_raw(number))?, sender.clone());
            tokio::spawn(async move { while stream.recv().await.is_some() && sender.send(number).is_ok() {} });
        }
        // A log that outgrows `ulimit -f` is then a failed write, and not our death.
        drop(signal(SignalKind::from_raw(libc::SIGXFSZ))?);
        let mut deaths = signal(SignalKind::child())?;
        tokio::spawn(async move {
            loop {
                reap();
                deaths.recv().await;
            }
        });
        Ok(Self { received, stopped_by: None, stops: 0 })
    }

    pub async fn next(&mut self) -> Request {
        let number = loop {
            match self.received.recv().await {
                // A closed terminal sends it twice, and systemd may send it right after SIGTERM.
                Some(libc::SIGHUP) if self.stops > 0 => {}
                Some(number) => break number,
                None => std::future::pending().await,
            }
        };
        // vLLM has no handler for SIGHUP or SIGQUIT, and would die without draining.
        let (name, forwarded) = match number {
            libc::SIGINT => ("SIGINT", libc::SIGINT),
            libc::SIGTERM => ("SIGTERM", libc::SIGTERM),
            libc::SIGHUP => ("SIGHUP", libc::SIGTERM),
            libc::SIGQUIT => ("SIGQUIT", libc::SIGTERM),
            other => return Request::Forward(other),
        };
        self.stopped_by.get_or_insert((name, number));
        self.stops += 1;
        Request::Stop(forwarded)
    }

    /// Returns once we have been asked to stop this many times.
    pub async fn asked(&mut self, times: u32) {
        while self.stops < times {
            self.next().await;
        }
    }

    /// Runs `work`, unless a request to stop comes first.
    pub async fn unless_stopped<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        // A signal that has already arrived is still on its way through the runtime.
        for _ in 0..2 {
            tokio::task::yield_now().await;
        }
        tokio::select! {
            biased;
            () = self.asked(1) => None,
            result = work => Some(result),
        }
    }

    pub fn stopped_by(&self) -> Option<(&'static str, i32)> {
        self.stopped_by
    }
}

/// Takes the status of every child that has ended.
pub fn reap() {
    while let Ok(Some(_)) = process::wait(WaitOptions::NOHANG) {}
}

fn is_ignored(number: i32) -> bool {
    // SAFETY: `sigaction` is plain data that may be all zeroes, and with a null new action the call only reads.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(number, std::ptr::null(), &raw mut current) == 0 && current.sa_sigaction == libc::SIG_IGN
    }
}
