//! The climb as a state machine: diagnoses go in, and launches or a verdict come out.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::beliefs::Beliefs;
use super::blame::Launched;
use super::choice::Reasons;
use super::gauge::Outlook;
use super::ground::Ground;
use super::guess::Stage;
use super::need::{Kind, Need};
use super::step::{Move, Plan};
use super::steps::{cap_context, other_model, raise_share, wait};
use super::{Attempt, Change, Facts, Ladder, PastLaunch, Rung, adopt, advice, foresight};
use crate::detect::{Cause, Diagnosis, Evidence, Figure, Phase, Sign};
use crate::text::thousands;
use crate::vllm::{Command, Context};

/// Less than this on a card is a desktop or a driver, not a neighbour.
pub const NEIGHBOUR_GIB: f64 = 1.0;

#[derive(Clone, Debug)]
pub enum Decision {
    Launch(Attempt),
    Stop(Verdict),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    DoesNotFit,
    TryLater,
    /// Not ours to treat: vLLM's exit code stands.
    VllmsOwn,
}

#[derive(Clone, Debug)]
pub struct Verdict {
    pub ending: Ending,
    pub reason: String,
    pub missing_gib: Option<f64>,
    pub hints: Vec<String>,
}

#[derive(Clone)]
pub struct Climb {
    pub(super) ladder: Ladder,
    typed: Command,
    pub facts: Facts,
    pub(super) plan: Plan,
    /// The cause and evidence behind each rung taken.
    reasons: BTreeMap<usize, (Cause, String)>,
    pub(super) needs: Vec<Need>,
    pub(super) history: Vec<Launched>,
    pub(super) banned: BTreeSet<usize>,
    /// Rungs undone on suspicion, each with the error that raised it.
    pub(super) suspected: Vec<(usize, String)>,
    pub(super) launches: u32,
    retries: u64,
    pub(super) refits: u32,
    /// Whether the plan came whole from a record or an export.
    pub(super) is_replay: bool,
    pub(super) notes: Vec<String>,
}

impl Climb {
    pub fn new(ladder: Ladder, typed: Command, facts: Facts) -> Self {
        Self {
            plan: vec![None; ladder.rungs.len()],
            ladder,
            typed,
            facts,
            reasons: BTreeMap::new(),
            needs: vec![],
            history: vec![],
            banned: BTreeSet::new(),
            suspected: vec![],
            launches: 0,
            retries: 0,
            refits: 0,
            is_replay: false,
            notes: vec![],
        }
    }

    pub(super) fn ground(&self) -> Ground<'_> {
        Ground { ladder: &self.ladder, typed: self.typed.flags(), facts: &self.facts }
    }

    pub(super) fn plan(&self) -> &Plan {
        &self.plan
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

    /// Starts from changes that worked before: as they were if `are_own`, else as far as this ladder allows them.
    pub fn start_from(&mut self, changes: &[Change], are_own: bool) {
        let (adopted, left_out) = adopt::adopt(self.ground(), changes, are_own);
        self.notes.extend(left_out);
        self.is_replay = !adopted.is_empty();
        for (index, taken, change) in adopted {
            self.plan[index] = Some(taken);
            self.reasons.insert(index, (change.cause, change.evidence.clone()));
        }
        self.pin_steps(|_| true);
    }

    /// Goes on from the launches of a climb that was interrupted.
    pub fn resume(&mut self, launches: &[PastLaunch]) {
        for launch in launches {
            self.plan.fill(None);
            for (index, taken, change) in adopt::adopt(self.ground(), &launch.changes, true).0 {
                self.plan[index] = Some(taken);
                self.reasons.insert(index, (change.cause, change.evidence.clone()));
            }
            if launch.log.cause == Cause::None {
                self.learn(&launch.log);
                self.note_cache(&launch.log);
                self.history.push(Launched { plan: self.plan.clone(), log: launch.log.clone() });
            } else {
                self.after_failure(&launch.log, false);
            }
            self.launches = 0;
        }
        self.notes.clear();
    }

    pub fn past_launches(&self) -> Vec<PastLaunch> {
        let past = |launch: &Launched| {
            let changes = Self { plan: launch.plan.clone(), ..self.clone() }.attempt().changes;
            PastLaunch { changes: changes.iter().map(Change::without_secrets).collect(), log: launch.log.clone() }
        };
        self.history.iter().map(past).collect()
    }

    /// The most that another process held during any launch of this climb.
    pub fn neighbour_gib(&self) -> f64 {
        self.history.iter().filter_map(|launch| launch.log.neighbour_gib()).fold(0.0, f64::max)
    }

    /// The user's command, unless it is certain to fail.
    pub fn first(&mut self) -> Decision {
        self.needs.extend(foresight::busy_card(self.ground()));
        if self.is_replay {
            let certain = self.needs.iter().filter(|need| !matches!(need.kind, Kind::Pinned(_)));
            if self.planner(&Beliefs::fit(self.ground(), &[]), certain).margin(&self.plan, Outlook::Hopeful) >= 0.0 {
                return self.launch();
            }
        }
        if self.typed.flags().is_one_node_of_several() {
            return self.launch();
        }
        self.replan(&Diagnosis::default())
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

    /// How long the `wait` step lets memory that is being released take, if it treats this cause.
    pub fn patience(&self, cause: Cause) -> Option<Duration> {
        let rung = &self.ladder.rungs[self.ladder.position(&wait::STEP)?];
        rung.treats(cause).then(|| rung.limits.duration("timeout"))
    }

    /// `was_released` says that more memory is free now than when the launch began.
    pub fn after_failure(&mut self, log: &Diagnosis, was_released: bool) -> Decision {
        self.learn(log);
        let failure = Launched { plan: self.plan.clone(), log: log.clone() };
        if self.typed.flags().is_one_node_of_several() && log.cause.is_device_memory() {
            return Decision::Stop(advice::for_one_node(self.clone().treat(failure, false)));
        }
        self.treat(failure, was_released)
    }

    fn treat(&mut self, failure: Launched, was_released: bool) -> Decision {
        let log = &failure.log.clone();
        let is_transient = was_released || log.shows(Sign::ProfilingRace);
        if is_transient && self.may_retry(log.cause) {
            self.retries += 1;
            self.notes.push("another process was releasing memory, so the same flags get another try".into());
            self.facts.seen.others_gib = None;
            self.needs.retain(|need| !matches!(need.kind, Kind::Free { .. }));
            return self.unless_used_up(log, Self::first);
        }
        let can_go_on = match log.cause {
            Cause::HostMemory => self.shrink_offload(log),
            Cause::FlagRejected | Cause::Other | Cause::None => self.undo_rejected(log),
            _ => {
                self.undo_useless(&failure);
                self.add_needs(log)
            }
        };
        self.history.push(failure);
        if !can_go_on {
            return Decision::Stop(advice::untreatable(log));
        }
        self.unless_used_up(log, |climb| climb.replan(log))
    }

    fn may_retry(&self, cause: Cause) -> bool {
        let wait = self.ladder.position(&wait::STEP).map(|index| &self.ladder.rungs[index]);
        wait.is_some_and(|wait| wait.treats(cause) && Some(self.retries) < wait.limits.count("retries"))
    }

    fn unless_used_up(&mut self, log: &Diagnosis, decide: impl FnOnce(&mut Self) -> Decision) -> Decision {
        let is_used_up = self.launches >= self.ladder.max_launches;
        let launches = self.launches;
        match decide(self) {
            Decision::Launch(next) if is_used_up => Decision::Stop(advice::launches_used_up(launches, &next, log)),
            decision => decision,
        }
    }

    pub(super) fn learn(&mut self, log: &Diagnosis) {
        let flags = self.ground().flags(self.plan.iter().flatten());
        // The first pass finds the regime and defaults that the second needs to read the figures by.
        for _ in 0..2 {
            let setup = self.ground().setup(self.plan.iter().flatten());
            self.facts.learn(log, &flags, &setup);
        }
        let passed = Stage::passed(log, &self.facts, &self.ground().setup(self.plan.iter().flatten()));
        for need in &mut self.needs {
            if matches!(need.kind, Kind::Oom(oom) if oom.stages(&self.facts).iter().all(|stage| passed.contains(stage)))
            {
                need.cleared_by = Some(self.plan.clone());
            }
        }
    }

    /// Returns whether a change of flags could treat the failure.
    fn add_needs(&mut self, log: &Diagnosis) -> bool {
        let setup = self.ground().setup(self.effective_plan().iter().flatten());
        let repeats = self.history.iter().filter(|earlier| earlier.log.cause == log.cause).count();
        let mut kinds = Vec::from_iter(Kind::of_failure(log, &setup, &self.facts));
        // Where the last marker has twice led nowhere, it may be misleading.
        if log.cause == Cause::UnknownOom && (kinds.is_empty() || repeats >= 3) {
            kinds.extend(self.next_steps_in_order());
        }
        if log.cause == Cause::RuntimeOom && repeats >= 2 {
            kinds.extend(self.smaller_requests());
        }
        if log.cause != Cause::KvCapacity {
            self.note_cache(log);
        }
        let is_treatable = !kinds.is_empty() || log.cause == Cause::UnknownOom;
        for kind in kinds {
            let need = Need::new(log.cause, evidence_of(log), self.effective_plan(), kind);
            self.push(Need { repeats, is_fragmented: log.is_fragmented(), ..need });
        }
        is_treatable
    }

    /// The plan in force, without the steps that turned out to have no effect.
    fn effective_plan(&self) -> Plan {
        let taken = self.plan.iter().enumerate();
        taken.map(|(index, taken)| taken.clone().filter(|_| !self.banned.contains(&index))).collect()
    }

    /// Keeps the cache figure of a launch whose cache was large enough.
    pub(super) fn note_cache(&mut self, log: &Diagnosis) {
        let kind = Kind::of_cache(log, &self.ground().setup(self.plan.iter().flatten()), &self.facts);
        if matches!(kind, Kind::Cache { gib: Some(_), .. }) {
            self.push(Need::new(Cause::KvCapacity, "", self.effective_plan(), kind));
        }
    }

    fn push(&mut self, need: Need) {
        if matches!(need.kind, Kind::Cache { .. }) {
            self.needs.retain(|older| !(matches!(older.kind, Kind::Cache { .. }) && older.evidence.is_empty()));
            let measured = self.needs.iter_mut().filter(|older| matches!(older.kind, Kind::Cache { .. }));
            measured.for_each(|older| older.kind = Kind::OlderCache);
        }
        self.needs.push(need);
    }

    fn replan(&mut self, log: &Diagnosis) -> Decision {
        self.is_replay = false;
        let mut outcome = self.next_plan();
        // What a record or a blind move took gives way where it blocks a cure.
        let is_pin = |need: &Need| matches!(need.kind, Kind::Pinned(_));
        if outcome.is_err() && self.needs.iter().any(is_pin) && self.needs.last().is_some_and(|need| !is_pin(need)) {
            self.needs.retain(|need| !is_pin(need));
            outcome = self.next_plan();
        }
        match outcome {
            Ok((plan, reasons)) => {
                let latest = (!self.history.is_empty()).then(|| (log.cause, evidence_of(log)));
                self.take(plan, reasons, latest.as_ref());
                self.launch()
            }
            Err(_) if log.cause == Cause::Other => {
                // The step under suspicion cannot be done without, so no launch will put that to the test.
                self.notes.clear();
                Decision::Stop(advice::untreatable(log))
            }
            Err(missing_gib) => Decision::Stop(advice::out_of_steps(self.ground(), log, missing_gib, self.launches)),
        }
    }

    /// `occasion` stands in for the reason of a step whose need has no words of its own.
    pub(super) fn take(&mut self, plan: Plan, reasons: Reasons, occasion: Option<&(Cause, String)>) {
        for (index, rung) in self.ladder.rungs.iter().enumerate() {
            if self.is_our_doing(index) && plan[index].is_none() && !self.banned.contains(&index) {
                self.notes.push(format!("giving back {}: it is no longer needed", rung.name));
            }
        }
        self.reasons.retain(|index, _| plan[*index].is_some());
        for (index, reason) in reasons {
            // A step that a later failure has not pushed further keeps the reason for which it was taken.
            let depth = |plan: &Plan| self.ground().depth(index, plan[index].as_ref());
            let is_pushed = depth(&plan) > depth(&self.plan) + 1e-9 || !self.reasons.contains_key(&index);
            if is_pushed && !reason.1.is_empty() {
                self.reasons.insert(index, reason);
            } else if let Some(occasion) = occasion {
                self.reasons.entry(index).or_insert(occasion.clone());
            }
        }
        if let Some(index) = self.ladder.position(&other_model::STEP).filter(|index| self.plan[*index] != plan[*index])
        {
            self.facts.forget_model();
            let pin = Need::new(Cause::None, "", plan.clone(), Kind::Pinned(vec![(index, 1.0)]));
            self.needs.extend(plan[index].is_some().then_some(pin));
        }
        self.plan = plan;
    }

    fn launch(&mut self) -> Decision {
        self.launches += 1;
        Decision::Launch(self.attempt())
    }

    pub fn attempt(&self) -> Attempt {
        let ground = self.ground();
        let typed = ground.setup([]);
        let change = |(index, taken): (usize, &Option<Move>)| {
            let (taken, rung) = (taken.as_ref()?, &self.ladder.rungs[index]);
            let (cause, evidence) =
                self.reasons.get(&index).cloned().unwrap_or((Cause::None, "the ladder file asks for it".into()));
            Some(Change {
                step: rung.name.clone(),
                args: taken.args.clone(),
                env: taken.env.clone(),
                was: advice::replaced_value(taken, ground, &typed),
                gives_up: rung.gives_up().to_owned(),
                cause,
                evidence,
            })
        };
        let changes: Vec<Change> = self.plan.iter().enumerate().filter_map(change).collect();
        Attempt {
            command: changes.iter().fold(self.typed.clone(), |command, change| command.with(&change.args)),
            changes,
        }
    }

    /// Whether we, rather than the user, asked for `--max-model-len auto`.
    pub fn fits_context_itself(&self) -> bool {
        self.ground().flags(self.plan.iter().flatten()).context() == Context::Auto
            && self.typed.flags().context() != Context::Auto
    }

    /// Turns a length that vLLM fitted below the floor into the failure that it is.
    pub fn hold_to_floor(&self, log: &Diagnosis) -> Option<Diagnosis> {
        let floor = self.ladder.min_context.min(self.facts.model_context().unwrap_or(u64::MAX));
        let fitted =
            log.figures.count(Figure::FittedLen).filter(|fitted| *fitted < floor && self.fits_context_itself())?;
        let mut failure =
            Diagnosis { cause: Cause::KvCapacity, phase: log.phase.min(Phase::FinalSizing), ..log.clone() };
        failure.figures.set(Figure::EstimatedMaxLen, fitted as f64);
        let text =
            format!("vLLM fitted a context of {} tokens, below the floor of {}", thousands(fitted), thousands(floor));
        failure.evidence = Some(Evidence { line: 0, text });
        Some(failure)
    }

    /// The launch is serving. What follows is a new boot with its own count of launches.
    pub fn served(&mut self, log: &Diagnosis) {
        self.learn(log);
        self.launches = 0;
        self.retries = 0;
        self.refits = u32::MAX;
        // These flags work, so a step taken while serving comes on top of them.
        self.pin_steps(|rung| !rung.is(&raise_share::STEP) && !rung.is(&cap_context::STEP));
    }

    fn is_our_doing(&self, index: usize) -> bool {
        self.plan[index].as_ref().is_some_and(|taken| !taken.is_in(self.typed.flags()))
    }

    /// Keeps these of the steps in force from being given back.
    pub(super) fn pin_steps(&mut self, is_pinned: impl Fn(&Rung) -> bool) {
        let taken =
            (0..self.plan.len()).filter(|index| self.is_our_doing(*index) && is_pinned(&self.ladder.rungs[*index]));
        let pins: Vec<_> = taken.map(|index| (index, self.ground().depth(index, self.plan[index].as_ref()))).collect();
        self.needs
            .extend((!pins.is_empty()).then(|| Need::new(Cause::None, "", self.plan.clone(), Kind::Pinned(pins))));
    }

    /// Whether the changes in force are owed, at least in part, to another process on the card.
    pub fn is_owed_to_neighbour(&self) -> bool {
        let has_changes = self.plan.iter().any(Option::is_some);
        has_changes
            && (self.facts.others_gib().max(self.neighbour_gib()) >= NEIGHBOUR_GIB
                || self.reasons.values().any(|(cause, _)| *cause == Cause::GpuBusy))
    }
}

pub(super) fn evidence_of(log: &Diagnosis) -> String {
    log.evidence.as_ref().map_or_else(|| "vLLM gave no reason".into(), |evidence| evidence.text.clone())
}
