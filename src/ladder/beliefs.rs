//! A few dozen guesses that agree with every launch so far. Their spread is how much is still unknown.
//!
//! A log gives exact figures for some things, such as the cache, and only bounds for others: an OOM says that a
//! stage took more than was left, and getting past it says the opposite. A seeded random walk finds guesses that
//! respect all of them, so that one failure also sizes the steps for the stages that no launch has reached yet.

use super::Facts;
use super::blame::Launched;
use super::ground::Ground;
use super::guess::{Guess, Stage};
use super::need::Kind;
use super::usage::{CONTEXT_GIB, Point};
use crate::detect::{Cause, Figure, Sign};

const GUESSES: usize = 32;
const WALK_STEPS: u32 = 500;
/// How far a prediction may be from a log's figure without that counting against it.
const TOLERANCE_GIB: f64 = 0.06;

/// Each unknown's distance from its usual value, in standard deviations of its logarithm.
type Draw = [f64; 11];

pub struct Beliefs {
    guesses: Vec<Guess>,
    /// Nothing takes less than this, so what fails here is certain to fail.
    pub best_case: Guess,
    /// Whether a launch has got past loading, and so has shown something of the working memory.
    pub has_evidence: bool,
    /// How lucky a plan may need to be, as a quantile. It falls as launches are spent.
    pub hope: f64,
}

impl Beliefs {
    pub fn fit(ground: Ground, history: &[Launched]) -> Self {
        let facts = ground.facts;
        let fit = Fit { facts, launches: history.iter().filter_map(|launch| Shown::by(launch, ground)).collect() };
        let mut random = fastrand::Rng::with_seed(1);
        Self {
            guesses: (0..GUESSES).map(|_| fit.walk(&mut random)).collect(),
            best_case: best_case(facts),
            has_evidence: fit.launches.iter().any(|launch| !launch.passed.is_empty()),
            hope: [0.9, 0.9, 0.85, 0.6, 0.3].get(history.len()).copied().unwrap_or(0.05),
        }
    }

    /// The value that this part of the guesses stays below.
    pub fn quantile(&self, part: f64, value: impl Fn(&Guess) -> f64) -> f64 {
        let mut values: Vec<f64> = self.guesses.iter().map(value).collect();
        let rank = (part * (GUESSES - 1) as f64).round() as usize;
        *values.select_nth_unstable_by(rank, f64::total_cmp).1
    }
}

/// The guess in the middle of what is usual.
pub fn typical(facts: &Facts) -> Guess {
    usual(facts, &Draw::default())
}

/// The unknowns with their usual values and spreads.
fn usual(facts: &Facts, draw: &Draw) -> Guess {
    let value = |index: usize, middle: f64, spread: f64| middle * (draw[index] * spread).exp();
    let has_dimensions = facts.checkpoint.as_ref().is_some_and(|model| model.architecture.hidden > 0.0);
    let (weights, weights_spread) = match facts.seen.weights_gib {
        _ if !facts.knows_weights() => (1.0, 0.7),
        Some(_) => (1.0, 0.0),
        // Padding and scales come on top of what the tensors' shapes add up to.
        None => (1.01, 0.008),
    };
    Guess {
        total_gib: value(0, facts.total_gib(), if facts.known_total_gib().is_some() { 0.0 } else { 0.3 }),
        context_gib: value(1, CONTEXT_GIB, 0.25),
        buffers_gib: value(2, 0.22, 0.5),
        tuning_gib: value(3, 0.1, 1.4),
        weights: value(4, weights, weights_spread),
        forward: value(5, 1.1, if has_dimensions { 0.4 } else { 0.6 }),
        sampler: value(6, 1.0, if has_dimensions { 0.3 } else { 0.4 }),
        media: value(7, 1.0, 0.6),
        graphs: value(8, 1.0, if facts.seen.graphs_gib.is_some() { 0.1 } else { 0.65 }),
        graph_estimate: value(9, 0.9, 0.2),
        request: value(10, 1.0, 0.6),
    }
}

fn best_case(facts: &Facts) -> Guess {
    let sized = facts.checkpoint.as_ref().and_then(|model| model.weights).filter(|_| facts.seen.weights_gib.is_none());
    Guess {
        weights: sized.map_or(facts.knows_weights().into(), |weights| weights.least_gib / weights.gib),
        context_gib: 0.0,
        buffers_gib: 0.0,
        tuning_gib: 0.0,
        forward: 0.0,
        sampler: 0.0,
        media: 0.0,
        graphs: 0.0,
        request: 0.0,
        ..typical(facts)
    }
}

/// What one launch showed.
struct Shown {
    point: Point,
    passed: Vec<Stage>,
    /// One of these ran out of memory.
    failed: &'static [Stage],
    tried_gib: Option<f64>,
    caches: Vec<Cache>,
}

#[derive(Clone, Copy)]
struct Cache {
    /// `None` if it was empty, by an amount that the log does not state.
    gib: Option<f64>,
    is_before_capture: bool,
}

impl Shown {
    fn by(Launched { plan, log }: &Launched, ground: Ground) -> Option<Self> {
        let (point, facts) = (ground.point(plan), ground.facts);
        let failed = if log.cause == Cause::RuntimeOom { &[] } else { Stage::suspects(log, facts.site_of(log)) };
        let passed = Stage::passed(log, facts, &point.setup);
        if passed.is_empty() && failed.is_empty() {
            return None;
        }
        let is_in_gib = log.figure(Figure::KvAvailableGib).is_some() || facts.seen.curve.is_some_and(|it| it.is_sure);
        let last = match Kind::of_cache(log, &point.setup, facts) {
            Kind::Cache { gib, is_before_capture } => Some(Cache { gib, is_before_capture }),
            _ => None,
        };
        let last = last.filter(|cache| {
            if cache.gib.is_some() { is_in_gib && log.has_cache_figure() } else { log.shows(Sign::EmptyCache) }
        });
        let first = log.figure(Figure::KvFirstGib).filter(|_| log.shows(Sign::AfterWarmup));
        let first = first.map(|gib| Cache { gib: Some(gib), is_before_capture: true });
        let caches = first.into_iter().chain(last).filter(|_| point.setup.fixed_cache_gib.is_none()).collect();
        Some(Self { passed, failed, tried_gib: log.figure(Figure::TriedGib).filter(|gib| *gib > 0.0), caches, point })
    }

    /// The predicted cache, less the stated one.
    fn cache_error(&self, cache: Cache, guess: &Guess) -> f64 {
        let predicted =
            if cache.is_before_capture { guess.cache_before_capture(&self.point) } else { guess.cache(&self.point) };
        cache.gib.map_or(predicted.max(0.0), |stated| predicted - stated)
    }

    fn surprise(&self, guess: &Guess) -> f64 {
        let spare = |stages: &[Stage]| guess.spare(stages, &self.point);
        let errors =
            [spare(&self.passed).min(0.0), if self.failed.is_empty() { 0.0 } else { spare(self.failed).max(0.0) }];
        let errors = errors.into_iter().chain(self.caches.iter().map(|cache| self.cache_error(*cache, guess)));
        let culprit = self.failed.iter().min_by(|a, b| spare(&[**a]).total_cmp(&spare(&[**b])));
        // The allocation that fails is one of a few live tensors, or one of a model's many matrices.
        let size_error = culprit.zip(self.tried_gib).map(|(stage, tried)| {
            let (pieces, spread) = match stage {
                Stage::Weights => (130.0, 0.8),
                Stage::TrialCapture | Stage::Capture => (15.0, 1.2),
                Stage::Allocation => return 0.0,
                _ => (3.0, 0.4),
            };
            (guess.part(*stage, &self.point).max(0.01) / (pieces * tried)).ln() / spread
        });
        errors.map(|gib| gib / TOLERANCE_GIB).chain(size_error).map(surprise).sum()
    }
}

/// Student's t: an outlier costs little more than a near miss, so a log that we misread cannot bend everything.
fn surprise(deviations: f64) -> f64 {
    3.5 * (deviations * deviations / 6.0).ln_1p()
}

struct Fit<'a> {
    facts: &'a Facts,
    launches: Vec<Shown>,
}

impl Fit<'_> {
    /// An unknown card or unknown weights follow from the first stated cache, which a walk would be slow to find.
    fn guess(&self, draw: &Draw) -> Guess {
        let guess = usual(self.facts, draw);
        let mut caches =
            self.launches.iter().flat_map(|launch| launch.caches.iter().map(move |cache| (launch, *cache)));
        let Some((launch, cache)) = caches.find(|(_, cache)| cache.gib.is_some()) else {
            return guess;
        };
        let solve = |with: &dyn Fn(f64) -> Guess, start: f64| {
            let error = |value| launch.cache_error(cache, &with(value));
            let root = start - error(start) * 0.01 / (error(start + 0.01) - error(start));
            if root.is_finite() && root > 0.0 { with(root) } else { guess }
        };
        match (self.facts.known_total_gib(), self.facts.knows_weights()) {
            (None, _) => solve(&|total_gib| Guess { total_gib, ..guess }, guess.total_gib),
            (_, false) => solve(&|weights| Guess { weights, ..guess }, 1.0),
            (_, true) => guess,
        }
    }

    /// Metropolis, with the logs' weight rising over the first half.
    fn walk(&self, random: &mut fastrand::Rng) -> Guess {
        let mut normal = || (0..12).map(|_| random.f64()).sum::<f64>() - 6.0;
        let mut draw: Draw = std::array::from_fn(|_| normal());
        let by_logs = |draw: &Draw| {
            let guess = self.guess(draw);
            self.launches.iter().map(|launch| launch.surprise(&guess)).sum::<f64>()
        };
        let mut current = by_logs(&draw);
        for step in (0..WALK_STEPS).filter(|_| !self.launches.is_empty()) {
            let (index, mut next) = (random.usize(..draw.len()), draw);
            next[index] += (random.f64() - 0.5) * [0.3, 2.0, 8.0][random.usize(..3)];
            let (proposed, weight) = (by_logs(&next), (2.0 * f64::from(step) / f64::from(WALK_STEPS)).min(1.0));
            if random.f64().ln() < weight * (current - proposed) + (draw[index].powi(2) - next[index].powi(2)) / 2.0 {
                (draw, current) = (next, proposed);
            }
        }
        self.guess(&draw)
    }
}
