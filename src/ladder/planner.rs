//! Finds the cheapest plan that meets every need.

use super::beliefs::Beliefs;
use super::gauge::{Gauge, Outlook};
use super::ground::Ground;
use super::need::{Kind, Need};
use super::step::{Effect, Move, Plan};
use super::steps::{cap_context, defragment, raise_share};
use crate::detect::Cause;

/// A cheaper step is left out, or made milder, while that costs under this part of what the dearest one saves.
const BARELY: f64 = 0.1;
/// The gain in context that is worth some headroom, or one more launch.
pub const WORTHWHILE_GAIN: f64 = 1.25;

/// Per rung: 0 for not taken, else the number of its move.
type Levels = Vec<usize>;

/// How a rung bears on a need.
#[derive(Clone, Copy, PartialEq)]
enum Bearing {
    None,
    /// Through the memory model.
    Modelled,
    /// It meets the need from this level on.
    CuresFrom(usize),
    /// The need is unmet below this level.
    RequiredFrom(usize),
}

struct Demand<'a> {
    gauge: Gauge<'a>,
    bearings: Vec<Bearing>,
}

pub struct Planner<'a> {
    ground: Ground<'a>,
    moves: Vec<Vec<Move>>,
    lowest: Levels,
    demands: Vec<Demand<'a>>,
}

impl<'a> Planner<'a> {
    pub fn new(
        ground: Ground<'a>,
        beliefs: &'a Beliefs,
        needs: impl IntoIterator<Item = &'a Need>,
        is_banned: impl Fn(usize) -> bool,
    ) -> Self {
        let rungs = 0..ground.ladder.rungs.len();
        let needs: Vec<_> = needs.into_iter().collect();
        let is_mandatory = |index: usize| ground.with_scope(index, ground.ladder.rungs[index].step.is_mandatory);
        // Listing every move is the slowest thing that could precede a first launch.
        let is_idle = |index: usize| is_banned(index) || needs.is_empty() && !is_mandatory(index);
        let moves: Vec<_> =
            rungs.clone().map(|index| if is_idle(index) { vec![] } else { ground.moves(index) }).collect();
        let lowest = rungs.map(|index| usize::from(!moves[index].is_empty() && is_mandatory(index))).collect();
        let mut planner = Self { ground, moves, lowest, demands: vec![] };
        for need in needs {
            let gauge = Gauge {
                need,
                facts: ground.facts,
                beliefs,
                min_context: ground.ladder.min_context,
                failed: ground.point(&need.plan),
                cleared: need.cleared_by.as_ref().map(|plan| ground.point(plan)),
            };
            let bearings = (0..planner.moves.len()).map(|index| planner.bearing(index, &gauge)).collect();
            planner.demands.push(Demand { gauge, bearings });
        }
        planner
    }

    fn bearing(&self, index: usize, gauge: &Gauge) -> Bearing {
        let (need, rung, moves) = (gauge.need, &self.ground.ladder.rungs[index], &self.moves[index]);
        let Some(deepest) = moves.last().filter(|_| !need.is_guard) else { return Bearing::None };
        if let Kind::Pinned(pins) = &need.kind {
            let pin = pins.iter().find(|(pinned, _)| *pinned == index);
            return pin.map_or(Bearing::None, |(_, depth)| Bearing::RequiredFrom(self.level_at(index, *depth)));
        }
        let is_overruled = rung.causes.is_some();
        let is_unknown = rung.step.effect == Effect::Unknown;
        // Weights that are too large also leave no cache, so a cure for them voids that estimate.
        let treats = rung.treats(need.cause) || need.kind.is_estimate() && is_unknown && rung.treats(Cause::Weights);
        let is_guess_on_estimate =
            need.kind.is_estimate() && rung.step.effect == Effect::Guessed && !gauge.beliefs.has_evidence;
        if !treats || is_guess_on_estimate || !(is_overruled || (rung.step.helps)(need, self.ground.facts)) {
            return Bearing::None;
        }
        let slack_with = |taken: Option<&Move>| {
            let mut plan = need.plan.clone();
            plan[index] = taken.cloned();
            gauge.slack(&self.ground.point(&plan), Outlook::Hopeful, 1.0)
        };
        let is_unmeasured =
            matches!(need.kind, Kind::Oom(_)) && need.cause != Cause::Weights && rung.step.effect == Effect::Guessed;
        let is_beyond_model = is_overruled
            && !need.kind.is_estimate()
            && (is_unmeasured || slack_with(Some(deepest)) <= slack_with(None));
        if !(is_unknown || is_beyond_model || matches!(need.kind, Kind::Blind)) {
            return Bearing::Modelled;
        }
        let failed_depth = self.ground.depth(index, need.plan[index].as_ref());
        let has_room = self.ground.depth(index, Some(deepest)) > failed_depth + 1e-9;
        if has_room { Bearing::CuresFrom(self.level_at(index, failed_depth + 1.0)) } else { Bearing::None }
    }

    /// The mildest level that is at least this deep, else the deepest.
    fn level_at(&self, index: usize, depth: f64) -> usize {
        let moves = &self.moves[index];
        (moves.partition_point(|one| self.ground.depth(index, Some(one)) < depth - 1e-9) + 1).min(moves.len())
    }

    fn to_plan(&self, levels: &Levels) -> Plan {
        levels.iter().zip(&self.moves).map(|(level, moves)| moves.get(level.checked_sub(1)?).cloned()).collect()
    }

    fn slacks_for(&self, levels: &Levels, outlook: Outlook, requests: f64) -> Vec<f64> {
        let point = self.ground.point(&self.to_plan(levels));
        let slack = |demand: &Demand| {
            let bearings = || demand.bearings.iter().zip(levels);
            let is_met = match demand.gauge.need.kind {
                Kind::Pinned(_) => bearings().enumerate().all(|(index, (bearing, level))| {
                    !matches!(bearing, Bearing::RequiredFrom(least) if level < least)
                        || self.is_superseded(index, levels)
                }),
                _ => bearings().any(|(bearing, level)| matches!(bearing, Bearing::CuresFrom(least) if level >= least)),
            };
            if is_met { f64::INFINITY } else { demand.gauge.slack(&point, outlook, requests) }
        };
        self.demands.iter().map(slack).collect()
    }

    /// Whether a dearer step has taken this one's place.
    fn is_superseded(&self, index: usize, levels: &Levels) -> bool {
        let rungs = &self.ground.ladder.rungs;
        (index + 1..rungs.len()).any(|later| levels[later] > 0 && rungs[index].clashes_with(&rungs[later]))
    }

    fn slacks(&self, levels: &Levels, outlook: Outlook) -> Vec<f64> {
        self.slacks_for(levels, outlook, 1.0)
    }

    fn meets(&self, levels: &Levels, outlook: Outlook) -> bool {
        self.slacks(levels, outlook)
            .iter()
            .zip(&self.demands)
            .all(|(slack, demand)| *slack >= 0.0 || demand.gauge.need.is_guard)
    }

    /// The least slack of any need at `plan`, which need not lie on the rungs' own moves.
    pub fn margin(&self, plan: &Plan, outlook: Outlook) -> f64 {
        let point = self.ground.point(plan);
        let slack = |demand: &Demand| {
            let is_cured = demand
                .bearings
                .iter()
                .zip(plan)
                .any(|(bearing, taken)| matches!(bearing, Bearing::CuresFrom(_)) && taken.is_some());
            if is_cured { f64::INFINITY } else { demand.gauge.slack(&point, outlook, 1.0) }
        };
        self.demands.iter().map(slack).fold(f64::INFINITY, f64::min)
    }

    /// The plan whose dearest step is cheapest, with everything needless given back.
    pub fn plan(&self) -> Option<Plan> {
        // Where no plan is likely to work, one launch with everything finds out.
        [(Outlook::Hopeful, 0), (Outlook::Desperate, self.moves.len())].into_iter().find_map(|(outlook, fewest)| {
            let mut reaches = (fewest..=self.moves.len()).map(|count| self.utmost(count, outlook));
            let utmost = reaches.find(|levels| self.meets(levels, outlook))?;
            Some(self.to_plan(&self.join_raise_share(self.give_back(utmost, outlook))))
        })
    }

    /// What is still missing with every step at its limit, where a need has a figure for it.
    pub fn missing_gib(&self) -> Option<f64> {
        let slacks = self.slacks(&self.utmost(self.moves.len(), Outlook::Hopeful), Outlook::Hopeful);
        let has_figure = |demand: &Demand| {
            let kind = &demand.gauge.need.kind;
            matches!(kind, Kind::Cache { gib: Some(_), .. } | Kind::Free { .. } | Kind::ForeseenCache)
                || kind.is_estimate() && !demand.gauge.need.is_guard
        };
        let measured =
            slacks.into_iter().zip(&self.demands).filter(|(slack, demand)| *slack < 0.0 && has_figure(demand));
        measured.map(|(slack, _)| -slack).reduce(f64::max)
    }

    /// The need that would suffer most without the move taken on this rung.
    pub fn reason(&self, plan: &Plan, index: usize) -> Option<&'a Need> {
        let level_of = |(taken, moves): (&Option<Move>, &Vec<Move>)| {
            taken.as_ref().map_or(0, |taken| moves.iter().position(|one| one == taken).map_or(moves.len(), |at| at + 1))
        };
        let mut levels: Levels = plan.iter().zip(&self.moves).map(level_of).collect();
        levels[index] = 0;
        let borne = self.slacks(&levels, Outlook::Careful).into_iter().zip(&self.demands).enumerate();
        let borne = borne.filter(|(_, (_, demand))| demand.bearings[index] != Bearing::None);
        // Of failures the newest, and of estimates the one that a start would meet first.
        let rank = |(at, (slack, demand)): &(usize, (f64, &Demand))| {
            let need = demand.gauge.need;
            let order = if need.kind.is_estimate() { *at } else { self.demands.len() - at };
            (*slack >= 0.0, need.evidence.is_empty(), need.kind.is_estimate(), order)
        };
        borne.min_by_key(rank).map(|(_, (_, demand))| demand.gauge.need)
    }

    fn bears(&self, index: usize) -> bool {
        self.demands.iter().any(|demand| demand.bearings[index] != Bearing::None)
    }

    fn trades(&self, index: usize) -> bool {
        self.ground.ladder.rungs[index].step.effect == Effect::Trades
    }

    /// The first `count` rungs, each as far as it helps.
    fn utmost(&self, count: usize, outlook: Outlook) -> Levels {
        let rungs = &self.ground.ladder.rungs;
        let mut levels = self.lowest.clone();
        for index in (0..count).filter(|index| self.bears(*index) && !self.trades(*index)) {
            levels[index] = self.moves[index].len();
            (0..index).filter(|other| rungs[index].clashes_with(&rungs[*other])).for_each(|other| levels[other] = 0);
        }
        for index in (0..count).filter(|index| self.bears(*index) && self.trades(*index)) {
            if !(0..rungs.len()).any(|other| other != index && self.trades(other) && levels[other] > 0) {
                levels[index] = self.settle(&levels, index, outlook);
            }
        }
        levels
    }

    /// The share at which the needs that it bears on, for better or worse, are safe or as safe as they can be.
    fn settle(&self, levels: &Levels, index: usize, outlook: Outlook) -> usize {
        let (lowest, deepest) = (self.lowest[index], self.moves[index].len());
        let careful = |level| self.slacks(&with(levels, index, level), Outlook::Careful);
        let ends = careful(lowest).into_iter().zip(careful(deepest));
        let varies: Vec<bool> = ends.map(|(low, high)| low.total_cmp(&high).is_ne()).collect();
        let mut best = (lowest, (false, f64::NEG_INFINITY));
        // A raise starts from the top and is given back later; a cut stops as soon as it is enough.
        let is_raise = self.ground.ladder.rungs[index].is(&raise_share::STEP);
        for level in (lowest..=deepest).map(|level| if is_raise { lowest + deepest - level } else { level }) {
            let slacks = careful(level).into_iter().zip(&varies).filter(|(_, varies)| **varies);
            let worst = slacks.map(|(slack, _)| slack).fold(0.0, f64::min);
            let score = (self.meets(&with(levels, index, level), outlook), worst);
            if score > best.1 {
                best = (level, score);
            }
            // Past the point where two needs cross, the worst one only gets worse.
            if worst >= 0.0 || worst < best.1.1 - self.ground.facts.total_gib() / 4.0 {
                break;
            }
        }
        best.0
    }

    /// Where even these levels are not safe, a milder plan must stay as close to safe as they are.
    fn targets(&self, levels: &Levels) -> Vec<f64> {
        let careful = self.slacks(levels, Outlook::Careful);
        careful.iter().map(|slack| if *slack >= 0.0 { 0.0 } else { slack - 0.02 }).collect()
    }

    fn reaches(&self, levels: &Levels, targets: &[f64]) -> bool {
        self.slacks(levels, Outlook::Careful).iter().zip(targets).all(|(slack, target)| slack >= target)
    }

    fn give_back(&self, utmost: Levels, outlook: Outlook) -> Levels {
        let targets = self.targets(&utmost);
        let is_enough = |levels: &Levels| self.reaches(levels, &targets) && self.meets(levels, outlook);
        let mildest = |levels: &Levels, index: usize, accept: &dyn Fn(&Levels) -> bool| {
            with(
                levels,
                index,
                first_level(self.lowest[index], levels[index], |level| accept(&with(levels, index, level))),
            )
        };
        // Fragmentation would come back, and its cure costs next to nothing.
        let may_go = |index: &usize| !self.ground.ladder.rungs[*index].is(&defragment::STEP);
        let taken: Vec<usize> = (0..utmost.len()).rev().filter(|index| utmost[*index] > 0).filter(may_go).collect();
        let Some((&dearest, cheaper)) = taken.split_first() else { return utmost };

        let trimmed = mildest(&utmost, dearest, &is_enough);
        let worth = self.loss(&trimmed, &with(&trimmed, dearest, 0));
        let mut levels = utmost;
        for &index in cheaper.iter().filter(|index| !self.trades(**index) && worth.is_finite()) {
            let before = levels.clone();
            levels =
                mildest(&levels, index, &|milder| is_enough(milder) && self.loss(&before, milder) <= BARELY * worth);
        }
        // The context comes last, so that it gets what the others leave.
        let context =
            self.ground.ladder.position(&cap_context::STEP).filter(|index| *index != dearest && levels[*index] > 0);
        for &index in taken.iter().filter(|index| Some(**index) != context).chain(&context) {
            levels = mildest(&levels, index, &is_enough);
        }
        self.leave_room_for_concurrency(levels)
    }

    /// The most that any need loses between two plans.
    fn loss(&self, from: &Levels, to: &Levels) -> f64 {
        let pairs = self.slacks(from, Outlook::Careful).into_iter().zip(self.slacks(to, Outlook::Careful));
        pairs.filter(|(from, _)| from.is_finite()).map(|(from, to)| from - to).fold(0.0, f64::max)
    }

    fn leave_room_for_concurrency(&self, levels: Levels) -> Levels {
        let requests = self.ground.ladder.min_concurrency;
        let Some(index) =
            self.ground.ladder.position(&cap_context::STEP).filter(|index| levels[*index] > 0 && requests > 1.0)
        else {
            return levels;
        };
        let has_room = |level| {
            let slacks = self
                .slacks_for(&with(&levels, index, level), Outlook::Careful, requests)
                .into_iter()
                .zip(&self.demands);
            slacks.filter(|(_, demand)| demand.gauge.need.cause == Cause::KvCapacity).all(|(slack, _)| slack >= 0.0)
        };
        with(&levels, index, first_level(levels[index], self.moves[index].len(), has_room))
    }

    fn join_raise_share(&self, levels: Levels) -> Levels {
        let ladder = self.ground.ladder;
        let Some((raise, context)) = ladder.position(&raise_share::STEP).zip(ladder.position(&cap_context::STEP))
        else {
            return levels;
        };
        let lowers_share = (0..levels.len()).any(|index| index != raise && self.trades(index) && levels[index] > 0);
        if levels[context] == 0 || lowers_share || !self.bears(raise) {
            return levels;
        }
        let mut raised = with(&levels, raise, self.settle(&levels, raise, Outlook::Hopeful));
        let targets = self.targets(&raised);
        let is_safe = |levels: &Levels| self.reaches(levels, &targets);
        raised[context] = first_level(0, levels[context], |level| is_safe(&with(&raised, context, level)));
        raised[raise] = first_level(0, raised[raise], |level| is_safe(&with(&raised, raise, level)));
        let raised = self.leave_room_for_concurrency(raised);
        let length = |levels: &Levels| self.ground.point(&self.to_plan(levels)).setup.context as f64;
        if length(&raised) >= WORTHWHILE_GAIN * length(&levels) { raised } else { levels }
    }
}

fn with(levels: &Levels, index: usize, level: usize) -> Levels {
    let mut levels = levels.clone();
    levels[index] = level;
    levels
}

/// The first level below `end` that is accepted, else `end`. It never returns a level that it saw refused.
fn first_level(start: usize, end: usize, accept: impl Fn(usize) -> bool) -> usize {
    if start < end && accept(start) {
        return start;
    }
    let (mut low, mut high) = (start + 1, end);
    while low < high {
        let middle = low.midpoint(high);
        if accept(middle) { high = middle } else { low = middle + 1 }
    }
    high
}
