//! The climb as a state machine: diagnoses go in, and launches or a verdict come out.

mod choose;
mod miss;
mod proof;
mod restart;
mod treat;
mod trial;
mod undo;

pub use restart::Sizing;

use std::collections::BTreeMap;
use std::time::Duration;

use crate::detect::{Cause, Diagnosis};
use crate::ladder::plan::{Launched, Plan, Reasons};
use crate::ladder::situation::{Ban, Situation};
use crate::ladder::step::{Effect, Move, Waiting};
use crate::ladder::steps::offload;
use crate::ladder::{Attempt, Change, Decision, Ladder, PastLaunch, Verdict, VerdictKind, adopt, advice, search};
use crate::memory::{Facts, Prediction, Stage, StageRow};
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
    /// The figures by which the search chose them.
    decided_by: Option<Prediction>,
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
    /// Whether this boot has ended a launch for a gain, which it does once.
    has_restarted: bool,
    has_served: bool,
    /// Whether the plan came whole from a record or an export.
    is_replay: bool,
    notes: Vec<String>,
}

impl Climb {
    pub fn new(ladder: Ladder, typed: Command, facts: Facts) -> Self {
        let ranks = typed.flags().size(flag::TENSOR_PARALLEL) * typed.flags().size(flag::PIPELINE_PARALLEL);
        Self {
            ladder,
            ceilings: typed.flags().clone(),
            typed,
            facts: Facts { typed_ranks: Some(ranks), ..facts },
            plan: Plan::default(),
            reasons: Reasons::new(),
            decided_by: None,
            cures: Plan::default(),
            proven: Plan::default(),
            history: vec![],
            banned: BTreeMap::new(),
            suspected: vec![],
            launches: 0,
            retries: 0,
            has_restarted: false,
            has_served: false,
            is_replay: false,
            notes: vec![],
        }
    }

    pub fn typed(&self) -> &Command {
        &self.typed
    }

    /// A climb whose first launch was the user's own command, and has left a log.
    pub fn from_log(ladder: Ladder, typed: Command, facts: Facts) -> Self {
        Self { launches: 1, ..Self::new(ladder, typed, facts) }
    }

    pub fn ladder(&self) -> &Ladder {
        &self.ladder
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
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

    pub fn situation(&self) -> Situation<'_> {
        let mut held = self.proven.clone();
        self.cures.iter().for_each(|(rung, taken)| held.take(&self.ladder, rung, taken.clone()));
        Situation::new(&self.ladder, &self.ceilings, &self.facts, held, &self.banned, &self.history)
    }

    /// The climb as it would go on without what has served, and with a failure that it has not yet taken in.
    pub(super) fn afresh(&self, failure: Option<&Diagnosis>) -> Self {
        let mut climb = Self { proven: Plan::default(), ..self.clone() };
        if let Some(log) = failure {
            climb.record(log);
        }
        climb
    }

    /// Starts from changes that worked before: as they were if `are_own`, else as far as this ladder allows them.
    pub fn start_from(&mut self, changes: &[Change], are_own: bool) {
        let adopted = adopt::adopt(&self.situation(), changes, are_own);
        self.notes.extend(adopted.left_out);
        self.is_replay = !adopted.plan.is_empty();
        self.take(adopted.plan, adopted.reasons);
        self.hold_plan();
    }

    /// Goes on from the launches of a climb that was interrupted.
    pub fn resume(&mut self, launches: &[PastLaunch]) {
        for launch in launches {
            let adopted = adopt::adopt(&self.situation(), &launch.changes, true);
            self.take(adopted.plan, adopted.reasons);
            if launch.log.cause == Cause::None {
                self.record(&launch.log);
            } else {
                self.after_failure(&launch.log, false);
            }
            self.launches = 0;
        }
        self.notes.clear();
        // Going on from a launch that started is this boot's try for a gain.
        self.has_restarted = launches.last().is_some_and(|launch| launch.log.cause == Cause::None);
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
            return self.only_launch();
        }
        if let Some(verdict) = self.model_too_short() {
            return Decision::Stop(verdict);
        }
        if self.is_replay && self.may_replay() {
            let afresh = self.afresh(None);
            self.notes.extend(advice::better_than_record(&afresh.situation(), &self.plan));
            return self.launch();
        }
        self.apply_cures(&Diagnosis::default());
        let untouched = search::untouched(&self.situation());
        let is_certain = self.facts.card.is_some() && self.facts.doubts.is_empty();
        let is_doomed = is_certain && untouched.prediction.is_sure_to_fail();
        // A cut would only hide that vLLM refuses the command before memory matters.
        let is_refused = self.situation().knobs(&Plan::default()).refusal(&self.facts).is_some();
        if self.history.is_empty() && (is_refused || !self.is_replay && !is_doomed) {
            self.take_found(untouched);
            return self.launch();
        }
        self.replan(&Diagnosis::default())
    }

    /// The launch that [`Self::first`] would decide on, or `None` if it would refuse.
    pub fn peek_first(&self) -> Option<Attempt> {
        match self.clone().first() {
            Decision::Launch(attempt) => Some(attempt),
            Decision::Stop(_) => None,
        }
    }

    /// One node of several cannot be relaunched alone, so it gets its budget now or never.
    fn only_launch(&mut self) -> Decision {
        if self.ladder.demands.budget.is_some() {
            let untouched = search::untouched(&self.situation());
            if let Some(verdict) = Verdict::for_budget_of_one_node(&self.situation(), &untouched) {
                return Decision::Stop(verdict);
            }
            self.take_found(untouched);
        }
        self.launch()
    }

    /// Whether the flags of a record still pass vLLM's check of free memory, and keep to the limit.
    fn may_replay(&self) -> bool {
        let headroom = self.situation().predict(&self.plan).headroom;
        let is_unified = self.facts.is_unified();
        headroom[Stage::FreeCheck].is_none_or(|check| check.best >= 0.0)
            && headroom[Stage::Budget].is_none_or(|limit| if is_unified { limit.likely } else { limit.best } >= 0.0)
    }

    pub(super) fn model_too_short(&self) -> Option<Verdict> {
        let target = self.ladder.demands.target?;
        let limit = self.facts.model.as_ref().and_then(|model| model.length).map(|length| length.limit);
        let limit = limit
            .max(self.facts.seen.model_context)
            .filter(|limit| *limit < target.tokens && self.ceilings.count(flag::CONTEXT).is_none())?;
        let reason = format!("the target is {target}, and the model takes at most {} tokens", thousands(limit));
        let hint = format!("the nearest target that it can take is {}x{limit}", target.requests);
        Some(Verdict::new(VerdictKind::DoesNotFit, reason, vec![hint]))
    }

    /// A neighbour has left, so the launch of this log and those before it show nothing of the card as it is now.
    pub fn start_again(&mut self, log: &Diagnosis) -> Decision {
        self.facts.learn(log, &self.flags());
        self.facts.seen.others_gib = None;
        (self.plan, self.proven, self.is_replay) = (Plan::default(), Plan::default(), false);
        self.history.clear();
        self.first()
    }

    fn waiting_for(&self, cause: Cause) -> Option<Waiting> {
        self.ladder.rungs.iter().filter(|rung| rung.treats(cause)).find_map(|rung| rung.about.waiting)
    }

    /// How long memory that is being released may take, if the ladder waits for this cause.
    pub fn release_timeout(&self, cause: Cause) -> Option<Duration> {
        self.waiting_for(cause).map(|waiting| waiting.timeout)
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
                Decision::Stop(Verdict::launches_used_up(launches, &next, log, &self.ladder))
            }
            decision => decision,
        }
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
            is_over_budget: false,
        });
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
        (self.plan, self.decided_by) = (plan, None);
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
        let situation = self.situation();
        let (typed, knobs) = (situation.scope(&Plan::default()), situation.knobs(plan));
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
                price: rung.step.price(&typed, &knobs).filter(|_| !taken.is_in(situation.typed)),
                loss: rung.about.loss,
            }
        };
        plan.iter().map(change).collect()
    }

    /// The launch is serving. What follows is a new boot with its own count of launches.
    pub fn served(&mut self, log: &Diagnosis) {
        self.record(log);
        (self.launches, self.retries, self.has_restarted, self.has_served) = (0, 0, false, true);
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

    /// Each stage's figures, as they decided the plan in force.
    pub fn stage_rows(&self) -> Vec<StageRow> {
        let situation = self.situation();
        let decided_by = self.decided_by.clone().unwrap_or_else(|| situation.predict(&self.plan));
        decided_by.stage_rows(&situation.predict(&Plan::default()))
    }

    /// What would avoid a costly result. `context` is the one served.
    pub fn way_out(&self, context: Option<u64>) -> Vec<String> {
        advice::way_out(&self.situation(), &self.plan, context)
    }

    /// The share in force, where it is known and the cache follows from it.
    pub fn share(&self) -> Option<f64> {
        let flags = self.flags();
        flags.float(flag::SHARE).or(self.facts.default_share(&flags)).filter(|_| !flags.has(flag::CACHE_BYTES))
    }

    /// The tokens a second to which the offload in force bounds one request, by estimate.
    pub fn speed_bound(&self) -> Option<f64> {
        offload::speed_bound(&self.situation().knobs(&self.plan), &self.facts)
    }

    /// How many sequences may run at once.
    pub fn seqs(&self) -> u64 {
        self.situation().knobs(&self.plan).seqs
    }
}
