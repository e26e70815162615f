//! Finds the plan whose dearest step is cheapest, and that takes no more of any step than it must.
//!
//! 1. Going down the ladder, take each step that treats a stage in trouble to its limit, until no stage is short.
//! 2. Pass over the steps that would barely dent what the dearest one has to do anyway.
//! 3. Going back up, give back as much of each step as leaves every stage enough.
//! 4. Go further with a step where that gains much context, and let vLLM fit a length that we could only estimate.

use super::plan::Plan;
use super::situation::Situation;
use super::step::{Effect, Move, Room, Scope};
use super::{LARGE_GAIN, WORTHWHILE_GAIN};
use crate::memory::{JITTER_GIB, Ledger, Prediction, Slack, Stage};
use crate::model::Model;

/// Less than this is rounding.
pub const NOISE_GIB: f64 = 1e-5;
/// A step is passed over if it frees less than this part of what the dearest one does.
const BARELY: f64 = 0.1;

/// A model that we cannot size may have this part of the card in items that the steps shrink, unknown to us.
const DOUBT_OF_CARD: f64 = 0.04;

/// Where lengths cannot be bisected, one in this many is tried.
const LENGTHS_APART: usize = 16;

/// How many moves of each rung are taken. For a rung that sizes the cache, 1 turns it on.
type Depths = Vec<usize>;

#[derive(Clone)]
pub struct Candidate {
    depths: Depths,
    /// Whether it was made milder from a plan that fits, and so fits as far as we want to be sure.
    is_given_back: bool,
    pub plan: Plan,
    pub prediction: Prediction,
}

pub struct Search<'a> {
    situation: &'a Situation<'a>,
    scope: Scope<'a>,
    /// `None` for a rung that has nothing to offer.
    moves: Vec<Option<Vec<Move>>>,
    /// The stages that have failed, or that were short at some point on the way down. Steps are sized for these.
    troubled: Vec<Stage>,
}

/// The figure that decides whether a stage needs another step. A dearer step is a lasting price, so while nothing is
/// measured we hope a little. Each miss costs a launch, so after two we take care.
fn deciding(slack: Slack) -> f64 {
    match slack.failures + usize::from(slack.is_measured) {
        0 => slack.likely + 0.25 * (slack.hopeful - slack.likely),
        1 | 2 => slack.likely,
        _ => slack.careful,
    }
}

/// The figure for a last resort, in which only what has failed may keep the cache too small to start.
fn boldest(slack: Slack) -> f64 {
    if slack.failures == 0 { slack.best } else { slack.hopeful }
}

/// Whether the whole context is worth what it risks in this stage. A cut that turns out needless costs a launch just
/// as a miss does, so the likelier outcome decides.
fn is_worth_the_risk(stage: Stage, slack: Slack, prediction: &Prediction) -> bool {
    let least = match stage {
        Stage::Capacity => JITTER_GIB,
        Stage::Budget | Stage::Serve => return false,
        _ if prediction.ledger.holds_cache(stage) => -NOISE_GIB,
        _ => return false,
    };
    slack.failures < 2 && slack.likely >= least
}

impl Candidate {
    fn short_stages(&self) -> impl Iterator<Item = Stage> {
        self.prediction.slacks().filter(|(_, slack)| deciding(*slack) < -NOISE_GIB).map(|(stage, _)| stage)
    }

    pub fn fits(&self) -> bool {
        self.is_given_back || self.short_stages().next().is_none()
    }

    fn shortfall(&self) -> f64 {
        self.prediction.slacks().map(|(_, slack)| -deciding(slack).min(0.0)).sum()
    }

    /// Whether it falls short even if every item is at its lowest.
    pub fn is_sure_to_fail(&self) -> bool {
        self.prediction.slacks().any(|(_, slack)| slack.best < -NOISE_GIB)
    }

    /// Whether it falls so far short that another launch could teach us nothing.
    pub fn is_hopeless(&self) -> bool {
        let ledger = &self.prediction.ledger;
        // What we put down to the encoder may be another peak, which the steps do shrink.
        let doubt = (DOUBT_OF_CARD * ledger.card.gib.likely).max(ledger.encoder.gib.likely);
        let is_exact = |stage: Stage| stage.needs_cache() && ledger.fixed_cache_gib.is_some();
        self.prediction.slacks().any(|(stage, slack)| slack.best < if is_exact(stage) { -NOISE_GIB } else { -doubt })
    }

    fn holds_two_requests(&self) -> bool {
        let request = self.prediction.ledger.request.gib.likely;
        self.prediction.slack(Stage::Capacity).is_some_and(|slack| slack.careful > request)
    }

    /// What it lacks even if we are somewhat lucky.
    pub fn hopeful_lack_gib(&self) -> f64 {
        self.prediction.slacks().map(|(_, slack)| -slack.hopeful).fold(0.0, f64::max)
    }

    pub fn missing_gib(&self) -> f64 {
        self.prediction.slacks().map(|(_, slack)| -slack.likely).fold(0.0, f64::max)
    }
}

impl<'a> Search<'a> {
    /// Only the rungs that `may_use` accepts are looked at.
    pub fn new(situation: &'a Situation<'a>, is_last_resort: bool, may_use: impl Fn(usize) -> bool) -> Self {
        let known = situation.known;
        let scope = Scope { is_last_resort, ..known.scope(known.held) };
        let moves = |rung| may_use(rung).then(|| known.moves(rung, &scope).ok()).flatten();
        let moves = (0..known.ladder.rungs.len()).map(moves).collect();
        Self { situation, scope, moves, troubled: situation.calibration.failures().iter().flatten().copied().collect() }
    }

    fn effect(&self, rung: usize) -> Effect {
        self.situation.known.ladder.rungs[rung].about.effect
    }

    fn limit(&self, rung: usize) -> usize {
        let sizes_cache = self.situation.known.ladder.rungs[rung].sizes_cache();
        self.moves[rung].as_ref().map_or(0, |moves| if sizes_cache { 1 } else { moves.len() })
    }

    /// The user's command, with only what the ladder file and the budget demand of any launch.
    pub fn least(&self) -> Candidate {
        let depths =
            (0..self.moves.len()).map(|rung| usize::from(self.effect(rung) == Effect::ShrinksCache) * self.limit(rung));
        self.evaluate(depths.collect(), false)
    }

    /// The cheapest plan that fits; or else, of the plans that go furthest, the cheapest.
    pub fn cheapest(&mut self) -> Candidate {
        let utmost = self.descend();
        let is_given_back = utmost.fits();
        let sized = if self.situation.has_failed_often() {
            self.give_back_dearest(utmost)
        } else {
            self.give_back(self.pass_over(utmost), 0..self.moves.len())
        };
        Candidate { is_given_back, ..self.delegate(self.add_gains(sized)) }
    }

    /// Every step that treats a stage in trouble at its limit, whether the ledger sees a gain in it or not.
    pub fn utmost(&mut self) -> Candidate {
        let utmost = self.descend();
        self.delegate(utmost)
    }

    fn descend(&mut self) -> Candidate {
        let mut best = self.least();
        self.note_trouble(&best);
        for reach in 0..self.moves.len() {
            if best.fits() {
                break;
            }
            if self.effect(reach) == Effect::ShrinksCache && self.limit(reach) > 0 {
                best = self.with(&best, reach, 1);
                self.note_trouble(&best);
            }
            // A step may put a stage in trouble that an earlier one treats.
            for rung in (0..=reach).rev() {
                let is_called_for = self.troubled.iter().any(|stage| self.situation.treats(rung, *stage));
                if is_called_for && best.depths[rung] < self.limit(rung) && !best.fits() {
                    let next = self.with(&best, rung, self.limit(rung));
                    // One that does nothing yet may help later, as when two peaks are equally high.
                    if next.shortfall() <= best.shortfall() + NOISE_GIB {
                        self.note_trouble(&next);
                        best = next;
                    }
                }
            }
        }
        best
    }

    fn note_trouble(&mut self, candidate: &Candidate) {
        let new: Vec<_> = candidate.short_stages().filter(|stage| !self.troubled.contains(stage)).collect();
        self.troubled.extend(new);
    }

    fn pass_over(&self, utmost: Candidate) -> Candidate {
        let is_listed =
            |rung: &usize| utmost.depths[*rung] > 0 && !self.situation.known.ladder.rungs[*rung].sizes_cache();
        let mut taken = (0..self.moves.len()).rev().filter(is_listed);
        let Some(dearest) = taken.next().filter(|rung| self.limit(*rung) > 1 && utmost.fits()) else { return utmost };
        let sized = self.give_back(utmost.clone(), dearest..dearest + 1);
        let tightest = |candidate: &Candidate| {
            let troubled = candidate.prediction.slacks().filter(|(stage, _)| self.troubled.contains(stage));
            troubled.map(|(_, slack)| slack.likely).fold(f64::INFINITY, f64::min)
        };
        let allowance = BARELY * (tightest(&sized) - tightest(&self.with(&sized, dearest, 0)));
        // Losses are counted together, since one step can hide what another frees, as fp8 does for the context.
        let (mut leaner, mut sized_leaner) = (utmost.clone(), sized.clone());
        for rung in taken {
            let (without, sized_without) = (self.with(&leaner, rung, 0), self.with(&sized_leaner, rung, 0));
            if tightest(&sized) - tightest(&sized_without) <= allowance && self.is_enough(&without, &sized, dearest) {
                (leaner, sized_leaner) = (without, sized_without);
            }
        }
        leaner
    }

    fn give_back(&self, mut best: Candidate, rungs: std::ops::Range<usize>) -> Candidate {
        for rung in rungs.rev().filter(|rung| self.effect(*rung) != Effect::ShrinksCache) {
            let before = best.clone();
            best = self.past_video_peaks(best, rung);
            // Dropping the step is tried first, since one such as fp8 has a cost of its own.
            let (mut too_little, mut depth) = (0, 0);
            while too_little < best.depths[rung] {
                let milder = self.with(&before, rung, depth);
                if self.is_enough(&milder, &before, rung) {
                    best = milder;
                } else {
                    too_little = depth + 1;
                }
                depth = usize::midpoint(too_little, best.depths[rung]);
            }
        }
        best
    }

    /// Where a middling context takes more memory than a long one, bisection alone would stop below it.
    fn past_video_peaks(&self, cut: Candidate, rung: usize) -> Candidate {
        let knobs = &cut.prediction.knobs;
        let vision = self.scope.deployment.vision();
        if self.effect(rung) != Effect::Shortens
            || !vision.is_some_and(|vision| vision.may_grow_with_a_cut(knobs.batch, knobs.media))
        {
            return cut;
        }
        let depths = (0..cut.depths[rung]).step_by(LENGTHS_APART);
        let mut longest_first = depths.map(|depth| self.with(&cut, rung, depth));
        longest_first.find(|longer| self.is_enough(longer, &cut, rung)).unwrap_or(cut)
    }

    /// For a ledger that may be wrong about which item is large: a step below the dearest stays at its limit if it could
    /// help at all, unless it changes the answers.
    fn give_back_dearest(&self, mut best: Candidate) -> Candidate {
        for (index, rung) in self.situation.known.ladder.rungs.iter().enumerate().rev() {
            let frees = |index: usize| best.depths[index] > 0 && self.effect(index) == Effect::Frees;
            let is_below_dearest = frees(index) && (index + 1..self.moves.len()).any(frees);
            if !is_below_dearest || rung.about.is_lossy || !self.could_help(&best, index) {
                best = self.give_back(best, index..index + 1);
            }
        }
        best
    }

    /// Whether the step shrinks any item, or treats a stage that has failed without changing a flag.
    fn could_help(&self, candidate: &Candidate, rung: usize) -> bool {
        let mut failed = self.situation.calibration.failures().iter().flatten();
        let keeps_flags = candidate.plan.get(rung).is_some_and(|taken| taken.args.is_empty());
        keeps_flags && failed.any(|stage| self.situation.treats(rung, *stage))
            || self.with(candidate, rung, 0).prediction.ledger != candidate.prediction.ledger
    }

    /// Whether every stage still has enough, or is at least no shorter than before, when this rung is made milder.
    fn is_enough(&self, milder: &Candidate, before: &Candidate, rung: usize) -> bool {
        let sizing = |candidate: &Candidate, stage, slack: Slack| match self.effect(rung) {
            _ if stage != Stage::Capacity => slack.careful,
            Effect::Shortens => slack.close - self.for_concurrency(candidate),
            _ => slack.careful,
        };
        milder.prediction.slacks().all(|(stage, now)| {
            let is_whole = self.effect(rung) == Effect::Shortens && !milder.plan.has(rung);
            if is_whole && is_worth_the_risk(stage, now, &milder.prediction) {
                return true;
            }
            let then = before.prediction.slack(stage);
            let is_kept = |now: f64, then: Option<f64>| now >= then.unwrap_or(0.0).min(0.0) - NOISE_GIB;
            let is_sized = is_kept(sizing(milder, stage, now), then.map(|then| sizing(before, stage, then)));
            is_kept(deciding(now), then.map(deciding)) && (is_sized || !self.troubled.contains(&stage))
        })
    }

    /// The cache for the further requests that a cut context must leave room for.
    fn for_concurrency(&self, candidate: &Candidate) -> f64 {
        let is_cut = candidate.prediction.knobs.context < self.scope.knobs.context;
        let further = if is_cut { (self.scope.demands.min_concurrency - 1.0).max(0.0) } else { 0.0 };
        further * candidate.prediction.ledger.request.gib.likely
    }

    fn shortening(&self) -> Option<usize> {
        (0..self.moves.len()).find(|rung| self.effect(*rung) == Effect::Shortens && self.limit(*rung) > 0)
    }

    fn add_gains(&self, mut best: Candidate) -> Candidate {
        let Some(context) = self.shortening().filter(|rung| best.depths[*rung] > 0) else { return best };
        for (index, rung) in self.situation.known.ladder.rungs.iter().enumerate() {
            let depth = best.depths[index];
            let (further, gain) = if rung.about.joins_for_gain && self.situation.treats(index, Stage::Capacity) {
                (self.limit(index), WORTHWHILE_GAIN)
            } else if index > context && depth > 0 && best.holds_two_requests() {
                // A cut that the cache does not call for frees little, and one more move of this step may do as much.
                (depth + 1, LARGE_GAIN)
            } else {
                continue;
            };
            if depth < self.limit(index) {
                let longer = self.give_back(self.with(&best, index, further), context..context + 1);
                if longer.prediction.knobs.context as f64 >= gain * best.prediction.knobs.context as f64 {
                    best = longer;
                }
            }
        }
        best
    }

    /// Leaves the length to vLLM, where the cache is in doubt and profiling does not grow with the length.
    pub fn delegate(&self, best: Candidate) -> Candidate {
        let ladder = self.situation.known.ladder;
        let is_cut = self.shortening().is_some_and(|rung| best.plan.has(rung));
        let is_in_doubt = |slack: Slack| {
            let is_close = slack.is_measured && slack.hopeful - slack.likely < 0.02 && slack.close <= slack.careful;
            slack.failures >= 2 || !is_close && (slack.careful < 0.0 || is_cut)
        };
        let rung = self.shortening().filter(|rung| self.situation.treats(*rung, Stage::Capacity));
        let rung = rung.filter(|_| best.prediction.slack(Stage::Capacity).is_some_and(is_in_doubt));
        let Some((rung, auto)) = rung.and_then(|rung| Some((rung, ladder.rungs[rung].step.delegated(&self.scope)?)))
        else {
            return best;
        };
        let mut plan = best.plan.clone();
        plan.take(ladder, rung, auto);
        let prediction = self.situation.predict(&plan);
        let (ours, theirs) = (&prediction.ledger, &best.prediction.ledger);
        // The encoder counts under a higher peak too, since it may be the higher one after all.
        let profiled = |ledger: &Ledger| [ledger.working().likely, ledger.peak().likely, ledger.encoder.gib.likely];
        let grows = std::iter::zip(profiled(ours), profiled(theirs)).any(|(ours, theirs)| ours > theirs + 0.02);
        let lack =
            |prediction: &Prediction| prediction.slack(Stage::Capacity).map_or(0.0, |slack| -slack.likely.min(0.0));
        let misses_floor = lack(&prediction) > lack(&best.prediction) + JITTER_GIB;
        // What a fixed cache holds is exact, unless we fixed it for a request that the config does not size.
        let is_sized = self.scope.facts.model.as_ref().is_some_and(Model::sizes_cache);
        let is_exact = self.scope.knobs.fixed_cache_gib.is_some() || ours.fixed_cache_gib.is_some() && is_sized;
        if grows || misses_floor || is_exact { best } else { Candidate { plan, prediction, ..best } }
    }

    fn with(&self, base: &Candidate, rung: usize, depth: usize) -> Candidate {
        let mut depths = base.depths.clone();
        depths[rung] = depth;
        self.evaluate(depths, true)
    }

    /// Without `may_treat`, a rung that sizes the cache does only what it must for any launch.
    fn evaluate(&self, depths: Depths, may_treat: bool) -> Candidate {
        let known = self.situation.known;
        let taken = || depths.iter().enumerate().filter(|(_, depth)| **depth > 0).map(|(rung, depth)| (rung, *depth));
        let mut plan = known.held.clone();
        for (rung, depth) in taken().filter(|(rung, _)| !known.ladder.rungs[*rung].sizes_cache()) {
            self.moves[rung].iter().for_each(|moves| plan.take(known.ladder, rung, moves[depth - 1].clone()));
        }
        let mut flags = plan.over(known.typed);
        let mut prediction = self.situation.predict_flags(&flags);
        for (rung, _) in taken().filter(|(rung, _)| known.ladder.rungs[*rung].sizes_cache()) {
            let room = self.room(&flags, &prediction, |stage| may_treat && self.situation.treats(rung, stage));
            let sized = known.ladder.rungs[rung].step.sized(&self.scope, &room);
            if let Some(sized) = sized.filter(|sized| !known.touches_kept(&sized.args)) {
                plan.take(known.ladder, rung, sized);
                flags = plan.over(known.typed);
                prediction = self.situation.predict_flags(&flags);
            }
        }
        // What a step frees outside the ledger may cure its stage and any that no launch has reached.
        let is_untried = |rung: &usize| plan.get(*rung) != known.held.get(*rung);
        for rung in plan.rungs().filter(is_untried) {
            if self.troubled.iter().any(|stage| self.situation.is_trusted_for(rung, *stage)) {
                let is_open = |stage: &Stage| {
                    self.situation.is_trusted_for(rung, *stage) || self.situation.failure_in(*stage).is_none()
                };
                Stage::ALL.into_iter().filter(is_open).for_each(|stage| prediction.waive(stage));
            }
        }
        Candidate { depths, is_given_back: false, plan, prediction }
    }

    fn room<'b>(
        &self,
        flags: &'b crate::vllm::Flags,
        prediction: &'b Prediction,
        treats: impl Fn(Stage) -> bool,
    ) -> Room<'b> {
        let ledger = &prediction.ledger;
        let cache = ledger.cache().likely;
        let beside_cache = |figure: fn(Slack) -> f64| {
            let stages = Stage::ALL.into_iter().filter(|stage| ledger.holds_cache(*stage) && *stage != Stage::Budget);
            let slacks = stages.filter_map(|stage| {
                prediction
                    .estimate(stage)
                    .filter(|slack| slack.counts || stage != Stage::Serve && ledger.fixed_cache_gib.is_none())
            });
            cache + slacks.map(figure).fold(f64::INFINITY, f64::min)
        };
        let lacking = Stage::NEED_CACHE.iter().filter_map(|stage| prediction.slack(*stage));
        let wanted_gib = cache - lacking.map(|slack| slack.careful).fold(f64::INFINITY, f64::min);
        let is_short = prediction.slacks().any(|(stage, slack)| {
            let is_helped = stage == Stage::FreeCheck || ledger.holds_cache(stage) && stage != Stage::Budget;
            let figure = if slack.failures > 0 || stage == Stage::FreeCheck { slack.careful } else { deciding(slack) };
            is_helped && figure < 0.0 && treats(stage)
        });
        // Cache that is given up for a stage which has never failed is a sure loss against a small risk.
        let halfway =
            |slack: Slack| if slack.failures > 0 { slack.careful } else { f64::midpoint(slack.careful, slack.likely) };
        let mut most_gib = beside_cache(halfway);
        // For the whole context, or where it can go no lower, some risk to a later stage is better than another step.
        let context = prediction.knobs.context;
        if context >= self.scope.knobs.context || context <= self.scope.demands.context_floor() {
            let bold: fn(Slack) -> f64 = if self.scope.is_last_resort { boldest } else { deciding };
            // A share is rounded down to a whole percent, which must not take the cache below what is wanted.
            let rounding = if ledger.fixed_cache_gib.is_none() { 0.01 * ledger.card.gib.likely } else { 0.0 };
            most_gib = most_gib.max((wanted_gib + rounding).min(beside_cache(bold)));
        }
        // A cache that fills the card hides the context's error, which a smaller one does not.
        let least_margin = (ledger.context.gib.high - ledger.context.gib.likely).max(JITTER_GIB);
        let within_budget = |slack: Slack| cache + slack.careful.min(slack.likely - least_margin);
        let budget_gib = prediction.slack(Stage::Budget).map_or(f64::INFINITY, within_budget);
        Room { flags, prediction, most_gib: most_gib.min(budget_gib), budget_gib, wanted_gib, is_short }
    }
}
