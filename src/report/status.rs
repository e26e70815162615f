//! The view that `vllm-ladder status` reads. A launch does not depend on it, so it fails in silence.

use std::path::PathBuf;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::Event;
use crate::detect::Phase;
use crate::records::{self, Ending, Endings, Instance, Time};
use crate::vllm::{Command, Endpoint};
use crate::worker::Worker;
use crate::{exit, host};

/// The file is written this often, so that its time tells when a launcher was killed.
const PERIOD: Duration = Duration::from_secs(60);
pub const RELAUNCHING: &str = "relaunching";
pub const ENDED: &str = "ended";

/// This launcher's entry, as of the last event.
#[derive(Clone)]
pub struct Entry(Arc<Mutex<Instance>>);

pub enum Update {
    Begin,
    /// The channel closes once the file reflects the entry.
    Changed {
        _written: Sender<()>,
    },
    End(Option<Ending>),
}

impl Entry {
    pub fn new(command: &Command) -> Self {
        Self(Arc::new(Mutex::new(Instance {
            model: command.model_name(),
            address: address(command),
            url: None,
            phase: Phase::Starting.to_string(),
            served: None,
            cost: None,
            changes: vec![],
            upgrade_loss: None,
            launch: 0,
            pid: std::process::id(),
            host: host::name(),
            started_at: Time::now(),
            last_ending: None,
        })))
    }

    pub fn get(&self) -> MutexGuard<'_, Instance> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns whether the event bears on the status.
    pub fn apply(&self, event: &Event) -> bool {
        let instance = &mut *self.get();
        instance.phase = match event {
            Event::Waiting { .. } | Event::WaitingForCard { .. } => "waiting".into(),
            Event::Launch { launch, changes, .. } => {
                (instance.launch, instance.changes) = (*launch, changes.clone());
                Phase::Starting.to_string()
            }
            Event::Phase { phase, .. } => phase.to_string(),
            Event::Failed { .. } => {
                (instance.url, instance.served, instance.cost) = (None, None, None);
                RELAUNCHING.into()
            }
            Event::Ready { url, served, cost, changes, upgrade_loss, .. } => {
                (instance.url, instance.served, instance.cost) = (url.clone(), Some(*served), Some(*cost));
                (instance.changes, instance.upgrade_loss) = (changes.clone(), upgrade_loss.clone());
                Phase::Serving.to_string()
            }
            Event::Unresponsive { unresponsive: true, .. } => "hung".into(),
            Event::Unresponsive { .. } => Phase::Serving.to_string(),
            Event::Stopping { .. } => "stopping".into(),
            Event::Stopped { .. } | Event::GaveUp { .. } => ENDED.into(),
            _ => return false,
        };
        true
    }

    /// The ending that this event tells of, if any.
    pub fn ending(&self, event: &Event) -> Option<Ending> {
        let (exit_code, cause, reason, log) = match event {
            Event::Stopped { reason } => (exit::OK, None, format!("stopped: {reason}"), None),
            Event::GaveUp { exit_code, cause, reason, tried, .. } => {
                (*exit_code, Some(*cause), reason.clone(), tried.last().and_then(|tried| tried.log.clone()))
            }
            _ => return None,
        };
        let Instance { model, address, .. } = self.get().clone();
        Some(Ending { model, address, ended_at: Time::now(), exit_code: Some(exit_code), cause, reason, log })
    }
}

pub fn address(command: &Command) -> Option<String> {
    Endpoint::of(command.flags()).map(|endpoint| endpoint.address.to_string())
}

/// For a boot that ends before it has a reporter.
pub fn note_refusal(given_dir: Option<&PathBuf>, command: &Command, error: &exit::Error) {
    let ending = Ending {
        model: command.model_name(),
        address: address(command),
        ended_at: Time::now(),
        exit_code: Some(error.code),
        cause: None,
        reason: error.message.clone(),
        log: None,
    };
    let _ = records::state_dir(given_dir).map(|folder| Endings::new(&folder).save(&ending));
}

pub fn writer(given_dir: Option<PathBuf>, entry: Entry) -> Worker<Update> {
    let mut place = None;
    let writer = Worker::spawn_periodic(PERIOD, move |update: Option<Update>| {
        // `update` is only borrowed, so that its channel stays open until the file is written.
        match &update {
            Some(Update::Begin) => {
                place = records::state_dir(given_dir.as_ref())
                    .map(|folder| (records::instance_file(&folder), Endings::new(&folder)));
                let Instance { model, address, .. } = entry.get().clone();
                let last_ending = place.as_ref().and_then(|(_, endings)| endings.read(&model, address.as_deref()));
                entry.get().last_ending = last_ending;
            }
            Some(Update::End(ending)) => {
                if let (Some((_, endings)), Some(ending)) = (&place, ending) {
                    let _ = endings.save(ending);
                }
                // Dropping the file removes it.
                place = None;
            }
            Some(Update::Changed { .. }) | None => {}
        }
        if let Some((file, _)) = &mut place {
            let instance = entry.get().clone();
            let _ = file.write(&instance);
        }
    });
    writer.send(Update::Begin);
    writer
}
