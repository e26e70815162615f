//! The view that `vllm-ladder status` reads. A launch does not depend on it, so it fails in silence.

use std::path::PathBuf;
use std::sync::mpsc::Sender;

use super::Event;
use crate::detect::Phase;
use crate::host;
use crate::records::{self, Instance, Time};
use crate::worker::Worker;

pub enum Update {
    Begin,
    /// With a channel that closes once the file reflects it.
    Event(Box<Event>, Sender<()>),
    End,
}

pub fn writer(given_dir: Option<PathBuf>, model: String) -> Worker<Update> {
    let mut instance = Instance {
        model,
        url: None,
        phase: Phase::Starting.to_string(),
        served: None,
        worth: None,
        changes: vec![],
        launch: 0,
        pid: std::process::id(),
        host: host::name(),
        started_at: Time::now(),
    };
    let mut file = None;
    let writer = Worker::spawn(move |update: Update| {
        let _reflected = match update {
            Update::Begin => {
                file = records::state_dir(given_dir.as_ref()).map(|folder| records::instance_file(&folder));
                None
            }
            Update::End => {
                file = None;
                return;
            }
            Update::Event(event, reflected) if apply(&event, &mut instance) => Some(reflected),
            Update::Event(..) => return,
        };
        if let Some(file) = &mut file {
            let _ = file.write(&instance);
        }
    });
    writer.send(Update::Begin);
    writer
}

/// Returns whether the event bears on the status.
fn apply(event: &Event, instance: &mut Instance) -> bool {
    instance.phase = match event {
        Event::Waiting { .. } | Event::WaitingForCard { .. } => "waiting".into(),
        Event::Launch { launch, changes, .. } => {
            (instance.launch, instance.changes) = (*launch, changes.clone());
            Phase::Starting.to_string()
        }
        Event::Phase { phase, .. } => phase.to_string(),
        Event::Failed { .. } => {
            (instance.url, instance.served, instance.worth) = (None, None, None);
            "relaunching".into()
        }
        Event::Ready { url, served, worth, changes, .. } => {
            instance.worth = Some(*worth);
            (instance.url, instance.served, instance.changes) = (url.clone(), Some(*served), changes.clone());
            Phase::Serving.to_string()
        }
        Event::Stopping { .. } => "stopping".into(),
        _ => return false,
    };
    true
}
