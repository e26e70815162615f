//! A seeded fleet of deployments, from a T4 to an H200.

use fastrand::Rng;

use crate::judge;
use crate::model::Tower;
use crate::options::{Options, Words};
use crate::world::{GPUS, Gpu, Habits, Model, World};

/// The percentage of deployments whose command, as typed, fails first for each cause. Hardly any log
/// leaves an OOM unplaced: none of 28 from the field does.
pub const MIX: [(&str, usize); 9] = [
    ("none", 15),
    ("kv_capacity", 30),
    ("weights", 13),
    ("gpu_busy", 12),
    ("activations", 8),
    ("kv_allocation", 6),
    ("graph_capture", 8),
    ("warmup", 7),
    ("unknown_oom", 1),
];

const VERSIONS: [&str; 10] =
    ["0.6.6", "0.8.5", "0.10.2", "0.11.2", "0.14.1", "0.20.2", "0.27.1", "0.32.0", "0.35.0", "0.35.0"];

#[derive(Clone, Debug)]
pub struct Deployment {
    pub world: World,
    /// What the user typed after the model.
    pub flags: String,
    pub first_failure: &'static str,
}

impl Deployment {
    pub fn typed(&self) -> Options {
        Options::of(&Words::parse(&self.flags.split_whitespace().map(str::to_owned).collect::<Vec<_>>()), false)
    }
}

/// Draws deployments at random, and keeps each until its cause has its part of the mix.
pub fn generate(seed: u64, size: usize) -> Vec<Deployment> {
    generate_with(seed, size, (1.0, 1.0))
}

/// Each habit that takes memory is multiplied by a factor of its own from this range.
pub fn generate_with(seed: u64, size: usize, factors: (f64, f64)) -> Vec<Deployment> {
    let mut random = Rng::with_seed(seed);
    let mut wanted = MIX.map(|(cause, percent)| (cause, (size * percent).div_ceil(100)));
    let mut fleet = Vec::new();
    while wanted.iter().any(|(_, left)| *left > 0) {
        let deployment = draw(&mut random, factors);
        if let Some((_, left)) = wanted.iter_mut().find(|(cause, left)| *cause == deployment.first_failure && *left > 0)
        {
            *left -= 1;
            fleet.push(deployment);
        }
    }
    fleet
}

struct Dice<'a>(&'a mut Rng);

impl Dice<'_> {
    fn chance(&mut self, probability: f64) -> bool {
        self.0.f64() < probability
    }

    fn between(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * self.0.f64()
    }

    fn sometimes(&mut self, probability: f64, low: f64, high: f64) -> f64 {
        if self.chance(probability) { self.between(low, high) } else { 0.0 }
    }

    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.0.usize(..items.len())]
    }
}

fn draw(random: &mut Rng, factors: (f64, f64)) -> Deployment {
    let mut dice = Dice(random);
    let mut world =
        World { version: dice.pick(&VERSIONS).into(), gpu: Gpu::named(dice.pick(&GPUS).0), ..World::default() };
    let (total, minor) = (world.gpu.total_gib, world.minor());
    world.gpu.count = if dice.chance(0.12) { dice.pick(&[2, 4]) } else { 1 };
    world.gpu.neighbour_gib = total * dice.sometimes(0.18, 0.05, 0.6);
    world.host_gib = dice.pick(&[32.0, 64.0, 128.0, 256.0]);
    world.model = if minor >= 8 && dice.chance(0.15) {
        // Qwen3-VL came with 0.11.
        let towers = [Tower::Qwen25, Tower::Pixtral, Tower::Qwen3];
        Model::vision(dice.pick(&towers[..if minor >= 11 { 3 } else { 2 }]))
    } else if minor >= 10 && dice.chance(0.08) {
        Model::hybrid(dice.pick(&[8, 9, 12]))
    } else {
        Model::billions(dice.pick(&[1, 3, 7, 8, 8, 12, 14, 24, 32, 47, 70]))
    };
    world.model.weight_bits = dice.pick(&[16, 16, 16, 8, 4]);
    world.is_quiet = dice.chance(0.05);
    // The least that a real vLLM takes. With less, a busy machine would skip relaunches that a real one makes.
    world.port_delay_ms = 1000;
    world.habits = Habits {
        context_gib: dice.between(0.25, 0.6),
        buffers_gib: dice.between(0.05, 0.4),
        weight_overhead: dice.between(1.0, 1.02),
        forward_factor: dice.between(0.7, 2.0),
        logit_copies: dice.between(4.0, 9.0),
        graphs_gib: dice.between(0.3, 1.2) + dice.sometimes(0.2, 0.5, 2.5),
        graph_estimate: dice.between(0.6, 1.2),
        autotune_gib: if minor >= 11 { dice.sometimes(0.15, 0.5, 3.0) } else { 0.0 },
        fragmented_gib: dice.sometimes(0.08, 0.5, 2.0),
        jitter_gib: dice.between(0.0, 0.06),
        request_gib: 0.0,
        refuses_fp8: dice.chance(0.08),
        refuses_offload: world.model.hybrid.is_some() && minor <= 17,
        ignores_offload: dice.chance(0.03),
    };
    let Habits { context_gib, buffers_gib, forward_factor, logit_copies, graphs_gib, .. } = &mut world.habits;
    for habit in [context_gib, buffers_gib, forward_factor, logit_copies, graphs_gib] {
        *habit *= dice.between(factors.0, factors.1);
    }
    let flags = [
        (
            dice.chance(0.35),
            format!("--max-model-len {}", dice.pick(&[8192, 16_384, 32_768, 65_536, 131_072]).min(world.model.context)),
        ),
        (
            dice.chance(0.3),
            format!("--gpu-memory-utilization {}", dice.pick(&[0.5, 0.8, 0.85, 0.9, 0.95, 0.95, 0.97, 0.98])),
        ),
        (dice.chance(0.15), format!("--max-num-seqs {}", dice.pick(&[32, 64, 512, 1024]))),
        (
            dice.chance(0.12) && minor >= 8,
            format!("--max-num-batched-tokens {}", dice.pick(&[8192, 16_384, 32_768, 65_536])),
        ),
        (
            dice.chance(0.05) && minor >= 10,
            format!("--kv-cache-memory-bytes {}G", (total * dice.between(0.1, 0.7)).ceil()),
        ),
        (dice.chance(0.05), "--enforce-eager".into()),
        (world.gpu.count > 1, format!("--tensor-parallel-size {}", world.gpu.count)),
    ];
    let flags = flags.into_iter().filter_map(|(is_typed, flag)| is_typed.then_some(flag)).collect::<Vec<_>>().join(" ");
    world.is_cryptic = dice.chance(0.02);
    let mut deployment = Deployment { world, flags, first_failure: "none" };
    deployment.first_failure = match judge::launch(&deployment.world, &deployment.typed()).failure {
        Some(crate::memory::Failure::Oom { .. }) if deployment.world.is_cryptic => "unknown_oom",
        failure => failure.map_or("none", |failure| failure.cause()),
    };
    deployment.world.is_cryptic &= deployment.first_failure == "unknown_oom";
    deployment
}
