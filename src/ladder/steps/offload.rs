//! What the steps that offload weights have in common.

use super::prelude::*;
use crate::detect::{Figure, Sign};
use crate::memory::policy::{RAM_FOR_A_RANK_GIB, WORTHWHILE_GAIN, WORTHWHILE_OFFLOAD_GIB};
use crate::memory::{self, Amount, Facts};

pub const PARAMETERS: &str = flag::OFFLOADED_PARAMETERS;

/// Pinned memory is handed out in powers of two. This is its range where the shapes are unknown.
const PINNED_PER_GIB: Amount = Amount::new(1.0, 1.9, 2.0);
/// About what PCIe 4.0 carries over 16 lanes.
const BUS_GIB_A_SECOND: f64 = 23.0;

/// The tokens a second to which the bus bounds one request, by estimate. A token reads only some of the experts.
pub fn speed_bound(knobs: &Knobs, facts: &Facts) -> Option<f64> {
    let widths = facts
        .model()
        .and_then(|model| model.widths)
        .filter(|widths| knobs.offloads_experts_only && widths.experts > 0.0);
    let part = widths.map_or(1.0, |widths| (widths.active_experts / widths.experts).min(1.0));
    // The ranks of a tensor read their parts at once, and the stages of a pipeline in turn.
    let gib = knobs.offload_gib * part * knobs.split.pipeline as f64;
    (gib > 0.0).then(|| BUS_GIB_A_SECOND / gib)
}

pub fn speed(tokens: f64) -> String {
    format!("{tokens:.*} tokens a second", usize::from(tokens < 10.0))
}

pub fn price(scope: &Scope, knobs: &Knobs) -> Option<String> {
    let most = speed(speed_bound(knobs, scope.facts)?);
    Some(format!("by estimate a request gets at most {most} over PCIe 4.0"))
}

/// The knobs with which only experts move.
pub fn of_experts(scope: &Scope) -> Result<Knobs, &'static str> {
    scope.needs(Feature::SelectiveOffload)?;
    let widths = scope.facts.model().and_then(|model| model.widths);
    unless(!widths.is_some_and(|widths| widths.active_experts > 0.0), "we know of no experts in this model")?;
    let has_own =
        scope.knobs.offload_gib > 0.0 || scope.flags.has(PARAMETERS) && scope.knobs.embeddings_offload_gib <= 0.0;
    unless(has_own && !scope.knobs.offloads_experts_only, "your own offload says what moves")?;
    Ok(Knobs { offloads_experts_only: true, ..scope.knobs })
}

pub fn check_possible(scope: &Scope) -> Result<(), &'static str> {
    let (flags, facts) = (&scope.flags, scope.facts);
    unless(!facts.offload_frees_memory(), "the host's RAM is the same memory")?;
    let prefetches = flags.text("offload-backend") == Some("prefetch")
        || flags.count("offload-group-size").is_some_and(|size| size > 0);
    unless(prefetches, "your own offload overrides it")?;
    unless(facts.is_preloaded(), "the weights are preloaded")
}

/// The GiB of the host's RAM that are free for each GPU's process.
pub fn ram_for_a_rank(scope: &Scope) -> Option<f64> {
    // Under Ray the ranks may be on other hosts, of which we know nothing; this one stands for them.
    let ranks = if scope.flags.uses_ray() { scope.flags.ranks().min(8) } else { scope.flags.ranks() };
    let tables = scope.facts.model().map_or(0.0, |model| model.host_tables_gib);
    Some((scope.facts.host_free_gib? - tables) / ranks as f64)
}

/// The amounts of the layers that the host and the model allow, smallest first.
pub fn sizes(scope: &Scope, knobs: &Knobs, limit_gib: Option<f64>) -> Result<impl Iterator<Item = f64>, &'static str> {
    let facts = scope.facts;
    check_possible(scope)?;
    let is_skipped =
        knobs.quantized_bytes.is_some() && facts.model.is_some() && facts.has(Feature::OffloadSkipsQuantized);
    unless(is_skipped, "weights that are quantized on load stay on the card")?;
    let has_groups =
        facts.model().is_some_and(|model| model.has_states() || model.mixes_spans() && knobs.frees_windows);
    let refuses_groups = !knobs.is_v0 && facts.has(Feature::HybridCache) && !facts.has(Feature::OffloadWithHybridCache);
    unless(has_groups && refuses_groups, "this release refuses it for a model with layers of several kinds")?;
    let needs_pinning = !knobs.is_v0 && !facts.has(Feature::SelectiveOffload);
    unless(needs_pinning && facts.shows(Sign::CannotPin), "this release cannot offload under WSL2")?;

    let movable = memory::offload(knobs, facts);
    let pinned = movable.map_or(PINNED_PER_GIB, |movable| movable.pinned_per_gib);
    let pinned = if scope.is_last_resort { pinned.low } else { pinned.likely };
    let by_host = ram_for_a_rank(scope).map(|gib| (gib - RAM_FOR_A_RANK_GIB) / pinned);
    let limits = [
        limit_gib,
        // Without the host's figure this is advice, and more offload than the card holds is poor advice.
        by_host.or(facts.total_gib().map(|total| total - facts.others_gib())),
        facts.seen.offload_too_large_gib.map(|gib| gib * 0.75),
        // It is reckoned from an earlier offload, which may have moved one parameter more than it asked for.
        facts
            .seen
            .most_offload
            .gib(knobs)
            .map(|gib| (gib + movable.map_or(0.5, |movable| movable.largest_parameter_gib)).ceil()),
        movable
            .map(|movable| movable.most_gib)
            .or(facts.unsized_weights_gib().map(|gib| gib * knobs.weight_share()))
            .map(|gib| gib + 0.5),
    ];
    let (typed, most) = (knobs.offload_gib, limits.into_iter().flatten().fold(2048.0, f64::min));
    unless(most < typed + 0.5, "the host has no RAM for it, or nothing more can move")?;
    let speed_of_one = speed_bound(&Knobs { offload_gib: 1.0, ..*knobs }, facts);
    let most = scope.demands.min_speed.zip(speed_of_one).map_or(most, |(least, speed)| most.min(speed / least));
    unless(most < typed + 0.5, "it would be slower than `--ladder-min-speed`")?;
    let sizes = std::iter::successors(Some(0.5), |gib| Some(gib + if *gib < 16.0 { 0.5 } else { 1.0 }));
    Ok(sizes.take_while(move |gib| *gib <= most).filter(move |gib| *gib > typed))
}

pub fn is_useless(launches: &Comparison) -> Option<&'static str> {
    (launches.after.shows(Sign::OffloadSkipped) || launches.is_same(Figure::WeightsGib)).then_some("it changed nothing")
}

pub fn regained(now: &Knobs, next: &Knobs) -> Option<String> {
    let saved = now.offload_gib - next.offload_gib;
    let is_much = saved >= (now.offload_gib * (1.0 - 1.0 / WORTHWHILE_GAIN)).max(WORTHWHILE_OFFLOAD_GIB);
    (is_much || saved > 0.0 && next.offload_gib == 0.0)
        .then(|| format!("the card has room for {saved:.1} GiB more of the weights"))
}
