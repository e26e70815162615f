//! What outlasts the launches of a boot: the settings, our output and our signals.

use std::time::Duration;

use tokio::time::sleep;

use super::signals::Signals;
use crate::config::Settings;
use crate::report::{Reporter, Sinks};

/// Once asked to stop, we wait no longer than this for a reader that takes nothing.
const READER_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Supervisor {
    pub settings: Settings,
    pub reporter: Reporter,
    pub sinks: Sinks,
    pub signals: Signals,
    pub has_served: bool,
}

impl Supervisor {
    /// Waits for output to reach a slow reader: without limit, until we are asked to stop.
    pub async fn await_reader(signals: &mut Signals, sinks: &Sinks, done: impl Future<Output = ()>) {
        let given_up = async {
            signals.asked(1).await;
            let mut written = None;
            while written.replace(sinks.written()) != Some(sinks.written()) {
                tokio::select! {
                    () = signals.asked(2) => return sleep(Duration::from_millis(200)).await,
                    () = sleep(READER_TIMEOUT) => {}
                }
            }
        };
        tokio::select! {
            biased;
            () = done => {}
            () = given_up => {}
        }
    }
}
