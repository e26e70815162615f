//! What vLLM does with memory, phase by phase, in each of its three regimes.

use crate::options::{Graphs, Options};
use crate::weights::Weights;
use crate::world::{GIB, World};

const BLOCK: u64 = 16;
/// The part of the graphs' memory that whole decode steps take, beside the piecewise ones. A guess.
const DECODE_GRAPHS: f64 = 0.4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Regime {
    GraphsOutside,
    GraphsEstimated,
    Extensible,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Device,
    Weights,
    Forward,
    Encoder,
    ProfileSampler,
    TrialCapture,
    Allocation,
    Autotune,
    Capture,
    WarmSampler,
    Request,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    Refused(String),
    Busy { free: f64, share: f64 },
    Oom { place: Place, tried: f64, free: f64, idle: f64 },
    NoBlocks,
    TooLong { needed: f64, available: f64, estimate: u64 },
    TooManyStates { seqs: u64, blocks: u64 },
    KilledByKernel,
}

/// What the media encoder is profiled with.
#[derive(Clone, Copy, Debug)]
pub struct Media {
    pub modality: &'static str,
    pub item_tokens: u64,
    pub items: u64,
}

/// What the extensible cache measures after the warm-up.
#[derive(Clone, Copy, Debug)]
pub struct AfterWarmup {
    pub free: f64,
    pub allocated_peak: f64,
    pub reservation_growth: f64,
    pub cache: f64,
}

/// How far a start got. Each figure is there once vLLM would have logged it.
#[derive(Clone, Debug)]
pub struct Run {
    pub regime: Regime,
    pub share: f64,
    pub asked_context: u64,
    pub context: u64,
    pub seqs: u64,
    pub batch: u64,
    pub is_chunked: bool,
    pub media: Option<Media>,
    pub offloaded: f64,
    pub weights: Option<f64>,
    pub first_cache: Option<f64>,
    pub graphs: Option<f64>,
    pub after_warmup: Option<AfterWarmup>,
    pub tokens: Option<u64>,
    /// What is left for a demanding request.
    pub headroom: f64,
    /// What the process holds of the card, with the peak that torch keeps.
    pub held: f64,
    pub failure: Option<Failure>,
}

impl Failure {
    pub fn cause(&self) -> &'static str {
        match self {
            Self::Refused(_) => "flag_rejected",
            Self::Busy { .. } | Self::Oom { place: Place::Device, .. } => "gpu_busy",
            Self::Oom { place: Place::Weights, .. } => "weights",
            Self::Oom { place: Place::Forward | Place::Encoder | Place::ProfileSampler, .. } => "activations",
            Self::Oom { place: Place::TrialCapture | Place::Capture, .. } => "graph_capture",
            Self::Oom { place: Place::Allocation, .. } => "kv_allocation",
            Self::Oom { place: Place::Autotune | Place::WarmSampler, .. } => "warmup",
            Self::Oom { place: Place::Request, .. } => "runtime_oom",
            Self::NoBlocks | Self::TooLong { .. } | Self::TooManyStates { .. } => "kv_capacity",
            Self::KilledByKernel => "host_memory",
        }
    }
}

fn regime(world: &World, options: &Options) -> Regime {
    match world.minor() {
        34.. if options.cache_bytes.is_none() => Regime::Extensible,
        20.. => Regime::GraphsEstimated,
        _ => Regime::GraphsOutside,
    }
}

fn default_share(world: &World, options: &Options) -> f64 {
    match regime(world, options) {
        Regime::GraphsOutside => 0.9,
        Regime::GraphsEstimated => 0.92,
        Regime::Extensible => 1.0,
    }
}

/// `jitter` is between -1 and 1.
pub fn start(world: &World, options: &Options, jitter: f64) -> Run {
    let is_v0 = world.minor() < 8;
    let is_large = world.gpu.total_gib >= 70.0 && !is_v0 && (world.minor() < 9 || !world.gpu.name.contains("A100"));
    let context = options.context.unwrap_or(world.model.context);
    let is_chunked = !world.model.is_pooling && (!is_v0 || options.asks_for_chunks || context > 32_768);
    let default_batch = match (is_chunked, is_large) {
        (false, _) => context.max(2048),
        (true, true) => 8192,
        (true, false) => 2048,
    };
    let batch = options.batch.unwrap_or(default_batch);
    let mut run = Run {
        regime: regime(world, options),
        share: options.share.unwrap_or(default_share(world, options)),
        asked_context: context,
        context,
        seqs: options.seqs.unwrap_or(if is_large { 1024 } else { 256 }.min(batch)),
        batch,
        is_chunked,
        media: None,
        offloaded: 0.0,
        weights: None,
        first_cache: None,
        graphs: None,
        after_warmup: None,
        tokens: None,
        headroom: 0.0,
        held: 0.0,
        failure: None,
    };
    run.media = profiled_media(world, options, &run);
    run.failure = Engine { world, options, jitter }.boot(&mut run).err();
    run
}

/// The largest item of any allowed modality, as many times as a batch holds it. A count above 0 seldom matters.
fn profiled_media(world: &World, options: &Options, run: &Run) -> Option<Media> {
    let (image, video) = world.model.tower?.largest_items(options.max_pixels, run.asked_context);
    let allowed = [("image", Some(image), options.media_items), ("video", video, options.video_items)];
    let allowed = allowed.into_iter().filter(|(.., count)| *count != Some(0));
    let allowed = allowed.filter_map(|(modality, tokens, count)| Some((modality, tokens?, count)));
    let (modality, item_tokens, count) = allowed.max_by_key(|(_, tokens, _)| *tokens)?;
    let items = (run.batch / item_tokens).min(run.seqs * count.unwrap_or(999)).max(1);
    Some(Media { modality, item_tokens, items })
}

/// The OOM that a demanding request causes on a server that is up, if any.
pub fn demanding_request(world: &World, run: &Run) -> Option<Failure> {
    let tried = world.habits.request_gib * (run.batch as f64 / 2048.0).min(1.0);
    (tried > run.headroom).then_some(Failure::Oom { place: Place::Request, tried, free: run.headroom, idle: 0.05 })
}

struct Engine<'a> {
    world: &'a World,
    options: &'a Options,
    jitter: f64,
}

impl Engine<'_> {
    fn ranks(&self) -> f64 {
        self.options.ranks.unwrap_or(1) as f64
    }

    fn free_at_start(&self) -> f64 {
        let nccl = if self.options.gpus() > 1 { 0.3 } else { 0.0 };
        self.world.gpu.total_gib - self.world.gpu.neighbour_gib - self.world.habits.context_gib - nccl
    }

    /// The part of the layers that the fullest pipeline stage holds.
    fn stage_share(&self) -> f64 {
        let layers = self.world.model.layers;
        layers.div_ceil(self.options.stages.unwrap_or(1)) as f64 / layers as f64
    }

    fn gib_per_token(&self) -> f64 {
        let model = &self.world.model;
        let heads = (model.kv_heads / self.options.ranks.unwrap_or(1)).max(1);
        let bytes = model.attention_layers() * 2 * heads * model.head_size * if self.options.fp8 { 1 } else { 2 };
        bytes as f64 * self.stage_share() / GIB
    }

    /// The tokens of a block. Beside Mamba layers it grows until an attention layer's page holds one state.
    fn block_tokens(&self) -> u64 {
        let Some(hybrid) = &self.world.model.hybrid else { return BLOCK };
        // Early releases keep the state at the model's own width.
        let state = hybrid.state_bytes(self.options.state_bytes.unwrap_or(if self.world.minor() < 13 { 2 } else { 4 }));
        let states = (state * hybrid.count('*')) as f64 * self.stage_share() / self.ranks() / GIB;
        ((states / self.gib_per_token()).ceil() as u64).next_multiple_of(BLOCK)
    }

    fn block_gib(&self) -> f64 {
        self.block_tokens() as f64 * self.gib_per_token()
    }

    /// The blocks of one request's states. The Mamba layers are in groups as large as that of the attention layers.
    fn state_blocks(&self) -> u64 {
        self.world.model.hybrid.as_ref().map_or(0, |hybrid| hybrid.count('M').div_ceil(hybrid.count('*')))
    }

    fn request_gib(&self, tokens: u64) -> f64 {
        (self.state_blocks() + tokens.div_ceil(self.block_tokens())) as f64 * self.block_gib()
    }

    /// Takes `wanted` on top of `held`, in `pieces` allocations.
    fn allocate(&self, place: Place, held: f64, wanted: f64, pieces: f64) -> Result<(), Failure> {
        let is_fragmented = !self.options.expandable && place != Place::Weights;
        let idle = if is_fragmented { self.world.habits.fragmented_gib } else { 0.0 };
        let (room, tried) = (self.free_at_start() - held - idle, wanted / pieces);
        if wanted <= room.max(0.0) {
            return Ok(());
        }
        Err(Failure::Oom { place, tried, free: room.max(0.0) % tried, idle: idle + 0.03 })
    }

    fn refusal(&self, run: &Run) -> Option<String> {
        let (model, options) = (&self.world.model, self.options);
        let ranks = options.ranks.unwrap_or(1);
        Some(if run.context > model.context {
            format!(
                "User-specified max_model_len ({}) is greater than the derived max_model_len (max_position_embeddings={})",
                run.context, model.context
            )
        } else if !run.is_chunked && run.batch < run.context {
            format!("max_num_batched_tokens ({}) is smaller than max_model_len ({}).", run.batch, run.context)
        } else if run.batch < run.seqs {
            format!(
                "max_num_batched_tokens ({}) must be greater than or equal to max_num_seqs ({}).",
                run.batch, run.seqs
            )
        } else if options.gpus() > self.world.gpu.count.into() {
            format!(
                "World size ({}) is larger than the number of available GPUs ({})",
                options.gpus(),
                self.world.gpu.count
            )
        } else if options.quantizes && (model.weight_bits == 4 || options.is_awq_build) {
            "Quantization method specified in the model config (awq) does not match the quantization method specified in the `quantization` argument (fp8).".into()
        } else if options.quantizes && self.world.gpu.capability < (8, 0) && self.world.minor() < 20 {
            "The quantization method fp8 is not supported for the current GPU. Minimum capability: 80. Current capability: 75.".into()
        } else if !model.heads.is_multiple_of(ranks) {
            format!(
                "Total number of attention heads ({}) must be divisible by tensor parallel size ({ranks}).",
                model.heads
            )
        } else {
            return None;
        })
    }

    fn load(&self, run: &mut Run) -> Result<f64, Failure> {
        let (world, options, free) = (self.world, self.options, self.free_at_start());
        self.refusal(run).map_or(Ok(()), |text| Err(Failure::Refused(text)))?;
        if free <= 0.0 {
            return Err(Failure::Oom { place: Place::Device, tried: 0.0, free: 0.0, idle: 0.0 });
        }
        if world.minor() >= 9 && run.regime != Regime::Extensible && free < run.share * world.gpu.total_gib {
            return Err(Failure::Busy { free, share: run.share });
        }
        let lacks_fp8 =
            world.gpu.capability < (8, 0) || (8..=10).contains(&world.minor()) && world.gpu.capability.0 != 9;
        if options.fp8 && (lacks_fp8 || world.habits.refuses_fp8) {
            return Err(Failure::Refused("No valid attention backend found for cuda with AttentionSelectorConfig(kv_cache_dtype=fp8). Reasons: {FLASH_ATTN: [kv_cache_dtype not supported]}.".into()));
        }
        let loaded = Weights::load(world, options, run.media.is_some());
        run.offloaded = loaded.offloaded;
        if (loaded.pinned + 2.0) * options.gpus() as f64 > world.host_gib {
            return Err(Failure::KilledByKernel);
        }
        let weights = loaded.on_card;
        self.allocate(Place::Weights, 0.0, weights + loaded.unquantized, world.model.layers as f64 * 3.0)?;
        run.weights = Some(weights);
        Ok(weights + world.habits.buffers_gib)
    }

    fn sampler_gib(&self, run: &Run) -> f64 {
        let width = if self.world.model.is_pooling { self.world.model.hidden } else { self.world.model.vocabulary };
        // From 0.17 the logits are not sorted, which took 15 bytes each where sorting took 38.
        let copies = self.world.habits.logit_copies * if self.world.minor() >= 17 { 0.4 } else { 1.0 };
        (run.seqs * width * 4) as f64 * copies / GIB
    }

    fn forward_gib(&self, run: &Run) -> f64 {
        let (model, habits) = (&self.world.model, &self.world.habits);
        let token_values =
            4.0 * model.hidden as f64 + 3.0 * (model.mlp * model.experts.clamp(1, 2)) as f64 / self.ranks();
        run.batch as f64 * token_values * 2.0 * habits.forward_factor / GIB
    }

    /// FlashInfer's workspaces, which an fp8 cache brings in except on Hopper. They come after the profiling run.
    fn backend_gib(&self) -> f64 {
        match (self.options.fp8 && self.world.gpu.capability.0 != 9, self.options.eager) {
            (false, _) => 0.0,
            (true, true) => 0.4,
            (true, false) => 0.73,
        }
    }

    /// What torch reserves for the heaviest step: a full batch, and the logprobs of 1,024 prompt tokens at a time.
    fn reservation_growth(&self, run: &Run) -> f64 {
        let has_logprobs = !self.options.has_no_logprobs && !self.world.model.is_pooling;
        let logits = if has_logprobs { run.batch.min(1024) * self.world.model.vocabulary } else { 0 };
        1.2 * self.forward_gib(run) + 2.0 * logits as f64 / GIB
    }

    fn profile(&self, run: &Run, held: f64) -> Result<f64, Failure> {
        let forward = self.forward_gib(run);
        let tokens = run.media.map_or(0, |media| media.items * media.item_tokens);
        let model = &self.world.model;
        let per_token = model.tower.map_or(0, |tower| tower.peak_bytes_per_token(self.options.ranks.unwrap_or(1)));
        let encoder = (tokens * per_token) as f64 * self.world.habits.forward_factor / GIB;
        let output = (tokens * model.hidden * 2) as f64 / GIB;
        let kept = output + 0.15 * forward;
        self.allocate(Place::Encoder, held, encoder, 3.0)?;
        self.allocate(Place::Forward, held + output, forward, 3.0)?;
        self.allocate(Place::ProfileSampler, held + kept, self.sampler_gib(run), 4.0)?;
        Ok(encoder.max(forward + output).max(kept + self.sampler_gib(run)))
    }

    fn graphs_gib(&self, run: &Run) -> f64 {
        let by_seqs = if self.world.minor() < 8 { run.seqs.min(256) * 2 } else { (run.seqs * 2).min(512) };
        let largest = self.options.largest_graph.unwrap_or(by_seqs);
        let up_to = |tokens: u64| self.world.habits.graphs_gib * (0.1 + 0.9 * (tokens as f64 / 512.0).powf(0.8));
        let prefill = self.options.largest_prefill_graph.unwrap_or(largest);
        let decode = self.options.largest_decode_graph.unwrap_or(largest);
        match self.options.graphs {
            _ if self.options.eager => 0.0,
            Graphs::None => 0.0,
            Graphs::All => up_to(prefill.max(decode.min(run.seqs))),
            Graphs::Piecewise => (1.0 - DECODE_GRAPHS) * up_to(prefill),
            // A decode step has one token for each sequence.
            Graphs::DecodeOnly => DECODE_GRAPHS * up_to(decode.min(run.seqs)),
        }
    }

    /// vLLM's check that one request fits, or its search for a length that does.
    fn check_capacity(&self, run: &mut Run, available: f64) -> Result<(), Failure> {
        let fitting = ((available / self.block_gib()) as u64).saturating_sub(self.state_blocks()) * self.block_tokens();
        if available <= 0.0 || self.options.fits_context && fitting == 0 {
            return Err(Failure::NoBlocks);
        }
        if self.options.fits_context {
            run.context = run.context.min(fitting);
        }
        let needed = self.request_gib(run.context);
        if needed > available + 1e-9 { Err(Failure::TooLong { needed, available, estimate: fitting }) } else { Ok(()) }
    }

    fn size_cache(&self, run: &mut Run, cache: f64) -> Result<(), Failure> {
        self.check_capacity(run, cache)?;
        let per_request = self.state_blocks() as f64 * self.block_gib() + run.context as f64 * self.gib_per_token();
        run.tokens = Some((cache / per_request * run.context as f64) as u64 / BLOCK * BLOCK);
        if self.world.habits.refuses_offload && self.options.offload_gib > 0.0 {
            return Err(Failure::Refused(
                "Cannot re-initialize the input batch when CPU weight offloading is enabled.".into(),
            ));
        }
        let has_full_graphs = !self.options.eager && matches!(self.options.graphs, Graphs::All | Graphs::DecodeOnly);
        let blocks = (cache / self.block_gib()) as u64;
        if self.state_blocks() > 0 && self.world.minor() >= 20 && has_full_graphs && run.seqs > blocks {
            return Err(Failure::TooManyStates { seqs: run.seqs, blocks });
        }
        Ok(())
    }

    fn warm_up(&self, run: &mut Run, held: f64) -> Result<(), Failure> {
        let graphs = self.graphs_gib(run);
        self.allocate(Place::Autotune, held, self.backend_gib(), 1.0)?;
        let held = held + self.backend_gib();
        let autotune = if self.options.eager {
            0.0
        } else {
            self.world.habits.autotune_gib * (0.3 + 0.7 * (run.batch as f64 / 8192.0).min(1.0))
        };
        self.allocate(Place::Autotune, held, autotune, 2.0)?;
        self.allocate(Place::Capture, held, graphs, 20.0)?;
        run.graphs = Some(graphs).filter(|gib| *gib > 0.0);
        if self.world.minor() < 8 {
            Ok(())
        } else {
            self.allocate(Place::WarmSampler, held + graphs, self.sampler_gib(run), 4.0)
        }
    }

    fn boot(&self, run: &mut Run) -> Result<(), Failure> {
        let (world, free) = (self.world, self.free_at_start());
        let held = self.load(run)?;
        let (peak, graphs, backend) = (self.profile(run, held)?, self.graphs_gib(run), self.backend_gib());
        let is_estimated = run.regime == Regime::GraphsEstimated && self.options.cache_bytes.is_none();
        if is_estimated {
            self.allocate(Place::TrialCapture, held, graphs + backend, 20.0)?;
        }
        // V1 in 0.8 charges everything on the card to this instance.
        let charged = if world.minor() == 8 { world.gpu.total_gib - free } else { 0.0 };
        let budget = run.share * world.gpu.total_gib - charged + self.jitter * world.habits.jitter_gib;
        // Without graphs there is no trial capture to find the workspaces.
        let estimate = if is_estimated && graphs > 0.0 { graphs * world.habits.graph_estimate + backend } else { 0.0 };
        let measured = budget - held - peak - estimate;
        let mut cache = self.options.cache_bytes.map_or(measured, |bytes| bytes / GIB);
        run.first_cache = Some(cache);
        if run.regime == Regime::Extensible {
            self.check_capacity(run, cache)?;
            self.warm_up(run, held)?;
            let really = free + self.jitter * world.habits.jitter_gib - (0.75 * peak).max(1.0);
            let (used, reservation_growth) = (held + graphs + backend, self.reservation_growth(run));
            cache = budget.min(really) - used - peak.max(reservation_growth);
            run.after_warmup = Some(AfterWarmup { free: free - used, allocated_peak: peak, reservation_growth, cache });
            self.size_cache(run, cache)?;
        } else {
            self.size_cache(run, cache)?;
            self.allocate(Place::Allocation, held, cache, world.model.layers as f64)?;
            self.warm_up(run, held + cache)?;
        }
        run.headroom = free - held - cache - graphs - backend;
        run.held = world.gpu.total_gib - world.gpu.neighbour_gib - (run.headroom - peak).max(0.0);
        Ok(())
    }
}
