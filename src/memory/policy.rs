//! Every number of the planner that is our choice and not vLLM's.

// The margin.
/// No margin is smaller. The same command's cache differs by some hundredths of a GiB on a simulated card.
pub const MARGIN_FLOOR_GIB: f64 = 0.1;
/// The margin's factor for each further failure of a stage, as in any search for an unknown bound.
pub const MARGIN_GROWTH: f64 = 2.0;
/// The part of a failed allocation that is kept as a margin, since a peak is a few such allocations. A guess.
pub const OF_FAILED_ALLOCATION: f64 = 0.5;

// What an OOM is taken to lack.
/// One request that asks for too much may take this part of the card from all others, and no more. A guess.
pub const MOST_WHILE_SERVING: f64 = 0.1;
/// Weights of unknown size that fail to load overflow the card by this part of it. A guess.
pub const UNSTATED_OVERFLOW: f64 = 0.35;

// What is worth having.
/// A quarter more context, or a fifth less offload, is worth a launch. A guess.
pub const WORTHWHILE_GAIN: f64 = 1.25;
/// Less offload must also save this much to be worth one. A guess.
pub const WORTHWHILE_OFFLOAD_GIB: f64 = 2.0;
/// An offload grows by up to this part to spare the cheaper steps. Its speed falls by a fifth at most.
pub const EXTRA_OFFLOAD: f64 = 0.25;
/// The context that such an extra buys before it buys anything but the graphs. A guess at what agents and chats need.
pub const USEFUL_CONTEXT: u64 = 16_384;

// What is left free.
/// The part of unified memory that the host keeps, and its bounds in GiB. A guess: a hang costs a reboot.
pub const HOST_RESERVE: (f64, f64, f64) = (0.1, 1.5, 12.0);
/// What an offload leaves of the host's RAM for the server's own processes, for each GPU. A guess.
pub const RAM_FOR_A_RANK_GIB: f64 = 3.0;
/// What `take_margin` leaves beside the peak. A guess, which the simulated card has borne out under load.
pub const LEFT_BESIDE_PEAK_GIB: f64 = 0.2;
/// `--ladder-budget needed` aims at this factor on the cache, and accepts up to the next.
pub const NEEDED_CACHE_AIM: f64 = 1.12;
pub const NEEDED_CACHE_MOST: f64 = 1.25;

// What counts as a difference.
/// Less than this on a card is a desktop or a driver, not a neighbour. A guess.
pub const NEIGHBOUR_GIB: f64 = 1.0;
/// A warm start finds up to 0.8 GiB more cache than a cold one on real cards. This much more means that memory was freed.
pub const FREED_GIB: f64 = 1.5;
/// vLLM prints GiB with two decimals.
pub const PRINTED_GIB: f64 = 0.01;
/// Figures that differ by less are equal but for floating-point arithmetic.
pub const EPSILON: f64 = 1e-6;
