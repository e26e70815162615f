//! The climb as a state machine: diagnoses go in, and launches or a verdict come out.

mod choose;
pub mod forecast;
mod miss;
mod neighbour;
mod outlook;
mod proof;
mod refit;
mod undo;

pub use outlook::{Outlook, Sacrifice};

use std::collections::BTreeMap;
use std::time::Duration;

use crate::detect::{Cause, Diagnosis, Sign};
use crate::ladder::plan::{Launched, Plan, Reason, Reasons};
use crate::ladder::reasons;
use crate::ladder::search::{Candidate, Search};
use crate::ladder::situation::{Ban, Known, Situation};
use crate::ladder::step::{Effect, Move, Patience};
use crate::ladder::{
    Attempt, Change, Decision, Ending, Facts, Ladder, NEIGHBOUR_GIB, PastLaunch, Verdict, adopt, blame,
};
use crate::memory::{Slack, Stage};
use crate::text::thousands;
use crate::vllm::echo::Echo;
use crate::vllm::{Command, Context, Flags, flag};

#[derive(Clone)]
pub struct Climb {
    ladder: Ladder,
    typed: Command,
    /// The typed flags, and any that a wrapper or an unread config file has turned out to add.
    ceilings: Flags,
    pub facts: Facts,
    /// The moves of the launch in force, or of the last one.
    plan: Plan,
    reasons: Reasons,
    /// Moves that work outside the ledger. They stay until a launch shows them useless.
    cures: Plan,
    /// Moves that have served. A later step comes on top of them, unless they block it.
    proven: Plan,
    history: Vec<Launched>,
    banned: BTreeMap<usize, Ban>,
    /// Rungs undone on suspicion, each with the error that raised it.
    suspected: Vec<(usize, String)>,
    launches: u32,
    retries: u64,
    refits: u32,
    /// Whether it has served, or gone back to a launch that started, so that no more is ended for a gain.
    is_settled: bool,
    /// Whether the plan came whole from a record or an export.
    is_replay: bool,
    notes: Vec<String>,
}

impl Climb {
    pub fn new(ladder: Ladder, typed: Command, facts: Facts) -> Self {
        Self {
            ladder,
            ceilings: typed.flags().clone(),
            typed,
            facts,
            plan: Plan::default(),
            reasons: Reasons::new(),
            cures: Plan::default(),
            proven: Plan::default(),
            history: vec![],
            banned: BTreeMap::new(),
            suspected: vec![],
            launches: 0,
            retries: 0,
            refits: 0,
            is_settled: false,
            is_replay: false,
            notes: vec![],
        }
    }

    pub fn typed(&self) -> &Command {
        &self.typed
    }

    pub fn is_replay(&self) -> bool {
        self.is_replay
    }

    /// What the user should hear about the last decision.
    pub fn take_notes(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notes)
    }

    fn flags(&self) -> Flags {
        self.plan.over(&self.ceilings)
    }

    fn with_known<T>(&self, work: impl FnOnce(Known) -> T) -> T {
        let mut held = self.proven.clone();
        self.cures.iter().for_each(|(rung, taken)| held.take(&self.ladder, rung, taken.clone()));
        let (ladder, typed) = (&self.ladder, &self.ceilings);
        work(Known { ladder, typed, facts: &self.facts, held: &held, banned: &self.banned })
    }

    fn with_situation<T>(&self, work: impl FnOnce(&Situation) -> T) -> T {
        self.with_known(|known| work(&Situation::new(known, &self.history)))
    }

    /// Starts from changes that worked before: as they were if `are_own`, else as far as this ladder allows them.
    pub fn start_from(&mut self, changes: &[Change], are_own: bool) {
        let adopted = self.with_known(|known| adopt::adopt(known, changes, are_own));
        self.notes.extend(adopted.left_out);
        self.is_replay = !adopted.plan.is_empty();
        self.take(adopted.plan, adopted.reasons);
        self.hold_plan();
    }

    /// Goes on from the launches of a climb that was interrupted.
    pub fn resume(&mut self, launches: &[PastLaunch]) {
        for launch in launches {
            let adopted = self.with_known(|known| adopt::adopt(known, &launch.changes, true));
            self.take(adopted.plan, adopted.reasons);
            if launch.log.cause == Cause::None {
                self.record(&launch.log);
            } else {
                self.after_failure(&launch.log, false);
            }
            self.launches = 0;
        }
        self.notes.clear();
    }

    /// The launches so far, and then one with the plan in force if it has ended with this log.
    pub fn past_launches(&self, last: Option<&Diagnosis>) -> Vec<PastLaunch> {
        let past = |(plan, log): (&Plan, &Diagnosis)| PastLaunch {
            changes: self.changes(plan).iter().map(Change::without_secrets).collect(),
            log: log.clone(),
        };
        let earlier = self.history.iter().map(|launch| (&launch.plan, &launch.log));
        earlier.chain(last.map(|log| (&self.plan, log))).map(past).collect()
    }

    /// The most that another process held during any launch of this climb.
    pub fn neighbour_gib(&self) -> f64 {
        self.history.iter().filter_map(|launch| launch.log.neighbour_gib()).fold(0.0, f64::max)
    }

    /// The user's command, unless it is certain to fail.
    pub fn first(&mut self) -> Decision {
        if self.ceilings.is_one_node_of_several() {
            return self.launch();
        }
        if let Some(verdict) = self.model_too_short() {
            return Decision::Stop(verdict);
        }
        let is_unified = self.facts.is_unified();
        let knows_card = self.facts.card.is_some() && self.facts.doubts.is_empty();
        // Unified memory hangs the host when it runs out, so there a likely failure is enough.
        let is_doomed = |least: &Candidate| knows_card && least.is_sure_to_fail() || is_unified && !least.fits();
        let may_replay = |situation: &Situation| {
            let prediction = situation.predict(&self.plan);
            let passes =
                |stage, figure: fn(Slack) -> f64| prediction.slack(stage).is_none_or(|slack| figure(slack) >= 0.0);
            passes(Stage::FreeCheck, |slack| slack.best)
                && passes(Stage::Budget, if is_unified { |slack| slack.likely } else { |slack| slack.best })
        };
        if self.is_replay && self.with_situation(may_replay) {
            return self.launch();
        }
        self.apply_cures(&Diagnosis::default());
        let untouched = self.with_situation(|situation| {
            let search = Search::new(situation, false, |_| true);
            let least = search.least();
            let is_untried = self.history.is_empty() && !self.is_replay;
            // `auto` changes nothing for a command that works, and saves a launch for one that is unlikely to.
            let is_unlikely =
                least.prediction.slack(Stage::Capacity).is_some_and(|slack| 2.0 * slack.hopeful < slack.likely);
            let misses_target = self.facts.doubts.is_empty()
                && least.prediction.slack(Stage::Target).is_some_and(|slack| slack.hopeful < 0.0);
            let is_refused = self.is_refused(situation);
            let is_left_alone = is_untried && !is_doomed(&least) && !misses_target || is_refused;
            let plan = if knows_card && is_unlikely && is_left_alone && !is_refused {
                search.delegate(least).plan
            } else {
                least.plan
            };
            is_left_alone.then(|| (reasons::of_plan(situation, &plan), plan))
        });
        match untouched {
            Some((reasons, plan)) => {
                self.take(plan, reasons);
                self.launch()
            }
            None => self.replan(&Diagnosis::default()),
        }
    }

    /// Whether vLLM will refuse the command before memory matters, which a cut would only hide.
    fn is_refused(&self, situation: &Situation) -> bool {
        let scope = situation.known.scope(&Plan::default());
        self.history.is_empty() && scope.knobs.refusal(&scope.deployment).is_some()
    }

    fn model_too_short(&self) -> Option<Verdict> {
        let target = self.ladder.demands.target?;
        let limit = self.facts.model.as_ref().and_then(|model| model.length).map(|length| length.limit);
        let limit = limit
            .max(self.facts.seen.model_context)
            .filter(|limit| *limit < target.tokens && self.ceilings.count(flag::CONTEXT).is_none())?;
        let reason = format!("the target is {target}, and the model takes at most {} tokens", thousands(limit));
        let hint = format!("the nearest target that it can take is {}x{limit}", target.requests);
        Some(Verdict::new(Ending::DoesNotFit, reason, vec![hint]))
    }

    /// A neighbour has left, so the launch of this log and those before it show nothing of the card as it is now.
    pub fn start_again(&mut self, log: &Diagnosis) -> Decision {
        self.facts.learn(log, &self.flags());
        self.facts.seen.others_gib = None;
        (self.plan, self.proven, self.is_replay) = (Plan::default(), Plan::default(), false);
        self.history.clear();
        self.first()
    }

    /// Whether the first launch would be different on an empty card.
    pub fn is_held_back_by_neighbour(&self) -> bool {
        if self.facts.others_gib() < NEIGHBOUR_GIB {
            return false;
        }
        let mut alone = self.clone();
        alone.facts.card.iter_mut().for_each(|card| card.others_gib = 0.0);
        let words = |mut climb: Self| match climb.first() {
            Decision::Launch(attempt) => Some(attempt.command.words().to_vec()),
            Decision::Stop(_) => None,
        };
        words(alone) != words(self.clone())
    }

    fn patience_for(&self, cause: Cause) -> Option<Patience> {
        self.ladder.rungs.iter().filter(|rung| rung.treats(cause)).find_map(|rung| rung.step.patience())
    }

    /// How long memory that is being released may take, if the ladder waits for this cause.
    pub fn patience(&self, cause: Cause) -> Option<Duration> {
        self.patience_for(cause).map(|patience| patience.timeout)
    }

    /// `was_released` says that more memory is free now than when the launch began.
    pub fn after_failure(&mut self, log: &Diagnosis, was_released: bool) -> Decision {
        if self.ceilings.is_one_node_of_several() && log.cause.is_device_memory() {
            return Decision::Stop(Verdict::for_one_node(self.clone().treat(log, false)));
        }
        self.within_launch_limit(log, |climb| climb.treat(log, was_released))
    }

    /// What `decide` decides, unless that is one launch more than the ladder allows.
    fn within_launch_limit(&mut self, log: &Diagnosis, decide: impl FnOnce(&mut Self) -> Decision) -> Decision {
        // Deciding on a launch counts it.
        let launches = self.launches;
        match decide(self) {
            Decision::Launch(next) if launches >= self.ladder.max_launches => {
                Decision::Stop(Verdict::launches_used_up(launches, &next, log))
            }
            decision => decision,
        }
    }

    fn treat(&mut self, log: &Diagnosis, was_released: bool) -> Decision {
        let may_retry = self.patience_for(log.cause).is_some_and(|patience| self.retries < patience.retries);
        if may_retry && (was_released || log.shows(Sign::ProfilingRace)) {
            self.retries += 1;
            self.notes.push("another process was releasing memory, so the same flags get another try".into());
            self.facts.learn(log, &self.flags());
            self.facts.seen.others_gib = None;
            return self.first();
        }
        let before = self.history.last().cloned();
        self.record(log);
        if let Some(verdict) = self.model_too_short() {
            return Decision::Stop(verdict);
        }
        if let Some((before, after)) = before.as_ref().zip(self.history.last()).filter(|_| log.cause.is_device_memory())
        {
            for (rung, ban, why) in blame::useless(&self.ladder, before, after) {
                self.ban(rung, ban, why);
            }
        }
        let is_placed =
            self.with_situation(|situation| situation.calibration.failures().last().is_some_and(Option::is_some));
        let is_cured = self.apply_cures(log);
        let can_go_on = match log.cause {
            _ if is_cured || is_placed => true,
            Cause::HostMemory => self.withdraws_a_move("the host could not hold that much offload"),
            Cause::FlagRejected | Cause::Other | Cause::None => self.undo_rejected(log, before.as_ref()),
            _ => false,
        };
        if can_go_on { self.replan(log) } else { Decision::Stop(Verdict::untreatable(log)) }
    }

    /// Adds the launch in force to the history.
    fn record(&mut self, log: &Diagnosis) {
        if let Some(echo) = log.echoed_args.as_deref().filter(|_| self.facts.may_hide_flags) {
            let (echoed, launched) = (Flags::parse(&Echo::read(echo).words), self.flags());
            let hidden = echoed.iter().filter(|(name, _)| !launched.has(name)).flat_map(|(name, _)| echoed.words(name));
            self.ceilings = self.ceilings.with(&hidden.collect::<Vec<_>>());
        }
        let by_nvml = self.facts.card.as_ref().map(|card| card.others_gib);
        let others_gib = self.facts.others_in(log).or(by_nvml.map(|_| self.facts.others_gib()));
        self.facts.learn(log, &self.flags());
        self.history.push(Launched {
            number: self.launches.max(1),
            plan: self.plan.clone(),
            log: log.clone(),
            others_gib,
        });
    }

    /// Takes the moves that cure this failure by themselves, and returns whether there were any.
    fn apply_cures(&mut self, log: &Diagnosis) -> bool {
        let cures: Vec<_> = self.with_known(|known| {
            let scope = known.scope(known.held);
            let usable = self
                .ladder
                .rungs
                .iter()
                .enumerate()
                .filter(|(index, rung)| rung.treats(log.cause) && known.check(*index).is_ok());
            let cures = usable.filter_map(|(index, rung)| Some((index, rung.step.cure(&scope, log)?)));
            cures.filter(|(_, cure)| !known.touches_kept(&cure.setting.args)).collect()
        });
        let is_cured = !cures.is_empty();
        for (rung, cure) in cures {
            let evidence = log.evidence.as_ref().map_or(cure.why.clone(), |evidence| evidence.text.clone());
            self.cures.take(&self.ladder, rung, cure.setting);
            self.reasons.insert(rung, Reason { cause: log.cause, evidence, why: cure.why });
        }
        is_cured
    }

    fn take_and_tell(&mut self, plan: Plan, reasons: Reasons) {
        let is_given_back =
            |rung: &usize| self.is_our_doing(*rung) && !plan.has(*rung) && !self.banned.contains_key(rung);
        let names = self.plan.rungs().filter(is_given_back).map(|rung| self.ladder.rungs[rung].name());
        let notes: Vec<_> = names.map(|name| format!("giving back {name}: it is no longer needed")).collect();
        self.notes.extend(notes);
        self.take(plan, reasons);
    }

    fn take(&mut self, plan: Plan, reasons: Reasons) {
        if plan.over(&self.ceilings).model() != self.flags().model() {
            self.facts.forget_model();
        }
        for (index, taken) in plan.iter() {
            let rung = &self.ladder.rungs[index];
            let is_outside_ledger = reasons.get(&index).is_some_and(|reason| rung.is_trusted_for(reason.cause));
            if is_outside_ledger || rung.about.effect == Effect::Unknown || !taken.env.is_empty() {
                self.cures.insert(index, taken.clone());
            }
        }
        self.reasons.extend(reasons);
        self.plan = plan;
    }

    fn launch(&mut self) -> Decision {
        self.launches += 1;
        Decision::Launch(self.attempt())
    }

    pub fn attempt(&self) -> Attempt {
        let changes = self.changes(&self.plan);
        Attempt {
            command: changes.iter().fold(self.typed.clone(), |command, change| command.with(&change.args)),
            changes,
        }
    }

    fn changes(&self, plan: &Plan) -> Vec<Change> {
        self.with_known(|known| {
            let (typed, knobs) = (known.scope(&Plan::default()), known.knobs(plan));
            let change = |(index, taken): (usize, &Move)| {
                let (rung, reason) = (&self.ladder.rungs[index], self.reasons.get(&index));
                Change {
                    step: rung.name().into(),
                    args: taken.args.clone(),
                    env: taken.env.clone(),
                    was: typed.replaced_value(taken),
                    gives_up: rung.gives_up().into(),
                    cause: reason.map_or(Cause::None, |reason| reason.cause),
                    evidence: reason.map(|reason| reason.evidence.clone()).unwrap_or_default(),
                    why: reason.map(|reason| reason.why.clone()).unwrap_or_default(),
                    price: rung.step.price(&typed, &knobs).filter(|_| !taken.is_in(known.typed)),
                }
            };
            plan.iter().map(change).collect()
        })
    }

    /// The launch is serving. What follows is a new boot with its own count of launches.
    pub fn served(&mut self, log: &Diagnosis) {
        self.record(log);
        (self.launches, self.retries, self.refits, self.is_settled) = (0, 0, 0, true);
        self.hold_plan();
    }

    /// What gave the cache more room, and a length that vLLM chose, are worked out anew each time.
    fn hold_plan(&mut self) {
        let is_auto = self.flags().context() == Context::Auto;
        self.proven = self.plan.only(|rung| match self.ladder.rungs[rung].about.effect {
            _ if !self.is_our_doing(rung) => false,
            Effect::GrowsCache => false,
            Effect::Shortens => !is_auto,
            _ => true,
        });
    }

    fn is_our_doing(&self, rung: usize) -> bool {
        self.plan.get(rung).is_some_and(|taken| !taken.is_in(&self.ceilings))
    }

    /// Whether the changes in force are owed, at least in part, to another process on the card.
    pub fn is_owed_to_neighbour(&self) -> bool {
        let mut given_up = self.plan.rungs().filter(|rung| !self.ladder.rungs[*rung].is_implied);
        let has_neighbour = self.facts.others_gib().max(self.neighbour_gib()) >= NEIGHBOUR_GIB;
        given_up
            .any(|rung| has_neighbour || self.reasons.get(&rung).is_some_and(|reason| reason.cause == Cause::GpuBusy))
    }
}
