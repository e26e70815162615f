//! Launchers start one at a time on each card, because vLLM charges itself whatever the card loses while it loads.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use crate::config::Settings;
use crate::host::{Host, RELEASE_LIMIT, card_names};
use crate::records::{self, Holder, TurnLocks};
use crate::report::{Event, Reporter};
use crate::text;
use crate::vllm::{Command, Flags};
use crate::worker::Worker;

const POLL: Duration = Duration::from_millis(100);
const SIGN_OF_LIFE: Duration = Duration::from_millis(500);
/// A holder that gives no sign of life for this long is suspended.
const SUSPENDED: Duration = Duration::from_secs(30);
const FOLDER_TIMEOUT: Duration = Duration::from_secs(2);

type Job = Box<dyn FnOnce(&mut TurnLocks) + Send>;

/// Dropping it gives up the turn.
#[derive(Default)]
pub struct Turn {
    /// The thread that holds the locks, since the state folder may hang.
    locks: Option<Worker<Job>>,
    /// The cards on which we have our turn, or have decided to do without.
    settled: Vec<String>,
    has_lent: bool,
}

impl Turn {
    /// Returns once `command` may start. It never fails, and does nothing for cards that are already settled.
    ///
    /// The cards are those that `host` read last. It reads them again only after a wait.
    pub async fn take(&mut self, command: &Command, host: &mut Host, settings: &Settings, reporter: &Reporter) {
        let flags = command.flags();
        let cards = card_names::of(flags, host.visible(), &host.install);
        if cards.iter().all(|card| self.settled.contains(card)) {
            return;
        }
        self.locks.get_or_insert_with(|| spawn(settings.state_dir.clone(), own_name(command)));
        let outcome = if starts_with_others(flags) {
            let cards = cards.clone();
            self.ask(move |locks| locks.take_free(&cards)).await.map(|()| false)
        } else {
            self.wait(&cards, settings, reporter).await
        };
        tracing::debug!("turn on {cards:?}; whether it was waited for: {outcome:?}");
        match outcome {
            // The holder may have been killed, or have given up.
            Ok(true) => host.await_release(flags, RELEASE_LIMIT).await,
            Ok(false) => {}
            Err(why) => reporter.note(format!("starting without taking turns: {why}")),
        }
        self.settled = cards;
    }

    pub fn release(&mut self) {
        *self = Self::default();
    }

    /// Lets others start while our launch does nothing on the card.
    pub fn lend(&mut self) {
        self.has_lent = true;
        self.send(TurnLocks::lend);
    }

    /// The launch cannot be held back, so this takes only the cards that are free.
    pub fn take_back(&self) {
        let cards = self.settled.clone();
        if self.has_lent {
            self.send(move |locks| {
                locks.take_back();
                let _ = locks.take_free(&cards);
            });
        }
    }

    /// Whether another server began to start during our launch, which was then charged for that one's memory.
    pub async fn was_overtaken(&self) -> bool {
        self.has_lent && self.ask(|locks| Ok(locks.take_back())).await == Ok(true)
    }

    /// Returns whether it had to wait.
    async fn wait(&self, cards: &[String], settings: &Settings, reporter: &Reporter) -> Result<bool, String> {
        let most_silence = settings.stall_timeout.clamp(4 * SIGN_OF_LIFE, SUSPENDED);
        let longest_turn = settings.spin_timeout.max(settings.stall_timeout);
        let (mut last, mut told) = (None::<Holder>, None);
        let (mut turn_began, mut last_sign) = (Instant::now(), Instant::now());
        loop {
            let cards = cards.to_vec();
            let Some(holder) = self.ask(move |locks| locks.take_all(&cards)).await? else { return Ok(last.is_some()) };
            let name = if holder.name.is_empty() { "another server" } else { &holder.name };
            if last.as_ref().is_none_or(|last| (last.inode, &last.name) != (holder.inode, &holder.name)) {
                turn_began = Instant::now();
            }
            if last.as_ref() != Some(&holder) {
                last_sign = Instant::now();
            }
            // A new holder gets a moment to write its name.
            if (!holder.name.is_empty() || turn_began.elapsed() >= POLL) && told.as_deref() != Some(name) {
                reporter.tell(Event::Waiting { holder: name.into(), card: holder.card.clone() });
                told = Some(name.to_owned());
            }
            let overdue = if last_sign.elapsed() >= most_silence {
                Some(format!("has shown no life for {}", text::duration(most_silence)))
            } else {
                (turn_began.elapsed() >= longest_turn)
                    .then(|| format!("has kept its turn for {}", text::duration(longest_turn)))
            };
            if let Some(why) = overdue {
                reporter.note(format!("{name} {why}, so it is passed over"));
                let holder = holder.clone();
                self.ask(move |locks| locks.pass_over(&holder)).await?;
                (turn_began, last_sign) = (Instant::now(), Instant::now());
            }
            last = Some(holder);
            sleep(POLL).await;
        }
    }

    fn send(&self, job: impl FnOnce(&mut TurnLocks) + Send + 'static) {
        if let Some(locks) = &self.locks {
            locks.send(Box::new(job));
        }
    }

    async fn ask<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut TurnLocks) -> io::Result<T> + Send + 'static,
    ) -> Result<T, String> {
        let (reply, answer) = oneshot::channel();
        self.send(move |locks| drop(reply.send(job(locks))));
        match timeout(FOLDER_TIMEOUT, answer).await {
            Ok(Ok(outcome)) => outcome.map_err(|error| format!("no lock can be had in the state folder ({error})")),
            Ok(Err(_)) => Err("there is no state folder".into()),
            Err(_) => Err("the lock in the state folder is too slow".into()),
        }
    }
}

fn spawn(given_dir: Option<PathBuf>, name: String) -> Worker<Job> {
    let mut locks = None;
    Worker::spawn_periodic(SIGN_OF_LIFE, move |job: Option<Job>| {
        let open = || records::state_dir(given_dir.as_ref()).map(|folder| TurnLocks::new(&folder, name.clone()));
        let Some(locks) = locks.get_or_insert_with(open) else { return };
        if let Some(job) = job {
            job(locks);
        }
        locks.show_life();
    })
}

/// In a container every launcher may be process 1, so the host name goes with it.
fn own_name(command: &Command) -> String {
    format!("{} (pid {} on {})", text::shorten(&command.model_name(), 100), std::process::id(), crate::host::name())
}

/// Whether this server comes up only together with other launchers', which would give up on one that waits.
fn starts_with_others(flags: &Flags) -> bool {
    let transfer = flags.json("kv-transfer-config");
    flags.is_one_node_of_several()
        || flags.text("distributed-executor-backend") == Some("external_launcher")
        || transfer.get("kv_parallel_size").and_then(serde_json::Value::as_u64).is_some_and(|size| size > 1)
}
