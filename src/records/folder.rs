//! The state folder, as a boot uses it. It may be on a file system that hangs, so no call here waits for long.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::claims::Claim;
use super::locked_file::LockedFile;
use super::starts::Starts;
use super::{Climbs, Key, Note, Places, Record, SavedClimb, Spoiled, Start, Store, logs};
use crate::vllm::Command;
use crate::worker::{Worker, run_within};

const READ_TIMEOUT: Duration = Duration::from_secs(2);
/// Long enough that on a working disk a file is there before we speak of it.
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);
/// At the end only our exit waits, and what is not written by then is lost.
const LAST_WRITE_TIMEOUT: Duration = Duration::from_secs(4);

type Job = Box<dyn FnOnce() + Send>;

/// What the folder holds for one boot.
#[derive(Default)]
pub struct Stored {
    /// The newest with its key.
    pub record: Option<Record>,
    /// With the key that it was found under.
    pub climb: Option<(String, SavedClimb)>,
    /// Under any key, newest first.
    pub of_model: Vec<Record>,
    pub notes: Vec<Note>,
    pub killed_starts: Vec<Start>,
}

pub struct StateFolder {
    /// `None` where there is no home folder.
    places: Option<Places>,
    writer: Option<Worker<Job>>,
    /// Jobs on other threads report here, and [`Self::new_warnings`] collects that from `reported`.
    problems: Sender<String>,
    reported: Receiver<String>,
    told: Vec<String>,
    /// Holds the note on the launch that is starting.
    start: Option<Receiver<LockedFile>>,
    claim: Option<Arc<Mutex<Claim>>>,
}

impl StateFolder {
    pub async fn find(given: Option<PathBuf>) -> Self {
        let found = run_within(READ_TIMEOUT, move || Places::find(given.as_ref())).await;
        let (problems, reported) = channel();
        if found.is_none() {
            let _ = problems.send("the home folder does not answer, so nothing is remembered".into());
        }
        let places = found.flatten();
        let claim = places.as_ref().map(|places| Arc::new(Mutex::new(Claim::new(&places.folder))));
        Self { places, writer: None, problems, reported, told: vec![], start: None, claim }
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

    pub async fn read(&mut self, key: &Key, command: &Command) -> Stored {
        let Some(places) = self.places.clone() else { return Stored::default() };
        let (keys, command, problems) = (key.all(), command.clone(), self.problems.clone());
        let reading = move || {
            let record_under = |key: &String| {
                let listing = Store::list(&places, key);
                listing.warnings().for_each(|warning| drop(problems.send(warning)));
                listing.records.into_iter().next().map(|(_, record)| record)
            };
            let all = Store::list(&places, "").records.into_iter().map(|(_, record)| record);
            let notes = places.all().flat_map(|folder| Spoiled::new(folder).about(&command));
            let model = command.model_name();
            Stored {
                record: keys.iter().find_map(record_under),
                climb: keys.iter().find_map(|key| Some((key.clone(), Climbs::new(&places.folder).read(key)?))),
                of_model: all.filter(|record| super::is_same_model(&record.model, &model)).collect(),
                notes: notes.map(|(_, note)| note).collect(),
                killed_starts: Starts::new(&places.folder).killed(&keys[0]),
            }
        };
        run_within(READ_TIMEOUT, reading).await.unwrap_or_else(|| {
            self.complain_of_hang();
            Stored::default()
        })
    }

    /// Claims `ours`, if given, and returns those of `wanted` that other launchers hold or wait for.
    pub async fn claim(&mut self, ours: Option<Vec<String>>, wanted: Vec<String>) -> Vec<String> {
        let (claim, (found, taken)) = (self.claim.clone(), channel());
        self.enqueue(move |_| {
            if let Some(mut claim) = claim.as_ref().and_then(|claim| claim.lock().ok()) {
                if let Some(cards) = ours {
                    claim.set(&cards);
                }
                let _ = found.send(claim.of_others(wanted));
            }
        });
        self.flush().await;
        taken.try_recv().unwrap_or_default()
    }

    pub fn save_spoiling_step(&mut self, command: Command, step: String, is_suspicion: bool) {
        self.write("remember the step that spoiled the answers", move |folder| {
            Spoiled::new(folder).save(&command, step, is_suspicion)
        });
    }

    pub fn drop_spoiling_step(&mut self, command: Command, step: String) {
        self.write("clear a step of blame", move |folder| Spoiled::new(folder).remove(&command, &step));
    }

    /// `former_key` is that of a record which this one replaces.
    pub fn save_record(&mut self, record: Record, former_key: Option<String>) {
        self.write("remember these flags", move |folder| {
            let store = Store::new(folder);
            store.save(&record)?;
            former_key.map_or(Ok(()), |key| store.remove(&key))
        });
    }

    /// Returns once the note is there. A failure is not reported, since the next write will meet it too.
    pub async fn note_start(&mut self, start: Start) {
        let (noted, note) = channel();
        self.start = Some(note);
        self.enqueue(move |folder| {
            if let Ok(file) = Starts::new(folder).note(&start) {
                let _ = noted.send(file);
            }
        });
        self.flush().await;
    }

    /// The start has ended, and we are alive.
    pub fn drop_start(&mut self) {
        let note = self.start.take();
        self.enqueue(move |_| drop(note));
    }

    pub fn forget_killed_starts(&mut self, key: String) {
        self.enqueue(move |folder| Starts::new(folder).forget_killed(&key));
    }

    pub fn save_climb(&mut self, key: String, climb: SavedClimb) {
        self.write("save this climb", move |folder| Climbs::new(folder).save(&key, &climb));
    }

    pub fn drop_climb(&mut self, key: String) {
        self.write("drop the saved climb", move |folder| Climbs::new(folder).remove(&key));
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

    /// Enqueues a job whose failure is worth a warning.
    fn write(&mut self, purpose: &'static str, job: impl FnOnce(&Path) -> io::Result<()> + Send + 'static) {
        let problems = self.problems.clone();
        self.enqueue(move |folder| {
            if let Err(error) = job(folder) {
                // The error names a temporary file, which would make each complaint a new one.
                let _ = problems.send(format!("cannot {purpose} in {}: {}", folder.display(), error.kind()));
            }
        });
    }

    /// Runs the job on the writer's thread, if there is a folder.
    fn enqueue(&mut self, job: impl FnOnce(&Path) + Send + 'static) {
        let Some(folder) = self.path() else { return };
        self.writer.get_or_insert_with(|| Worker::spawn(|job: Job| job())).send(Box::new(move || job(&folder)));
    }

    pub async fn flush(&self) {
        if let Some(writer) = &self.writer {
            writer.flush_unless_stuck(WRITE_TIMEOUT).await;
        }
    }

    pub async fn close(&mut self) {
        let claim = self.claim.take();
        self.enqueue(move |_| drop(claim));
        if let Some(writer) = &self.writer
            && !writer.flush_unless_stuck(LAST_WRITE_TIMEOUT).await
        {
            self.complain_of_hang();
        }
    }

    fn complain_of_hang(&self) {
        if let Some(path) = self.path() {
            let _ = self.problems.send(format!("the state folder {} does not answer", path.display()));
        }
    }

    /// Each warning is given once.
    pub fn new_warnings(&mut self) -> Vec<String> {
        let already_told = self.told.len();
        for problem in self.reported.try_iter() {
            if !self.told.contains(&problem) {
                self.told.push(problem);
            }
        }
        self.told[already_told..].to_vec()
    }
}
