//! The climb as a state machine: diagnoses go in, and launches or a verdict come out.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::blame::{self, Failure};
use super::need::{Kind, Need, Outlook};
use super::planner::{Ground, Planner, WORTHWHILE_GAIN};
use super::step::{Effect, Move, Plan};
use super::steps::{cap_context, cpu_offload, other_model, wait};
use super::{Attempt, Change, Facts, Ladder, adopt, advice, forecast};
use crate::detect::{Cause, Diagnosis, Evidence, Figure, Phase, Sign};
use crate::text::thousands;
use crate::vllm::{Command, Context, Regime, flag};

const STEPS_PER_UNKNOWN_OOM: usize = 3;
const MOST_GUESSED_REJECTIONS: usize = 2;
const MOST_REFITS: u32 = 2;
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
    ladder: Ladder,
    typed: Command,
    pub facts: Facts,
    plan: Plan,
    /// The cause and evidence behind each rung taken.
    reasons: BTreeMap<usize, (Cause, String)>,
    needs: Vec<Need>,
    failures: Vec<Failure>,
    banned: BTreeSet<usize>,
    /// Rungs undone on suspicion, each with the error that raised it.
    suspected: Vec<(usize, String)>,
    launches: u32,
    retries: u64,
    refits: u32,
    /// Whether the plan came whole from a record or an export.
    is_replay: bool,
    notes: Vec<String>,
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
            failures: vec![],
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

    /// Starts from changes that worked before, as far as this ladder and command allow them.
    pub fn start_from(&mut self, changes: &[Change]) {
        // The launches behind those changes showed what makes their steps apply.
        let mut presumed = self.facts.clone();
        presumed.seen.signs.insert(Sign::Multimodal);
        presumed.seen.regime = presumed.known_regime(self.typed.flags()).or(Some(Regime::GraphsEstimated));
        presumed.host_free_gib = None;
        presumed.seen.default_seqs = Some(4096);
        presumed.seen.default_batch = Some(1 << 16);
        let (adopted, left_out) = adopt::adopt(Ground { facts: &presumed, ..self.ground() }, changes);
        self.notes.extend(left_out);
        let mut pins = Vec::new();
        for (index, taken, change) in adopted {
            pins.push((index, self.ground().depth(index, Some(&taken))));
            self.plan[index] = Some(taken);
            self.reasons.insert(index, (change.cause, change.evidence.clone()));
        }
        self.is_replay = !pins.is_empty();
        if self.is_replay {
            self.needs.push(Need::new(Cause::None, "", self.plan.clone(), Kind::Pinned(pins)));
        }
    }

    /// The user's command, unless it is certain to fail.
    pub fn first(&mut self) -> Decision {
        self.needs.extend(forecast::busy_card(self.ground()));
        if self.is_replay {
            let certain = self.needs.iter().filter(|need| !matches!(need.kind, Kind::Pinned(_)));
            if self.planner(certain).margin(&self.plan, Outlook::Hopeful) >= 0.0 {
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
        let failure = Failure { plan: self.plan.clone(), log: log.clone() };
        if self.typed.flags().is_one_node_of_several() && log.cause.is_device_memory() {
            return Decision::Stop(advice::for_one_node(self.clone().treat(failure, false)));
        }
        self.treat(failure, was_released)
    }

    fn treat(&mut self, failure: Failure, was_released: bool) -> Decision {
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
            _ => self.add_needs(&failure),
        };
        self.failures.push(failure);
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

    fn learn(&mut self, log: &Diagnosis) {
        let flags = self.ground().flags(self.plan.iter().flatten());
        // The first pass finds the regime and defaults that the second needs to read the figures by.
        for _ in 0..2 {
            let setup = self.ground().setup(self.plan.iter().flatten());
            self.facts.learn(log, &flags, &setup);
        }
        let stage = |cause| {
            [Cause::Weights, Cause::Activations, Cause::KvAllocation, Cause::GraphCapture, Cause::Warmup]
                .iter()
                .position(|one| *one == cause)
        };
        let is_extensible = self.facts.regime(&flags) == Regime::Extensible;
        let stages_passed = match log.phase {
            Phase::Starting | Phase::Arguments | Phase::Device | Phase::Weights => 0,
            Phase::Profiling => 1,
            Phase::KvAllocation if is_extensible && log.shows(Sign::AfterWarmup) => 5,
            Phase::KvSizing | Phase::KvAllocation => 2,
            Phase::GraphCapture | Phase::Warmup if is_extensible || log.shows(Sign::TrialCapture) => 2,
            Phase::GraphCapture | Phase::Warmup => 3,
            Phase::FinalSizing | Phase::EngineUp | Phase::Serving => 5,
        };
        for need in self
            .needs
            .iter_mut()
            .filter(|need| need.cause != log.cause && stage(need.cause).is_some_and(|stage| stage < stages_passed))
        {
            need.cleared_by = Some(self.plan.clone());
        }
    }

    fn add_needs(&mut self, failure: &Failure) -> bool {
        let log = &failure.log;
        for index in
            self.failures.last().map(|before| blame::useless(&self.ladder, before, failure)).unwrap_or_default()
        {
            self.ban(index, "it changed nothing");
        }
        // The figures describe a launch on which those steps had no effect.
        let plan: Plan = self
            .plan
            .iter()
            .enumerate()
            .map(|(index, taken)| taken.clone().filter(|_| !self.banned.contains(&index)))
            .collect();
        let setup = self.ground().setup(plan.iter().flatten());
        let kind = match log.cause {
            Cause::UnknownOom => self.next_steps_in_order(),
            _ => Kind::of_failure(log, &setup, &self.facts),
        };
        let Some(kind) = kind else { return log.cause == Cause::UnknownOom };
        if log.cause != Cause::KvCapacity {
            self.note_cache(log);
        }
        self.push(Need {
            repeats: self.failures.iter().filter(|earlier| earlier.log.cause == log.cause).count().min(8) as i32,
            is_fragmented: log.is_fragmented(),
            ..Need::new(log.cause, evidence_of(log), plan, kind)
        });
        true
    }

    /// Keeps the cache figure of a launch whose cache was large enough.
    fn note_cache(&mut self, log: &Diagnosis) {
        let kind = Kind::of_cache(log, &self.ground().setup(self.plan.iter().flatten()), &self.facts);
        if matches!(kind, Kind::Cache { gib: Some(_), .. }) {
            self.push(Need::new(Cause::KvCapacity, "", self.plan.clone(), kind));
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

    /// With no figures and no phase: a few more steps, and those already taken go deeper.
    fn next_steps_in_order(&self) -> Option<Kind> {
        let ground = self.ground();
        let probe = Need::new(Cause::UnknownOom, "", self.plan.clone(), Kind::Blind);
        let mut pins = Vec::new();
        let mut new_steps = 0;
        for (index, rung) in self.ladder.rungs.iter().enumerate().filter(|(index, _)| !self.banned.contains(index)) {
            let depth = ground.depth(index, self.plan[index].as_ref());
            let has_room =
                ground.moves(index).last().is_some_and(|deepest| ground.depth(index, Some(deepest)) > depth + 1e-9);
            let is_new = self.plan[index].is_none();
            let applies =
                rung.treats(Cause::UnknownOom) && (rung.causes.is_some() || (rung.step.helps)(&probe, &self.facts));
            // A lower share helps at once or not at all, and offload is too dear to join other new steps.
            let is_spent = rung.step.effect == Effect::Trades && !is_new;
            let must_wait =
                is_new && (new_steps == STEPS_PER_UNKNOWN_OOM || rung.is(&cpu_offload::STEP) && new_steps > 0);
            if has_room && applies && !is_spent && !must_wait {
                new_steps += usize::from(is_new);
                pins.push((index, depth + 1.0));
            }
        }
        (!pins.is_empty()).then_some(Kind::Pinned(pins))
    }

    fn shrink_offload(&mut self, log: &Diagnosis) -> bool {
        let is_ours = self.ladder.position(&cpu_offload::STEP).is_some_and(|index| self.plan[index].is_some());
        let is_offloads_fault = is_ours && !log.shows(Sign::SharedMemory) && !log.shows(Sign::SwapSpace);
        if is_offloads_fault {
            self.facts.seen.offload_too_large_gib = Some(self.ground().setup(self.plan.iter().flatten()).offload_gib);
            self.notes.push("the host could not hold that much offload".into());
        }
        is_offloads_fault
    }

    /// Whether the error names a setting that one of our steps made.
    pub fn blames_a_step(&self, log: &Diagnosis) -> bool {
        blame::named(&self.ladder, &self.plan, log).is_some()
    }

    fn undo_rejected(&mut self, log: &Diagnosis) -> bool {
        if let Some(index) = blame::named(&self.ladder, &self.plan, log) {
            if self.fits_context_itself() && self.ladder.rungs[index].is(&cap_context::STEP) {
                self.facts.seen.refuses_auto = true;
                self.notes.push("this vLLM refused `--max-model-len auto`".into());
            } else {
                self.ban(index, "vLLM refused it");
            }
            return true;
        }
        let error = evidence_of(log);
        let names_users_flag = error.contains(": error: ") || log.shows(Sign::PortTaken);
        if names_users_flag || self.suspected.len() >= MOST_GUESSED_REJECTIONS {
            return false;
        }
        if let Some((innocent, _)) = self.suspected.last().filter(|(_, earlier)| *earlier == error) {
            self.banned.remove(innocent);
        }
        let earlier = self.failures.last().map(|failure| &failure.plan);
        let is_cleared = |index| self.suspected.iter().any(|(suspect, _)| *suspect == index);
        let Some(index) = blame::suspect(&self.ladder, &self.plan, earlier, is_cleared) else { return false };
        self.suspected.push((index, error));
        self.ban(index, "it is the likeliest reason for this failure");
        true
    }

    fn ban(&mut self, index: usize, why: &str) {
        self.banned.insert(index);
        self.notes.push(format!("undoing {}: {why}", self.ladder.rungs[index].name));
    }

    fn planner<'a>(&'a self, needs: impl IntoIterator<Item = &'a Need>) -> Planner<'a> {
        Planner::new(self.ground(), needs, |index| self.banned.contains(&index))
    }

    fn replan(&mut self, log: &Diagnosis) -> Decision {
        self.is_replay = false;
        let mut outcome = self.next_plan();
        let is_droppable = |need: &Need| {
            matches!(need.kind, Kind::Pinned(_)) && !(need.cause == Cause::UnknownOom && log.cause == Cause::UnknownOom)
        };
        if outcome.is_err() && self.needs.iter().any(is_droppable) && log.cause != Cause::UnknownOom {
            self.needs.retain(|need| !is_droppable(need));
            outcome = self.next_plan();
        }
        match outcome {
            Ok((plan, reasons)) => {
                self.take(plan, reasons);
                self.launch()
            }
            Err(_) if log.cause == Cause::Other => Decision::Stop(advice::untreatable(log)),
            Err(missing_gib) => Decision::Stop(advice::out_of_steps(self.ground(), log, missing_gib, self.launches)),
        }
    }

    /// The next plan with its reasons, or how much is missing.
    fn next_plan(&self) -> Result<(Plan, Reasons), Option<f64>> {
        let has_measured_cache = self.needs.iter().any(|need| matches!(need.kind, Kind::Cache { .. }));
        let estimates = if has_measured_cache { vec![] } else { forecast::estimates(self.ground(), self.launches > 0) };
        let estimator = self.planner(&estimates);
        let without_estimates = self.planner(&self.needs);
        let offloads =
            |plan: &Plan| self.ladder.position(&cpu_offload::STEP).is_some_and(|index| plan[index].is_some());
        // An estimate may rule a plan out or size an offload, and nothing more.
        let plain =
            without_estimates.plan().filter(|plan| estimator.margin(plan, Outlook::Hopeful) >= 0.0 && !offloads(plan));
        let planner =
            if plain.is_some() { without_estimates } else { self.planner(self.needs.iter().chain(&estimates)) };
        let numeric = plain.or_else(|| planner.plan()).ok_or_else(|| planner.missing_gib())?;

        let predicts_shortfall =
            !has_measured_cache && (offloads(&numeric) || estimator.margin(&numeric, Outlook::Careful) < 0.0);
        let candidates = self.with_auto_context(&numeric, predicts_shortfall).into_iter().chain([numeric.clone()]);
        let plan = candidates.into_iter().find(|plan| !self.has_failed(plan)).ok_or_else(|| planner.missing_gib())?;
        let reason = |index: usize| {
            let need = planner.reason(&numeric, index).or(estimates.last().filter(|_| numeric[index].is_none()));
            let need = need.or(self.needs.last().filter(|_| numeric[index].is_none()))?;
            Some((index, (need.cause, need.evidence.clone())))
        };
        let reasons = (0..plan.len()).filter(|index| plan[*index].is_some()).filter_map(reason).collect();
        Ok((plan, reasons))
    }

    fn has_failed(&self, plan: &Plan) -> bool {
        self.failures.iter().any(|failure| failure.plan == *plan)
    }

    /// Lets vLLM fit the length, where it can and our own number would be a guess.
    fn with_auto_context(&self, plan: &Plan, predicts_shortfall: bool) -> Option<Plan> {
        let ground = self.ground();
        let index = self.ladder.position(&cap_context::STEP).filter(|index| !self.banned.contains(index))?;
        let next = ground.point(plan);
        let is_measured = self.needs.iter().any(|need| {
            let then = ground.point(&need.plan);
            let room = |point: &super::need::Point| {
                point.usage.budget - point.usage.weights - point.usage.working(point.setup.regime)
            };
            let is_same_room = (room(&then) - room(&next)).abs() < 1e-6 || next.setup.fixed_cache_gib.is_some();
            matches!(need.kind, Kind::Cache { gib: Some(_), is_before_capture: false })
                && is_same_room
                && self.facts.seen.curve.is_some()
        });
        let had_empty_cache = self.facts.shows(Sign::EmptyCache) && self.facts.seen.curve.is_none();
        let is_wanted = (plan[index].is_some() || predicts_shortfall || had_empty_cache) && !is_measured;
        let is_pinned = self.needs.iter().any(|need| matches!(need.kind, Kind::Pinned(_) | Kind::Blind));
        let is_allowed = ground.typed.context() == Context::Unset
            && self.facts.release.is_some_and(crate::vllm::Release::has_sound_auto_length)
            && self.facts.generates_text(ground.typed)
            && !self.facts.seen.refuses_auto
            && next.setup.is_chunked
            && self.ladder.min_concurrency <= 1.0
            && self.ladder.rungs[index].treats(Cause::KvCapacity)
            && !ground.moves(index).is_empty();
        // Where the context is dearer than a step that is left, vLLM must not spend it first.
        let is_next_in_order =
            plan[index].is_some() || (0..index).all(|earlier| !self.ladder.rungs[earlier].treats(Cause::KvCapacity));
        (is_wanted && is_allowed && is_next_in_order && !is_pinned).then(|| {
            let mut plan = plan.clone();
            plan[index] = Some(Move::flag(flag::CONTEXT, "auto"));
            plan
        })
    }

    fn take(&mut self, plan: Plan, reasons: Reasons) {
        for (index, rung) in self.ladder.rungs.iter().enumerate() {
            if self.plan[index].is_some() && plan[index].is_none() && !self.banned.contains(&index) {
                self.notes.push(format!("giving back {}: it is no longer needed", rung.name));
            }
            if rung.is(&other_model::STEP) && self.plan[index] != plan[index] {
                self.facts.forget_model();
                self.needs.extend(
                    plan[index]
                        .is_some()
                        .then(|| Need::new(Cause::None, "", plan.clone(), Kind::Pinned(vec![(index, 1.0)]))),
                );
            }
        }
        self.reasons.retain(|index, _| plan[*index].is_some());
        let latest = self.failures.last().map(|failure| (failure.log.cause, evidence_of(&failure.log)));
        for (index, reason) in reasons {
            if !reason.1.is_empty() {
                self.reasons.insert(index, reason);
            } else if let Some(latest) = &latest {
                self.reasons.entry(index).or_insert(latest.clone());
            }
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

    /// Given the measured cache of a launch that is still starting: a climb whose next launch is worth ending it for.
    pub fn refit(&self, log: &Diagnosis) -> Option<Self> {
        let has_spare_launches = self.launches + 2 <= self.ladder.max_launches && self.refits < MOST_REFITS;
        if self.is_replay || !has_spare_launches || self.plan.iter().all(Option::is_none) {
            return None;
        }
        let mut better = self.clone();
        better.learn(log);
        better.note_cache(log);
        let (plan, reasons) = better.next_plan().ok()?;
        let ground = better.ground();
        let (now, next) = (ground.point(&self.plan), ground.point(&plan));
        let dearest = |plan: &Plan| plan.iter().rposition(Option::is_some);
        let context = log.context().unwrap_or(now.setup.context);
        let offload_saved = now.setup.offload_gib - next.setup.offload_gib;
        let note = if next.setup.knows_context
            && next.setup.context as f64 >= WORTHWHILE_GAIN * context as f64
            && offload_saved >= 0.0
        {
            format!(
                "the cache has room for a context of {} tokens, not just {}",
                thousands(next.setup.context),
                thousands(context)
            )
        } else if offload_saved >= (now.setup.offload_gib * (1.0 - 1.0 / WORTHWHILE_GAIN)).max(2.0) {
            format!("the card has room for {offload_saved:.1} GiB more of the weights")
        } else {
            return None;
        };
        if dearest(&plan) > dearest(&self.plan).max(self.ladder.position(&super::steps::raise_share::STEP)) {
            return None;
        }
        better.notes.push(format!("{note}, which is worth one more launch"));
        better.take(plan, reasons);
        better.refits += 1;
        better.launches += 1;
        Some(better)
    }

    /// The launch is serving. What follows is a new boot with its own count of launches.
    pub fn served(&mut self, log: &Diagnosis) {
        self.learn(log);
        self.launches = 0;
        self.retries = 0;
        self.refits = MOST_REFITS;
        // These flags work, so a step taken while serving comes on top of them.
        let ground = self.ground();
        let is_kept = |index: &usize| {
            self.plan[*index].is_some() && !self.ladder.rungs[*index].is(&super::steps::raise_share::STEP)
        };
        let pins =
            (0..self.plan.len()).filter(is_kept).filter(|index| !self.ladder.rungs[*index].is(&cap_context::STEP));
        let pins: Vec<_> = pins.map(|index| (index, ground.depth(index, self.plan[index].as_ref()))).collect();
        self.needs
            .extend((!pins.is_empty()).then(|| Need::new(Cause::None, "", self.plan.clone(), Kind::Pinned(pins))));
    }

    /// Whether the changes in force are owed, at least in part, to another process on the card.
    pub fn is_owed_to_neighbour(&self) -> bool {
        let has_changes = self.plan.iter().any(Option::is_some);
        has_changes
            && (self.facts.others_gib() >= NEIGHBOUR_GIB
                || self.reasons.values().any(|(cause, _)| *cause == Cause::GpuBusy))
    }
}

type Reasons = Vec<(usize, (Cause, String))>;

fn evidence_of(log: &Diagnosis) -> String {
    log.evidence.as_ref().map_or_else(|| "vLLM gave no reason".into(), |evidence| evidence.text.clone())
}
