//! How well a setup meets a need.
//!
//! Every prediction is anchored to the launch that showed the need: the guesses say only how much a change gains or
//! loses against that launch. So a model that is wrong about the whole card still moves in the right direction.

use super::Facts;
use super::beliefs::Beliefs;
use super::guess::{Guess, Stage};
use super::need::{Kind, Need, Oom};
use super::usage::{self, CONTEXT_GIB, Point};
use crate::detect::Cause;
use crate::vllm::Regime;

/// The least change that counts as one.
pub const TRACE_GIB: f64 = 0.005;
const MARGIN_GIB: f64 = 0.15;
/// One OOM while serving frees at most this part of the card, however much its request wanted.
const MOST_FOR_A_REQUEST: f64 = 0.1;

/// How far to trust the guessed parts of a prediction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outlook {
    /// Sizes a step, so that the next launch very likely gets past this failure.
    Careful,
    /// Chooses the steps, so that a dear one is not taken while a cheap one might do.
    Hopeful,
    /// Decides whether anything is left to try.
    Desperate,
}

use Outlook::{Careful, Desperate, Hopeful};

pub struct Gauge<'a> {
    pub need: &'a Need,
    pub facts: &'a Facts,
    pub beliefs: &'a Beliefs,
    pub min_context: u64,
    pub failed: Point,
    pub cleared: Option<Point>,
}

impl Gauge<'_> {
    /// The GiB to spare at `next`; negative where the need is not met. `requests` is how many must fit the cache.
    pub fn slack(&self, next: &Point, outlook: Outlook, requests: f64) -> f64 {
        let over_guesses = |slack: &dyn Fn(&Guess) -> f64| self.beliefs.quantile(self.quantile(outlook), slack);
        let holds_a_request = |guess: &Guess, cache: f64| {
            // The cache differs a little from one launch to the next, unless its size is fixed.
            let has_margin = outlook == Careful && next.setup.fixed_cache_gib.is_none();
            let margin = if has_margin { 0.015 * cache.abs() + 0.03 } else { -1e-9 };
            cache - margin - self.cache_demand(guess, next, requests)
        };
        let takes_only_certainty = outlook == Desperate || outlook == Hopeful && !self.beliefs.has_evidence;
        match self.need.kind {
            Kind::Free { gib } => self.free_slack(gib, next, outlook),
            Kind::Cache { gib, is_before_capture } => {
                over_guesses(&|guess| holds_a_request(guess, self.cache(guess, gib, is_before_capture, next, outlook)))
            }
            Kind::OlderCache => {
                let slack = |guess: &Guess, point| guess.cache(point) - self.cache_demand(guess, point, 1.0);
                // Only the sign matters: a newer measurement says by how much.
                let gain = self.beliefs.quantile(1.0, |guess| slack(guess, next) - slack(guess, &self.failed));
                if gain > 0.0 { f64::INFINITY } else { -TRACE_GIB }
            }
            Kind::ForeseenCache | Kind::Foreseen(_) if takes_only_certainty => self.best_case_slack(next),
            Kind::ForeseenCache => over_guesses(&|guess| holds_a_request(guess, guess.cache(next))),
            Kind::Foreseen(stages) => over_guesses(&|guess| guess.spare(stages, next)),
            Kind::Oom(oom) if self.need.cause == Cause::RuntimeOom => self.request_slack(oom, next, outlook),
            Kind::Oom(oom) => self.oom_slack(oom, next, outlook),
            Kind::Blind | Kind::Pinned(_) => -1.0,
        }
    }

    fn quantile(&self, outlook: Outlook) -> f64 {
        match outlook {
            Careful => self.need.risk.min(self.beliefs.hope),
            Hopeful => self.beliefs.hope,
            Desperate => 1.0,
        }
    }

    /// Each failure of the same kind doubles the least that the next move must gain.
    fn growth(&self) -> f64 {
        f64::from(1 << self.need.repeats.min(8))
    }

    fn free_slack(&self, free: f64, next: &Point, outlook: Outlook) -> f64 {
        let margin = if next.setup.regime == Regime::Cpu { 0.02 * self.facts.total_gib() } else { 0.25 };
        free - next.setup.share * self.facts.total_gib() - if outlook == Careful { margin } else { 0.0 }
    }

    fn cache(
        &self,
        guess: &Guess,
        stated: Option<f64>,
        is_before_capture: bool,
        next: &Point,
        outlook: Outlook,
    ) -> f64 {
        let predicted =
            if is_before_capture { guess.cache_before_capture(&self.failed) } else { guess.cache(&self.failed) };
        let unstated = match outlook {
            Careful => predicted.min(-0.25 * self.growth()),
            Hopeful => predicted.min(0.0),
            Desperate => 0.0,
        };
        let saved = guess.working(&self.failed) - guess.working(next);
        let luck = if outlook == Desperate && next.setup.fixed_cache_gib.is_none() { saved.max(0.0) } else { 0.0 };
        stated.unwrap_or(unstated) + guess.cache(next) - predicted + luck
    }

    fn cache_demand(&self, guess: &Guess, next: &Point, requests: f64) -> f64 {
        let at_floor = || guess.request * usage::typical_request_gib(self.min_context.min(next.setup.context));
        let request = if next.usage.request > 0.0 { next.usage.request } else { at_floor() };
        // Mamba's check belongs to graph capture.
        let states = self.facts.seen.state_gib.filter(|_| next.setup.capture_limit > 0);
        (request * requests).max(states.map_or(0.0, |gib| gib * next.setup.seqs as f64))
    }

    /// Negative only where arithmetic alone rules the launch out.
    fn best_case_slack(&self, next: &Point) -> f64 {
        let (guess, facts, fixed) = (&self.beliefs.best_case, self.facts, next.setup.fixed_cache_gib);
        let loaded = guess.spare(&[Stage::Weights], next);
        // An unknown release may take the whole card.
        let may_take_all = facts.release.is_none() && facts.seen.regime.is_none() && next.setup.share >= 0.9;
        match self.need.kind {
            _ if facts.known_total_gib().is_none() => f64::INFINITY,
            Kind::ForeseenCache if may_take_all => fixed.unwrap_or(loaded) - self.cache_demand(guess, next, 1.0),
            Kind::ForeseenCache => guess.cache(next) - self.cache_demand(guess, next, 1.0) + 1e-9,
            Kind::Foreseen([Stage::Weights]) => loaded,
            Kind::Foreseen([Stage::Allocation]) => fixed.map_or(f64::INFINITY, |cache| loaded - cache),
            _ => f64::INFINITY,
        }
    }

    fn oom_slack(&self, oom: Oom, next: &Point, outlook: Outlook) -> f64 {
        let (failed, stages) = (&self.failed, oom.stages(self.facts));
        if self.need.cause == Cause::GraphCapture && next.setup.capture_limit == 0 && failed.setup.capture_limit > 0 {
            return f64::INFINITY;
        }
        // Up to 0.14 the 16-bit weights are loaded whole before they are quantized.
        let is_loading = stages == [Stage::Weights];
        if is_loading && next.setup.quantizes && !failed.setup.quantizes && !self.facts.since(15) {
            return -oom.lacked;
        }
        let is_shot_in_the_dark = is_loading && !self.facts.knows_weights();
        let relief = |guess: &Guess, point| guess.spare(stages, point) - guess.spare(stages, failed);
        let slack = |guess: &Guess| {
            // On a CPU the error states the whole shortfall.
            let lacked = if self.facts.is_cpu() { oom.lacked } else { (-guess.spare(stages, failed)).max(oom.lacked) };
            let wanted = match (&self.cleared, outlook) {
                (_, Desperate) => TRACE_GIB,
                (Some(_), _) if is_loading && self.facts.knows_weights() => lacked,
                (_, Careful) if is_shot_in_the_dark => {
                    let least = self.least_move(oom, stages, guess);
                    // Weights that only just load leave no room for the launch to show anything more.
                    (lacked + 0.1 * self.facts.total_gib()).clamp(least, 2.0 * least)
                }
                (_, Hopeful) if is_shot_in_the_dark => oom.lacked,
                (_, Careful) => (lacked + MARGIN_GIB).max(self.least_move(oom, stages, guess)),
                (_, Hopeful) => lacked,
            };
            let enough = self.cleared.as_ref().map_or(f64::INFINITY, |cleared| relief(guess, cleared) - 1e-9);
            relief(guess, next) - wanted.min(enough).max(TRACE_GIB)
        };
        // Offload costs so much that a guess at unknown weights may well fall short.
        self.beliefs
            .quantile(if is_shot_in_the_dark && outlook == Careful { 0.3 } else { self.quantile(outlook) }, slack)
    }

    /// The geometric move, which holds however wrong the guesses are.
    fn least_move(&self, oom: Oom, stages: &[Stage], guess: &Guess) -> f64 {
        let (failed, total) = (&self.failed, self.facts.total_gib());
        let largest = stages.iter().map(|stage| guess.part(*stage, failed)).fold(0.0, f64::max);
        if stages == [Stage::Weights] {
            let is_explained = self.facts.knows_weights() && guess.spare(stages, failed) < CONTEXT_GIB;
            if is_explained { 0.5 * self.growth() } else { failed.setup.offload_gib + total / 4.0 }
        } else if self.facts.is_cpu() {
            oom.lacked + 0.02 * total * self.growth()
        } else if self.need.yields_to_share(self.facts) {
            (oom.lacked + if oom.tried > 0.0 { 0.5 } else { 0.05 * total }) * self.growth()
        } else {
            largest * (1.0 - 0.7 / self.growth())
        }
    }

    /// A request takes memory that no profiling run saw, so all that is known of it is the allocation that failed.
    fn request_slack(&self, oom: Oom, next: &Point, outlook: Outlook) -> f64 {
        let (failed, guess) = (&self.failed, &super::beliefs::typical(self.facts));
        let shrunk = |stage: &Stage| 1.0 - guess.part(*stage, next) / guess.part(*stage, failed).max(TRACE_GIB);
        let suspects = oom.stages(self.facts).iter().filter(|stage| guess.part(**stage, failed) > 0.0);
        let smaller_request = 2.0 * oom.tried * suspects.map(shrunk).fold(0.0, f64::max);
        let held = |point| guess.weights_gib(point) + guess.cache(point) + guess.part(Stage::Capture, point);
        let wanted = match outlook {
            Careful => (oom.lacked + (1.5 * oom.tried).max(0.75)) * self.growth(),
            Hopeful => oom.lacked,
            Desperate => TRACE_GIB,
        };
        held(failed) - held(next) + smaller_request - wanted.min(MOST_FOR_A_REQUEST * self.facts.total_gib())
    }
}
