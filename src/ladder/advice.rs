//! Cures that no step applies, and the hardware that would need none.

use super::Loss;
use super::plan::Plan;
use super::search::{Candidate, Found, search};
use super::situation::Situation;
use crate::detect::{Cause, Diagnosis, Figure, Phase, Sign, Site};
use crate::memory::policy::NEIGHBOUR_GIB;
use crate::memory::{Budget, Part, Stage};
use crate::text::thousands;
use crate::vllm::{Flags, flag};

/// Checkpoints as a part of their 16-bit size. Their embeddings, and a scale for each group of weights, stay wide.
const FORMATS: [(&str, f64); 2] = [("an 8-bit (FP8)", 0.55), ("a 4-bit (AWQ, GPTQ or NVFP4)", 0.32)];
/// The part of a card that weights and cache can count on.
const USABLE: f64 = 0.92;

pub fn beyond_the_ladder(log: &Diagnosis) -> Vec<String> {
    let (cause, shows) = (log.cause, |sign| log.shows(sign));
    let is_short_of_ram =
        cause == Cause::HostMemory && ![Sign::SharedMemory, Sign::SwapSpace, Sign::BuildKilled].into_iter().any(shows);
    let is_in_encoder = log.site == Some(Site::MediaEncoder) && cause.is_device_memory();
    let may_be_media =
        shows(Sign::Multimodal) && matches!(cause, Cause::Activations | Cause::KvCapacity) && log.site.is_none();
    let has_lost_error = shows(Sign::LostError) && cause == Cause::Other;
    let has_beginning = log.phase > Phase::Starting;
    [
        (shows(Sign::SharedMemory), "/dev/shm is too small: give Docker `--shm-size 8g` or `--ipc=host`, or mount a memory-backed emptyDir there in Kubernetes"),
        (shows(Sign::SwapSpace), "lower `--swap-space`, which reserves host RAM for each GPU"),
        (shows(Sign::BuildKilled), "the host killed a kernel's compiler: a lower MAX_JOBS runs fewer at once, and kernels that are installed already built need none"),
        (is_short_of_ram, "raise the memory limit, or lower `--cpu-offload-gb` (it takes up to twice its size in RAM) and `--mm-processor-cache-gb`"),
        (is_short_of_ram && !shows(Sign::KilledByKernel) && shows(Sign::Killed), "a SIGKILL usually comes from the kernel's OOM killer, but earlyoom or a person can send one too; `journalctl -k` tells"),
        (is_in_encoder || may_be_media, "smaller images and videos need less memory: Qwen's models take `--mm-processor-kwargs '{\"max_pixels\": 1003520}'`, and `--language-model-only` drops them altogether"),
        (shows(Sign::PromptLogprobs), "a request for prompt logprobs did this, since each of its tokens gets the whole vocabulary: refuse such requests, or lower `--max-num-batched-tokens`"),
        (shows(Sign::WakingUp), "it could not wake up, because the memory that it gave back is in use: free it before `/wake_up`"),
        (shows(Sign::NeedsPinning) && !cause.is_device_memory(), "vLLM needs pinned memory, which it does not use under WSL2: from 0.27 set VLLM_WSL2_ENABLE_PIN_MEMORY=1; before that, leave out `--cpu-offload-gb` and set VLLM_USE_V2_MODEL_RUNNER=0"),
        (shows(Sign::FlashInferWorkspace), "FlashInfer's fixed workspace is full, not the GPU: lower `--max-num-seqs` or raise VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE"),
        (shows(Sign::PortTaken) && cause == Cause::Other, "another process has the port: stop it, or choose another `--port`"),
        (shows(Sign::ProfilingRace), "another process freed memory while vLLM was measuring; the same flags should work once it is steady"),
        (cause == Cause::GpuBusy && !shows(Sign::ProfilingRace), "stop the other process, or choose another card with CUDA_VISIBLE_DEVICES"),
        (cause == Cause::FlagRejected && log.figure(Figure::MediaItemTokens).is_none(), "remove or change the setting that the error names"),
        (log.figure(Figure::MediaItemTokens).is_some(), "this model needs `--max-num-batched-tokens` of at least one media item, whose size the error gives"),
        (has_lost_error, "this line only points at an earlier error, which is not here: look above it in the whole log, and save both streams with `> vllm.log 2>&1`"),
        (has_lost_error && has_beginning, "if the log is whole, the engine was killed without a word, most often for the host's RAM: see `journalctl -k`, or the pod's last state"),
    ]
    .into_iter()
    .filter(|(applies, _)| *applies)
    .map(|(_, hint)| hint.to_owned())
    .collect()
}

/// The user's own setting that stands in the way, which the ladder may not raise.
pub fn users_ceiling(typed: &Flags, cause: Cause, log: &Diagnosis) -> Option<String> {
    let is_cache_fixed = typed.has(flag::CACHE_BYTES) || typed.has("num-gpu-blocks-override");
    let taken =
        log.figure(Figure::WeightsGib).zip(log.figure(Figure::TotalGib)).map(|(weights, total)| weights / total);
    let setting = match typed.float(flag::SHARE) {
        Some(share) if taken > Some(share) => {
            format!("the weights alone take more than your `--{} {share}`", flag::SHARE)
        }
        _ if cause != Cause::KvCapacity => return None,
        _ if is_cache_fixed => "you fixed the cache size".into(),
        Some(share) if share < 0.9 => format!("you set `--{} {share}`", flag::SHARE),
        _ => return None,
    };
    Some(format!("{setting}, and the ladder never raises your values: raise it if the memory is free"))
}

pub(super) fn what_would_fit(situation: &Situation, utmost: &Candidate, log: &Diagnosis) -> Vec<String> {
    let ledger = &utmost.prediction.ledger;
    let demands = &situation.ladder.demands;
    let short = utmost.prediction.stages().find(|(_, headroom)| headroom.likely < 0.0).map(|(stage, _)| stage);
    let cause = if log.cause == Cause::None { short.map_or(Cause::None, Stage::cause) } else { log.cause };
    let mut hints = Vec::from_iter(users_ceiling(situation.typed, cause, log));
    if !demands.keep.is_empty() {
        let kept: Vec<_> = demands.keep.iter().map(|flag| format!("`--{flag}`")).collect();
        hints.push(format!("let the ladder change {}", kept.join(", ")));
    }
    let is_at_floor = utmost.prediction.knobs.max_len == demands.min_context;
    if short == Some(Stage::Capacity) && is_at_floor && utmost.prediction.missing_gib() < ledger.likely(Part::Request) {
        let floor = thousands(demands.min_context);
        hints.push(format!("a context below the floor of {floor} may fit: lower `--ladder-min-context`"));
    }
    let is_cache_fixed = situation.knobs(&Plan::default()).fixed_cache_gib.is_some();
    if is_cache_fixed && cause == Cause::KvCapacity || situation.facts.shows(Sign::Cpu) {
        return hints;
    }
    hints.extend(other_hardware(situation, demands.context_floor()));
    let offload = utmost.prediction.knobs.offload_gib;
    if let Some(free) = situation.facts.host_free_gib.filter(|_| offload > 0.0) {
        hints.push(format!("offload was counted up to {offload} GiB a GPU, with {free:.0} GiB of the host's RAM free"));
    }
    hints.push(
        "`--ladder-config anything` also tries other idle GPUs, quantizing on load, dropping media, and offload".into(),
    );
    hints
}

/// What would avoid a costly result: offload, or under a quarter of the context. `context` is the one served.
pub(super) fn way_out(situation: &Situation, plan: &Plan, context: Option<u64>) -> Vec<String> {
    let (typed, now) = (situation.knobs(&Plan::default()), situation.knobs(plan));
    let context = context.or(now.knows_max_len.then_some(now.max_len)).filter(|_| typed.knows_max_len);
    let is_short = context.is_some_and(|context| 4 * context < typed.max_len);
    let wanted = if is_short { typed.max_len } else { context.unwrap_or(now.max_len) };
    let is_costly = is_short || now.offload_gib > typed.offload_gib;
    if is_costly && typed.fixed_cache_gib.is_none() && !situation.facts.shows(Sign::Cpu) {
        other_hardware(situation, wanted)
    } else {
        vec![]
    }
}

/// Says so if a step that the record lacks would now spare its most costly one, or all of them.
pub(super) fn better_than_record(situation: &Situation, recorded: &Plan) -> Option<String> {
    let rungs = &situation.ladder.rungs;
    let (place, costly) =
        situation.most_costly(recorded).filter(|(_, rung)| rungs[*rung].about.loss > Loss::Nothing)?;
    let is_slow = rungs[costly].about.loss == Loss::MuchSpeed;
    if !is_slow && !situation.facts.are_gpus_allotted {
        return None;
    }
    let Found::Fits(best) = search(situation, |_| true) else { return None };
    let (new_place, instead) = situation.most_costly(&best.plan)?;
    let is_better =
        new_place < place && !recorded.has(instead) && (is_slow || rungs[instead].about.loss == Loss::Nothing);
    is_better.then(|| {
        let (instead, costly) = (rungs[instead].name(), rungs[costly].name());
        format!(
            "a better server is within reach: by estimate {instead} would spare {costly}; `--ladder-fresh` tries it"
        )
    })
}

/// What would serve the user's own flags at this length without any step: a card, more of them, or a smaller checkpoint.
fn other_hardware(situation: &Situation, context: u64) -> Vec<String> {
    let typed = situation.predict(&Plan::default());
    if situation.ladder.demands.budget.is_some_and(|budget| budget != Budget::Needed) {
        return vec!["a larger `--ladder-budget` would need fewer steps".into()];
    }
    let (ledger, is_quantized) = (&typed.ledger, situation.facts.is_quantized(situation.typed));
    if !ledger.knows_card_and_weights() {
        let hint =
            "use a quantized checkpoint (FP8 halves the weights; AWQ, GPTQ or NVFP4 leave under a third), or more GPUs";
        return vec![hint.into()];
    }
    let context = context.min(typed.knobs.max_len);
    let cache = situation.request_gib(context, &Plan::default()).unwrap_or(0.0).max(ledger.likely(Part::Target));
    let (weights, working) = (ledger.likely(Part::Weights), ledger.working().likely);
    let room = USABLE * ledger.likely(Part::Card) - working;
    let ranks = typed.knobs.split.tensor * typed.knobs.split.pipeline;
    let card = ((weights + working + cache) / USABLE).ceil();
    let card = (card > ledger.likely(Part::Card)).then(|| format!("a card of {card} GiB"));
    let times = (1..=8).map(|power| 1_u64 << power).find(|times| (weights + cache) / *times as f64 <= room);
    let gpus = times.filter(|_| card.is_some()).map(|times| {
        let (gpus, heads) = (times * ranks, situation.facts.model().map_or(0, |model| model.heads));
        let tensor = [8, 4, 2].into_iter().find(|size| *size <= gpus && heads.is_multiple_of(*size)).unwrap_or(1);
        let pipeline =
            if tensor < gpus { format!(" --{} {}", flag::PIPELINE_PARALLEL, gpus / tensor) } else { String::new() };
        format!("{gpus} such GPUs (`--{} {tensor}{pipeline}`)", flag::TENSOR_PARALLEL)
    });
    let free_room = room - situation.facts.others_gib();
    let smaller = FORMATS.iter().find(|(_, part)| !is_quantized && weights * part + cache <= free_room);
    let smaller = smaller.map(|(name, part)| {
        format!("{name} quantized checkpoint of about {:.0} GiB", (weights * part * ranks as f64).ceil())
    });
    let alone =
        (card.is_none() && situation.facts.others_gib() >= NEIGHBOUR_GIB).then(|| "this card to itself".to_owned());
    let ways: Vec<_> = [alone, card, gpus, smaller].into_iter().flatten().collect();
    let hint = format!("by estimate, {} tokens need no other step with {}", thousands(context), ways.join(", or "));
    Vec::from_iter((!ways.is_empty()).then_some(hint))
}
