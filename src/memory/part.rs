//! The ledger's items by name.

use super::{Item, Ledger};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Card,
    Others,
    Context,
    Weights,
    Buffers,
    LateBuffers,
    Encoder,
    Forward,
    Compile,
    Sampler,
    Graphs,
    Warmup,
    Growth,
    Serving,
    Request,
    States,
    Target,
}

impl Part {
    pub const ALL: [Self; 17] = [
        Self::Card,
        Self::Others,
        Self::Context,
        Self::Weights,
        Self::Buffers,
        Self::LateBuffers,
        Self::Encoder,
        Self::Forward,
        Self::Compile,
        Self::Sampler,
        Self::Graphs,
        Self::Warmup,
        Self::Growth,
        Self::Serving,
        Self::Request,
        Self::States,
        Self::Target,
    ];

    /// The parts that decide how large the cache is.
    pub const BESIDE_THE_CACHE: &[Self] = Self::ALL.split_at(Self::Serving as usize).0;
    /// The parts of every profiling run, of which only the highest shows in the cache.
    pub const PROFILED: &[Self] = &[Self::Encoder, Self::Forward, Self::Sampler];
    pub const PEAKS: &[Self] =
        &[Self::Encoder, Self::Forward, Self::Compile, Self::Sampler, Self::Warmup, Self::Growth];

    pub fn name(self) -> &'static str {
        match self {
            Self::Card => "card",
            Self::Others => "other processes",
            Self::Context => "CUDA context",
            Self::Weights => "weights",
            Self::Buffers => "buffers",
            Self::LateBuffers => "later buffers",
            Self::Encoder => "media encoder",
            Self::Forward => "forward pass",
            Self::Compile => "compilation",
            Self::Sampler => "sampler",
            Self::Graphs => "graphs",
            Self::Warmup => "warm-up",
            Self::Growth => "torch's growth",
            Self::Serving => "requests",
            Self::Request => "one request",
            Self::States => "Mamba states",
            Self::Target => "target",
        }
    }

    /// Whether an error in its estimate shrinks with it, rather than staying the same under other knobs.
    pub fn scales(self) -> bool {
        !matches!(self, Self::Card | Self::Others | Self::Context | Self::Weights | Self::Buffers | Self::LateBuffers)
    }
}

impl Ledger {
    pub(super) fn item(mut self, part: Part) -> Item {
        *self.item_mut(part)
    }

    pub(super) fn item_mut(&mut self, part: Part) -> &mut Item {
        match part {
            Part::Card => &mut self.card,
            Part::Others => &mut self.others,
            Part::Context => &mut self.context,
            Part::Weights => &mut self.weights,
            Part::Buffers => &mut self.buffers,
            Part::LateBuffers => &mut self.late_buffers,
            Part::Encoder => &mut self.encoder,
            Part::Forward => &mut self.forward,
            Part::Compile => &mut self.compile,
            Part::Sampler => &mut self.sampler,
            Part::Graphs => &mut self.graphs,
            Part::Warmup => &mut self.warmup,
            Part::Growth => &mut self.growth,
            Part::Serving => &mut self.serving,
            Part::Request => &mut self.request,
            Part::States => &mut self.states,
            Part::Target => &mut self.target,
        }
    }
}
