//! Threads for work that may block, as on a FIFO or a network file system.

use std::sync::mpsc::{RecvTimeoutError, SyncSender, sync_channel};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

/// Beyond this, items are dropped rather than held. It takes hours of a blocked reader to get here.
const MOST_QUEUED: usize = 4096;

/// `None` if the work takes longer than `limit`. Its thread is then left behind.
pub async fn run_within<T: Send + 'static>(limit: Duration, work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    timeout(limit, tokio::task::spawn_blocking(work)).await.ok()?.ok()
}

#[derive(Clone, Copy, Default)]
struct Backlog {
    items: usize,
    /// When the thread took the item that it is on.
    busy_since: Option<Instant>,
}

/// A queue in front of writes.
pub struct Worker<T> {
    queue: SyncSender<Box<T>>,
    backlog: watch::Sender<Backlog>,
}

impl<T> Clone for Worker<T> {
    fn clone(&self) -> Self {
        Self { queue: self.queue.clone(), backlog: self.backlog.clone() }
    }
}

impl<T: Send + 'static> Worker<T> {
    pub fn spawn(mut handle: impl FnMut(T) + Send + 'static) -> Self {
        Self::spawn_periodic(Duration::MAX, move |item| item.into_iter().for_each(&mut handle))
    }

    /// `handle` also gets `None` whenever a `period` passes without an item.
    pub fn spawn_periodic(period: Duration, mut handle: impl FnMut(Option<T>) + Send + 'static) -> Self {
        let (queue, items) = sync_channel::<Box<T>>(MOST_QUEUED);
        let backlog = watch::Sender::new(Backlog::default());
        let progress = backlog.clone();
        // Without a thread the queue is closed, and every item is dropped.
        let _ = std::thread::Builder::new().name("write".into()).spawn(move || {
            loop {
                let item = match items.recv_timeout(period) {
                    Ok(item) => Some(*item),
                    Err(RecvTimeoutError::Timeout) => None,
                    Err(RecvTimeoutError::Disconnected) => return,
                };
                let taken = usize::from(item.is_some());
                progress.send_modify(|backlog| backlog.busy_since = Some(Instant::now()));
                handle(item);
                progress.send_modify(|backlog| *backlog = Backlog { items: backlog.items - taken, busy_since: None });
            }
        });
        Self { queue, backlog }
    }

    pub fn send(&self, item: T) {
        self.backlog.send_modify(|backlog| backlog.items += 1);
        if self.queue.try_send(Box::new(item)).is_err() {
            self.backlog.send_modify(|backlog| backlog.items -= 1);
        }
    }

    pub async fn flush(&self) {
        let _ = self.backlog.subscribe().wait_for(|backlog| backlog.items == 0).await;
    }

    /// Returns false as soon as one item has taken longer than `limit`, so a write that hangs is waited for once.
    pub async fn flush_unless_stuck(&self, limit: Duration) -> bool {
        let mut changes = self.backlog.subscribe();
        loop {
            let Backlog { items, busy_since } = *changes.borrow_and_update();
            if items == 0 {
                return true;
            }
            let deadline = busy_since.unwrap_or_else(Instant::now) + limit;
            if timeout_at(deadline, changes.changed()).await.is_err() {
                return false;
            }
        }
    }
}
