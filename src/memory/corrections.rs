//! How launches correct the ledger. A figure replaces its estimate, and what is then left unexplained is shared
//! among the items, each by as much as it was unsure.

use super::part::Part;
use super::{Amount, Deployment, Item, Knobs, LARGEST_PARAMETER, Ledger, Observed, Source, Stage, estimate};
use crate::detect::{Figure, Sign};
use crate::model::CacheType;

/// How far a measured item may be off under other knobs.
const CARRIED_OVER: Amount = Amount::new(0.7, 1.0, 1.15);
/// No item is lowered below this part of its estimate, so that it can still be raised again.
const LEAST_FACTOR: f64 = 0.1;
/// What an item of the profiling run takes beyond this many times its estimate is taken not to follow the knobs.
const MOST_FACTOR: f64 = 4.0;
/// A guess at a cache that has held some Mamba states, where the ledger expected none and the log does not state it.
const UNSTATED_CACHE_GIB: f64 = 1.0;
/// Two launches' requests must differ by this factor for a line through them to outweigh the jitter.
const APART: f64 = 1.5;
/// vLLM prints GiB with two decimals.
const ROUNDING_GIB: f64 = 0.01;

#[derive(Clone, Copy, Debug)]
struct Correction {
    factor: f64,
    offset: f64,
    measured_in: Option<u32>,
    /// Whether an OOM has raised it. Its estimate's range then says nothing any more.
    is_blamed: bool,
}

/// The cache for one request, as a line through the estimate: Mamba states and padding do not follow the length.
#[derive(Clone, Copy, Debug)]
struct RequestLine {
    fixed_gib: f64,
    scale: f64,
    /// The estimate and the measured GiB that it was drawn through.
    point: (f64, f64),
    /// The fixed cache that it was measured with, for which it is exact.
    cache_gib: Option<f64>,
    cache_type: CacheType,
    source: Source,
}

#[derive(Clone, Debug)]
pub struct Corrections {
    parts: [Correction; Part::ALL.len()],
    /// A card whose size nothing states, as the launches imply it.
    implied_card_gib: Option<f64>,
    /// Weights that nothing states, from the launches in which they did not fit.
    pub guessed_weights_gib: Option<f64>,
    /// A cache that the user fixed in other terms than bytes.
    fixed_cache_gib: Option<f64>,
    /// The offload with which the weights or the cache were last measured.
    offload_gib: f64,
    /// One for each launch that told it, oldest first.
    requests: Vec<RequestLine>,
    /// The cache for one sequence's Mamba states.
    state: Option<(f64, u32)>,
}

impl Default for Corrections {
    fn default() -> Self {
        Self {
            parts: [Correction { factor: 1.0, offset: 0.0, measured_in: None, is_blamed: false }; Part::ALL.len()],
            implied_card_gib: None,
            guessed_weights_gib: None,
            fixed_cache_gib: None,
            offload_gib: 0.0,
            requests: vec![],
            state: None,
        }
    }
}

impl Corrections {
    fn estimate(&self, knobs: &Knobs, deployment: &Deployment) -> Ledger {
        let Some(guess) = self.guessed_weights_gib else { return Ledger::estimate(knobs, deployment) };
        let card = Ledger::estimate(knobs, deployment).card;
        let ledger = Ledger::estimate(knobs, &Deployment { weights_gib: Some(guess), ..*deployment });
        Ledger { card, weights: Item { source: Source::Unknown, ..ledger.weights }, ..ledger }
    }

    pub fn ledger(&self, knobs: &Knobs, deployment: &Deployment) -> Ledger {
        let mut ledger = self.estimate(knobs, deployment);
        for (part, correction) in Part::ALL.into_iter().zip(self.parts) {
            let item = ledger.item_mut(part);
            let offset = if part.scales() && item.gib == Amount::ZERO { 0.0 } else { correction.offset };
            item.gib = (item.gib * correction.factor + Amount::exact(offset)).max(Amount::ZERO);
            if let Some(launch) = correction.measured_in {
                let range = if part.scales() { CARRIED_OVER } else { Amount::exact(1.0) };
                *item = Item::new(range * item.gib.likely, Source::Measured(launch));
            } else if correction.is_blamed && part.scales() {
                *item = Item::new(CARRIED_OVER * item.gib.likely, Source::Logs);
            }
        }
        // Whole parameters move, so the measured launch may have moved more than it asked for, and another may not.
        if self.offload_gib > 0.0 && (knobs.offload_gib - self.offload_gib).abs() > ROUNDING_GIB {
            ledger.weights.gib.high += offload_rounding_gib(&ledger, knobs, deployment);
        }
        if let Some(gib) = self.implied_card_gib.filter(|_| !ledger.card.is_known()) {
            ledger.card = Item::new(Amount::exact(gib), Source::Logs);
            ledger.limit_gib = deployment.limit_gib(gib);
        }
        if ledger.fixed_cache_gib == Some(0.0) {
            ledger.fixed_cache_gib = self.fixed_cache_gib.or(Some(0.0));
        }
        if let Some((gib, launch)) = self.state {
            let seqs = if knobs.has_full_graphs { knobs.seqs as f64 } else { 0.0 };
            ledger.states = Item::new(Amount::exact(gib * seqs), Source::Measured(launch));
        }
        if !self.requests.is_empty() {
            ledger.request = self.request(knobs.context, knobs, deployment);
        }
        // vLLM keeps one block of a fixed cache for itself, and rounds down to whole blocks.
        if knobs.fixed_cache_gib.is_some()
            && self.line(knobs).is_none_or(|line| line.cache_gib != knobs.fixed_cache_gib)
        {
            let with_block = self.request(knobs.context + 2 * knobs.block_tokens, knobs, deployment);
            ledger.request.gib.high = ledger.request.gib.high.max(with_block.gib.high);
        }
        if let Some(target) = deployment.target {
            let one = self.request(target.tokens, knobs, deployment);
            ledger.target = Item { gib: one.gib * target.requests as f64, ..one };
        }
        ledger
    }

    /// The cache for one request of any length.
    pub fn request(&self, tokens: u64, knobs: &Knobs, deployment: &Deployment) -> Item {
        let estimate = estimate::request(tokens, knobs, deployment);
        self.line(knobs).map_or(estimate, |line| {
            let gib = line.fixed_gib + line.scale * estimate.gib.likely;
            let is_exact = knobs.fixed_cache_gib.is_none() || knobs.fixed_cache_gib == line.cache_gib;
            let high = if is_exact { gib } else { gib * (1.0 + ROUNDING_GIB) + ROUNDING_GIB };
            Item::new(Amount::new(gib, gib, high).max(Amount::ZERO), line.source)
        })
    }

    /// The last line for this type of cache, or else for any.
    fn line(&self, knobs: &Knobs) -> Option<&RequestLine> {
        self.requests.iter().rfind(|line| line.cache_type == knobs.cache_type).or(self.requests.last())
    }

    fn ledger_of(&self, launch: &Observed) -> Ledger {
        self.ledger(&launch.knobs, &launch.deployment)
    }

    /// Takes in every figure of a launch, and returns its cache where the log tells it in any terms.
    pub fn take_figures(&mut self, launch: &Observed) -> Option<f64> {
        let log = launch.log;
        if let Some(weights) = launch.weights() {
            self.replace(launch, Part::Weights, weights.gib.likely);
        }
        if launch.weights().is_some() || log.has_cache_figure() {
            self.offload_gib = launch.knobs.offload_gib;
        }
        if let Some(free) = launch.free_at_start() {
            let ledger = self.ledger_of(launch);
            self.replace(launch, Part::Context, (ledger.card.gib - ledger.others.gib).likely - free);
        }
        if let Some(gib) = log.figure(Figure::GraphsGib).filter(|gib| *gib > 0.0) {
            self.replace(launch, Part::Graphs, gib);
        }
        if let Some(gib) = log.figure(Figure::ActivationsGib).filter(|_| log.shows(Sign::AfterWarmup)) {
            self.explain(launch, |ledger| ledger.transient().likely, gib, Part::PEAKS);
        }
        let stated = launch.cache_gib();
        self.take_request(launch, stated, Source::Measured(launch.number));
        let by_tokens = launch
            .requests_held()
            .map(|(tokens, count)| count * self.request(tokens, &launch.knobs, &launch.deployment).gib.likely);
        let cache = stated.or(by_tokens);
        // A cache that is told only in tokens fixes how requests compare with it, though not its size.
        if self.requests.is_empty() && !self.ledger_of(launch).request.is_known() {
            self.take_request(launch, by_tokens, Source::Logs);
        }
        match (cache, launch.knobs.fixed_cache_gib) {
            (Some(gib), None) => self.take_cache(launch, gib),
            (Some(gib), Some(_)) => self.fixed_cache_gib = Some(gib),
            (None, _) => {}
        }
        // The bare assertion says only that there are fewer blocks than sequences, so the bracket is halved.
        let halved = log.shows(Sign::TooFewStates).then_some(launch.knobs.seqs as f64 / 2.0);
        if let Some(blocks) = log.figure(Figure::MambaBlocks).or(halved) {
            if cache.is_none() && self.ledger_of(launch).cache().likely <= 0.0 {
                self.explain(launch, |ledger| ledger.cache().likely, UNSTATED_CACHE_GIB, Part::BESIDE_THE_CACHE);
            }
            let gib = cache.unwrap_or(self.ledger_of(launch).cache().likely).max(ROUNDING_GIB);
            self.state = Some((gib / blocks.max(1.0), launch.number));
        }
        cache
    }

    /// Shares out what is unexplained of a cache that vLLM has sized.
    pub fn take_cache(&mut self, launch: &Observed, gib: f64) {
        let figure = launch.cache_figure();
        // A later launch may have corrected the weights for another offload.
        let weights = launch.weights().map_or(0.0, |own| own.gib.likely - self.ledger_of(launch).weights.gib.likely);
        self.explain(launch, |ledger| figure.of(ledger).likely - weights, gib, Part::BESIDE_THE_CACHE);
    }

    fn replace(&mut self, launch: &Observed, part: Part, gib: f64) {
        let now = self.ledger_of(launch).item(part).gib.likely;
        if now > 0.0 || !part.scales() {
            self.shift(part, now, gib);
            self.parts[part as usize].measured_in = Some(launch.number);
        }
    }

    fn shift(&mut self, part: Part, from: f64, to: f64) {
        let correction = &mut self.parts[part as usize];
        match part {
            Part::Card => self.implied_card_gib = Some(to),
            _ if Part::PROFILED.contains(&part) => {
                let estimate = (from - correction.offset) / correction.factor;
                correction.factor = (to / estimate).min(MOST_FACTOR);
                correction.offset = to - correction.factor * estimate;
            }
            _ if part.scales() => correction.factor *= to / from,
            _ => correction.offset += to - from,
        }
    }

    /// The line goes through the length that the cache holds, since that is where the next launch will be.
    fn take_request(&mut self, launch: &Observed, cache_gib: Option<f64>, source: Source) {
        let point = |tokens, gib: f64| {
            let estimate = estimate::request(tokens, &launch.knobs, &launch.deployment).gib.likely;
            (estimate > 0.0 && gib > 0.0).then_some((estimate, gib))
        };
        let log = launch.log;
        let needed = log.figures.count(Figure::MaxSeqLen).zip(log.figure(Figure::KvNeededGib));
        let needed = needed.and_then(|(tokens, gib)| point(tokens, gib));
        let is_sized = estimate::request(1, &launch.knobs, &launch.deployment).is_known();
        let held = launch.requests_held().zip(cache_gib).and_then(|((tokens, count), cache)| {
            let (estimate, gib) = point(tokens, cache / count)?;
            // The rounding of a small cache would be multiplied for a longer request, so the config stands if it agrees.
            let agrees = is_sized && (estimate * count - cache).abs() <= ROUNDING_GIB;
            Some((estimate, if agrees && launch.knobs.fixed_cache_gib.is_none() { estimate } else { gib }))
        });
        let Some((estimate, gib)) = held.or(needed) else { return };
        let second = held.and(needed).filter(|(other, _)| *other > 1.2 * estimate);
        // Where the config does not size a request, an earlier launch at another length shows its fixed part.
        let is_apart = |(other, _): &(f64, f64)| other.max(estimate) > APART * other.min(estimate);
        let earlier = self.requests.iter().map(|line| line.point).rfind(is_apart).filter(|_| !is_sized);
        let fixed_gib = match second.or(earlier) {
            Some((other, other_gib)) => gib - estimate * (other_gib - gib) / (other - estimate),
            None => self.line(&launch.knobs).map_or(0.0, |line| line.fixed_gib),
        };
        let fixed_gib = if (-ROUNDING_GIB..gib).contains(&fixed_gib) { fixed_gib } else { 0.0 };
        self.requests.push(RequestLine {
            fixed_gib,
            scale: (gib - fixed_gib) / estimate,
            point: (estimate, gib),
            cache_gib: launch.knobs.fixed_cache_gib,
            cache_type: launch.knobs.cache_type,
            source,
        });
    }

    /// Raises the items that an OOM is blamed on, until its stage lacks this much.
    pub fn blame(&mut self, launch: &Observed, stage: Stage, lacking_gib: f64) {
        self.explain(launch, |ledger| ledger.spare(stage).likely, -lacking_gib, stage.culprits());
        if let [part] = stage.culprits() {
            self.parts[*part as usize].is_blamed = true;
        }
    }

    /// Moves `parts`, and a card or weights that nothing states, until `quantity` is `value` for this launch.
    /// Nothing moves if they cannot get it there.
    pub fn explain(&mut self, launch: &Observed, quantity: impl Fn(&Ledger) -> f64, value: f64, parts: &[Part]) {
        let (estimate, start) = (self.estimate(&launch.knobs, &launch.deployment), self.ledger_of(launch));
        let may_move = |part: &Part| match part {
            Part::Card => !estimate.card.is_known() && (parts.contains(part) || self.implied_card_gib.is_none()),
            Part::Weights if launch.weights().is_some() => false,
            _ => parts.contains(part) && (start.item(*part).gib.likely > 0.0 || !part.scales()),
        };
        let width = |part: Part| {
            let range = if part == Part::Card { estimate.card.gib } else { start.item(part).gib };
            (range.high - range.low).max(if parts.len() == 1 { ROUNDING_GIB } else { 0.0 })
        };
        // A figure says nothing of an item that is no part of it, though a peak may be hidden under another.
        let counts = |part: &Part| {
            let mut raised = start;
            raised.item_mut(*part).gib.likely += 1.0;
            Part::PEAKS.contains(part) || (quantity(&raised) - quantity(&start)).abs() > ROUNDING_GIB
        };
        let moving = Part::ALL.into_iter().filter(may_move).filter(counts);
        let parts: Vec<_> = moving.map(|part| (part, width(part))).filter(|(_, width)| *width > 0.0).collect();
        // A positive `reach` takes more memory: the items grow, and the card shrinks.
        let moved = |reach: f64| {
            let mut ledger = start;
            for (part, width) in &parts {
                let likely = &mut ledger.item_mut(*part).gib.likely;
                let change = match part {
                    Part::Card => -reach * width,
                    // It is a copy of the embeddings, which may be missing but cannot be larger.
                    Part::Compile => reach.min(0.0) * width,
                    _ => reach * width,
                };
                *likely = (*likely + change).max(LEAST_FACTOR * *likely);
            }
            ledger
        };
        let is_above = |reach: f64| quantity(&moved(reach)) > value;
        let crossings = (-8..16).flat_map(|power| [2_f64.powi(power), -(2_f64.powi(power))]);
        let was_above = is_above(0.0);
        let Some(mut far) = crossings.into_iter().find(|reach| is_above(*reach) != was_above) else { return };
        let mut near = 0.0;
        for _ in 0..32 {
            let middle = f64::midpoint(near, far);
            *(if is_above(middle) == was_above { &mut near } else { &mut far }) = middle;
        }
        let end = with_hidden_peaks_kept(&start, moved(far), quantity);
        for (part, _) in &parts {
            self.shift(*part, start.item(*part).gib.likely, end.item(*part).gib.likely);
        }
    }
}

/// A peak under a higher one is no part of a figure, which says only that it is not the higher of the two.
fn with_hidden_peaks_kept(start: &Ledger, mut end: Ledger, quantity: impl Fn(&Ledger) -> f64) -> Ledger {
    let highest = end.peak().likely;
    for part in Part::PROFILED {
        let mut kept = end;
        let likely = &mut kept.item_mut(*part).gib.likely;
        *likely = likely.max(start.item(*part).gib.likely.min(highest));
        if (quantity(&kept) - quantity(&end)).abs() < 1e-6 {
            end = kept;
        }
    }
    end
}

/// How much less than we reckon may leave the card, beside a launch with another offload.
fn offload_rounding_gib(ledger: &Ledger, knobs: &Knobs, deployment: &Deployment) -> f64 {
    let moved = ledger.offloaded.gib;
    let gib = match estimate::offload(knobs, deployment) {
        Some(offload) if offload.moved_gib.is_some() => moved.likely - moved.low,
        Some(_) => moved.high - moved.low,
        None => LARGEST_PARAMETER * (ledger.weights.gib.likely + moved.likely),
    };
    gib.max(0.2)
}
