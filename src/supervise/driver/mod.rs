//! Carries out the climb: launches, watches, tells, and asks the ladder what comes next.

mod comparison;
mod died;
mod failed;
mod killed;
mod proof;
mod ready;

use std::io::ErrorKind;
use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Duration;

use tokio::time::sleep;

use self::comparison::Suspect;
use super::boot::Boot;
use super::launch::Launch;
use super::signals::{self, Signals};
use super::starting::{self, Start};
use super::supervisor::Supervisor;
use super::timeline::Timeline;
use crate::detect::{Cause, Diagnosis, Sign};
use crate::exit;
use crate::host::install::Install;
use crate::host::{self, ports};
use crate::ladder::{Attempt, Change, Climb, Decision, Verdict, VerdictKind};
use crate::records::{FlagSet, Import, Record};
use crate::report::{Event, Reporter, Tried, ledger};
use crate::vllm::secrets::{self, Redactor};
use crate::vllm::{Command, Endpoint, Flags};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    Serve,
    /// Prove the server with a request, and stop it.
    Find,
}

/// Returns the exit code and, for `find`, what was found.
pub async fn drive(
    goal: Goal,
    command: Command,
    install: Install,
    import: Option<Import>,
    mut supervisor: Supervisor,
) -> (u8, Option<Record>) {
    let timeline = Timeline::begin();
    let Supervisor { settings, reporter, signals, .. } = &mut supervisor;
    let preparing = Box::pin(Boot::prepare(command, install, import.as_ref(), settings, reporter, true));
    let (code, found) = match or_stopped(signals, reporter, preparing).await {
        Break(code) => (code, None),
        Continue(boot) => {
            let mut driver = Driver::new(goal, boot, &mut supervisor, timeline);
            let code = driver.run().await;
            let Driver { mut boot, found, .. } = driver;
            boot.turn.release();
            let Supervisor { signals, reporter, .. } = &mut supervisor;
            tokio::select! {
                () = boot.remembered.folder.close() => {}
                () = async { signals.asked(1).await; sleep(Duration::from_secs(1)).await } => {}
            }
            boot.tell_warnings(reporter);
            (code, found)
        }
    };
    Supervisor::await_reader(&mut supervisor.signals, &supervisor.sinks, supervisor.reporter.flush()).await;
    signals::reap();
    // A script must not go on as if `find` had found something.
    let is_cut_short = goal == Goal::Find && code == exit::OK && found.is_none();
    match supervisor.signals.stopped_by() {
        Some((_, signal)) if is_cut_short => (exit::killed_by(signal), None),
        _ => (code, found),
    }
}

/// Runs `work` while no launch is alive. A request to stop ends the boot instead.
async fn or_stopped<T>(
    signals: &mut Signals,
    reporter: &Reporter,
    work: impl Future<Output = T>,
) -> ControlFlow<u8, T> {
    if let Some(outcome) = signals.unless_stopped(work).await {
        return Continue(outcome);
    }
    announce_stop(signals, reporter);
    reporter.tell(Event::Stopped { reason: stop_reason(signals) });
    Break(exit::OK)
}

fn announce_stop(signals: &Signals, reporter: &Reporter) {
    if signals.stopped_by().is_some() {
        reporter.tell(Event::Stopping { reason: stop_reason(signals) });
    }
}

fn stop_reason(signals: &Signals) -> String {
    format!("got {}", signals.stopped_by().map_or("a signal", |(name, _)| name))
}

/// The next decision, or our exit code.
type Next = ControlFlow<u8, Decision>;

struct Driver<'a> {
    goal: Goal,
    boot: Boot,
    supervisor: &'a mut Supervisor,
    /// The launch in force, or the last one.
    attempt: Attempt,
    timeline: Timeline,
    /// Of this boot. A relaunch after the server has served begins another.
    launches: u32,
    tried: Vec<Tried>,
    suspects: Vec<Suspect>,
    /// Whether the changes of the launch in force have served in this boot, and so need no load proof again.
    has_served_with_changes: bool,
    found: Option<Record>,
}

impl<'a> Driver<'a> {
    fn new(goal: Goal, boot: Boot, supervisor: &'a mut Supervisor, timeline: Timeline) -> Self {
        let (mut attempt, suspects) = (boot.climb.attempt(), Suspect::left_over(&boot));
        // Only a replay's changes have been told.
        if !boot.climb.is_replay() {
            attempt.changes.clear();
        }
        Self {
            goal,
            boot,
            supervisor,
            attempt,
            timeline,
            launches: 0,
            tried: vec![],
            suspects,
            has_served_with_changes: false,
            found: None,
        }
    }

    async fn run(&mut self) -> u8 {
        let mut decision = self.boot.climb.first();
        loop {
            ledger::trace(&self.boot.climb);
            self.tell_notes();
            let next = match decision {
                Decision::Launch(attempt) => self.launch(attempt).await,
                Decision::Stop(verdict) => Break(self.give_up_with_verdict(verdict, exit::FAILED)),
            };
            match next {
                Continue(following) => decision = following,
                Break(code) => return code,
            }
        }
    }

    async fn launch(&mut self, attempt: Attempt) -> Next {
        if self.is_one_node() && !self.tried.is_empty() {
            return Break(self.refuse_relaunch(&attempt));
        }
        let attempt = self.after_killed_boots(attempt)?;
        if !self.take_cards(&attempt.command).await? {
            return Continue(self.do_without_card(&Diagnosis::default()));
        }
        let endpoint = Endpoint::of(attempt.command.flags()).filter(|_| self.boot.host.knows_command);
        if let Some(obstacle) = endpoint.and_then(|endpoint| ports::obstacle(&endpoint.address)) {
            let hint = "free it, or give vLLM another address";
            return Break(self.give_up(exit::TRY_LATER, obstacle, vec![hint.into()]));
        }
        self.announce(attempt);
        self.note_start().await;
        self.timeline.launch();
        let mut launch = match Launch::spawn(self.launches, &self.boot.host, &self.attempt, self.supervisor).await {
            Ok(launch) => launch,
            Err(error) => {
                self.boot.remembered.folder.drop_start();
                let is_passing = [ErrorKind::WouldBlock, ErrorKind::OutOfMemory].contains(&error.kind());
                let (code, hint) = if is_passing {
                    (exit::TRY_LATER, "the host is short of memory or of processes; free some, or raise the limit")
                } else {
                    (exit::NO_VLLM, "check that it is executable, and that the interpreter on its first line exists")
                };
                let reason = format!("cannot start {}: {error}", self.boot.host.install.words[0].display());
                return Break(self.give_up(code, reason, vec![hint.into()]));
            }
        };
        let start = starting::watch(&mut launch, &mut self.boot, &mut self.timeline, self.supervisor).await;
        self.boot.remembered.folder.drop_start();
        launch.relay.observed().output.stop_reading();
        match start {
            Start::Ready(client) => Box::pin(self.on_ready(launch, client)).await,
            Start::Stop(signal) => self.stop(launch, signal, false).await,
            Start::Failed => self.on_failure(launch, None).await,
            Start::Missed(failure) => self.on_failure(launch, Some(*failure)).await,
            Start::Restart(better) => self.restart(launch, *better).await,
            Start::Stalled(reason) => self.on_stall(launch, reason).await,
            Start::PortLost(holder) => {
                self.end(&mut launch).await?;
                let reason = format!("{holder} began to listen on vLLM's address while it was starting");
                Break(self.give_up(exit::TRY_LATER, reason, vec![]))
            }
        }
    }

    /// Ends a launch that would work, for a better one.
    async fn restart(&mut self, mut launch: Launch, better: Climb) -> Next {
        self.boot.climb = better;
        self.save_climb(None).await;
        self.end(&mut launch).await?;
        self.take_turn_again().await?;
        self.await_memory(None).await?;
        Continue(Decision::Launch(self.boot.climb.attempt()))
    }

    fn is_one_node(&self) -> bool {
        self.boot.climb.typed().flags().is_one_node_of_several()
    }

    /// Whether a launch that showed nothing may be made again.
    fn may_repeat(&self) -> bool {
        self.launches < self.supervisor.settings.ladder.max_launches && !self.is_one_node()
    }

    /// The other nodes have died with this one, and would not join it again.
    fn refuse_relaunch(&mut self, next: &Attempt) -> u8 {
        let settings: Vec<_> = next.changes.iter().map(Change::setting).collect();
        let flags = if settings.is_empty() { "your own flags".into() } else { format!("`{}`", settings.join(" ")) };
        let reason = "this is one node of several, and cannot be relaunched alone";
        self.give_up(exit::SERVER_DIED, reason.into(), vec![format!("restart every node with {flags}")])
    }

    /// Waits for a server that began to start while our launch was downloading. Returns whether there was one.
    async fn take_turn_again(&mut self) -> ControlFlow<u8, bool> {
        let was_overtaken = self.boot.turn.was_overtaken().await;
        if was_overtaken {
            self.boot.turn.release();
            self.take_turn(&self.attempt.command.clone()).await?;
        }
        Continue(was_overtaken)
    }

    /// Claims the cards of this launch and takes our turn on them. Returns whether those that a step added are still idle.
    async fn take_cards(&mut self, command: &Command) -> ControlFlow<u8, bool> {
        let (flags, boot) = (command.flags(), &mut self.boot);
        let is_spread = flags.ranks() > boot.climb.typed().flags().ranks();
        boot.cards.claim(flags, &boot.host, &mut boot.remembered.folder).await;
        if !boot.update_cards(flags) {
            return Continue(false);
        }
        self.take_turn(command).await?;
        if is_spread {
            self.boot.host.read_gpus(flags).await;
        }
        Continue(self.boot.update_cards(flags))
    }

    /// What the logs so far show of a neighbour may be of the card that is lost, so the climb begins anew.
    fn do_without_card(&mut self, log: &Diagnosis) -> Decision {
        self.supervisor
            .reporter
            .note("another process has taken one of the added GPUs, so the model is not spread over it");
        self.boot.climb.start_again(log)
    }

    async fn take_turn(&mut self, command: &Command) -> ControlFlow<u8> {
        let Supervisor { settings, reporter, signals, has_served, .. } = &mut *self.supervisor;
        let turn = self.boot.turn.take(command, &mut self.boot.host, settings, reporter);
        or_stopped(signals, reporter, reporter.systemd.keeping_alive(*has_served, turn)).await
    }

    /// The decision after a failure, once a neighbour that caused it has had its time to leave.
    async fn after_wait_for_card(&mut self, log: &Diagnosis, was_released: bool) -> Next {
        let may_wait = !was_released && self.may_repeat() && !self.boot.hidden_limit.is_known;
        let Supervisor { settings, reporter, signals, has_served, .. } = &mut *self.supervisor;
        let wait = async { may_wait && self.boot.wait_for_card(Some(log), settings, reporter).await };
        let has_left =
            or_stopped(signals, reporter, reporter.systemd.keeping_alive(*has_served, Box::pin(wait))).await?;
        let climb = &mut self.boot.climb;
        Continue(if has_left { climb.start_again(log) } else { climb.after_failure(log, was_released) })
    }

    fn tell_notes(&mut self) {
        for note in self.boot.climb.take_notes() {
            self.supervisor.reporter.note(note);
        }
    }

    fn announce(&mut self, attempt: Attempt) {
        let reporter = &self.supervisor.reporter;
        let is_new = |change: &&Change| {
            !self.attempt.changes.iter().any(|earlier| (&earlier.step, &earlier.args) == (&change.step, &change.args))
        };
        for change in attempt.changes.iter().filter(is_new) {
            reporter.tell(Event::Change(change.without_secrets()));
        }

        // What has served says nothing of other flags.
        if !self.attempt.changes.iter().map(|it| &it.args).eq(attempt.changes.iter().map(|it| &it.args)) {
            (self.boot.promised_context, self.has_served_with_changes) = (None, false);
        }
        self.launches += 1;
        let FlagSet { args, env, changes, .. } = FlagSet::of(&attempt.command, &attempt.changes);
        let program = crate::shell::join(attempt.command.form().program());
        reporter.tell(Event::Launch { launch: self.launches, program, args, env, changes });
        self.attempt = attempt;
    }

    fn flags(&self) -> Flags {
        self.attempt.command.flags().clone()
    }

    fn redactor(&self, launch: &Launch) -> Redactor {
        let server = launch.server.as_ref();
        let commands = [&self.attempt.command].into_iter().chain(server.map(|server| &server.command));
        let variables = host::variables()
            .chain(self.attempt.env())
            .chain(secrets::in_wrapper(&self.boot.host.install.text_words()))
            .chain(server.iter().flat_map(|server| server.variables.clone()));
        Redactor::new(commands, variables)
    }

    /// After a server has been up, its record is what the next boot starts from.
    async fn save_climb(&mut self, failure: Option<&Diagnosis>) {
        if !self.supervisor.has_served {
            // A first launch downloads the model, and the key changes with that.
            self.boot.host.identify_files(self.boot.climb.typed()).await;
            self.boot.save_climb(&self.supervisor.settings, failure);
        }
    }

    /// Ends the launch, and everything else if we were asked to stop meanwhile.
    async fn end(&mut self, launch: &mut Launch) -> ControlFlow<u8> {
        launch.end(self.supervisor).await;
        self.stop_if_asked().await
    }

    /// Ends the boot if a request to stop has come.
    async fn stop_if_asked(&mut self) -> ControlFlow<u8> {
        or_stopped(&mut self.supervisor.signals, &self.supervisor.reporter, async {}).await
    }

    async fn stop(&mut self, mut launch: Launch, signal: i32, is_serving: bool) -> Next {
        announce_stop(&self.supervisor.signals, &self.supervisor.reporter);
        // It may have begun to serve since we last asked.
        let is_serving = is_serving || launch.diagnosis().shows(Sign::AboutToListen);
        launch.ask_to_stop(signal, is_serving, self.supervisor).await;
        launch.end(self.supervisor).await;
        self.supervisor.reporter.tell(Event::Stopped { reason: stop_reason(&self.supervisor.signals) });
        Break(exit::OK)
    }

    fn give_up_with_verdict(&mut self, verdict: Verdict, vllms_code: u8) -> u8 {
        self.tell_notes();
        self.drop_suspects();
        self.boot.remembered.drop_climb();
        let exit_code = match verdict.kind {
            VerdictKind::TryLater => exit::TRY_LATER,
            _ if self.supervisor.has_served => exit::SERVER_DIED,
            VerdictKind::DoesNotFit => exit::DOES_NOT_FIT,
            VerdictKind::VllmsOwn => vllms_code,
        };
        let holders = self.boot.host.holders(&self.flags()).filter(|_| verdict.kind == VerdictKind::TryLater);
        let Verdict { reason, missing_gib, hints, cause, .. } = verdict;
        let reason = if let Some(holders) = holders { format!("{reason}; {holders}") } else { reason };
        let tried = std::mem::take(&mut self.tried);
        self.supervisor.reporter.tell(Event::GaveUp { exit_code, cause, reason, missing_gib, hints, tried });
        exit_code
    }

    fn give_up(&mut self, exit_code: u8, reason: String, hints: Vec<String>) -> u8 {
        let tried = std::mem::take(&mut self.tried);
        let cause = tried.last().map_or(Cause::Other, |tried| tried.cause);
        self.supervisor.reporter.tell(Event::GaveUp { exit_code, cause, reason, missing_gib: None, hints, tried });
        exit_code
    }
}
