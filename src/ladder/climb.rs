//! The climb as a state machine: diagnoses go in, and launches or a verdict come out.

use std::collections::BTreeSet;
use std::time::Duration;

use super::plan::{Launched, Plan, Reason, Reasons};
use super::reasons::{self, evidence_of};
use super::search::{Candidate, Search};
use super::situation::{Known, Situation};
use super::step::{Effect, Move, Patience};
use super::{Attempt, Change, Decision, Ending, Facts, Ladder, NEIGHBOUR_GIB, PastLaunch, Verdict, adopt, blame};
use crate::detect::{Cause, Diagnosis, Sign};
use crate::memory::{Slack, Stage};
use crate::text::thousands;
use crate::vllm::{Command, Context, Flags, flag};

const MOST_GUESSED_REJECTIONS: usize = 2;

#[derive(Clone)]
pub struct Climb {
    pub(super) ladder: Ladder,
    typed: Command,
    pub facts: Facts,
    /// The moves of the launch in force, or of the last one.
    pub(super) plan: Plan,
    reasons: Reasons,
    /// Moves that work outside the ledger. They stay until a launch shows them useless.
    cures: Plan,
    /// Moves that have served. A later step comes on top of them, unless they block it.
    pub(super) proven: Plan,
    pub(super) history: Vec<Launched>,
    banned: BTreeSet<usize>,
    /// Rungs undone on suspicion, each with the error that raised it.
    suspected: Vec<(usize, String)>,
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
            ladder,
            typed,
            facts,
            plan: Plan::default(),
            reasons: Reasons::new(),
            cures: Plan::default(),
            proven: Plan::default(),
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

    pub(super) fn flags(&self) -> Flags {
        self.plan.over(self.typed.flags())
    }

    fn with_known<T>(&self, work: impl FnOnce(Known) -> T) -> T {
        let mut held = self.proven.clone();
        self.cures.iter().for_each(|(rung, taken)| held.take(&self.ladder, rung, taken.clone()));
        let (ladder, typed) = (&self.ladder, self.typed.flags());
        work(Known { ladder, typed, facts: &self.facts, held: &held, banned: &self.banned })
    }

    pub(super) fn with_situation<T>(&self, work: impl FnOnce(&Situation) -> T) -> T {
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
        if self.typed.flags().is_one_node_of_several() {
            return self.launch();
        }
        if let Some(verdict) = self.model_too_short() {
            return Decision::Stop(verdict);
        }
        let is_unified = self.facts.card.as_ref().is_some_and(|card| card.is_unified);
        // Unified memory hangs the host when it runs out, so there a likely failure is enough.
        let is_doomed = |least: &Candidate| least.is_sure_to_fail() || is_unified && !least.fits();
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
            let misses_target = least.prediction.slack(Stage::Target).is_some_and(|slack| slack.hopeful < 0.0);
            let is_left_alone = is_untried && !is_doomed(&least) && !misses_target || self.is_refused(situation);
            let plan = if is_unlikely && is_left_alone && !self.is_refused(situation) {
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

    pub(super) fn model_too_short(&self) -> Option<Verdict> {
        let target = self.ladder.demands.target?;
        let limit = self.facts.model.as_ref().and_then(|model| model.length).map(|length| length.limit);
        let limit = limit
            .max(self.facts.seen.model_context)
            .filter(|limit| *limit < target.tokens && self.typed.flags().count(flag::CONTEXT).is_none())?;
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
        if self.typed.flags().is_one_node_of_several() && log.cause.is_device_memory() {
            return Decision::Stop(Verdict::for_one_node(self.clone().treat(log, false)));
        }
        let (launches, decision) = (self.launches, self.treat(log, was_released));
        match decision {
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
            for (rung, why) in blame::useless(&self.ladder, before, after) {
                self.ban(rung, why);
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
    pub(super) fn record(&mut self, log: &Diagnosis) {
        let by_nvml = self.facts.card.as_ref().map(|card| card.others_gib);
        let others_gib = self.facts.others_in(log).or(by_nvml.map(|_| self.facts.others_gib()));
        self.facts.learn(log, &self.flags());
        self.history.push(Launched { plan: self.plan.clone(), log: log.clone(), others_gib });
    }

    /// Takes the moves that cure this failure by themselves, and returns whether there were any.
    pub(super) fn apply_cures(&mut self, log: &Diagnosis) -> bool {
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

    /// Whether the last log has made a step withdraw the move that is in force.
    fn withdraws_a_move(&mut self, note: &str) -> bool {
        let withdrawn = self.with_known(|known| {
            let scope = super::step::Scope { is_last_resort: true, ..known.scope(&self.cures) };
            let is_withdrawn = |(index, taken): &(usize, &Move)| {
                let rung = &self.ladder.rungs[*index];
                let is_offered = rung.step.moves(&scope).is_ok_and(|moves| moves.contains(taken));
                let is_listed = !rung.sizes_cache() && !self.cures.has(*index) && !taken.is_in(known.typed);
                is_listed && !is_offered && rung.step.delegated(&scope).as_ref() != Some(taken)
            };
            self.plan.iter().filter(is_withdrawn).map(|(index, _)| index).collect::<Vec<_>>()
        });
        self.proven = self.proven.only(|rung| !withdrawn.contains(&rung));
        let is_new = self.history.iter().rev().skip(1).all(|earlier| earlier.plan != self.plan);
        self.notes.extend((!withdrawn.is_empty()).then(|| note.to_owned()));
        !withdrawn.is_empty() && is_new
    }

    /// Whether the error names a setting that one of our steps made.
    pub fn blames_a_step(&self, log: &Diagnosis) -> bool {
        blame::named(&self.ladder, &self.plan, log).is_some()
    }

    fn undo_rejected(&mut self, log: &Diagnosis, before: Option<&Launched>) -> bool {
        // We only ever shorten the user's length, so if ours is too long then theirs is too.
        let is_too_long =
            log.rejected_flag.as_deref() == Some(flag::CONTEXT) && evidence_of(log).contains("derived max_model_len");
        if is_too_long && self.typed.flags().has(flag::CONTEXT) && self.flags().model() == self.typed.flags().model() {
            return false;
        }
        if let Some(rung) = blame::named(&self.ladder, &self.plan, log) {
            // The refusal may have told the step where its bound is.
            let has_bound = self.facts.seen.refuses_auto && self.flags().context() == Context::Auto
                || log.figure(crate::detect::Figure::MediaItemTokens).is_some();
            if !(has_bound && self.withdraws_a_move("vLLM refused that value, so another is tried")) {
                self.ban(rung, "vLLM refused it");
            }
            return true;
        }
        if blame::is_not_ours(log) || self.suspected.len() >= MOST_GUESSED_REJECTIONS {
            return false;
        }
        let error = evidence_of(log);
        if let Some((innocent, _)) = self.suspected.last().filter(|(_, earlier)| *earlier == error) {
            self.banned.remove(innocent);
        }
        let is_cleared = |rung| self.suspected.iter().any(|(suspect, _)| *suspect == rung);
        let earlier = before.map(|launch| &launch.plan);
        let Some(rung) = blame::suspect(&self.ladder, &self.plan, earlier, is_cleared) else { return false };
        self.suspected.push((rung, error));
        self.ban(rung, "it is the likeliest reason for this failure");
        true
    }

    fn ban(&mut self, rung: usize, why: &str) {
        self.banned.insert(rung);
        (self.cures, self.proven) = (self.cures.without(rung), self.proven.without(rung));
        self.notes.push(format!("undoing {}: {why}", self.ladder.rungs[rung].name()));
    }

    /// The dearest of our steps in force that changes the answers.
    pub fn lossy_step(&self) -> Option<&str> {
        self.lossy_rung().map(|rung| self.ladder.rungs[rung].name())
    }

    fn lossy_rung(&self) -> Option<usize> {
        self.plan.rungs().rfind(|rung| self.ladder.rungs[*rung].about.is_lossy && self.is_our_doing(*rung))
    }

    /// The launch started, and answered nonsense. Its lossy step is undone, and the climb goes on without it.
    pub fn after_nonsense(&mut self, log: &Diagnosis) -> Decision {
        self.record(log);
        self.lossy_rung().into_iter().for_each(|rung| self.ban(rung, "it spoiled the answers"));
        let launches = self.launches;
        match self.replan(log) {
            Decision::Launch(next) if launches >= self.ladder.max_launches => {
                Decision::Stop(Verdict::launches_used_up(launches, &next, log))
            }
            decision => decision,
        }
    }

    fn replan(&mut self, log: &Diagnosis) -> Decision {
        self.is_replay = false;
        let mut outcome = self.next_plan(log);
        // What a record took gives way where it blocks a cure.
        if outcome.is_err() && !self.proven.is_empty() {
            self.proven = Plan::default();
            outcome = self.next_plan(log);
        }
        match outcome {
            Ok((best, reasons)) => {
                self.take_and_tell(best.plan, reasons);
                self.launch()
            }
            Err(_) if log.cause == Cause::Other => {
                // The step under suspicion cannot be done without, so no launch will put that to the test.
                self.notes.clear();
                Decision::Stop(Verdict::untreatable(log))
            }
            Err(verdict) => Decision::Stop(verdict),
        }
    }

    fn has_failed(&self, plan: &Plan) -> bool {
        let (typed, failures) =
            (self.typed.flags(), self.history.iter().filter(|launch| launch.log.cause != Cause::None));
        failures
            .into_iter()
            .any(|launch| launch.plan.over(typed) == plan.over(typed) && launch.plan.env() == plan.env())
    }

    pub(super) fn next_plan(&self, log: &Diagnosis) -> Result<(Candidate, Reasons), Verdict> {
        self.with_situation(|situation| {
            let search = |is_last_resort, may_use: &dyn Fn(usize) -> bool| {
                Search::new(situation, is_last_resort, may_use).cheapest()
            };
            let is_good = |candidate: &Candidate| candidate.fits() && !self.has_failed(&candidate.plan);
            // A launch that is likely to fail is worth making, unless it is only advice or could hang the host.
            let may_gamble =
                self.facts.host_free_gib.is_some() && !self.facts.card.as_ref().is_some_and(|card| card.is_unified);
            let is_worth_trying = |candidate: &Candidate| {
                let is_lost = if self.facts.model.is_some() || self.history.is_empty() {
                    candidate.is_sure_to_fail()
                } else {
                    candidate.is_hopeless()
                };
                is_good(candidate) || may_gamble && !is_lost && !self.has_failed(&candidate.plan)
            };
            // A server that has served keeps its context if another step treats the OOM.
            let spares_context =
                |rung: usize| self.ladder.rungs[rung].treats(Cause::RuntimeOom) || self.ladder.rungs[rung].is_implied;
            let best = ((log.cause == Cause::RuntimeOom).then(|| search(false, &spares_context)).filter(is_good))
                .or_else(|| Some(search(false, &|_| true)).filter(is_worth_trying))
                .unwrap_or_else(|| search(true, &|_| true));
            if !is_worth_trying(&best) {
                return Err(Verdict::out_of_steps(situation, &best, log));
            }
            let reasons = reasons::of_plan(situation, &best.plan);
            Ok((best, reasons))
        })
    }

    pub(super) fn take_and_tell(&mut self, plan: Plan, reasons: Reasons) {
        let is_given_back = |rung: &usize| self.is_our_doing(*rung) && !plan.has(*rung) && !self.banned.contains(rung);
        let names = self.plan.rungs().filter(is_given_back).map(|rung| self.ladder.rungs[rung].name());
        let notes: Vec<_> = names.map(|name| format!("giving back {name}: it is no longer needed")).collect();
        self.notes.extend(notes);
        self.take(plan, reasons);
    }

    fn take(&mut self, plan: Plan, reasons: Reasons) {
        if plan.over(self.typed.flags()).model() != self.flags().model() {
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
        (self.launches, self.retries, self.refits) = (0, 0, u32::MAX);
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

    pub(super) fn is_our_doing(&self, rung: usize) -> bool {
        self.plan.get(rung).is_some_and(|taken| !taken.is_in(self.typed.flags()))
    }

    /// Whether the changes in force are owed, at least in part, to another process on the card.
    pub fn is_owed_to_neighbour(&self) -> bool {
        let mut given_up = self.plan.rungs().filter(|rung| !self.ladder.rungs[*rung].is_implied);
        let has_neighbour = self.facts.others_gib().max(self.neighbour_gib()) >= NEIGHBOUR_GIB;
        given_up
            .any(|rung| has_neighbour || self.reasons.get(&rung).is_some_and(|reason| reason.cause == Cause::GpuBusy))
    }
}
