//! Finds the plan whose most costly step is cheapest, and that takes no more of any step than it must.
//!
//! 1. Going down the ladder, each step that treats a short stage is taken to its limit, until no stage is short.
//! 2. Where the most costly step is an offload, a little more of it buys the cheaper steps back.
//! 3. Going back up, each step is given back as far as every stage keeps its margin.
//! 4. A step that costs next to nothing joins for much more context, and vLLM fits a length that we could only estimate.

use strum::IntoEnumIterator;

use super::cache_size::{self, Margins};
use super::plan::Plan;
use super::situation::Situation;
use super::step::{About, Effect, Move, Scope};
use super::{Loss, Rung};
use crate::detect::{Cause, Diagnosis};
use crate::memory::policy::{EPSILON, EXTRA_OFFLOAD, PRINTED_GIB, USEFUL_CONTEXT, WORTHWHILE_GAIN};
use crate::memory::{Headroom, Part, Prediction, Stage};
use crate::model::Model;
use crate::vllm::{Flags, flag};

/// How many evenly spaced moves `mildest` tries before it bisects.
const SAMPLES: usize = 16;

pub enum Found {
    Fits(Candidate),
    /// Every useful step is at its limit, and still a stage is likely to be short.
    Unlikely(Candidate),
    /// The same, where the low figures or an earlier launch rule it out.
    Impossible(Candidate),
}

#[derive(Clone)]
pub struct Candidate {
    /// How many moves of each rung are taken. For a rung that sizes the cache, 1 turns it on.
    depths: Vec<usize>,
    pub plan: Plan,
    /// With the margins that it was made to keep.
    pub prediction: Prediction,
}

impl Candidate {
    fn short_stages(&self) -> impl Iterator<Item = Stage> {
        self.prediction.stages().filter(|(_, headroom)| headroom.is_short()).map(|(stage, _)| stage)
    }

    /// The first stage that is likely to run out, margins aside.
    pub fn first_short_stage(&self) -> Option<Stage> {
        self.prediction.stages().find(|(_, headroom)| headroom.likely < 0.0).map(|(stage, _)| stage)
    }

    /// The log's cause, or before any launch that of the first stage that is short.
    pub fn cause_of_refusal(&self, log: &Diagnosis) -> Cause {
        if log.cause == Cause::None { self.first_short_stage().map_or(Cause::None, Stage::cause) } else { log.cause }
    }

    fn fits(&self) -> bool {
        self.short_stages().next().is_none()
    }

    fn shortfall(&self) -> f64 {
        self.prediction.stages().map(|(_, headroom)| headroom.shortfall()).sum()
    }
}

/// The user's command, with only what the ladder file and the budget demand of any launch.
pub fn untouched(situation: &Situation) -> Candidate {
    Search::new(situation, Margins::Choosing, &|_| true).untouched()
}

/// The best plan of the rungs that `may_use` accepts.
pub fn search(situation: &Situation, may_use: impl Fn(&Rung) -> bool) -> Found {
    let mut usual = Search::new(situation, Margins::Choosing, &may_use);
    let furthest = usual.descend();
    let best = furthest.fits().then(|| usual.size(furthest));
    if let Some(best) = best.filter(|best| !situation.has_failed(&best.plan)) {
        return Found::Fits(best);
    }
    let mut last = Search { troubled: usual.troubled, ..Search::new(situation, Margins::Dropped, &may_use) };
    let furthest = last.descend();
    let best = last.size(furthest);
    if situation.has_failed(&best.plan) || best.prediction.is_sure_to_fail() {
        Found::Impossible(best)
    } else if best.prediction.is_likely_to_start() {
        Found::Fits(best)
    } else {
        Found::Unlikely(best)
    }
}

/// The least depth from `from` on that is enough, given that `to` is. Not every deeper move frees more: a shorter
/// context can put one more video into a batch. So bisection alone would not do.
fn mildest(from: usize, to: usize, is_enough: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (from, to);
    for depth in (from..to).step_by(to.saturating_sub(from).div_ceil(SAMPLES).max(1)) {
        if is_enough(depth) {
            high = depth;
            break;
        }
        low = depth + 1;
    }
    while low < high {
        let middle = usize::midpoint(low, high);
        if is_enough(middle) { high = middle } else { low = middle + 1 }
    }
    high
}

struct Search<'a> {
    situation: &'a Situation<'a>,
    scope: Scope<'a>,
    margins: Margins,
    /// The rungs, cheapest first.
    order: Vec<usize>,
    /// By rung; `None` for one that has nothing to offer.
    moves: Vec<Option<Vec<Move>>>,
    /// The stages that have failed, or that were short at some point on the way down.
    troubled: Vec<Stage>,
}

impl<'a> Search<'a> {
    fn new(situation: &'a Situation<'a>, margins: Margins, may_use: &dyn Fn(&Rung) -> bool) -> Self {
        let scope = Scope { is_last_resort: matches!(margins, Margins::Dropped), ..situation.scope(&situation.held) };
        let offered = |(index, rung)| may_use(rung).then(|| situation.moves(index, &scope).ok()).flatten();
        let moves = situation.ladder.rungs.iter().enumerate().map(offered).collect();
        let troubled = situation.calibration.failures().flatten().collect();
        Self { situation, scope, margins, order: situation.order(), moves, troubled }
    }

    fn about(&self, rung: usize) -> &About {
        &self.situation.ladder.rungs[rung].about
    }

    fn limit(&self, rung: usize) -> usize {
        let sizes_cache = self.situation.ladder.rungs[rung].sizes_cache();
        self.moves[rung].as_ref().map_or(0, |moves| if sizes_cache { 1 } else { moves.len() })
    }

    fn untouched(&self) -> Candidate {
        self.evaluate(vec![0; self.moves.len()])
    }

    fn descend(&mut self) -> Candidate {
        let mut best = self.untouched();
        let mut untried: Vec<usize> = self.order.iter().copied().filter(|rung| self.limit(*rung) > 0).collect();
        while !best.fits() || self.scope.is_last_resort {
            self.troubled.extend(best.short_stages());
            // A step may put a stage in trouble that a cheaper one treats.
            let is_called_for = |rung: &usize| self.troubled.iter().any(|stage| self.situation.treats(*rung, *stage));
            let Some(rung) = untried.iter().position(is_called_for).map(|place| untried.remove(place)) else { break };
            let next = self.with(&best, rung, self.limit(rung));
            // One that does nothing yet may help later, as when two peaks are equally high.
            if next.shortfall() <= best.shortfall() + EPSILON || self.about(rung).effect == Effect::ShrinksCache {
                best = next;
            }
        }
        best
    }

    /// Turns a plan whose steps are at their limits into the mildest that keeps the margins.
    fn size(&mut self, furthest: Candidate) -> Candidate {
        self.margins = Margins::within(&furthest.prediction, if self.scope.is_last_resort { 1.0 } else { 0.5 });
        let sized = self.evaluate(furthest.depths.clone());
        let mut best = if sized.fits() { sized } else { furthest };
        let mut taken: Vec<usize> = self.order.iter().rev().copied().filter(|rung| best.depths[*rung] > 0).collect();
        while !taken.is_empty() {
            let rung = taken.remove(0);
            best = self.give_back(best, rung, 0);
            if self.about(rung).loss == Loss::MuchSpeed && best.plan.has(rung) {
                best = self.buy_back(&best, rung, &taken);
            }
        }
        self.delegate(self.join_for_gain(best))
    }

    /// The mildest move of this rung, from a depth on, with which no stage is short.
    fn give_back(&self, best: Candidate, rung: usize, from: usize) -> Candidate {
        let further_requests = (self.scope.demands.min_concurrency - 1.0).max(0.0);
        let is_enough = |depth: usize| {
            let milder = self.with(&best, rung, depth);
            let is_cut = self.about(rung).effect == Effect::Shortens && depth > 0;
            let further_gib = further_requests * milder.prediction.ledger.likely(Part::Request);
            let holds_them = |cache: Headroom| cache.likely - cache.margin >= further_gib - EPSILON;
            milder.fits() && (!is_cut || milder.prediction.headroom[Stage::Capacity].is_none_or(holds_them))
        };
        let depth = mildest(from, best.depths[rung], is_enough);
        if depth < best.depths[rung] { self.with(&best, rung, depth) } else { best }
    }

    /// Spends a little more offload on the `cheaper` steps: the graphs first, then a useful context, then the rest.
    fn buy_back(&self, best: &Candidate, offload: usize, cheaper: &[usize]) -> Candidate {
        let values = |rung: usize, name| {
            let moves = self.moves[rung].iter().flatten();
            moves.map(move |taken| Flags::parse(&taken.args).float(name).unwrap_or(0.0))
        };
        let most_gib = (1.0 + EXTRA_OFFLOAD) * best.prediction.knobs.offload_gib;
        let mut best = self.with(best, offload, values(offload, flag::OFFLOAD).filter(|gib| *gib <= most_gib).count());
        let mut cheaper = cheaper.to_vec();
        cheaper
            .sort_by_key(|rung| (self.about(*rung).loss != Loss::Speed, self.about(*rung).effect != Effect::Shortens));
        for rung in cheaper {
            let is_long = self.about(rung).effect == Effect::Shortens && self.scope.knobs.max_len > USEFUL_CONTEXT;
            let longer = || values(rung, flag::CONTEXT).filter(|tokens| *tokens > USEFUL_CONTEXT as f64).count();
            best = self.give_back(best, rung, if is_long { longer() + 1 } else { 0 });
        }
        self.give_back(best, offload, 0)
    }

    fn shortening(&self) -> Option<usize> {
        (0..self.moves.len()).find(|rung| self.about(*rung).effect == Effect::Shortens && self.limit(*rung) > 0)
    }

    fn join_for_gain(&self, mut best: Candidate) -> Candidate {
        let Some(cut) = self.shortening().filter(|rung| best.depths[*rung] > 0) else { return best };
        let joins = |rung: &usize| self.about(*rung).joins_for_gain && self.situation.treats(*rung, Stage::Capacity);
        for rung in (0..self.moves.len()).filter(joins) {
            let longer = self.give_back(self.with(&best, rung, self.limit(rung)), cut, 0);
            if longer.prediction.knobs.max_len as f64 >= WORTHWHILE_GAIN * best.prediction.knobs.max_len as f64 {
                best = longer;
            }
        }
        best
    }

    /// Leaves the length to vLLM, where the cache is only an estimate and nothing else grows with the length.
    fn delegate(&self, best: Candidate) -> Candidate {
        let ladder = self.situation.ladder;
        let Some(cut) = self.shortening().filter(|rung| self.situation.treats(*rung, Stage::Capacity)) else {
            return best;
        };
        let is_in_doubt = |cache: Headroom| !cache.is_measured && (best.plan.has(cut) || cache.likely < cache.margin);
        let is_in_doubt = self.situation.predict(&best.plan).headroom[Stage::Capacity].is_some_and(is_in_doubt);
        let Some(auto) = ladder.rungs[cut].step.delegated(&self.scope).filter(|_| is_in_doubt) else { return best };
        let mut plan = best.plan.clone();
        plan.take(ladder, cut, auto);
        let prediction = self.with_margins(self.situation.predict(&plan));
        let (now, next) = (&best.prediction.ledger, &prediction.ledger);
        let grows = next.working().likely > now.working().likely + PRINTED_GIB
            || next.likely(Part::Encoder) > now.likely(Part::Encoder) + PRINTED_GIB;
        // What a fixed cache holds is exact, unless we fixed it for a request that the config does not size.
        let is_sized = self.scope.facts.model().is_some_and(Model::sizes_cache);
        let is_exact = self.scope.knobs.fixed_cache_gib.is_some() || next.fixed_cache_gib.is_some() && is_sized;
        if grows || is_exact { best } else { Candidate { plan, prediction, ..best } }
    }

    fn with(&self, base: &Candidate, rung: usize, depth: usize) -> Candidate {
        let mut depths = base.depths.clone();
        depths[rung] = depth;
        self.evaluate(depths)
    }

    fn with_margins(&self, mut prediction: Prediction) -> Prediction {
        prediction.headroom = prediction.headroom.map(|stage, headroom| Some(self.margins.apply(stage, headroom?)));
        prediction
    }

    fn evaluate(&self, depths: Vec<usize>) -> Candidate {
        let (situation, ladder) = (self.situation, self.situation.ladder);
        let offered = self.order.iter().filter_map(|rung| Some((*rung, self.moves[*rung].as_ref()?)));
        let (sizing, listed): (Vec<_>, Vec<_>) = offered.partition(|(rung, _)| ladder.rungs[*rung].sizes_cache());
        let mut plan = situation.held.clone();
        for (rung, moves) in listed.into_iter().filter(|(rung, _)| depths[*rung] > 0) {
            plan.take(ladder, rung, moves[depths[rung] - 1].clone());
        }
        // Nothing is cut or refused for the host's reserve alone, so it gives way to a command that needs no step.
        let reserve_gives_way =
            ladder.demands.budget.is_none() && (self.scope.is_last_resort || depths.iter().all(|depth| *depth == 0));
        let mut prediction = situation.predict(&plan);
        // A step that shrinks the cache keeps to its cap or to the budget even while it is off.
        let acts = |rung: &usize| depths[*rung] > 0 || self.about(*rung).effect == Effect::ShrinksCache;
        for rung in sizing.into_iter().map(|(rung, _)| rung).filter(acts) {
            let (flags, treats) =
                (plan.over(situation.typed), |stage| depths[rung] > 0 && situation.treats(rung, stage));
            let room = cache_size::room(&flags, &prediction, self.margins, treats);
            let room = if reserve_gives_way { cache_size::with_one_request(room) } else { room };
            let sized = ladder.rungs[rung].step.sized(&self.scope, &room);
            if let Some(sized) = sized.filter(|sized| !situation.touches_kept(&sized.args)) {
                plan.take(ladder, rung, sized);
                prediction = situation.predict(&plan);
            }
        }
        if reserve_gives_way {
            prediction.headroom[Stage::Budget] = None;
        }
        self.waive_unknown(&plan, &mut prediction);
        Candidate { depths, plan, prediction: self.with_margins(prediction) }
    }

    /// What a step frees outside the ledger may cure its stage and any that has not failed. The next launch will tell.
    fn waive_unknown(&self, plan: &Plan, prediction: &mut Prediction) {
        let situation = self.situation;
        for rung in plan.rungs().filter(|rung| plan.get(*rung) != situation.held.get(*rung)) {
            if self.troubled.iter().any(|stage| situation.is_trusted_for(rung, *stage)) {
                let is_open =
                    |stage: &Stage| situation.is_trusted_for(rung, *stage) || situation.failure_in(*stage).is_none();
                Stage::iter().filter(is_open).for_each(|stage| prediction.headroom[stage] = None);
            }
        }
    }
}
