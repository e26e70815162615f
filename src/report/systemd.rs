//! `Type=notify`. The protocol is one datagram, and the crate for it fails on abstract sockets.

use std::cell::RefCell;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use super::{Event, printable};
use crate::host::variable;
use crate::ladder::{Change, Loss};

#[derive(Default)]
pub struct Systemd {
    channel: Option<(UnixDatagram, SocketAddr)>,
    /// The unit's `WatchdogSec=`.
    pub watchdog_limit: Option<Duration>,
    /// What the launch in force gives up, as the end of a status line.
    given_up: RefCell<String>,
    /// The status of the server that is up.
    serving: RefCell<String>,
}

impl Systemd {
    pub fn from_environment() -> Self {
        let channel = variable("NOTIFY_SOCKET").and_then(|name| {
            let address =
                name.strip_prefix('@').map_or_else(|| SocketAddr::from_pathname(&name), SocketAddr::from_abstract_name);
            let socket = UnixDatagram::unbound().ok()?;
            socket.set_write_timeout(Some(Duration::from_millis(100))).ok()?;
            Some((socket, address.ok()?))
        });
        let is_ours = variable("WATCHDOG_PID").is_none_or(|pid| pid == std::process::id().to_string());
        let limit = variable("WATCHDOG_USEC")
            .and_then(|micros| micros.parse().ok())
            .filter(|micros| *micros > 0 && is_ours && channel.is_some());
        Self { channel, watchdog_limit: limit.map(Duration::from_micros), ..Self::default() }
    }

    pub fn tell(&self, event: &Event) {
        if let Event::Launch { changes, .. } | Event::Ready { changes, .. } = event {
            self.given_up.replace(given_up(changes));
        }
        let given_up = self.given_up.borrow();
        let (state, status) = match event {
            Event::Waiting { holder, .. } => ("", format!("waiting for {holder} to start")),
            Event::WaitingForCard { holder, .. } => ("", format!("waiting for the card: {holder}")),
            Event::Launch { launch, .. } => ("", format!("launch {launch}: starting{given_up}")),
            Event::Phase { launch, phase } => ("", format!("launch {launch}: {}{given_up}", phase.describe())),
            Event::Failed { launch, cause, .. } => ("", format!("launch {launch} failed: {cause}")),
            Event::Ready { launches, cost, changes, .. } => {
                let slower =
                    if cost.loss >= Loss::Speed { format!(", {}", cost.describe(changes)) } else { String::new() };
                self.serving.replace(format!("serving from launch {launches}{slower}{given_up}"));
                ("READY=1\n", self.serving.borrow().clone())
            }
            Event::Unresponsive { message: Some(silence), .. } => ("", format!("not answering: {silence}")),
            Event::Unresponsive { .. } => ("", self.serving.borrow().clone()),
            Event::Stopping { .. } => ("STOPPING=1\n", "stopping".into()),
            Event::GaveUp { reason, .. } => ("", reason.clone()),
            _ => return,
        };
        self.send(&format!("{state}STATUS={}\n", printable(&status)));
    }

    /// Start-up or shutdown is getting on, and may take this much longer.
    pub fn extend(&self, time: Duration) {
        self.send(&format!("EXTEND_TIMEOUT_USEC={}\n", time.as_micros()));
    }

    /// Runs a wait of our own, which is bounded, without letting systemd's timers run out. Its watchdog runs only
    /// once we have served.
    pub async fn keeping_alive<T>(&self, has_served: bool, wait: impl Future<Output = T>) -> T {
        let show_life = async {
            loop {
                self.extend(Duration::from_secs(90));
                if has_served {
                    self.feed_watchdog();
                }
                tokio::time::sleep(self.watchdog_interval().min(Duration::from_secs(30))).await;
            }
        };
        tokio::select! {
            result = wait => result,
            never = show_life => never,
        }
    }

    /// The longest pause between two signs of life.
    pub fn watchdog_interval(&self) -> Duration {
        self.watchdog_limit.map_or(Duration::MAX, |limit| limit / 3)
    }

    pub fn feed_watchdog(&self) {
        if self.watchdog_limit.is_some() {
            self.send("WATCHDOG=1\n");
        }
    }

    fn send(&self, message: &str) {
        if let Some((socket, address)) = &self.channel {
            let _ = socket.send_to_addr(message.as_bytes(), address);
        }
    }
}

fn given_up(changes: &[Change]) -> String {
    let prices: Vec<_> = changes
        .iter()
        .filter(|change| change.is_sacrifice())
        .map(|change| format!("{} ({})", change.gives_up, change.setting()))
        .collect();
    if prices.is_empty() { String::new() } else { format!("; gave up {}", prices.join(", ")) }
}
