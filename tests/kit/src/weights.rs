//! What vLLM loads onto the fullest card, and what it offloads.

use crate::model::Parameter;
use crate::options::Options;
use crate::world::{GIB, World};

/// With a 16-bit scale and a 4-bit zero point for every 128 weights.
const AWQ_BITS: f64 = 4.16;

/// In GiB.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weights {
    pub on_card: f64,
    /// What more the card holds for a while, of the 16-bit weights that are quantized on load.
    pub unquantized: f64,
    pub offloaded: f64,
    /// The host's RAM that the offload takes.
    pub pinned: f64,
}

impl Weights {
    /// Those of the fullest pipeline stage.
    pub fn load(world: &World, options: &Options, has_tower: bool) -> Self {
        let loader = Loader { world, options, has_tower };
        let stages = (0..options.stages.unwrap_or(1)).map(|stage| loader.stage(stage));
        stages.max_by(|a, b| a.on_card.total_cmp(&b.on_card)).unwrap_or_default()
    }
}

struct Loader<'a> {
    world: &'a World,
    options: &'a Options,
    has_tower: bool,
}

impl Loader<'_> {
    fn stage(&self, stage: u64) -> Weights {
        let (model, bits) = (&self.world.model, self.bits());
        let layers: Vec<_> = self.layers(stage).map(|layer| model.parameters(layer)).collect();
        let sizes = || layers.iter().map(|layer| layer.iter().map(|one| self.gib(one.values, bits)).sum::<f64>());
        let tables = u64::from(stage == 0) + u64::from(stage + 1 == self.options.stages.unwrap_or(1));
        let tower = model.tower.filter(|_| self.has_tower).map_or(0, |tower| tower.weight_bytes(model.hidden) / 2);
        let others = self.gib(tables * model.vocabulary * model.hidden + tower, 16.0);
        let (offloaded, pinned) = if self.options.offloads_embeddings_only {
            self.offload_embeddings(stage)
        } else {
            self.offload(layers.iter().flatten())
        };
        let unquantized = match self.world.minor() {
            _ if !self.quantizes() => 0.0,
            // All the 16-bit weights are loaded first.
            ..15 => sizes().sum::<f64>() - offloaded,
            _ => 2.0 * sizes().fold(0.0, f64::max),
        };
        let on_card = (sizes().sum::<f64>() + others) * self.world.habits.weight_overhead - offloaded;
        Weights { on_card, unquantized, offloaded, pinned }
    }

    /// `get_pp_indices`: the layers that are left over go to the stages before the last, from the back.
    fn layers(&self, stage: u64) -> std::ops::Range<u64> {
        let (layers, stages) = (self.world.model.layers, self.options.stages.unwrap_or(1));
        let count = |stage: u64| layers / stages + u64::from((1..=layers % stages).contains(&(stages - 1 - stage)));
        let first = (0..stage).map(count).sum();
        first..first + count(stage)
    }

    /// What leaves the card and what that pins. Whole parameters move, each into a power of two of the host's bytes.
    fn offload<'a>(&self, parameters: impl Iterator<Item = &'a Parameter>) -> (f64, f64) {
        let is_ignored = self.world.habits.ignores_offload || self.quantizes();
        let asked = if is_ignored { 0.0 } else { self.options.offload_gib };
        // The scales of 4-bit weights are small parameters of their own.
        let packed_bits = self.bits().floor();
        let (mut moved, mut pinned) = (0.0, 0.0);
        for parameter in parameters.filter(|parameter| parameter.is_expert || !self.options.offloads_experts_only) {
            if moved >= asked {
                break;
            }
            let (whole, packed) = (self.gib(parameter.values, self.bits()), self.gib(parameter.values, packed_bits));
            moved += whole;
            pinned += ((packed * GIB) as u64).next_power_of_two() as f64 / GIB + whole - packed;
        }
        (moved, pinned)
    }

    /// From 0.36 the table moves, if all of it fits the amount.
    fn offload_embeddings(&self, stage: u64) -> (f64, f64) {
        let table = self.gib(self.world.model.vocabulary * self.world.model.hidden, 16.0);
        let is_possible = self.world.minor() >= 36 && stage == 0 && !self.world.habits.ignores_offload;
        if is_possible && table <= self.options.offload_gib {
            (table, ((table * GIB) as u64).next_power_of_two() as f64 / GIB)
        } else {
            (0.0, 0.0)
        }
    }

    fn quantizes(&self) -> bool {
        self.options.quantizes && self.world.model.weight_bits == 16
    }

    fn bits(&self) -> f64 {
        match self.world.model.weight_bits {
            _ if self.options.is_awq_build => AWQ_BITS,
            4 => AWQ_BITS,
            _ if self.options.quantizes => 8.0,
            bits => bits as f64,
        }
    }

    /// One rank's part of so many values.
    fn gib(&self, values: u64, bits: f64) -> f64 {
        values as f64 * bits / 8.0 / self.options.ranks.unwrap_or(1) as f64 / GIB
    }
}
