//! Finds by brute force what the default ladder could have achieved, and plays the baselines.

use crate::memory::{self, Run};
use crate::model::Tower;
use crate::options::{Graphs, Options};
use crate::world::{GIB, World};

pub const FLOOR: u64 = 4096;
/// What the manual says that `take_margin` leaves free beside the peak.
const KEPT_GIB: f64 = 0.2;

/// The default steps that change a setting, cheapest first.
pub const STEPS: [&str; 16] = [
    "defragment",
    "lower_share",
    "cap_context",
    "raise_share",
    "fp8_cache",
    "smaller_batches",
    "fewer_seqs",
    "decode_graphs_only",
    "fewer_graphs",
    "limit_media",
    "no_video",
    "fewer_pixels",
    "take_margin",
    "eager",
    "quantize",
    "cpu_offload",
];

type Variation = Box<dyn Fn(&mut Options)>;

/// Between -1 and 1. It follows from the flags, so that a run can be repeated.
pub fn jitter(options: &Options) -> f64 {
    let hash = format!("{options:?}").bytes().fold(7_u64, |hash, byte| hash.wrapping_mul(1_000_003) ^ u64::from(byte));
    fastrand::Rng::with_seed(hash).f64() * 2.0 - 1.0
}

pub fn launch(world: &World, options: &Options) -> Run {
    memory::start(world, options, jitter(options))
}

/// Whether it starts even with the worst jitter.
fn works(world: &World, options: &Options) -> bool {
    [-1.0, 1.0].into_iter().all(|jitter| memory::start(world, options, jitter).failure.is_none())
}

/// Whether any setting of the first `steps` steps, within their limits and the user's ceilings, starts the server.
pub fn is_possible(world: &World, typed: &Options, steps: usize) -> bool {
    can_serve(world, typed, steps, FLOOR, &|options| works(world, options))
}

/// Whether any setting of all the steps holds this many requests of this length.
pub fn can_hold(world: &World, typed: &Options, requests: u64, tokens: u64) -> bool {
    let holds = |options: &Options| {
        let run = memory::start(world, options, -1.0);
        works(world, options) && run.context >= tokens && run.seqs >= requests && run.tokens >= Some(requests * tokens)
    };
    can_serve(world, typed, STEPS.len(), tokens, &holds)
}

fn can_serve(world: &World, typed: &Options, steps: usize, floor: u64, is_good: &dyn Fn(&Options) -> bool) -> bool {
    let run = memory::start(world, typed, 0.0);
    let allows = |name| STEPS[..steps].contains(&name);
    let percent = (run.share * 100.0).round() as u32;
    let lowest = if allows("lower_share") { 5 } else { percent };
    let highest = if allows("raise_share") && typed.share.is_none() { percent.max(95) } else { percent };
    let mut candidates = vec![typed.clone()];
    let mut vary = |name, changes: Vec<Variation>| {
        let changed = changes.iter().filter(|_| allows(name)).flat_map(|change| {
            candidates.iter().filter_map(move |before| {
                let mut options = before.clone();
                change(&mut options);
                (options != *before).then_some(options)
            })
        });
        candidates.extend(changed.collect::<Vec<_>>());
    };
    // Less of each of these never needs more memory, so its limit and "untouched" are the only values to try.
    vary("defragment", vec![Box::new(|options| options.expandable = true)]);
    let cut = move |options: &mut Options| {
        (options.context, options.asks_for_chunks) = (Some(run.context.min(floor)), run.is_chunked);
    };
    vary("cap_context", vec![Box::new(cut)]);
    vary("fp8_cache", vec![Box::new(|options| options.fp8 = true)]);
    vary("fewer_seqs", vec![Box::new(move |options| options.seqs = Some(run.seqs.min(8)))]);
    vary("smaller_batches", vec![Box::new(move |options| options.batch = Some(run.batch.min(1024)))]);
    if world.minor() >= 8 {
        vary("fewer_graphs", vec![Box::new(|options| options.largest_graph = Some(8))]);
    }
    if world.minor() >= 11 {
        vary("decode_graphs_only", vec![Box::new(|options| options.graphs = Graphs::DecodeOnly)]);
    }
    if world.model.tower.is_some() {
        vary("limit_media", vec![Box::new(|options| options.media_items = Some(1))]);
    }
    if world.model.tower.is_some_and(Tower::is_qwen) {
        vary("no_video", vec![Box::new(|options| options.video_items = Some(0))]);
        vary("fewer_pixels", vec![Box::new(|options| options.max_pixels = Some(1 << 20))]);
    }
    vary("eager", vec![Box::new(|options| options.eager = true)]);
    if world.model.weight_bits == 16 {
        vary("quantize", vec![Box::new(|options| options.quantizes = true)]);
    }
    // The ladder's limit: half of the host's RAM, after 3 GiB for each rank.
    let most = ((world.host_gib / typed.gpus() as f64 - 3.0) / 2.0).floor();
    vary("cpu_offload", vec![Box::new(move |options| options.offload_gib = most)]);
    // The search is slow, so it leaves out settings that change nothing, and weights that load at no share.
    candidates.retain(|options| {
        let has_other_graphs = options.graphs != typed.graphs || options.largest_graph != typed.largest_graph;
        let loads = || memory::start(world, &Options { share: Some(0.05), ..options.clone() }, 0.0).weights.is_some();
        !(options.eager && has_other_graphs) && loads()
    });
    let sizes: Vec<_> = match typed.cache_bytes {
        Some(bytes) if allows("lower_share") => {
            (2..=50).step_by(2).map(|part| Some(bytes / 50.0 * f64::from(part))).collect()
        }
        bytes => vec![bytes],
    };
    let takes_margin = |options: &Options| {
        let Some(warm) = memory::start(world, options, 0.0).after_warmup.filter(|_| allows("take_margin")) else {
            return false;
        };
        let used = world.gpu.total_gib - world.gpu.neighbour_gib - warm.free;
        let peak = warm.allocated_peak.max(warm.reservation_growth);
        let cache = (warm.free - peak - KEPT_GIB).min(run.share * world.gpu.total_gib - used - peak);
        cache > 0.0 && is_good(&Options { share: Some(0.05), cache_bytes: Some(cache * GIB), ..options.clone() })
    };
    candidates.iter().rev().any(|options| {
        takes_margin(options)
            || (lowest..=highest).rev().any(|percent| {
                let share = Some(f64::from(percent) / 100.0);
                sizes
                    .iter()
                    .any(|cache_bytes| is_good(&Options { share, cache_bytes: *cache_bytes, ..options.clone() }))
            })
    })
}

/// The longest context that starts with every other setting left as it is, up to the user's own.
pub fn longest_context(world: &World, served: &Options, ceiling: u64) -> u64 {
    let starts = |length: &u64| {
        memory::start(world, &Options { context: Some(*length), fits_context: false, ..served.clone() }, 0.0)
            .failure
            .is_none()
    };
    let lengths: Vec<u64> = (1..=ceiling / 16).map(|blocks| blocks * 16).collect();
    lengths.partition_point(starts) as u64 * 16
}

/// A way of launching without vllm-ladder: the settings that it tries, in order.
pub fn baselines(world: &World, typed: &Options) -> [(&'static str, Vec<Options>); 3] {
    let auto = (world.minor() >= 14).then(|| Options { context: None, fits_context: true, ..typed.clone() });
    let list: [fn(&mut Options); 8] = [
        |options| options.context = Some(FLOOR),
        |options| options.fp8 = true,
        |options| options.seqs = Some(16),
        |options| options.eager = true,
        |options| options.offload_gib = 4.0,
        |options| options.offload_gib = 8.0,
        |options| options.offload_gib = 16.0,
        |options| options.offload_gib = 32.0,
    ];
    let fixed = list.iter().scan(typed.clone(), |options, change| {
        change(options);
        Some(options.clone())
    });
    [
        ("vllm serve as typed", vec![typed.clone()]),
        ("--max-model-len auto", auto.into_iter().collect()),
        ("fixed list", [typed.clone()].into_iter().chain(fixed).collect()),
    ]
}
