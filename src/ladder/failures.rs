//! The failures that we know by their signs, and the advice for each.

use crate::detect::{Cause, Diagnosis, Figure, Phase, Sign, Site};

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
