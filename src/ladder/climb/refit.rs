//! Ends a launch that would work, where its measured cache shows one that gives up much less.

use crate::detect::{Diagnosis, Figure};
use crate::ladder::plan::Plan;
use crate::ladder::step::Effect;
use crate::ladder::steps::budget::{self, MOST_OF_NEEDED};
use crate::ladder::{Climb, WORTHWHILE_GAIN};
use crate::memory::{Knobs, Stage};
use crate::text::thousands;
use crate::vllm::{Context, Release};

const MOST_REFITS: u32 = 2;
/// A warm start finds more cache than a cold one, but not this much more.
const FREED_GIB: f64 = 1.5;

impl Climb {
    /// Given the measured cache of a launch: a climb whose next launch is worth ending it for.
    pub fn refit(&self, log: &Diagnosis) -> Option<Self> {
        let has_spare_launches = self.launches + 2 <= self.ladder.max_launches && self.refits < MOST_REFITS;
        let is_outgrown = self.lapse(log).is_some();
        let has_budget = self.ladder.demands.budget.is_some();
        let may_gain = !self.plan.is_empty() && (!self.is_replay || is_outgrown);
        if !has_spare_launches || !may_gain && !has_budget {
            return None;
        }
        let mut informed = self.clone();
        (informed.is_replay, informed.refits, informed.launches) = (false, self.refits + 1, self.launches + 1);
        informed.record(log);
        let overrun = informed.overrun();
        if !may_gain && overrun.is_none() {
            return None;
        }
        if is_outgrown || overrun.is_some() {
            informed.proven = Plan::default();
        }
        // The best plan may spend the room on a small saving elsewhere, and the context alone may still gain enough.
        let mut with_same_steps = informed.clone();
        with_same_steps.proven = self.plan.only(|rung| self.ladder.rungs[rung].about.effect == Effect::Frees);
        let (plan, reasons, gain) = [&informed, &with_same_steps].into_iter().find_map(|climb| {
            let (best, reasons) = climb.next_plan(log).ok().filter(|(best, _)| best.plan != self.plan)?;
            let freer = is_outgrown.then(|| "more memory is free than when these flags were found".into());
            let gain = || informed.gain(&best.plan, log).filter(|_| best.is_safe());
            let (gain, plan) = (overrun.clone().or_else(gain).or(freer)?, best.plan.clone());
            Some((plan, reasons, gain))
        })?;
        informed.notes.push(format!("{gain}, which is worth one more launch"));
        informed.take_and_tell(plan, reasons);
        Some(informed)
    }

    /// Why the record that this launch replays no longer applies, where only its log can show that.
    pub fn lapse(&self, log: &Diagnosis) -> Option<&'static str> {
        let versions = log.version.as_ref().zip(self.facts.recorded_version.as_ref());
        let is_upgraded = versions.is_some_and(|(now, then)| Release::parse(now) != Release::parse(then));
        let growth =
            log.figure(Figure::KvTokens).zip(self.facts.recorded_kv_tokens).map(|(now, then)| now / then as f64);
        let is_larger = growth
            .zip(log.figure(Figure::KvAvailableGib))
            .is_some_and(|(growth, gib)| growth >= WORTHWHILE_GAIN && gib - gib / growth >= FREED_GIB);
        match () {
            () if !self.is_replay => None,
            () if is_upgraded => Some("these flags were found on another release of vLLM"),
            () if is_larger => Some("more memory is free than when these flags were found"),
            () => None,
        }
    }

    /// How the launch in force exceeds the budget, by the logs so far.
    pub fn overrun(&self) -> Option<String> {
        self.ladder.demands.budget?;
        let prediction = self.with_situation(|situation| situation.predict(&self.plan));
        let cache = prediction.ledger.cache().likely;
        let needed = budget::needed_gib(&self.ladder.demands, &prediction);
        let needed = needed.map(|needed| needed.max(prediction.ledger.needed_cache().likely));
        if let Some(needed) = needed.filter(|needed| cache > MOST_OF_NEEDED * needed) {
            return Some(format!("the cache is {cache:.2} GiB, and the budget is the {needed:.2} that are needed"));
        }
        let over = -prediction.slack(Stage::Budget).filter(|slack| slack.hopeful < 0.0)?.likely;
        Some(format!("the server takes about {over:.2} GiB more than its budget"))
    }

    /// What `plan` gives back, if that is enough and it goes no further along any dearer step.
    fn gain(&self, plan: &Plan, log: &Diagnosis) -> Option<String> {
        let (now, next) =
            self.with_situation(|situation| (situation.known.knobs(&self.plan), situation.known.knobs(plan)));
        let now = Knobs { context: log.context().unwrap_or(now.context), knows_context: true, ..now };
        let is_listed = |rung: usize| self.ladder.rungs[rung].about.effect == Effect::Frees;
        for (index, rung) in self.ladder.rungs.iter().enumerate().rev() {
            let is_further = match rung.step.depth(&now).zip(rung.step.depth(&next)) {
                Some((now, next)) => plan.has(index) && next > now + 1e-9,
                None => plan.has(index) && !self.plan.has(index),
            };
            if is_further && !rung.about.joins_for_gain && !rung.sizes_cache() {
                return None;
            }
            let is_cut = self.plan.has(index) && self.flags().context() != Context::Auto && next.context > now.context;
            if rung.about.effect == Effect::Shortens && is_cut && !plan.has(index) {
                return Some(format!("the cache holds the whole context of {} tokens", thousands(next.context)));
            }
            // One try at a dearer step's gain is enough, since the next measurement is no better than this one.
            // Nor is part of one worth a launch if new steps must make up for it.
            let is_traded = plan.has(index) && plan.rungs().any(|other| !self.plan.has(other) && is_listed(other));
            let may_gain =
                self.is_our_doing(index) && (rung.about.effect == Effect::Shortens || self.refits <= 1 && !is_traded);
            if let Some(gain) = rung.step.regained(&now, &next).filter(|_| may_gain) {
                return Some(gain);
            }
        }
        None
    }
}
