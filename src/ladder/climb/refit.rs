//! Ends a launch that would work, where its measured cache shows one that gives up much less.

use crate::detect::{Diagnosis, Figure};
use crate::ladder::plan::{Plan, Reasons};
use crate::ladder::step::Effect;
use crate::ladder::steps::budget::{self, MOST_OF_NEEDED};
use crate::ladder::{Climb, LARGE_GAIN, WORTHWHILE_GAIN, reasons, safe_context};
use crate::memory::{Knobs, Source, Stage};
use crate::text::thousands;
use crate::vllm::{Context, Release};

const MOST_REFITS: u32 = 2;
/// A gain that may miss is sought only while its launch, and the way back, keep the climb within this many.
pub(super) const LONG_CLIMB: u32 = 5;
/// The gain in context that is worth the last of those launches.
const LATE_GAIN: f64 = 1.4;
/// A warm start finds more cache than a cold one, but not this much more.
const FREED_GIB: f64 = 1.5;
/// What a server takes is a sum of figures that vLLM rounds, so a smaller overrun may be none.
const ROUNDING_GIB: f64 = 0.02;
const FREER: &str = "more memory is free than when these flags were found";

impl Climb {
    /// Once the log of a launch states its cache: a climb whose next launch is worth ending it for.
    pub fn refit(&self, log: &Diagnosis) -> Option<Self> {
        log.cache_tokens()?;
        let has_spare_launches = self.launches + 2 <= self.ladder.max_launches && self.refits < MOST_REFITS;
        let has_lapsed = self.lapse(log).is_some();
        let may_gain = !self.plan.is_empty() && (!self.is_replay || has_lapsed);
        if self.is_settled || !has_spare_launches || !may_gain && self.ladder.demands.budget.is_none() {
            return None;
        }
        let mut informed = self.clone();
        (informed.is_replay, informed.refits) = (false, self.refits + 1);
        informed.record(log);
        let overrun = informed.overrun();
        if has_lapsed || overrun.is_some() {
            informed.proven = Plan::default();
        }
        let (plan, reasons, why) = match overrun {
            Some(why) => {
                let (best, reasons) = informed.next_plan(log).ok().filter(|(best, _)| best.plan != self.plan)?;
                (best.plan, reasons, why)
            }
            None if may_gain => informed.better_plan(log, has_lapsed)?,
            None => return None,
        };
        informed.launches += 1;
        informed.notes.push(format!("{why}, which is worth one more launch"));
        informed.take_and_tell(plan, reasons);
        Some(informed)
    }

    /// Whether one more launch may miss, and still leave room for the way back to one that started.
    pub(super) fn can_afford_a_miss(&self) -> bool {
        self.launches + 2 <= LONG_CLIMB
    }

    /// A plan that gives up less than the running one and is as sure to start, with what it gains.
    fn better_plan(&self, log: &Diagnosis, has_lapsed: bool) -> Option<(Plan, Reasons, String)> {
        let with_gain = |(plan, reasons): (Plan, Reasons)| {
            let gain = self.gain(&plan, log).or_else(|| has_lapsed.then(|| FREER.into()))?;
            (plan != self.plan).then_some((plan, reasons, gain))
        };
        if !self.can_afford_a_miss() {
            return with_gain(self.much_longer(&self.plan)?);
        }
        // A cache that is known only in tokens does not tell what a GiB more or less would do to it.
        if self.with_situation(|situation| situation.predict(&self.plan).ledger.request.source == Source::Logs) {
            return with_gain(self.made_safe(&self.plan, &self.plan)?);
        }
        // The best plan may spend the room on a small saving elsewhere, and the context alone may still gain enough.
        let mut with_same_steps = self.clone();
        with_same_steps.proven = self.plan.only(|rung| self.ladder.rungs[rung].about.effect == Effect::Frees);
        let searched = [self, &with_same_steps].into_iter().filter_map(|climb| Some(climb.next_plan(log).ok()?.0.plan));
        searched.chain([self.plan.clone()]).find_map(|plan| with_gain(self.made_safe(&plan, &self.plan)?))
    }

    /// A plan that has started, with only its context made longer, where that is a large gain.
    pub(super) fn much_longer(&self, started: &Plan) -> Option<(Plan, Reasons)> {
        let context = |plan: &Plan| self.with_known(|known| known.knobs(plan).context) as f64;
        let gain = if self.launches < LONG_CLIMB { LATE_GAIN } else { LARGE_GAIN };
        self.made_safe(started, started).filter(|(longer, _)| context(longer) >= gain * context(started))
    }

    pub(super) fn made_safe(&self, plan: &Plan, running: &Plan) -> Option<(Plan, Reasons)> {
        self.with_situation(|situation| {
            let plan = safe_context::fit(situation, plan, running).filter(|plan| !self.has_failed(plan))?;
            let reasons = reasons::of_plan(situation, &plan);
            Some((plan, reasons))
        })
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
            () if is_larger => Some(FREER),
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
        let over = -prediction.slack(Stage::Budget).filter(|slack| slack.hopeful < -ROUNDING_GIB)?.likely;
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
                return Some(format!("there is room for the whole context of {} tokens", thousands(next.context)));
            }
            // One try at a dearer step's gain is enough, since the next measurement is no better than this one.
            // Nor is part of one worth a launch if new steps must make up for it.
            let is_traded = plan.has(index) && plan.rungs().any(|other| !self.plan.has(other) && is_listed(other));
            let may_gain =
                self.is_our_doing(index) && (rung.about.effect == Effect::Shortens || self.refits <= 1 && !is_traded);
            if let Some(gain) = rung.step.regained(&now, &next).filter(|_| may_gain) {
                return Some(gain);
            }
            // Beside a dearer step that stays, a cheaper one would only be traded for a cut.
            let is_dearest = !self.plan.rungs().any(|other| other > index && is_listed(other));
            if may_gain && is_listed(index) && is_dearest && !plan.has(index) {
                return Some(format!("cheaper steps are enough without {}", rung.name()));
            }
        }
        None
    }
}
