//! Ends a launch that would work, where its measured cache shows one that gives up much less.

use super::Climb;
use super::blame::Launched;
use super::need::Kind;
use super::planner::WORTHWHILE_GAIN;
use super::step::Plan;
use super::steps::{cap_context, raise_share};
use crate::detect::{Cause, Diagnosis, Figure};
use crate::text::thousands;
use crate::vllm::Release;

const MOST_REFITS: u32 = 2;
/// A warm start finds more cache than a cold one, but not this much more.
const FREED_GIB: f64 = 1.5;

impl Climb {
    /// Given the measured cache of a launch that is still starting: a climb whose next launch is worth ending it for.
    pub fn refit(&self, log: &Diagnosis) -> Option<Self> {
        let has_spare_launches = self.launches + 2 <= self.ladder.max_launches && self.refits < MOST_REFITS;
        let is_outgrown = self.lapse(log).is_some();
        if self.is_replay && !is_outgrown || !has_spare_launches || self.plan.iter().all(Option::is_none) {
            return None;
        }
        let mut informed = self.clone();
        (informed.is_replay, informed.refits, informed.launches) = (false, self.refits + 1, self.launches + 1);
        informed.needs.retain(|need| !(is_outgrown && matches!(need.kind, Kind::Pinned(_))));
        informed.learn(log);
        informed.note_cache(log);
        informed.history.push(Launched { plan: self.plan.clone(), log: log.clone() });
        // The best plan may spend the room on a small saving elsewhere, and the context alone may still gain enough.
        let mut with_same_steps = informed.clone();
        with_same_steps.pin_steps(|rung| !rung.is(&cap_context::STEP));
        let (plan, reasons, gain) = [&informed, &with_same_steps].into_iter().find_map(|climb| {
            let (plan, reasons) = climb.next_plan().ok()?;
            let is_freer = is_outgrown && plan != self.plan;
            let gain = informed
                .gain(&plan, log)
                .or(is_freer.then(|| "more memory is free than when these flags were found".into()))?;
            Some((plan, reasons, gain))
        })?;
        let note = format!("{gain}, which is worth one more launch");
        informed.notes.push(note.clone());
        informed.take(plan, reasons, Some(&(Cause::KvCapacity, note)));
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

    /// What `plan` gives back, if that is enough and it takes no dearer step.
    fn gain(&self, plan: &Plan, log: &Diagnosis) -> Option<String> {
        let dearest = |plan: &Plan| plan.iter().rposition(Option::is_some);
        if dearest(plan) > dearest(&self.plan).max(self.ladder.position(&raise_share::STEP)) {
            return None;
        }
        let (now, next) = (self.ground().point(&self.plan).setup, self.ground().point(plan).setup);
        let context = log.context().unwrap_or(now.context);
        let offload_saved = now.offload_gib - next.offload_gib;
        if next.knows_context && next.context as f64 >= WORTHWHILE_GAIN * context as f64 && offload_saved >= 0.0 {
            let (longer, context) = (thousands(next.context), thousands(context));
            return Some(format!("the cache has room for a context of {longer} tokens, not just {context}"));
        }
        (offload_saved >= (now.offload_gib * (1.0 - 1.0 / WORTHWHILE_GAIN)).max(2.0))
            .then(|| format!("the card has room for {offload_saved:.1} GiB more of the weights"))
    }
}
