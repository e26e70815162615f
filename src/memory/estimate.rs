//! Fills in the ledger before any launch.

use enum_map::enum_map;

use super::assumptions as assume;
use super::profile::Profile;
use super::{Amount, Facts, Item, Knobs, Ledger, Part, Source};
use crate::model::Offload;
use crate::text::GIB;
use crate::vllm::{Feature, Regime};

impl Ledger {
    pub fn estimate(knobs: &Knobs, facts: &Facts) -> Self {
        let card = match (facts.seen.total_gib, facts.card()) {
            (Some(gib), _) => Item::new(Amount::exact(gib), Source::Logs),
            (None, Some(card)) => Item::new(Amount::exact(card.total_gib), Source::Card),
            (None, None) => unknown_card(knobs, facts),
        };
        let weights = weights(knobs, facts, card.gib.likely);
        let profile = Profile::new(knobs, facts, weights.gib.likely / knobs.weight_share());
        let mut items = enum_map! {
            Part::Card => card,
            Part::Others => others(facts, weights.gib),
            Part::CudaContext => cuda_context(knobs, facts, card.gib.likely),
            Part::Weights => weights,
            Part::Offloaded => Item::new(offloaded_layers(knobs, facts) + offloaded_embeddings(knobs, facts), Source::Computed),
            Part::Buffers => profile.buffers(),
            Part::LateBuffers => profile.late_buffers(),
            Part::Quantizing => quantizing(knobs, facts),
            Part::Encoder => profile.encoder(),
            Part::Forward => profile.forward(),
            Part::Compile => profile.compile(),
            Part::Sampler => profile.sampler(),
            Part::Graphs => profile.graphs(),
            Part::Warmup => profile.warmup(),
            Part::Growth => profile.growth(),
            Part::Request => request(knobs.max_len, knobs, facts),
            Part::States => states(knobs, facts),
            Part::Unexplained | Part::Serving | Part::Target => Item::NOTHING,
        };
        let heaviest = items[Part::Warmup].gib.max(items[Part::Forward].gib).max(items[Part::Encoder].gib);
        items[Part::Serving] = Item::new(heaviest * assume::REQUESTS.range, assume::REQUESTS.source());
        Self {
            regime: knobs.regime,
            // An unknown release may give the whole card.
            share: Amount { high: if knobs.knows_share { knobs.share } else { 1.0 }, ..Amount::exact(knobs.share) },
            fixed_cache_gib: knobs.fixed_cache_gib,
            charges_others: !knobs.is_v0 && !facts.has(Feature::FreeMemoryCheck),
            checks_free_memory: facts.has(Feature::FreeMemoryCheck) && knobs.regime != Regime::Extensible,
            counts_compile: !facts.has(Feature::UncountedCompile)
                || !facts.model().is_some_and(|model| model.is_native),
            limit: None,
            items,
        }
    }
}

/// The cache for one request of any length.
pub fn request(tokens: u64, knobs: &Knobs, facts: &Facts) -> Item {
    if let Some(gib) = facts.model().and_then(|model| model.request(tokens, &knobs.paging()).ok()) {
        return Item::new(gib, Source::Computed);
    }
    let ranks = (knobs.split.gpus() * knobs.split.decode_context) as f64;
    let bytes = assume::UNKNOWN_TOKEN.range * (1024.0 * knobs.cache_type.share_of_16_bits() * tokens as f64 / ranks);
    Item::new(bytes / GIB, Source::Unknown)
}

/// What can be offloaded under these knobs, and what that pins; `None` where no config tells.
pub fn offload(knobs: &Knobs, facts: &Facts) -> Option<Offload> {
    facts.model()?.offload(&knobs.load(), knobs.offload_gib, knobs.offloads_experts_only)
}

fn unknown_card(knobs: &Knobs, facts: &Facts) -> Item {
    let held = facts.unsized_weights_gib().map_or(0.0, |gib| gib * knobs.weight_share());
    let by_weights = Amount::new(0.0, held, held) / assume::UNKNOWN_WEIGHTS.range.likely;
    Item::new(assume::UNKNOWN_CARD.range.max(by_weights), Source::Unknown)
}

/// One GPU's weights before offload.
fn weights(knobs: &Knobs, facts: &Facts, card_gib: f64) -> Item {
    let sized = facts.model().and_then(|model| Some((model, model.weights(&knobs.load()).ok()?)));
    match (sized, facts.unsized_weights_gib()) {
        // Then the budget does not count them at all.
        (Some((model, gib)), _) if model.is_preloaded && !facts.has(Feature::PreloadInBudget) => {
            Item::new(gib.or_nothing(), Source::Computed)
        }
        (Some((model, gib)), _) => {
            Item::new(gib, if model.are_weights_from_files() { Source::Files } else { Source::Computed })
        }
        (None, Some(whole)) => Item::new(Amount::exact(whole * knobs.weight_share()), Source::Logs),
        (None, None) => {
            let typical = assume::UNKNOWN_WEIGHTS.range * (card_gib * facts.typed_ranks.unwrap_or(1) as f64);
            let by_config = facts.model().and_then(|model| model.guessed_weights_gib);
            let whole = by_config.map_or(typical, |gib| Amount::new(0.0, gib, gib.max(typical.high)));
            Item::new(whole * knobs.weight_share(), Source::Unknown)
        }
    }
}

fn quantizing(knobs: &Knobs, facts: &Facts) -> Item {
    let gib = facts.model().and_then(|model| model.quantizing_gib(&knobs.load()));
    let gib = gib.unwrap_or(0.0);
    // Before that feature, fp8 is sure to load all the 16-bit weights first.
    let is_sure = knobs.quantized_bytes == Some(1.0) && !facts.has(Feature::QuantizesByLayer);
    Item::new(Amount::new(if is_sure { 0.95 * gib } else { 0.0 }, gib, gib), Source::Computed)
}

fn offloaded_embeddings(knobs: &Knobs, facts: &Facts) -> Amount {
    let allowed = knobs.embeddings_offload_gib;
    if allowed <= 0.0 || !facts.has(Feature::EmbeddingOffload) || !facts.offload_frees_memory() {
        return Amount::ZERO;
    }
    // The table moves whole or not at all. One that we would leave alone may move where the user asks.
    match facts.model().and_then(|model| model.embeddings_gib(&knobs.load()).ok()) {
        Some(gib) if gib <= allowed => Amount::exact(gib),
        _ => Amount::new(0.0, 0.0, allowed),
    }
}

fn offloaded_layers(knobs: &Knobs, facts: &Facts) -> Amount {
    let is_skipped =
        knobs.quantized_bytes.is_some() && facts.model.is_some() && facts.has(Feature::OffloadSkipsQuantized);
    if knobs.offload_gib <= 0.0 || is_skipped || !facts.offload_frees_memory() {
        return Amount::ZERO;
    }
    let asked = Amount::exact(knobs.offload_gib);
    let movable = offload(knobs, facts);
    let moved = movable.map_or(asked, |offload| {
        let moved =
            Amount::new(asked.low, offload.moved_gib.unwrap_or(asked.low), asked.low + offload.largest_parameter_gib);
        // We may have underrated what can be moved, so the high figure has no limit.
        Amount { high: moved.high, ..moved.min(Amount::exact(offload.most_gib)) }
    });
    let Some(most) = facts.seen.most_offload.gib(knobs) else { return moved };
    // Only an offload that is one parameter beyond that limit is sure to reach it.
    let low = (moved.low - movable.map_or(0.0, |offload| offload.largest_parameter_gib)).clamp(0.0, most);
    Amount { low, ..moved.min(Amount::exact(most)) }
}

/// The daemon that holds preloaded weights is no neighbour: they are counted once, as weights.
fn others(facts: &Facts, weights: Amount) -> Item {
    let (gib, source) = match (facts.seen.others_gib, facts.card()) {
        (Some(_), _) => (facts.others_gib(), Source::Logs),
        (None, Some(card)) => (card.others_gib, Source::Card),
        (None, None) => (0.0, Source::Unknown),
    };
    let preloaded = if facts.is_preloaded() { weights } else { Amount::ZERO };
    Item::new((Amount::exact(gib) - preloaded).max(Amount::ZERO), source)
}

fn cuda_context(knobs: &Knobs, facts: &Facts, card_gib: f64) -> Item {
    let context = match card_gib {
        _ if knobs.regime == Regime::Cpu => return Item::NOTHING,
        ..17.0 => assume::SMALL_CARD_CONTEXT,
        ..70.0 => assume::CONTEXT,
        _ => assume::LARGE_CARD_CONTEXT,
    };
    let communicators = match knobs.split.gpus() {
        1 => Amount::ZERO,
        _ if facts.is_data_center_card() => assume::DATA_CENTER_COMMUNICATORS.range,
        _ => assume::COMMUNICATORS.range,
    };
    Item::new(context.range + communicators, context.source())
}

/// Only full graphs need a block for every sequence, and the flags may ask for piecewise ones.
fn states(knobs: &Knobs, facts: &Facts) -> Item {
    let block = facts.model().and_then(|model| model.state_gib(&knobs.paging())).filter(|_| knobs.has_full_graphs);
    let gib = block.unwrap_or(0.0) * knobs.seqs as f64;
    // A backend may lack full graphs, and older releases check only the captured batches, so only recent ones are sure.
    let is_sure = facts.model().is_some_and(|model| model.is_checked)
        && facts.surely_has(Feature::OnlyV2Runner)
        && knobs.draft_tokens == 0;
    Item::new(Amount::new(if is_sure { 0.9 * gib } else { 0.0 }, gib, gib), Source::Computed)
}
