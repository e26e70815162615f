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
const FOLDER_PATIENCE: Duration = Duration::from_secs(2);

struct Request {
    cards: Vec<String>,
    takes_only_free: bool,
    reply: oneshot::Sender<io::Result<Option<Holder>>>,
}

/// Dropping it gives up the turn.
#[derive(Default)]
pub struct Turn {
    /// The thread that holds the locks, since the state folder may hang.
    locks: Option<Worker<Request>>,
    /// The cards on which we have our turn, or have decided to do without.
    settled: Vec<String>,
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
            self.ask(&cards, true).await.map(|_| false)
        } else {
            self.wait(&cards, settings, reporter).await
        };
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

    /// Returns whether it had to wait.
    async fn wait(&self, cards: &[String], settings: &Settings, reporter: &Reporter) -> Result<bool, String> {
        let most_silence = settings.stall_timeout.clamp(4 * SIGN_OF_LIFE, SUSPENDED);
        let longest_turn = settings.spin_timeout.max(settings.stall_timeout);
        let (mut last, mut told) = (None::<Holder>, None);
        let (mut turn_began, mut last_sign) = (Instant::now(), Instant::now());
        while let Some(holder) = self.ask(cards, false).await? {
            let name = if holder.name.is_empty() { "another server" } else { &holder.name };
            if last.as_ref().is_none_or(|last| last.name != holder.name) {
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
            if last_sign.elapsed() >= most_silence {
                let why = format!("{name} has shown no life for {}", text::duration(most_silence));
                return self.go_ahead(cards, why).await;
            }
            if turn_began.elapsed() >= longest_turn {
                let why = format!("{name} has kept its turn for {}", text::duration(longest_turn));
                return self.go_ahead(cards, why).await;
            }
            last = Some(holder);
            sleep(POLL).await;
        }
        Ok(last.is_some())
    }

    async fn go_ahead(&self, cards: &[String], why: String) -> Result<bool, String> {
        self.ask(cards, true).await?;
        Err(why)
    }

    async fn ask(&self, cards: &[String], takes_only_free: bool) -> Result<Option<Holder>, String> {
        let (reply, answer) = oneshot::channel();
        if let Some(locks) = &self.locks {
            locks.send(Request { cards: cards.to_vec(), takes_only_free, reply });
        }
        match timeout(FOLDER_PATIENCE, answer).await {
            Ok(Ok(outcome)) => outcome.map_err(|error| format!("no lock can be had in the state folder ({error})")),
            Ok(Err(_)) => Err("there is no state folder".into()),
            Err(_) => Err("the lock in the state folder is too slow".into()),
        }
    }
}

fn spawn(given_dir: Option<PathBuf>, name: String) -> Worker<Request> {
    let mut locks = None;
    Worker::spawn_periodic(SIGN_OF_LIFE, move |request: Option<Request>| {
        let open = || records::state_dir(given_dir.as_ref()).map(|folder| TurnLocks::new(&folder, name.clone()));
        let Some(locks) = locks.get_or_insert_with(open) else { return };
        let Some(Request { cards, takes_only_free, reply }) = request else { return locks.show_life() };
        let _ =
            reply.send(if takes_only_free { locks.take_free(&cards).map(|()| None) } else { locks.take_all(&cards) });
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
