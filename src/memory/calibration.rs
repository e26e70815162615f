//! Predicts each stage from the one launch that is most like the next.

use enum_map::EnumMap;

use super::headroom::{self, Errors};
use super::observed::Outcome;
use super::policy::{EPSILON, MOST_WHILE_SERVING, UNSTATED_OVERFLOW};
use super::stated::Stated;
use super::{
    Amount, CacheFigure, Facts, Goal, Headroom, Item, Knobs, Ledger, Observed, Part, Prediction, Source, Stage,
};
use crate::detect::{Figure, Sign};

/// A launch, and what it showed.
#[derive(Clone, Debug)]
struct Reference {
    number: u32,
    ledger: Ledger,
    /// The cache that vLLM sized, or the bound that a failure put on it.
    cache: Option<(CacheFigure, f64)>,
    outcomes: EnumMap<Stage, Option<Outcome>>,
}

impl Reference {
    fn failed_stage(&self) -> Option<Stage> {
        self.outcomes
            .iter()
            .find(|(_, outcome)| matches!(outcome, Some(Outcome::Failed { .. })))
            .map(|(stage, _)| stage)
    }
}

#[derive(Clone, Debug)]
pub struct Calibration {
    stated: Stated,
    /// One for each launch, oldest first.
    references: Vec<Reference>,
}

impl Calibration {
    /// One pass, oldest first. The stage in which a launch failed is never decided again.
    pub fn new(goal: Goal, launches: &[Observed]) -> Self {
        let mut this = Self { stated: Stated::new(goal), references: vec![] };
        for (index, launch) in launches.iter().enumerate() {
            let cache = this.stated.take(launch).filter(|_| launch.knobs.fixed_cache_gib.is_none());
            let outcome = |stage: Stage| match cache {
                Some(_) if stage.needs_cache() => Some(Outcome::Measured),
                _ => launch.passed(stage).then_some(Outcome::Passed),
            };
            this.references.push(Reference {
                number: launch.number,
                ledger: this.stated.ledger_of(launch),
                cache: cache.map(|gib| (launch.cache_figure(), gib)),
                outcomes: EnumMap::from_fn(outcome),
            });
            this.refresh(launches);
            this.take_failure(index, launch);
            this.refresh(launches);
        }
        this
    }

    /// The stage in which each launch failed.
    pub fn failures(&self) -> impl DoubleEndedIterator<Item = Option<Stage>> + ExactSizeIterator {
        self.references.iter().map(Reference::failed_stage)
    }

    /// The cache for one request of any length.
    pub fn request(&self, tokens: u64, knobs: &Knobs, facts: &Facts) -> Item {
        self.stated.request(tokens, knobs, facts)
    }

    pub fn predict(&self, knobs: &Knobs, facts: &Facts) -> Prediction {
        let mut ledger = self.with_unexplained(self.stated.ledger(knobs, facts));
        // A guess at what a request needs is no reason to cut, until a cache has proved too small.
        if !ledger[Part::Request].is_known() && !self.failures().any(|stage| stage == Some(Stage::Capacity)) {
            (ledger[Part::Request].gib, ledger[Part::Target].gib) = (Amount::ZERO, Amount::ZERO);
        }
        // An input that we do not understand may make any figure wrong, until a launch has got as far as the weights.
        let is_trusted =
            facts.doubts.is_empty() || self.references.iter().any(|launch| launch.outcomes[Stage::Load].is_some());
        let errors = Errors::of(&ledger);
        let headroom = |stage: Stage| {
            let headroom = self.headroom(&ledger, stage, &errors);
            let is_sized = is_trusted && is_sized(stage, &ledger, knobs) || stage == Stage::Budget;
            let is_shown = headroom.has_failed || stage.needs_cache() && self.nearest_cache(&ledger).is_some();
            (ledger.has(stage) && (is_sized || is_shown)).then_some(headroom)
        };
        Prediction { knobs: *knobs, headroom: EnumMap::from_fn(headroom), ledger }
    }

    /// Brings the launches' ledgers up to what has been stated since.
    fn refresh(&mut self, observed: &[Observed]) {
        for (launch, observed) in self.references.iter_mut().zip(observed) {
            launch.ledger = self.stated.ledger_of(observed);
            if let Some((figure, gib)) = launch.cache {
                let unexplained = launch.ledger.cache_figure(figure).likely - gib;
                launch.ledger[Part::Unexplained] =
                    Item::new(Amount::exact(unexplained), Source::Measured(launch.number));
            }
        }
        for index in 0..self.references.len() {
            if self.references[index].cache.is_none() {
                self.references[index].ledger = self.with_unexplained(self.references[index].ledger);
            }
        }
    }

    /// Of the launches that sized a cache, the one whose estimate of it is nearest.
    fn nearest_cache(&self, ledger: &Ledger) -> Option<&Reference> {
        let estimate = |ledger: &Ledger| {
            Ledger { fixed_cache_gib: None, ..*ledger }.cache().likely + ledger.likely(Part::Unexplained)
        };
        nearest(self.references.iter().filter(|launch| launch.cache.is_some()), estimate, ledger)
    }

    /// The row keeps its size under other flags, where it may also be nothing.
    fn with_unexplained(&self, mut ledger: Ledger) -> Ledger {
        if let Some(launch) = self.nearest_cache(&ledger) {
            let Item { gib, source } = launch.ledger[Part::Unexplained];
            let is_alike = Part::WORKING.into_iter().all(|part| launch.ledger.gib(part) == ledger.gib(part));
            let range = Amount::new(gib.likely.min(0.0), gib.likely, gib.likely.max(0.0));
            ledger[Part::Unexplained] = Item::new(if is_alike { gib } else { range }, source);
        }
        ledger
    }

    fn reference(&self, ledger: &Ledger, stage: Stage) -> Option<&Reference> {
        let is_fixed = |ledger: &Ledger| ledger.fixed_cache_gib.is_some();
        let stated = self.nearest_cache(ledger).filter(|_| stage.needs_cache() && !is_fixed(ledger));
        let is_comparable = |launch: &&Reference| {
            launch.outcomes[stage].is_some() && (!stage.needs_cache() || is_fixed(&launch.ledger) == is_fixed(ledger))
        };
        let estimate = |ledger: &Ledger| ledger.headroom(stage).likely;
        stated.or_else(|| nearest(self.references.iter().filter(is_comparable), estimate, ledger))
    }

    fn headroom(&self, ledger: &Ledger, stage: Stage, errors: &Errors) -> Headroom {
        let (estimate, reference) = (ledger.headroom(stage).likely, self.reference(ledger, stage));
        let then = reference.map_or(estimate, |launch| launch.ledger.headroom(stage).likely);
        let outcome = reference.and_then(|launch| launch.outcomes[stage]);
        let likely = estimate - then + outcome.map_or(then, |outcome| outcome.bound(then));

        // An item that is as it was in a launch that stated the cache is part of that figure, and has no error.
        let measured = reference.filter(|_| outcome.is_some_and(Outcome::is_cache_stated));
        let error = errors.sum(stage, |part| measured.is_none_or(|launch| !is_in_figure(launch, ledger, part)));
        let failures: Vec<_> = self.references.iter().filter(|launch| launch.failed_stage() == Some(stage)).collect();
        let tried = failures.last().map_or(0.0, |launch| tried_gib(launch, ledger, stage));
        let has_passed_with_less = outcome == Some(Outcome::Passed) && estimate >= then - EPSILON;
        let margin = headroom::margin(error, tried, headroom::floor_gib(ledger, stage), failures.len());
        let margin = match (stage, outcome) {
            _ if has_passed_with_less => 0.0,
            // The host's reserve is a margin already.
            (Stage::Budget, _) if ledger.limit.is_some_and(|limit| limit.is_for_host) => 0.0,
            (Stage::Serve, Some(Outcome::Failed { lacked_gib, .. })) => {
                margin.min(MOST_WHILE_SERVING * ledger.likely(Part::Card) - lacked_gib)
            }
            _ => margin,
        };
        Headroom {
            best: ledger.best_headroom(stage).max(likely),
            likely,
            margin,
            reference: reference.map(|launch| launch.number),
            has_failed: !failures.is_empty(),
            is_measured: measured.is_some() && error < EPSILON,
        }
    }

    /// Of the stages that the log leaves open, the one with the least headroom.
    fn blame(&self, launch: &Observed, ledger: &Ledger) -> Option<Stage> {
        let headroom = |ledger: &Ledger, stage| ledger.headroom(stage).likely;
        let has_passed_with_less = |stage: Stage| {
            let mut passes = self.references.iter().filter(|other| other.outcomes[stage] == Some(Outcome::Passed));
            passes.any(|other| headroom(&other.ledger, stage) <= headroom(ledger, stage) + EPSILON)
        };
        // A start does not get past its first short stage.
        let rank =
            |stage: &Stage| (!ledger.has(*stage), has_passed_with_less(*stage), headroom(ledger, *stage).max(0.0));
        launch
            .suspects()
            .iter()
            .copied()
            .min_by(|a, b| rank(a).partial_cmp(&rank(b)).unwrap_or(std::cmp::Ordering::Equal))
    }

    /// Gives a launch's reference the outcome of its failure, and makes the ledger agree with it.
    fn take_failure(&mut self, index: usize, launch: &Observed) {
        let ledger = self.references[index].ledger;
        let Some(stage) = self.blame(launch, &ledger).filter(|_| !launch.is_cured) else { return };
        let failure = if stage.needs_cache() {
            small_cache(launch, stage, &mut self.references[index])
        } else {
            self.oom(launch, stage, &ledger)
        };
        self.references[index].outcomes[stage] = Some(failure);
    }

    /// Raises the stage's item until the stage lacks what the failed allocation lacked.
    fn oom(&mut self, launch: &Observed, stage: Stage, ledger: &Ledger) -> Outcome {
        let (part, headroom, card) = (stage.item(), ledger.headroom(stage).likely, ledger.likely(Part::Card));
        let mut lacked_gib = launch.log.lacked_gib().unwrap_or(0.0);
        let mut tried_gib = launch.log.figure(Figure::TriedGib).unwrap_or(ledger.likely(part));
        match stage {
            // A draft loads last, so little can be left to load.
            Stage::Load if !ledger[part].is_known() && !launch.log.shows(Sign::LoadsDraft) => {
                tried_gib = UNSTATED_OVERFLOW * card;
                lacked_gib = if headroom < -EPSILON { 0.0 } else { tried_gib };
            }
            // The weights come in many allocations, and the check of free memory makes none.
            Stage::Load if launch.log.figure(Figure::TriedGib).is_none() => tried_gib = 0.0,
            Stage::FreeCheck => tried_gib = 0.0,
            Stage::Serve => lacked_gib = lacked_gib.min(MOST_WHILE_SERVING * card),
            _ => {}
        }
        let mut raised = *ledger;
        // A higher peak of the compilation hides the forward pass's.
        let hidden = if stage == Stage::Forward { ledger.need(stage).likely - ledger.likely(part) } else { 0.0 };
        raised[part].gib.likely += hidden + headroom + lacked_gib;
        // Where vLLM would take a larger item out of the cache, the stage gains nothing by it, and only its reference tells.
        let is_explained = (raised.headroom(stage).likely + lacked_gib).abs() < EPSILON;
        if is_explained && (headroom > -lacked_gib || stage == Stage::Serve) {
            let source = if ledger[part].is_known() { Source::Raised(launch.number) } else { Source::Unknown };
            self.stated.correct(launch, part, raised.likely(part).max(0.0), source);
        }
        Outcome::Failed { lacked_gib, tried_gib, is_cache_stated: false }
    }
}

/// A cache that was too small. Where the log does not state it, the failure bounds it.
fn small_cache(launch: &Observed, stage: Stage, reference: &mut Reference) -> Outcome {
    let (ledger, is_cache_stated) = (&reference.ledger, reference.cache.is_some());
    let (need, cache) = (ledger.need(stage).likely, ledger.cache().likely);
    if launch.log.has_cache_figure() && !launch.has_empty_cache() || launch.state_blocks().is_some() || is_cache_stated
    {
        return Outcome::Failed { lacked_gib: 0.0, tried_gib: 0.0, is_cache_stated };
    }
    let most = if launch.has_empty_cache() { 0.0 } else { need };
    if ledger.fixed_cache_gib.is_none() {
        reference.cache = Some((CacheFigure::Final, cache.min(most)));
    }
    Outcome::Failed {
        lacked_gib: 0.0,
        tried_gib: if launch.has_empty_cache() { cache.max(0.0) } else { need },
        is_cache_stated,
    }
}

/// The later launch wins a tie.
fn nearest<'a>(
    launches: impl DoubleEndedIterator<Item = &'a Reference>,
    estimate: impl Fn(&Ledger) -> f64,
    ledger: &Ledger,
) -> Option<&'a Reference> {
    let distance = |launch: &Reference| ((estimate(&launch.ledger) - estimate(ledger)).abs() / EPSILON).round();
    launches.rev().min_by(|a, b| distance(a).total_cmp(&distance(b)))
}

/// Whether the cache that this launch stated has taken in the item as it is in `ledger`.
fn is_in_figure(launch: &Reference, ledger: &Ledger, part: Part) -> bool {
    let is_later = matches!(part, Part::CudaContext | Part::LateBuffers | Part::Graphs | Part::Warmup | Part::Growth);
    let is_first = matches!(launch.cache, Some((CacheFigure::First, _)));
    launch.ledger.net(part) == ledger.net(part) && !part.is_in_cache() && !(is_first && is_later)
}

/// The allocation that failed in this launch, which shrinks as its item does.
fn tried_gib(failed: &Reference, ledger: &Ledger, stage: Stage) -> f64 {
    let Some(Outcome::Failed { tried_gib, .. }) = failed.outcomes[stage] else { return 0.0 };
    let (then, now) = (failed.ledger.likely(stage.item()), ledger.likely(stage.item()));
    if then > 0.0 { tried_gib * (now / then).min(1.0) } else { tried_gib }
}

/// Whether the estimate alone says anything of the stage. What requests take is known only from an OOM.
fn is_sized(stage: Stage, ledger: &Ledger, knobs: &Knobs) -> bool {
    match (stage, ledger.fixed_cache_gib) {
        (Stage::Serve, _) => false,
        (Stage::FreeCheck, _) => ledger[Part::Card].is_known() && ledger[Part::Others].is_known() && knobs.knows_share,
        (_, Some(gib)) if stage.needs_cache() => gib > 0.0,
        // A share leaves the same beside the cache whatever the weights are.
        (_, None) if ledger.holds_cache(stage) => ledger[Part::Card].is_known(),
        _ => ledger.knows_card_and_weights(),
    }
}
