//! Chooses between the search's best plan and giving up.

use super::Climb;
use super::refit::LONG_CLIMB;
use crate::detect::{Cause, Diagnosis};
use crate::ladder::plan::{Launched, Plan, Reasons};
use crate::ladder::search::{Candidate, Search};
use crate::ladder::step::Effect;
use crate::ladder::{Decision, Verdict, reasons};
use crate::memory::JITTER_GIB;

/// A gain was worth one launch, and is given up when it has cost this many.
const MOST_MISSES_FOR_A_GAIN: usize = 2;

impl Climb {
    pub(super) fn replan(&mut self, log: &Diagnosis) -> Decision {
        self.is_replay = false;
        let misses = self.history.iter().rev().take_while(|launch| launch.log.cause != Cause::None).count();
        if self.refits > 0
            && (misses >= MOST_MISSES_FOR_A_GAIN || !self.can_afford_a_miss())
            && !self.has_no_way_back()
            && let Some(decision) = self.return_to_what_started()
        {
            return decision;
        }
        if let Some((plan, reasons)) = self.only_shorter(log) {
            self.take_and_tell(plan, reasons);
            return self.launch();
        }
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
            Err(verdict) => self.return_to_what_started().unwrap_or(Decision::Stop(verdict)),
        }
    }

    /// For the last launch that a climb should take, a measured cache is surer than a better plan's. So only the context
    /// is cut to suit it.
    fn only_shorter(&self, log: &Diagnosis) -> Option<(Plan, Reasons)> {
        let is_measured = log.cause == Cause::KvCapacity && log.has_cache_figure();
        let mut cuts = self.ladder.rungs.iter().filter(|rung| rung.about.effect == Effect::Shortens);
        let may_cut = cuts.any(|rung| rung.treats(Cause::KvCapacity));
        if !is_measured || !may_cut || self.has_banned_step(&self.plan) || self.launches + 1 != LONG_CLIMB {
            return None;
        }
        self.made_safe(&self.plan, &self.plan)
    }

    fn has_banned_step(&self, plan: &Plan) -> bool {
        plan.rungs().any(|rung| self.banned.contains_key(&rung))
    }

    /// Whether the launch that was ended for a longer context had the same risk as the one that has now failed. It
    /// was ended once its cache was sized, so it has shown nothing of the stages after that.
    fn has_no_way_back(&self) -> bool {
        let steps = |plan: &Plan| plan.without_cut(&self.ladder);
        let started = self.history.iter().rfind(|launch| launch.log.cause == Cause::None);
        let Some(started) = started.filter(|launch| steps(&launch.plan) == steps(&self.plan)) else { return false };
        self.with_situation(|situation| {
            let Some(Some(stage)) = situation.calibration.failures().last().copied() else { return false };
            let (then, now) = (situation.predict(&started.plan).ledger, situation.predict(&self.plan).ledger);
            now.holds_cache(stage) && then.spare(stage).likely < now.spare(stage).likely + JITTER_GIB
        })
    }

    /// A launch that was ended for a gain is still there to be had, if the gain came to nothing.
    fn return_to_what_started(&mut self) -> Option<Decision> {
        let is_sound = |launch: &&Launched| {
            launch.log.cause == Cause::None && !self.has_failed(&launch.plan) && !self.has_banned_step(&launch.plan)
        };
        let started = self.history.iter().rposition(|launch| is_sound(&launch))?;
        let plan = self.history[started].plan.clone();
        let longer = self.longer_way_back(started);
        let how = if longer.is_some() { ", with the context that their cache holds" } else { "" };
        self.notes.push(format!("nothing better fits, so the flags that started before are used{how}"));
        self.is_settled = true;
        let (plan, reasons) = longer.unwrap_or((plan, Reasons::new()));
        self.take_and_tell(plan, reasons);
        Some(self.launch())
    }

    /// The launch at this index with a much longer context, while the climb can afford that this misses too.
    fn longer_way_back(&self, started: usize) -> Option<(Plan, Reasons)> {
        if self.is_settled || self.launches >= LONG_CLIMB {
            return None;
        }
        let steps = |plan: &Plan| plan.only(|rung| self.ladder.rungs[rung].about.effect == Effect::Frees);
        let plan = &self.history[started].plan;
        // Later launches with other steps would only blur what its own cache has shown.
        let last_alike = self.history.iter().rposition(|launch| steps(&launch.plan) == steps(plan))?;
        let mut then = self.clone();
        then.history.truncate(last_alike + 1);
        then.much_longer(plan).filter(|(longer, _)| !self.has_failed(longer))
    }

    pub(super) fn has_failed(&self, plan: &Plan) -> bool {
        let (flags, env) = (plan.over(&self.ceilings), plan.env());
        let mut failures = self.history.iter().filter(|launch| launch.log.cause != Cause::None);
        failures.any(|launch| launch.plan.over(&self.ceilings) == flags && launch.plan.env() == env)
    }

    /// Whether OOMs of unknown size have moved the ledger, and no cache has been measured since.
    fn rests_on_guesses(&self) -> bool {
        let mut since_measured = self.history.iter().rev().take_while(|launch| !launch.log.has_cache_figure());
        since_measured.any(|launch| matches!(launch.log.cause, Cause::UnknownOom | Cause::Activations))
    }

    pub(super) fn next_plan(&self, log: &Diagnosis) -> Result<(Candidate, Reasons), Verdict> {
        self.with_situation(|situation| {
            let search = |is_last_resort, may_use: &dyn Fn(usize) -> bool| {
                Search::new(situation, is_last_resort, may_use).cheapest()
            };
            let is_good = |candidate: &Candidate| candidate.fits() && !self.has_failed(&candidate.plan);
            // A launch that is likely to fail is worth making, unless it is only advice or could hang the host.
            let may_gamble = self.facts.host_free_gib.is_some() && !self.facts.is_unified();
            let is_worth_trying = |candidate: &Candidate| {
                let is_lost = if self.facts.model.is_some() || self.history.is_empty() {
                    candidate.is_sure_to_fail()
                } else {
                    candidate.is_hopeless()
                };
                is_good(candidate) || may_gamble && !is_lost && !self.has_failed(&candidate.plan)
            };
            // A server that has served keeps its context if another step treats the OOM. Where more room has twice not
            // helped, the requests are made smaller.
            let ooms = self.history.iter().filter(|launch| launch.log.cause == Cause::RuntimeOom).count();
            let sparing = |may_shrink_cache: bool| {
                let may_use = |index: usize| {
                    let rung = &self.ladder.rungs[index];
                    rung.is_implied || rung.treats(Cause::RuntimeOom) && (may_shrink_cache || !rung.sizes_cache())
                };
                (log.cause == Cause::RuntimeOom).then(|| search(false, &may_use)).filter(is_good)
            };
            // The last resorts have risks of their own, which are worth taking once luck alone would not do.
            let with_any_step = || {
                let usual = search(false, &|_| true);
                if !is_worth_trying(&usual) {
                    return search(true, &|_| true);
                }
                let lack = if usual.fits() || self.history.is_empty() { 0.0 } else { usual.hopeful_lack_gib() };
                let is_closer = |last: &Candidate| is_worth_trying(last) && last.hopeful_lack_gib() < lack - JITTER_GIB;
                (lack > JITTER_GIB).then(|| search(true, &|_| true)).filter(is_closer).unwrap_or(usual)
            };
            let spared = (ooms > 2).then(|| sparing(false)).flatten().or_else(|| sparing(true));
            let best = spared.unwrap_or_else(with_any_step);
            // The ledger may be wrong about which item is large, so a near miss gets one launch with nothing held back.
            let last_try = || {
                let utmost = Search::new(situation, true, |_| true).utmost();
                let is_open = !self.history.is_empty() && (self.rests_on_guesses() || !utmost.is_hopeless());
                (may_gamble && is_open && !self.has_failed(&utmost.plan)).then_some(utmost)
            };
            let best = if is_worth_trying(&best) {
                best
            } else {
                last_try().ok_or_else(|| Verdict::out_of_steps(situation, &best, log))?
            };
            let reasons = reasons::of_plan(situation, &best.plan);
            Ok((best, reasons))
        })
    }
}
