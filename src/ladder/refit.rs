//! Ends a launch that would work, where its measured cache shows one that gives up much less.

use super::Climb;
use super::blame::Launched;
use super::planner::WORTHWHILE_GAIN;
use super::step::Plan;
use super::steps::raise_share;
use crate::detect::{Cause, Diagnosis};
use crate::text::thousands;

const MOST_REFITS: u32 = 2;

impl Climb {
    /// Given the measured cache of a launch that is still starting: a climb whose next launch is worth ending it for.
    pub fn refit(&self, log: &Diagnosis) -> Option<Self> {
        let has_spare_launches = self.launches + 2 <= self.ladder.max_launches && self.refits < MOST_REFITS;
        if self.is_replay || !has_spare_launches || self.plan.iter().all(Option::is_none) {
            return None;
        }
        let mut better = self.clone();
        better.learn(log);
        better.note_cache(log);
        better.history.push(Launched { plan: self.plan.clone(), log: log.clone() });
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
        if dearest(&plan) > dearest(&self.plan).max(self.ladder.position(&raise_share::STEP)) {
            return None;
        }
        better.notes.push(format!("{note}, which is worth one more launch"));
        better.take(plan, reasons, Some(&(Cause::KvCapacity, note)));
        better.refits += 1;
        better.launches += 1;
        Some(better)
    }
}
