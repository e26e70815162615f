//! The figures that logs state, each of which takes the place of its estimate.

use enum_map::EnumMap;

use super::policy::PRINTED_GIB;
use super::{Amount, Facts, Goal, Item, Knobs, Ledger, Observed, Part, Source, estimate};
use crate::detect::{Figure, Sign};
use crate::model::CacheType;
use crate::text::round;

/// What an item turned out to be, where the estimate was `estimate`.
#[derive(Clone, Copy, Debug)]
struct Correction {
    estimate: Amount,
    gib: f64,
    source: Source,
}

impl Correction {
    /// Under other knobs an item is off by the same factor. The CUDA context is off by the same amount.
    fn apply(self, part: Part, estimate: Amount) -> Item {
        let gib = if estimate == self.estimate && matches!(self.source, Source::Measured(_)) {
            Amount::exact(self.gib)
        } else if part == Part::CudaContext || self.estimate.likely <= 0.0 {
            estimate + Amount::exact(self.gib - self.estimate.likely)
        } else {
            estimate * (self.gib / self.estimate.likely)
        };
        Item::new(gib.max(Amount::ZERO), self.source)
    }
}

/// The cache for one request, as a line over its estimate: Mamba states and padding do not follow the length.
#[derive(Clone, Copy, Debug)]
struct RequestLine {
    fixed_gib: f64,
    scale: f64,
    /// The fixed cache that it was measured with, for which it is exact.
    cache_gib: Option<f64>,
    cache_type: CacheType,
    source: Source,
}

#[derive(Clone, Debug, Default)]
pub struct Stated {
    goal: Goal,
    corrections: EnumMap<Part, Option<Correction>>,
    /// A card whose size nothing states, as the cache implies it.
    implied_card: Option<Item>,
    /// A cache that the user fixed in other terms than bytes.
    fixed_cache_gib: Option<f64>,
    /// Oldest first.
    requests: Vec<RequestLine>,
    /// The cache for one sequence's Mamba states.
    state: Option<Item>,
}

impl Stated {
    pub fn new(goal: Goal) -> Self {
        Self { goal, ..Self::default() }
    }

    /// Without its unexplained row.
    pub fn ledger(&self, knobs: &Knobs, facts: &Facts) -> Ledger {
        let mut ledger = Ledger::estimate(knobs, facts);
        for (part, correction) in self.corrections {
            if let Some(correction) = correction {
                ledger[part] = correction.apply(part, ledger.gib(part));
            }
        }
        if let Some(card) = self.implied_card.filter(|_| !ledger[Part::Card].is_known()) {
            ledger[Part::Card] = card;
        }
        // The figures that decide are the figures that are printed.
        for item in ledger.items.values_mut() {
            item.gib = item.gib.map(|gib| round(gib, 2));
        }
        if ledger.fixed_cache_gib == Some(0.0) {
            ledger.fixed_cache_gib = self.fixed_cache_gib.or(Some(0.0));
        }
        if let Some(state) = self.state {
            let seqs = if knobs.has_full_graphs { knobs.seqs as f64 } else { 0.0 };
            ledger[Part::States] = Item { gib: state.gib * seqs, ..state };
        }
        ledger[Part::Request] = self.request(knobs.max_len, knobs, facts);
        // vLLM keeps one block of a fixed cache for itself, and rounds down to whole blocks.
        let is_seen = self.line(knobs).is_some_and(|line| line.cache_gib == knobs.fixed_cache_gib);
        if knobs.fixed_cache_gib.is_some() && !is_seen {
            let tokens = knobs.max_len.saturating_add(knobs.block_tokens.saturating_mul(2));
            ledger[Part::Request].gib.high = self.request(tokens, knobs, facts).gib.high;
        }
        if let Some(target) = self.goal.target {
            let one = self.request(target.tokens, knobs, facts);
            ledger[Part::Target] = Item { gib: one.gib * target.requests as f64, ..one };
        }
        ledger.limit = self.goal.limit(facts, ledger.likely(Part::Card));
        ledger
    }

    /// The cache for one request of any length.
    pub fn request(&self, tokens: u64, knobs: &Knobs, facts: &Facts) -> Item {
        let estimate = estimate::request(tokens, knobs, facts);
        let Some(line) = self.line(knobs) else { return estimate };
        let gib = (line.fixed_gib + line.scale * estimate.gib.likely).max(0.0);
        // The line went through figures of two decimals, which matters only where no margin covers it.
        let is_exact = knobs.fixed_cache_gib.is_none() || knobs.fixed_cache_gib == line.cache_gib;
        let high = if is_exact { gib } else { gib * (1.0 + PRINTED_GIB) + PRINTED_GIB };
        Item::new(Amount::new(gib, gib, high), line.source)
    }

    /// The last line for this type of cache, or else for any.
    fn line(&self, knobs: &Knobs) -> Option<&RequestLine> {
        self.requests.iter().rfind(|line| line.cache_type == knobs.cache_type).or(self.requests.last())
    }

    pub fn ledger_of(&self, launch: &Observed) -> Ledger {
        self.ledger(&launch.knobs, &launch.facts)
    }

    /// Makes an item `gib` under the knobs of this launch.
    pub fn correct(&mut self, launch: &Observed, part: Part, gib: f64, source: Source) {
        let estimate = Ledger::estimate(&launch.knobs, &launch.facts).gib(part);
        self.corrections[part] = Some(Correction { estimate, gib, source });
    }

    /// Takes in the figures of a launch, and returns its cache where the log tells it in any terms.
    pub fn take(&mut self, launch: &Observed) -> Option<f64> {
        self.take_items(launch);
        let cache = self.take_requests(launch);
        match cache {
            Some(gib) if launch.knobs.fixed_cache_gib.is_some() => self.fixed_cache_gib = Some(gib),
            Some(gib) => self.imply_card(launch, gib),
            None => {}
        }
        if let Some(blocks) = launch.state_blocks() {
            let gib = cache.unwrap_or(self.ledger_of(launch).cache().likely).max(PRINTED_GIB);
            self.state = Some(Item::new(Amount::exact(gib / blocks.max(1.0)), Source::Measured(launch.number)));
        }
        cache
    }

    fn take_items(&mut self, launch: &Observed) {
        let (log, ledger, measured) = (launch.log, self.ledger_of(launch), Source::Measured(launch.number));
        if let Some(gib) = log.figure(Figure::WeightsGib).filter(|_| !launch.facts.is_cpu()) {
            let offloaded = Ledger::estimate(&launch.knobs, &launch.facts).likely(Part::Offloaded);
            self.correct(launch, Part::Weights, gib + offloaded, measured);
            if offloaded > 0.0 {
                self.correct(launch, Part::Offloaded, offloaded, measured);
            }
        }
        if let Some(free) = launch.free_at_start() {
            let gib = ledger.likely(Part::Card) - ledger.likely(Part::Others) - free;
            self.correct(launch, Part::CudaContext, gib, measured);
        }
        if let Some(gib) = log.figure(Figure::GraphsGib).filter(|gib| *gib > 0.0 && launch.knobs.capture_limit > 0) {
            self.correct(launch, Part::Graphs, gib, measured);
        }
        // The extensible cache states the highest peak. A compilation's is a copy of the embeddings, and cannot grow.
        let peak = log.figure(Figure::ActivationsGib).filter(|_| log.shows(Sign::AfterWarmup));
        let peaks = [Part::Growth, Part::Warmup, Part::Forward, Part::Sampler, Part::Encoder];
        let highest = peaks.into_iter().max_by(|a, b| ledger.likely(*a).total_cmp(&ledger.likely(*b)));
        if let Some((gib, part)) = peak.filter(|gib| *gib > ledger.gib(Part::Compile).high).zip(highest) {
            self.correct(launch, part, gib, measured);
        }
    }

    fn take_requests(&mut self, launch: &Observed) -> Option<f64> {
        let stated = launch.cache_gib();
        self.requests.extend(self.request_line(launch, stated, Source::Measured(launch.number)));
        let request = |tokens| self.request(tokens, &launch.knobs, &launch.facts);
        let by_tokens = launch.requests_held().map(|(tokens, count)| count * request(tokens).gib.likely);
        // A cache that is told only in tokens fixes how requests compare with it, though not its size.
        if !request(1).is_known() {
            self.requests.extend(self.request_line(launch, by_tokens, Source::Logs));
        }
        stated.or(by_tokens)
    }

    /// The line goes through the length that the cache holds, since that is where the next launch will be.
    fn request_line(&self, launch: &Observed, cache_gib: Option<f64>, source: Source) -> Option<RequestLine> {
        let (log, knobs) = (launch.log, &launch.knobs);
        let point = |tokens, gib: f64| {
            let estimate = estimate::request(tokens, knobs, &launch.facts);
            (estimate.gib.likely > 0.0 && gib > 0.0).then_some((estimate, gib))
        };
        let needed = log.figures.count(Figure::MaxSeqLen).zip(log.figure(Figure::KvNeededGib));
        // vLLM states a need only if it exceeds the cache, which its rounding can hide.
        let exceeding = |gib: f64| if cache_gib >= Some(gib) { gib + PRINTED_GIB / 2.0 } else { gib };
        let needed = needed.and_then(|(tokens, gib)| point(tokens, exceeding(gib)));
        let held = launch.requests_held().zip(cache_gib).and_then(|((tokens, count), cache)| {
            let (estimate, gib) = point(tokens, cache / count)?;
            // The rounding of a small cache would be multiplied for a longer request, so the config stands if it agrees.
            let agrees = estimate.is_known() && (estimate.gib.likely * count - cache).abs() <= PRINTED_GIB;
            Some((estimate, if agrees && knobs.fixed_cache_gib.is_none() { estimate.gib.likely } else { gib }))
        });
        let (estimate, gib) = held.or(needed).map(|(estimate, gib)| (estimate.gib.likely, gib))?;
        // Two points that lie close together would turn their rounding into a slope.
        let second = needed.map(|(other, gib)| (other.gib.likely, gib)).filter(|(other, _)| *other > 1.2 * estimate);
        let fixed_gib = match second {
            Some((other, other_gib)) => gib - estimate * (other_gib - gib) / (other - estimate),
            None => self.line(knobs).map_or(0.0, |line| line.fixed_gib),
        };
        let fixed_gib = if (-PRINTED_GIB..gib).contains(&fixed_gib) { fixed_gib } else { 0.0 };
        let scale = (gib - fixed_gib) / estimate;
        Some(RequestLine { fixed_gib, scale, cache_gib: knobs.fixed_cache_gib, cache_type: knobs.cache_type, source })
    }

    /// The card is as large as the weights and the cache need it to be. Without the weights it stays unknown.
    fn imply_card(&mut self, launch: &Observed, cache_gib: f64) {
        let ledger = self.ledger_of(launch);
        if launch.facts.total_gib().is_none() && self.implied_card.is_none() {
            let more = (cache_gib - ledger.cache_figure(launch.cache_figure()).likely) / ledger.share.likely;
            let source = if ledger[Part::Weights].is_known() { Source::Logs } else { Source::Unknown };
            self.implied_card = Some(Item::new(Amount::exact(ledger.likely(Part::Card) + more), source));
        }
    }
}
