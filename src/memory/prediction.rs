//! How much each stage has to spare under some knobs, and how sure that is.
//!
//! Where a launch has set a bound on a stage, only the change since that launch is estimated, so most of the
//! formulas' error cancels. Items are taken to err independently: their errors add as squares.

use super::observed::CacheFigure;
use super::part::Part;
use super::{Amount, Knobs, Ledger, Source, Stage};

/// vLLM's cache differs between launches with the same flags: by some hundredths of a GiB on a simulated card.
pub const JITTER_GIB: f64 = 0.06;
const JITTER_OF_CACHE: f64 = 0.012;
/// Free memory moves a little too, with a desktop or a neighbour's own peaks.
const FREE_JITTER_GIB: f64 = 0.15;
/// A relaunch is worth a quarter more context. A length this far below the likely one is in the middle of the lengths
/// that neither fail nor call for a relaunch.
const CLOSE_OF_CACHE: f64 = 0.11;

/// Doubt alone never keeps more than this part of the card from the cache. vLLM's own default keeps 8 to 10%.
const MOST_BESIDE_CACHE: f64 = 0.03;

/// Each failure after the second shows that the ledger is off here, and adds this part of the card to the margins.
const CAUTION_OF_CARD: f64 = 0.02;
/// After three caches that were too small, the steps free less than we reckon, and the margin grows by this part.
const CAUTION_OF_MARGIN: f64 = 0.5;
/// This part of what a change of knobs does to the working memory may be the formula's own error.
const DOUBT_OF_CHANGE: f64 = 0.5;
/// After this many failed launches, the ledger is taken to be wrong about which item is large.
pub const MANY_FAILURES: usize = 3;

/// What a launch has shown of one stage. `launch` counts from 0.
#[derive(Clone, Copy, Debug)]
pub enum Bound {
    Passed {
        launch: usize,
    },
    Measured {
        launch: usize,
        figure: CacheFigure,
        gib: f64,
    },
    /// It lacked `least` for sure and `likely` by our guess, to which sizing adds `margin`.
    Failed {
        launch: usize,
        least: f64,
        likely: f64,
        margin: f64,
        is_measured: bool,
        /// Whether the figures are what the cache lacked to exist, and not what the stage lacked.
        is_empty: bool,
    },
}

/// GiB to spare in one stage, from the most cautious figure to the boldest.
#[derive(Clone, Copy, Debug, Default)]
pub struct Slack {
    /// It sizes a step, because a miss costs a launch.
    pub careful: f64,
    /// It sizes the context, where too much care costs a launch as well.
    pub close: f64,
    /// It chooses the steps.
    pub likely: f64,
    pub hopeful: f64,
    /// Only this one may cut before a launch, or refuse.
    pub best: f64,
    pub failures: usize,
    /// Whether it follows from a cache that vLLM stated.
    pub is_measured: bool,
    /// Whether enough is known of the stage to act on it.
    pub counts: bool,
    /// How far off the measurement that it follows from may have been carried.
    doubt_gib: f64,
}

#[derive(Clone, Debug)]
pub struct Prediction {
    pub knobs: Knobs,
    pub ledger: Ledger,
    /// `None` for a stage that such a start does not have.
    slacks: [Option<Slack>; Stage::ALL.len()],
}

/// The spare memory of every stage, and then vLLM's two cache figures.
type Quantities = [f64; Stage::ALL.len() + 2];

/// A ledger's quantities as they likely are, and with one item at a time set low or high.
#[derive(Clone, Debug)]
pub struct Variants {
    likely: Quantities,
    by_part: Vec<[Quantities; 2]>,
    has_stage: [bool; Stage::ALL.len()],
    /// What the ledger keeps from the cache besides the weights.
    working_gib: f64,
}

impl Variants {
    pub fn of(ledger: &Ledger) -> Self {
        let quantities = |ledger: &Ledger| {
            std::array::from_fn(|index| match Stage::ALL.get(index) {
                Some(stage) => ledger.spare(*stage).likely,
                None if index == index_of(CacheFigure::First) => ledger.first_cache().likely,
                None => ledger.cache().likely,
            })
        };
        let likely = quantities(ledger);
        // Where the warm-up's peak is the sampler's, the two err as one.
        let warms_sampler = (ledger.warmup.gib.likely / ledger.sampler.gib.likely - 1.0).abs() < 0.1;
        let vary = |part: Part| {
            let item = ledger.item(part);
            // The ranges of an unknown card and weights say nothing, and would drown all others.
            if item.gib.low >= item.gib.high
                || !item.is_known() && !part.scales()
                || warms_sampler && part == Part::Warmup
            {
                return [likely; 2];
            }
            // `low` is a bound, and halfway to it is about as likely as `high`.
            [f64::midpoint(item.gib.low, item.gib.likely), item.gib.high].map(|gib| {
                let mut varied = *ledger;
                varied.item_mut(part).gib.likely = gib;
                if warms_sampler && part == Part::Sampler {
                    varied.warmup.gib.likely += gib - item.gib.likely;
                }
                quantities(&varied)
            })
        };
        Self {
            likely,
            by_part: Part::ALL.map(vary).into(),
            has_stage: Stage::ALL.map(|stage| ledger.has(stage)),
            working_gib: (ledger.working() + ledger.reserve()).likely,
        }
    }

    /// One quantity, less a quantity of another ledger whose items err in the same way.
    fn change(&self, index: usize, since: Option<(&Self, usize)>) -> Change {
        let likely = self.likely[index] - since.map_or(0.0, |(other, theirs)| other.likely[theirs]);
        let (mut down, mut up, mut most) = (0.0, 0.0, 0.0);
        for (part, ours) in self.by_part.iter().enumerate() {
            let error = |side: usize| {
                ours[side][index] - since.map_or(0.0, |(other, theirs)| other.by_part[part][side][theirs]) - likely
            };
            let (worse, better) = (error(0).min(error(1)).min(0.0), error(0).max(error(1)).max(0.0));
            (down, up, most) = (down + worse * worse, up + better * better, most + better);
        }
        let freed = since.map_or(0.0, |(other, _)| other.working_gib - self.working_gib);
        // Twice the way to each variant reaches every item's bound, and leaves room for a formula that is far off.
        Change { likely, down: f64::sqrt(down), up: f64::sqrt(up), most_up: 4.0 * most, freed }
    }
}

fn index_of(figure: CacheFigure) -> usize {
    Stage::ALL.len() + figure as usize
}

struct Change {
    likely: f64,
    down: f64,
    up: f64,
    most_up: f64,
    /// How much less working memory there is.
    freed: f64,
}

impl Change {
    fn doubt_gib(&self) -> f64 {
        self.down + self.up + DOUBT_OF_CHANGE * self.freed.abs()
    }

    /// For steps that have freed less than we reckoned before.
    fn doubted(self) -> Self {
        Self { down: self.down.max(DOUBT_OF_CHANGE * self.freed), ..self }
    }
}

impl Prediction {
    pub(super) fn new(knobs: &Knobs, ledger: &Ledger, bounds: &[(Stage, Bound)], launches: &[Variants]) -> Self {
        let (variants, favourable) = (Variants::of(ledger), favourable(ledger));
        let jitter = if ledger.fixed_cache_gib.is_some() {
            0.0
        } else {
            JITTER_GIB + JITTER_OF_CACHE * ledger.cache().likely.max(0.0)
        };
        let has_failed =
            |index| bounds.iter().any(|(_, bound)| matches!(bound, Bound::Failed { launch, .. } if *launch == index));
        let failures = (0..launches.len()).filter(|index| has_failed(*index)).count();
        let slack = |stage: Stage| {
            let index = stage as usize;
            let bounds = bounds.iter().filter(|(bounded, _)| *bounded == stage).map(|(_, bound)| *bound);
            // A stage that failed although the ledger did not know it cannot be expected to go away.
            let is_unforeseen =
                |bound| matches!(bound, Bound::Failed { launch, .. } if !launches[launch].has_stage[index]);
            if !ledger.has(stage) && !bounds.clone().any(is_unforeseen) {
                return None;
            }
            let mut estimate = variants.change(index, None);
            if ledger.holds_cache(stage) && stage != Stage::Budget {
                estimate.down = estimate.down.min(MOST_BESIDE_CACHE * ledger.card.gib.likely);
            }
            let mut slack = Slack {
                careful: estimate.likely - estimate.down,
                likely: estimate.likely,
                hopeful: estimate.likely + estimate.up,
                best: favourable.spare(stage).high,
                counts: is_sized(stage, ledger, knobs),
                ..Slack::default()
            };
            // It comes before the bounds, so that a share which has passed the check is not lowered for it.
            if stage == Stage::FreeCheck {
                slack.careful -= FREE_JITTER_GIB;
            }
            // Nothing but its own OOMs tells what requests take.
            if stage == Stage::Serve && bounds.clone().next().is_some() {
                (slack.likely, slack.hopeful) = (f64::INFINITY, f64::INFINITY);
            }
            let passes =
                bounds.clone().filter(|pass| !stage.needs_cache() && stands(*pass, bounds.clone(), launches, index));
            for bound in bounds.clone().chain(passes) {
                // A measurement says nothing of a cache that is now fixed.
                if !(matches!(bound, Bound::Measured { .. }) && ledger.fixed_cache_gib.is_some()) {
                    slack.take(bound, |launch, theirs| {
                        let change = variants.change(index, Some((&launches[launch], theirs.unwrap_or(index))));
                        if stage.needs_cache() && failures >= MANY_FAILURES { change.doubted() } else { change }
                    });
                }
            }
            slack.careful -= match stage {
                Stage::FreeCheck if slack.failures > 0 => FREE_JITTER_GIB,
                _ if stage.needs_cache() && slack.failures > 2 => {
                    jitter + CAUTION_OF_MARGIN * (slack.likely - slack.careful)
                }
                _ if stage.needs_cache() => jitter,
                Stage::FreeCheck | Stage::Budget | Stage::Serve => 0.0,
                _ => CAUTION_OF_CARD * ledger.card.gib.likely * failures.saturating_sub(2) as f64,
            };
            let is_fittable = stage == Stage::Capacity && slack.failures < 2 && failures < MANY_FAILURES;
            let close = slack.likely - jitter - CLOSE_OF_CACHE * ledger.cache().likely.max(0.0);
            slack.close = if is_fittable { slack.careful.max(close) } else { slack.careful };
            Some(slack)
        };
        Self { knobs: *knobs, ledger: *ledger, slacks: Stage::ALL.map(slack) }
    }

    /// Whether it counts or not.
    pub fn estimate(&self, stage: Stage) -> Option<Slack> {
        self.slacks[stage as usize]
    }

    pub fn slack(&self, stage: Stage) -> Option<Slack> {
        self.estimate(stage).filter(|slack| slack.counts)
    }

    /// The stages that count, in their order.
    pub fn slacks(&self) -> impl Iterator<Item = (Stage, Slack)> {
        Stage::ALL.into_iter().filter_map(|stage| Some((stage, self.slack(stage)?)))
    }

    /// Leaves a stage to the next launch to find out.
    pub fn waive(&mut self, stage: Stage) {
        self.slacks[stage as usize].iter_mut().for_each(|slack| slack.counts = false);
    }

    /// The highest share that vLLM's check of free memory is sure to accept, or as a last resort is likely to.
    pub fn checked_share(&self, is_last_resort: bool) -> f64 {
        let (ledger, card) = (&self.ledger, self.ledger.card.gib.likely);
        let by_estimate = card - ledger.others.gib.likely - ledger.context.gib.high - FREE_JITTER_GIB;
        let spare = |slack: Slack| if is_last_resort { slack.likely } else { slack.careful };
        self.estimate(Stage::FreeCheck).map_or(by_estimate, |slack| ledger.budget().likely + spare(slack)) / card
    }
}

impl Slack {
    /// Of several launches, the one that is most like the next tells the most.
    fn is_surer_than(&self, change: &Change) -> bool {
        self.is_measured && change.doubt_gib() > self.doubt_gib + JITTER_GIB
    }

    /// `change` compares with a launch: with the same stage of it, or with the quantity at this index.
    fn take(&mut self, bound: Bound, change: impl Fn(usize, Option<usize>) -> Change) {
        match bound {
            Bound::Passed { launch } => {
                let change = change(launch, None);
                self.careful = self.careful.max(change.likely - change.down);
                self.likely = self.likely.max(change.likely);
                self.hopeful = self.hopeful.max(change.likely + change.up);
                self.best = self.best.max(change.likely + change.most_up);
            }
            Bound::Measured { launch, figure, gib } => {
                let change = change(launch, Some(index_of(figure)));
                if self.is_surer_than(&change) {
                    return;
                }
                let likely = gib + change.likely;
                self.doubt_gib = change.doubt_gib();
                (self.careful, self.likely, self.hopeful) = (likely - change.down, likely, likely + change.up);
                (self.best, self.is_measured, self.counts) = (likely + change.most_up + JITTER_GIB, true, true);
            }
            Bound::Failed { is_measured: true, .. } => (self.failures, self.counts) = (self.failures + 1, true),
            Bound::Failed { launch, least, likely, margin, is_empty, .. } => {
                let change = change(launch, is_empty.then_some(index_of(CacheFigure::Final)));
                if self.is_surer_than(&change) {
                    self.failures += 1;
                    return;
                }
                let careful = change.likely - likely - margin - change.down;
                // The first failure takes the place of the estimate, and later ones add to it.
                self.careful = if self.failures == 0 && !self.is_measured {
                    careful.min(self.likely)
                } else {
                    self.careful.min(careful)
                };
                self.likely = self.likely.min(change.likely - likely);
                self.hopeful = self.hopeful.min(change.likely - f64::midpoint(least, likely) + change.up);
                self.best = change.likely - least + change.most_up;
                (self.failures, self.counts) = (self.failures + 1, true);
            }
        }
    }
}

/// Whether this is a pass, and every later failure of the quantity at `index` had less to spare. It then outranks the
/// guesses that those failures led to.
fn stands(pass: Bound, mut bounds: impl Iterator<Item = Bound>, launches: &[Variants], index: usize) -> bool {
    let Bound::Passed { launch: passed } = pass else { return false };
    let spare = |launch: usize| launches[launch].likely[index];
    bounds.all(|bound| match bound {
        Bound::Failed { launch, .. } if launch > passed => spare(launch) <= spare(passed) - JITTER_GIB,
        _ => true,
    })
}

/// Whether the estimate alone says anything of the stage. What requests take is known only from an OOM.
fn is_sized(stage: Stage, ledger: &Ledger, knobs: &Knobs) -> bool {
    let knows_sizes = ledger.card.is_known() && ledger.weights.is_known();
    match (stage, ledger.fixed_cache_gib) {
        (Stage::Serve, _) => false,
        (Stage::FreeCheck, _) => ledger.card.is_known() && ledger.others.is_known() && knobs.knows_share,
        (Stage::Budget, _) => true,
        (_, Some(gib)) if stage.needs_cache() => gib > 0.0,
        _ => knows_sizes,
    }
}

/// The ledger with its assumed lows halved, for a deployment unlike any that they were taken from. A peak's high
/// figure is doubled too, since a higher peak leaves a smaller cache and so more room beside it.
fn favourable(ledger: &Ledger) -> Ledger {
    let mut ledger = *ledger;
    for part in Part::ALL {
        let item = ledger.item_mut(part);
        if matches!(item.source, Source::Assumed(_)) {
            let high = if Part::PEAKS.contains(&part) { 2.0 * item.gib.high } else { item.gib.high };
            item.gib = Amount { low: item.gib.low / 2.0, high, ..item.gib };
        }
    }
    ledger
}
