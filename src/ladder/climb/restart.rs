//! Once a launch states its cache: whether it may go on, has missed what the user asked for, or is worth ending.

use super::Climb;
use crate::detect::{Diagnosis, Figure};
use crate::ladder::plan::Plan;
use crate::ladder::search::{Candidate, Found, search};
use crate::ladder::step::Effect;
use crate::ladder::{Loss, Rung};
use crate::memory::policy::{FREED_GIB, NEEDED_CACHE_MOST, PRINTED_GIB, WORTHWHILE_GAIN};
use crate::memory::{Knobs, Part, Source, Stage};
use crate::text::thousands;
use crate::vllm::{Context, Release};

const MORE_IS_FREE: &str = "more memory is free than when these flags were found";

pub enum Sizing {
    GoOn,
    /// It would start with less than the user accepts. This failure is for [`Climb::after_failure`].
    Missed(Box<Diagnosis>),
    /// This climb's next launch is worth ending it for.
    Restart(Box<Climb>),
}

impl Climb {
    /// `may_restart` is false for a server that may have traffic.
    pub fn after_sizing(&self, log: &Diagnosis, may_restart: bool) -> Sizing {
        if let Some(failure) = self.miss(log) {
            return Sizing::Missed(Box::new(failure));
        }
        may_restart.then(|| self.refit(log)).flatten().map_or(Sizing::GoOn, |next| Sizing::Restart(Box::new(next)))
    }

    fn refit(&self, log: &Diagnosis) -> Option<Self> {
        let has_spare_launches = self.launches + 2 <= self.ladder.max_launches;
        if self.has_served || !has_spare_launches || self.ceilings.is_one_node_of_several() {
            return None;
        }
        let mut next = self.informed_by(log)?;
        let (found, why) = match next.overrun() {
            Some(why) => {
                next.history.last_mut()?.is_over_budget = true;
                next.proven = Plan::default();
                (next.next_plan(log).ok()?, why)
            }
            None if self.has_restarted => return None,
            None => {
                next.has_restarted = true;
                next.better_plan(log, self.why_stale(log))?
            }
        };
        next.is_replay = false;
        next.launches += 1;
        next.notes.push(format!("{why}, which is worth one more launch"));
        next.take_found(found);
        Some(next)
    }

    /// What the next boot could gain on this launch, which is left running.
    pub fn gain_at_next_boot(&self, log: &Diagnosis) -> Option<String> {
        let informed = self.informed_by(log).filter(|_| !self.has_served && !self.ceilings.is_one_node_of_several());
        Some(informed?.better_plan(log, None)?.1)
    }

    /// The climb once it has taken in the launch in force, if that states its cache.
    pub(super) fn informed_by(&self, log: &Diagnosis) -> Option<Self> {
        log.cache_tokens()?;
        let mut informed = self.clone();
        informed.record(log);
        Some(informed)
    }

    /// A plan that gives up much less than the one in force, and what it gains. A record stands unless it is `stale`.
    fn better_plan(&mut self, log: &Diagnosis, stale: Option<&str>) -> Option<(Candidate, String)> {
        if self.plan.is_empty() || self.is_replay && stale.is_none() {
            return None;
        }
        if stale.is_some() {
            self.proven = Plan::default();
        }
        let mut situation = self.situation();
        // A cache that is known only in tokens does not tell what a GiB more or less would do to it.
        let is_in_tokens = situation.predict(&self.plan).ledger[Part::Request].source == Source::Logs;
        let is_cut = |rung: &Rung| rung.about.effect == Effect::Shortens;
        if is_in_tokens {
            situation.held = self.plan.without_cut(&self.ladder);
        }
        let Found::Fits(found) = search(&situation, |rung| !is_in_tokens || is_cut(rung)) else { return None };
        let gain = self.gain(&found.plan, log).or(stale.map(|_| MORE_IS_FREE.into()))?;
        (found.plan != self.plan).then_some((found, gain))
    }

    /// What `plan` gives back of the one in force, if that is worth a launch.
    fn gain(&self, plan: &Plan, log: &Diagnosis) -> Option<String> {
        let situation = self.situation();
        let (running, next) = (situation.knobs(&self.plan), situation.knobs(plan));
        let now = Knobs { max_len: log.context().unwrap_or(running.max_len), knows_max_len: true, ..running };
        // What vLLM has fitted is all that the same flags can give.
        let next = if next.knows_max_len { next } else { Knobs { max_len: now.max_len, ..next } };
        let (place, rung) = situation.most_costly(&self.plan)?;
        let costly = &self.ladder.rungs[rung];
        let next_costly =
            situation.most_costly(plan).filter(|(_, rung)| !self.ladder.rungs[*rung].about.joins_for_gain);
        if next_costly.is_some_and(|(next_place, _)| next_place > place) {
            return None;
        }
        match costly.about.effect {
            _ if plan.has(rung) => {}
            Effect::Shortens if self.flags().context() == Context::Auto => {}
            Effect::Shortens => {
                return Some(format!("there is room for the whole context of {} tokens", thousands(next.max_len)));
            }
            // A higher share costs next to nothing, so doing without it is worth a launch only for the user's own command.
            _ if costly.about.joins_for_gain && next_costly.is_some() => {}
            _ if next_costly.is_none() => return Some(format!("there is room enough without {}", costly.name())),
            _ if costly.about.loss > Loss::Nothing => {
                return Some(format!("cheaper steps are enough without {}", costly.name()));
            }
            _ => {}
        }
        let ours = self.plan.rungs().rev().filter(|rung| self.is_our_doing(*rung));
        ours.into_iter().find_map(|rung| self.ladder.rungs[rung].step.regained(&now, &next))
    }

    /// Why the record that this launch replays no longer applies, where only its log can show that.
    pub fn why_stale(&self, log: &Diagnosis) -> Option<&'static str> {
        if !self.is_replay {
            return None;
        }
        let versions = log.version.as_ref().zip(self.facts.recorded_version.as_ref());
        if versions.is_some_and(|(now, then)| Release::parse(now) != Release::parse(then)) {
            return Some("these flags were found on another release of vLLM");
        }
        let growth =
            log.figure(Figure::KvTokens).zip(self.facts.recorded_kv_tokens).map(|(now, then)| now / then as f64);
        let is_larger = growth
            .zip(log.figure(Figure::KvAvailableGib))
            .is_some_and(|(growth, gib)| growth >= WORTHWHILE_GAIN && gib - gib / growth >= FREED_GIB);
        is_larger.then_some(MORE_IS_FREE)
    }

    /// How the launch in force exceeds the budget, by the logs so far.
    pub fn overrun(&self) -> Option<String> {
        self.ladder.demands.budget?;
        let prediction = self.situation().predict(&self.plan);
        let cache = prediction.ledger.cache().likely;
        let needed = self.ladder.demands.needed_gib(&prediction);
        let needed = needed.map(|needed| needed.max(prediction.ledger.needed_cache().likely));
        if let Some(needed) = needed.filter(|needed| cache > NEEDED_CACHE_MOST * needed) {
            return Some(format!("the cache is {cache:.2} GiB, and the budget is the {needed:.2} that are needed"));
        }
        // What the server takes is a sum of two figures that vLLM rounds.
        let over = -prediction.headroom[Stage::Budget].filter(|budget| budget.likely < -2.0 * PRINTED_GIB)?.likely;
        Some(format!("the server takes about {over:.2} GiB more than its budget"))
    }
}
