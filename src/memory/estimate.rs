//! Fills in the ledger before any launch.

use super::assumptions as assume;
use super::profile::Profile;
use super::{Amount, Deployment, Item, Knobs, Ledger, Source};
use crate::model::Offload;
use crate::text::GIB;
use crate::vllm::{Feature, Regime};

impl Ledger {
    pub fn estimate(knobs: &Knobs, deployment: &Deployment) -> Self {
        let card = match (deployment.total_gib, deployment.card) {
            (Some(gib), _) => Item::new(Amount::exact(gib), Source::Logs),
            (None, Some(card)) => Item::new(Amount::exact(card.total_gib), Source::Card),
            (None, None) => unknown_card(knobs, deployment),
        };
        let loaded = loaded(knobs, deployment, card.gib.likely);
        let offloaded = offloaded(knobs, deployment).min(loaded.gib);
        let profile = Profile::new(knobs, deployment, loaded.gib.likely / knobs.weight_share());
        let ledger = Self {
            checks_free_memory: deployment.has(Feature::FreeMemoryCheck) && knobs.regime != Regime::Extensible,
            limit_gib: deployment.limit_gib(card.gib.likely),
            target: Item::NOTHING,
            serving: Item::NOTHING,
            regime: knobs.regime,
            // An unknown release may give the whole card.
            share: Amount { high: if knobs.knows_share { knobs.share } else { 1.0 }, ..Amount::exact(knobs.share) },
            fixed_cache_gib: knobs.fixed_cache_gib,
            charges_others: !knobs.is_v0 && !deployment.has(Feature::FreeMemoryCheck),
            card,
            others: others(deployment, loaded.gib),
            context: context(knobs, deployment, card.gib.likely),
            weights: Item { gib: (loaded.gib - offloaded).max(Amount::ZERO), ..loaded },
            offloaded: Item::new(offloaded, Source::Computed),
            buffers: profile.buffers(),
            late_buffers: profile.late_buffers(),
            encoder: profile.encoder(),
            forward: profile.forward(),
            compile: profile.compile(),
            sampler: profile.sampler(),
            graphs: profile.graphs(),
            warmup: profile.warmup(),
            growth: profile.growth(),
            request: request(knobs.context, knobs, deployment),
            states: states(knobs, deployment),
        };
        let serving = ledger.warmup.gib.max(ledger.forward.gib).max(ledger.encoder.gib);
        Self { serving: Item::new(serving, Source::Computed), ..ledger }
    }
}

/// The cache for one request of any length.
pub fn request(tokens: u64, knobs: &Knobs, deployment: &Deployment) -> Item {
    if let Some(gib) = deployment.model.and_then(|model| model.request(tokens, &knobs.paging()).ok()) {
        return Item::new(gib, Source::Computed);
    }
    let ranks = (knobs.split.tensor * knobs.split.pipeline * knobs.split.decode_context) as f64;
    let bytes = assume::UNKNOWN_TOKEN.range * (1024.0 * knobs.cache_type.share_of_16_bits() * tokens as f64 / ranks);
    Item::new(bytes / GIB, Source::Unknown)
}

/// What can be offloaded under these knobs, and what that pins; `None` where no config tells.
pub fn offload(knobs: &Knobs, deployment: &Deployment) -> Option<Offload> {
    deployment.model?.offload(&knobs.load(), knobs.offload_gib, knobs.offloads_experts_only)
}

fn unknown_card(knobs: &Knobs, deployment: &Deployment) -> Item {
    let held = deployment.weights_gib.map_or(0.0, |gib| gib * knobs.weight_share());
    let by_weights = Amount::new(0.0, held, held) / assume::UNKNOWN_WEIGHTS.range.likely;
    Item::new(assume::UNKNOWN_CARD.range.max(by_weights), Source::Unknown)
}

/// One GPU's weights before offload.
fn loaded(knobs: &Knobs, deployment: &Deployment, card_gib: f64) -> Item {
    let sized = deployment.model.and_then(|model| Some((model, model.weights(&knobs.load()).ok()?)));
    match (sized, deployment.weights_gib) {
        // Then the budget does not count them at all.
        (Some((model, gib)), _) if model.is_preloaded && !deployment.has(Feature::PreloadInBudget) => {
            Item::new(gib.or_nothing(), Source::Computed)
        }
        (Some((model, gib)), _) => {
            Item::new(gib, if model.are_weights_from_files() { Source::Files } else { Source::Computed })
        }
        (None, Some(whole)) => Item::new(Amount::exact(whole * knobs.weight_share()), Source::Logs),
        (None, None) => {
            let share = knobs.weight_share() * deployment.typed_ranks.unwrap_or(1) as f64;
            Item::new(assume::UNKNOWN_WEIGHTS.range * (card_gib * share), Source::Unknown)
        }
    }
}

fn offloaded(knobs: &Knobs, deployment: &Deployment) -> Amount {
    let is_skipped =
        knobs.quantized_bytes.is_some() && deployment.model.is_some() && deployment.has(Feature::OffloadSkipsQuantized);
    if knobs.offload_gib <= 0.0 || is_skipped || !deployment.offload_frees_memory() {
        return Amount::ZERO;
    }
    let asked = Amount::exact(knobs.offload_gib);
    let movable = offload(knobs, deployment);
    let moved = movable.map_or(asked, |offload| {
        let moved = Amount::new(asked.low, offload.moved_gib.unwrap_or(asked.low), asked.low + offload.step_gib);
        // We may have underrated what can be moved, so the high figure has no limit.
        Amount { high: moved.high, ..moved.min(Amount::exact(offload.most_gib)) }
    });
    let Some(most) = deployment.most_offload.gib(knobs) else { return moved };
    // Only an offload that is one parameter beyond that limit is sure to reach it.
    let low = (moved.low - movable.map_or(0.0, |offload| offload.step_gib)).clamp(0.0, most);
    Amount { low, ..moved.min(Amount::exact(most)) }
}

/// The daemon that holds preloaded weights is no neighbour: they are counted once, as weights.
fn others(deployment: &Deployment, weights: Amount) -> Item {
    let (gib, source) = match (deployment.others_gib, deployment.card) {
        (Some(gib), _) => (gib, Source::Logs),
        (None, Some(card)) => (card.others_gib, Source::Card),
        (None, None) => (0.0, Source::Unknown),
    };
    let preloaded = if deployment.model.is_some_and(|model| model.is_preloaded) { weights } else { Amount::ZERO };
    Item::new((Amount::exact(gib) - preloaded).max(Amount::ZERO), source)
}

fn context(knobs: &Knobs, deployment: &Deployment, card_gib: f64) -> Item {
    let context = match card_gib {
        _ if knobs.regime == Regime::Cpu => return Item::NOTHING,
        ..17.0 => assume::SMALL_CARD_CONTEXT,
        ..70.0 => assume::CONTEXT,
        _ => assume::LARGE_CARD_CONTEXT,
    };
    let communicators = match knobs.split.tensor * knobs.split.pipeline {
        1 => Amount::ZERO,
        _ if deployment.is_data_center_card() => assume::DATA_CENTER_COMMUNICATORS.range,
        _ => assume::COMMUNICATORS.range,
    };
    Item::new(context.range + communicators, context.source())
}

/// Only full graphs need a block for every sequence, and the flags may ask for piecewise ones.
fn states(knobs: &Knobs, deployment: &Deployment) -> Item {
    let block = deployment.model.and_then(|model| model.state_gib(&knobs.paging())).filter(|_| knobs.has_full_graphs);
    let gib = block.unwrap_or(0.0) * knobs.seqs as f64;
    // A backend may lack full graphs, and older releases check only the captured batches, so only recent ones are sure.
    let is_sure = deployment.model.is_some_and(|model| model.is_checked)
        && deployment.surely_has(Feature::OnlyV2Runner)
        && knobs.draft_tokens == 0;
    Item::new(Amount::new(if is_sure { 0.9 * gib } else { 0.0 }, gib, gib), Source::Computed)
}
