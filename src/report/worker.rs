//! A queue in front of writes that may block.

use std::sync::mpsc::{SyncSender, sync_channel};

use tokio::sync::watch;

/// Beyond this, items are dropped rather than held. It takes hours of a blocked reader to get here.
const MOST_QUEUED: usize = 4096;

pub struct Worker<T> {
    queue: SyncSender<Box<T>>,
    pending: watch::Sender<usize>,
}

impl<T> Clone for Worker<T> {
    fn clone(&self) -> Self {
        Self { queue: self.queue.clone(), pending: self.pending.clone() }
    }
}

impl<T: Send + 'static> Worker<T> {
    pub fn spawn(mut handle: impl FnMut(T) + Send + 'static) -> Self {
        let (queue, items) = sync_channel::<Box<T>>(MOST_QUEUED);
        let pending = watch::Sender::new(0);
        let done = pending.clone();
        // Without a thread the queue is closed, and every item is dropped.
        let _ = std::thread::Builder::new().name("report".into()).spawn(move || {
            for item in items {
                handle(*item);
                done.send_modify(|count| *count -= 1);
            }
        });
        Self { queue, pending }
    }

    pub fn send(&self, item: T) {
        self.pending.send_modify(|count| *count += 1);
        if self.queue.try_send(Box::new(item)).is_err() {
            self.pending.send_modify(|count| *count -= 1);
        }
    }

    pub async fn flush(&self) {
        let _ = self.pending.subscribe().wait_for(|count| *count == 0).await;
    }
}
