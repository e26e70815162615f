//! Words for when the ladder can do no more: what is missing, and what would help.

use super::climb::NEIGHBOUR_GIB;
use super::ground::Ground;
use super::setup::Setup;
use super::step::Move;
use super::steps::{cap_context, cpu_offload, quantize, tensor_parallel, text_only};
use super::usage::Usage;
use super::{Attempt, Decision, Ending, Verdict};
use crate::detect::{Cause, Diagnosis, Sign};
use crate::text::{self, thousands};
use crate::vllm::{Flags, flag};

/// Cures that no step applies.
pub fn beyond_the_ladder(log: &Diagnosis) -> Vec<String> {
    let is_short_of_device = matches!(log.cause, Cause::Activations | Cause::KvCapacity | Cause::RuntimeOom);
    let is_short_of_ram =
        log.cause == Cause::HostMemory && !log.shows(Sign::SharedMemory) && !log.shows(Sign::SwapSpace);
    let is_multimodal = log.shows(Sign::Multimodal) || log.site == Some(crate::detect::Site::MediaEncoder);
    [
        (log.shows(Sign::SharedMemory), "/dev/shm is too small: give Docker `--shm-size 8g` or `--ipc=host`, or mount a memory-backed emptyDir there in Kubernetes"),
        (log.shows(Sign::SwapSpace), "lower `--swap-space`, which reserves host RAM for each GPU"),
        (is_short_of_ram, "raise the memory limit, or lower `--cpu-offload-gb` (it takes about twice its size in RAM) and `--mm-processor-cache-gb`"),
        (is_short_of_ram && !log.shows(Sign::KilledByKernel) && log.shows(Sign::Killed), "a SIGKILL usually comes from the kernel's OOM killer, but earlyoom or a person can send one too; `journalctl -k` tells"),
        (is_short_of_device && is_multimodal, "smaller images need less memory: try `--mm-processor-kwargs '{\"max_pixels\": 1003520}'`"),
        (log.shows(Sign::FlashInferWorkspace), "FlashInfer's fixed workspace is full, not the GPU: lower `--max-num-seqs` or raise VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE"),
        (log.shows(Sign::PortTaken) && log.cause == Cause::Other, "another process has the port: stop it, or choose another `--port`"),
        (log.shows(Sign::ProfilingRace), "another process freed memory while vLLM was measuring; the same flags should work once it is steady"),
        (log.cause == Cause::GpuBusy && !log.shows(Sign::ProfilingRace), "stop the other process, or choose another card with CUDA_VISIBLE_DEVICES"),
        (log.cause == Cause::FlagRejected, "remove or change the setting that the error names"),
    ]
    .into_iter()
    .filter(|(applies, _)| *applies).map(|(_, hint)| hint.to_owned())
    .collect()
}

/// A failure that no change of flags treats.
pub(super) fn untreatable(log: &Diagnosis) -> Verdict {
    let (ending, reason) = match log.cause {
        Cause::HostMemory if log.shows(Sign::SharedMemory) => (Ending::TryLater, "/dev/shm ran out"),
        Cause::HostMemory => (Ending::TryLater, "host memory ran out"),
        Cause::GpuBusy => (Ending::TryLater, "another process is using the GPU"),
        _ if log.shows(Sign::PortTaken) => (Ending::TryLater, "another process has the port"),
        Cause::FlagRejected => (Ending::VllmsOwn, "vLLM refused one of your settings"),
        _ => (Ending::VllmsOwn, "vLLM failed for a reason other than memory"),
    };
    Verdict { ending, reason: reason.into(), missing_gib: None, hints: beyond_the_ladder(log) }
}

pub(super) fn launches_used_up(launches: u32, next: &Attempt, log: &Diagnosis) -> Verdict {
    let hint = format!("raise `--ladder-max-launches`; the next would have had {}", changed_flags(next));
    let reason = format!("the limit of {} is used up", text::launches(launches));
    Verdict {
        ending: Ending::DoesNotFit,
        reason,
        missing_gib: None,
        hints: [vec![hint], beyond_the_ladder(log)].concat(),
    }
}

pub(super) fn for_one_node(alone: Decision) -> Verdict {
    let reason = "this is one node of several, and cannot change its flags alone".to_owned();
    match alone {
        Decision::Launch(next) => {
            let ending = if next.changes.iter().all(|change| change.cause == Cause::GpuBusy) {
                Ending::TryLater
            } else {
                Ending::DoesNotFit
            };
            Verdict {
                ending,
                reason,
                missing_gib: None,
                hints: vec![format!("restart every node with {}", changed_flags(&next))],
            }
        }
        Decision::Stop(verdict) => Verdict { reason: format!("{reason}; {}", verdict.reason), ..verdict },
    }
}

fn changed_flags(attempt: &Attempt) -> String {
    let settings: Vec<_> = attempt.changes.iter().map(super::Change::setting).collect();
    if settings.is_empty() { "the same flags".into() } else { format!("`{}`", settings.join(" ")) }
}

pub(super) fn out_of_steps(ground: Ground, log: &Diagnosis, missing_gib: Option<f64>, launches: u32) -> Verdict {
    let others = ground.facts.others_gib();
    let blames_neighbour =
        log.cause == Cause::GpuBusy || others >= NEIGHBOUR_GIB && missing_gib.is_none_or(|missing| missing <= others);
    let reason = match (blames_neighbour, launches) {
        (true, _) if others > 0.0 => format!("it does not fit while other processes hold {others:.1} GiB of the card"),
        (true, _) => "it does not fit while another process holds memory".into(),
        (false, 0) => "it cannot fit, whichever steps are taken".into(),
        (false, _) => "it does not fit, and no step is left that would help".into(),
    };
    Verdict {
        ending: if blames_neighbour { Ending::TryLater } else { Ending::DoesNotFit },
        reason,
        missing_gib: missing_gib.map(|gib| text::round(gib, 2).max(0.01)),
        hints: [what_would_fit(ground, log, missing_gib), beyond_the_ladder(log)].concat(),
    }
}

/// The user's own setting that stands in the way, which the ladder may not raise.
pub fn users_ceiling(typed: &Flags, cause: Cause) -> Option<String> {
    let is_cache_fixed = typed.has(flag::CACHE_BYTES) || typed.has("num-gpu-blocks-override");
    let setting = match typed.float(flag::SHARE) {
        _ if cause != Cause::KvCapacity => return None,
        _ if is_cache_fixed => "you fixed the cache size".into(),
        Some(share) if share < 0.9 => format!("you set `--{} {share}`", flag::SHARE),
        _ => return None,
    };
    Some(format!("{setting}, and the ladder never raises your values: raise it if the memory is free"))
}

fn what_would_fit(ground: Ground, log: &Diagnosis, missing_gib: Option<f64>) -> Vec<String> {
    let (facts, ladder, typed) = (ground.facts, ground.ladder, ground.setup([]));
    let lacks = |step| ladder.position(step).is_none();
    // Before any launch, weights that the card can hold leave the cache as the obstacle.
    let do_weights_load = Usage::of(&typed, facts).weights < facts.total_gib() - facts.others_gib();
    let cause = if log.cause == Cause::None && do_weights_load { Cause::KvCapacity } else { log.cause };
    let mut hints = Vec::from_iter(users_ceiling(ground.typed, cause));
    if !ladder.keep.is_empty() {
        hints.push(format!(
            "let the ladder change {}",
            ladder.keep.iter().map(|flag| format!("`--{flag}`")).collect::<Vec<_>>().join(", ")
        ));
    }
    let at_floor = Usage::of(&Setup { context: ladder.min_context.min(typed.context), ..typed.clone() }, facts);
    if !lacks(&cap_context::STEP) && missing_gib.is_some_and(|missing| missing < at_floor.request) {
        hints.push(format!(
            "a context below the floor of {} may fit: lower `--ladder-min-context`",
            thousands(ladder.min_context)
        ));
    }
    let is_cache_too_small =
        typed.fixed_cache_gib.is_some_and(|gib| log.cause != Cause::None || gib < at_floor.request);
    if is_cache_too_small && cause == Cause::KvCapacity || cause == Cause::GpuBusy || facts.is_cpu() {
        return hints;
    }
    hints.extend(other_hardware(ground, &typed, &at_floor));
    if lacks(&cpu_offload::STEP) {
        hints.push("the `cpu_offload` step keeps part of the weights in host RAM, at much lower speed".into());
    } else if let Some(free) = facts.host_free_gib.filter(|_| facts.offload_frees_memory()) {
        hints.push(format!("offload takes about twice its size in host RAM, of which {free:.0} GiB are free"));
    }
    let quantized = Usage::of(&Setup { quantizes: true, ..typed.clone() }, facts);
    let optional = [
        (&tensor_parallel::STEP, facts.idle_gpus.is_none_or(|idle| idle > ground.typed.ranks())),
        (&quantize::STEP, !is_quantized(ground) && quantized.weights < facts.total_gib()),
        (&text_only::STEP, facts.is_multimodal()),
    ];
    let optional: Vec<_> = optional
        .iter()
        .filter(|(step, applies)| *applies && lacks(step))
        .map(|(step, _)| format!("`{}`", step.name))
        .collect();
    if !optional.is_empty() {
        hints.push(format!("`--ladder-config anything` also tries {}", optional.join(", ")));
    }
    hints
}

fn is_quantized(ground: Ground) -> bool {
    ground.typed.has(flag::QUANTIZATION)
        || ground.facts.checkpoint.as_ref().is_some_and(|model| model.architecture.is_quantized)
}

fn other_hardware(ground: Ground, typed: &Setup, at_floor: &Usage) -> Vec<String> {
    let facts = ground.facts;
    let Some(weights) = facts.weights_gib() else {
        return vec![
            "use a quantized checkpoint (FP8 halves the weights; AWQ, GPTQ or NVFP4 leave under a third), or more GPUs"
                .into(),
        ];
    };
    let room = 0.92 * facts.total_gib() - at_floor.request - 1.0;
    let ranks = (typed.tensor_parallel * typed.pipeline_parallel) as f64;
    let formats = [("an FP8", 0.55), ("a 4-bit (AWQ, GPTQ or NVFP4)", 0.32)];
    let smaller = formats.iter().find(|(_, part)| !is_quantized(ground) && weights * part / ranks <= room);
    let smaller = smaller.map(|(name, part)| {
        format!("{name} quantized checkpoint would fit, at about {:.0} GiB of weights", weights * part)
    });
    let heads = facts.checkpoint.as_ref().map_or(0, |model| model.architecture.heads);
    let gpus = (1..=8).map(|power| 1_u64 << power).find(|gpus| *gpus as f64 > ranks && weights / *gpus as f64 <= room);
    let gpus = gpus.map(|gpus| {
        let tensor = (0..=3)
            .rev()
            .map(|power| 1 << power)
            .find(|size| *size <= gpus && heads.is_multiple_of(*size))
            .unwrap_or(1);
        let pipeline =
            if tensor < gpus { format!(" --{} {}", flag::PIPELINE_PARALLEL, gpus / tensor) } else { String::new() };
        format!("{gpus} such GPUs would hold it: `--{} {tensor}{pipeline}`", flag::TENSOR_PARALLEL)
    });
    smaller.into_iter().chain(gpus).collect()
}

/// The value that a move's flag has in the user's command, or by default where that is sure.
pub(super) fn replaced_value(taken: &Move, ground: Ground, typed: &Setup) -> Option<String> {
    let flags = Flags::parse(&taken.args);
    let (name, _) = flags.iter().next().filter(|_| flags.iter().count() == 1 && !taken.is_in(ground.typed))?;
    let are_defaults_sure = ground.facts.has_large_defaults().1;
    let default = match name {
        flag::CONTEXT => typed.knows_context.then(|| typed.context.to_string()),
        flag::SHARE => ground.facts.default_share(ground.typed).map(|share| share.to_string()),
        flag::SEQS => are_defaults_sure.then(|| typed.seqs.to_string()),
        flag::BATCH => are_defaults_sure.then(|| typed.batch.to_string()),
        _ => None,
    };
    ground.typed.text(name).filter(|value| value.len() <= 16).map(str::to_owned).or(default)
}
