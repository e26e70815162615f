//! The state folder, as a boot uses it. It may be on a file system that hangs, so no call here waits for long.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use tokio::time::timeout;

use super::{Climbs, Places, Record, SavedClimb, Spoiled, Store, logs};
use crate::worker::Worker;

const READ_PATIENCE: Duration = Duration::from_secs(2);
/// Long enough that on a working disk a file is there before we speak of it.
const WRITE_PATIENCE: Duration = Duration::from_secs(1);
/// At the end only our exit waits, and what is not written by then is lost.
const LAST_WRITE_PATIENCE: Duration = Duration::from_secs(4);

type Job = Box<dyn FnOnce() + Send>;

/// What the folder holds for one boot.
#[derive(Default)]
pub struct Stored {
    /// The newest with its key.
    pub record: Option<Record>,
    pub climb: Option<SavedClimb>,
    /// Under any key, newest first.
    pub of_model: Vec<Record>,
    pub spoiling_steps: BTreeSet<String>,
}

pub struct StateFolder {
    /// `None` where there is no home folder.
    places: Option<Places>,
    writer: Option<Worker<Job>>,
    problems: (Sender<String>, Receiver<String>),
    told: Vec<String>,
}

impl StateFolder {
    pub async fn find(given: Option<PathBuf>) -> Self {
        let found = timeout(READ_PATIENCE, tokio::task::spawn_blocking(move || Places::find(given.as_ref()))).await;
        let problems = channel();
        if found.is_err() {
            let _ = problems.0.send("the home folder does not answer, so nothing is remembered".into());
        }
        Self { places: found.ok().and_then(Result::ok).flatten(), writer: None, problems, told: vec![] }
    }

    /// Says where the folder is, if that is not the usual place.
    pub fn unusual_place(&self) -> Option<String> {
        let places = self.places.as_ref()?;
        let (folder, usual) = (places.folder.display(), places.passed_over.as_ref()?.display());
        Some(format!("keeping records in {folder}, because {usual} cannot be written or may not be kept"))
    }

    fn path(&self) -> Option<PathBuf> {
        self.places.as_ref().map(|places| places.folder.clone())
    }

    pub async fn read(&mut self, key: &str, model: &str) -> Stored {
        let Some(places) = self.places.clone() else { return Stored::default() };
        let (key, model, problems) = (key.to_owned(), model.to_owned(), self.problems.0.clone());
        let reading = move || {
            let listing = Store::list(&places, &key);
            listing.warnings().for_each(|warning| drop(problems.send(warning)));
            let all = Store::list(&places, "").records.into_iter().map(|(_, record)| record);
            Stored {
                record: listing.records.into_iter().next().map(|(_, record)| record),
                climb: Climbs::new(&places.folder).read(&key),
                of_model: all.filter(|record| super::is_same_model(&record.model, &model)).collect(),
                spoiling_steps: places.all().flat_map(|folder| Spoiled::new(folder).steps(&model)).collect(),
            }
        };
        let stored = timeout(READ_PATIENCE, tokio::task::spawn_blocking(reading)).await.ok().and_then(Result::ok);
        stored.unwrap_or_else(|| {
            self.complain_of_hang();
            Stored::default()
        })
    }

    pub fn save_spoiling_step(&mut self, model: String, step: String) {
        self.write("remember the step that spoiled the answers", move |folder| Spoiled::new(folder).save(model, step));
    }

    pub fn drop_spoiling_step(&mut self, model: String, step: String) {
        self.write("clear a step of blame", move |folder| remove(&Spoiled::new(folder).path(&model, &step)));
    }

    pub fn save_record(&mut self, record: Record) {
        self.write("remember these flags", move |folder| Store::new(folder).save(&record));
    }

    pub fn save_climb(&mut self, key: String, climb: SavedClimb) {
        self.write("save this climb", move |folder| Climbs::new(folder).save(&key, &climb));
    }

    pub fn drop_climb(&mut self, key: String) {
        self.write("drop the saved climb", move |folder| remove(&Climbs::new(folder).path(&key)));
    }

    /// Returns the log's path once it is there.
    pub async fn save_log(&mut self, launch: u32, text: String) -> Option<PathBuf> {
        let (saved, path) = channel();
        self.write("save the log of this launch", move |folder| {
            logs::save(folder, launch, &text).map(|path| drop(saved.send(path)))
        });
        self.flush().await;
        path.try_recv().ok()
    }

    fn write(&mut self, purpose: &'static str, job: impl FnOnce(&Path) -> io::Result<()> + Send + 'static) {
        let (Some(folder), problems) = (self.path(), self.problems.0.clone()) else { return };
        self.writer.get_or_insert_with(|| Worker::spawn(|job: Job| job())).send(Box::new(move || {
            if let Err(error) = job(&folder) {
                // The error names a temporary file, which would make each complaint a new one.
                let _ = problems.send(format!("cannot {purpose} in {}: {}", folder.display(), error.kind()));
            }
        }));
    }

    pub async fn flush(&self) {
        if let Some(writer) = &self.writer {
            writer.flush_unless_stuck(WRITE_PATIENCE).await;
        }
    }

    pub async fn close(&mut self) {
        if let Some(writer) = &self.writer
            && !writer.flush_unless_stuck(LAST_WRITE_PATIENCE).await
        {
            self.complain_of_hang();
        }
    }

    fn complain_of_hang(&self) {
        if let Some(path) = self.path() {
            let _ = self.problems.0.send(format!("the state folder {} does not answer", path.display()));
        }
    }

    /// Each warning is given once.
    pub fn new_warnings(&mut self) -> Vec<String> {
        let already_told = self.told.len();
        for problem in self.problems.1.try_iter() {
            if !self.told.contains(&problem) {
                self.told.push(problem);
            }
        }
        self.told[already_told..].to_vec()
    }
}

fn remove(path: &Path) -> io::Result<()> {
    if path.exists() { std::fs::remove_file(path) } else { Ok(()) }
}
