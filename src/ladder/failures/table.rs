//! Every known failure: its sign, what it means, the advice, and where that is safe its cure.
//!
//! Of the cures that a log calls for, the first that can be taken is. Each row has a log in `tests/fixtures`.

use super::remedy::Setting::{self, Fixed};
use super::{Failure, Lasts, Need, Remedy, settings, signs};
use crate::detect::Cause::{self, FlagRejected, GpuBusy, Hang, HostMemory, KvCapacity, Other, Weights};
use crate::detect::{Diagnosis, Figure, Phase, Sign};
use crate::ladder::Loss;
use crate::vllm::{Feature, flag};

const NO_ALL_REDUCE: &[&str] = &["disable-custom-all-reduce"];
const ERRORS: &[Cause] = &[Other, FlagRejected];
const ANY_OOM: &[Cause] = &Cause::DEVICE_MEMORY;

#[rustfmt::skip]
pub const FAILURES: &[Failure] = &[
    // Failures with a cure.
    row(&[Other], |log| log.says("appears to be a URI") && log.says("VLLM_PORT"),
        "Kubernetes has set VLLM_PORT to a URI, as it does for a Service named vllm",
        "set `enableServiceLinks: false` in the pod, or rename the Service")
        .outside().cure(remedy("drop_port", settings::DROP_PORT, "nothing").shown()),
    row(&[Other], signs::is_hub_down,
        "the Hub is down or out of reach",
        "if the model is cached whole, set HF_HUB_OFFLINE=1; otherwise check the network, the proxy and HF_ENDPOINT")
        .outside().cure(remedy("offline", Fixed(&[("HF_HUB_OFFLINE", "1")], &[]), "any newer revision of the model, for this boot")
            .lasting(Lasts::OneBoot).needing(Need::CachedModel).shown()),
    row(&[Other], signs::is_cache_unwritable,
        "a cache folder cannot be written",
        "mount a writable volume there, or point HOME at one; VLLM_CACHE_ROOT, TRITON_CACHE_DIR and HF_HOME move single caches")
        .outside().cure(remedy("writable_cache", settings::WRITABLE_CACHE, "what the usual caches hold")
            .lasting(Lasts::OnThisMachine).needing(Need::WritableFolder).shown()),
    row(&[HostMemory], |log| log.shows(Sign::BuildKilled),
        "the host killed a kernel's compiler",
        "a lower MAX_JOBS runs fewer at once, and kernels from `vllm download-kernels` need none")
        .cure(remedy("fewer_jobs", settings::FEWER_JOBS, "the speed of the first start").by_degrees()),
    row(ERRORS, |log| log.shows(Sign::NeedsPinning) && log.shows(Sign::Wsl),
        "vLLM needs pinned memory, which it does not use under WSL2",
        "from 0.27 set VLLM_WSL2_ENABLE_PIN_MEMORY=1; before that, leave out `--cpu-offload-gb` and set VLLM_USE_V2_MODEL_RUNNER=0")
        .cure(remedy("pin_memory", Fixed(&[("VLLM_WSL2_ENABLE_PIN_MEMORY", "1")], &[]), "some of the RAM that Windows lets WSL2 pin")
            .since(Feature::PinningUnderWsl)),
    row(ERRORS, |log| log.says("custom_all_reduce.cu|custom_all_reduce.hip|custom_all_reduce_hip") || log.ran("custom_all_reduce.py"),
        "vLLM's custom all-reduce crashed",
        "pass `--disable-custom-all-reduce`; it cannot work with expandable_segments in PYTORCH_CUDA_ALLOC_CONF")
        .of_spreading().cure(remedy("no_custom_all_reduce", Fixed(&[], NO_ALL_REDUCE), "a little decode speed").losing(Loss::Capacity)),
    row(&[Hang, Other], signs::is_peer_to_peer_broken,
        "several GPUs stopped in NCCL's set-up, most often because peer-to-peer transfers do not work",
        "set NCCL_P2P_DISABLE=1 and pass `--disable-custom-all-reduce`; the lasting fix is to turn off ACS or the IOMMU in the BIOS")
        .of_spreading().cure(remedy("no_peer_to_peer", Fixed(&[("NCCL_P2P_DISABLE", "1")], NO_ALL_REDUCE), "speed, since the GPUs then talk through the host's RAM")
            .losing(Loss::Capacity).shown()),
    row(&[Other], signs::is_flashinfer_sampler_broken,
        "FlashInfer's sampler cannot be built or run here",
        "set VLLM_USE_FLASHINFER_SAMPLER=0, or install its kernels with `vllm download-kernels`")
        .cure(remedy("no_flashinfer_sampler", Fixed(&[("VLLM_USE_FLASHINFER_SAMPLER", "0")], &[]), "a little speed in top-p and top-k sampling")),
    row(&[Other], |log| log.says("DeepGEMM|deep_gemm|deepgemm") || log.ran("deep_gemm|deepgemm"),
        "DeepGEMM is missing or has failed",
        "set VLLM_USE_DEEP_GEMM=0, unless the model's sparse attention needs it")
        .cure(remedy("no_deep_gemm", Fixed(&[("VLLM_USE_DEEP_GEMM", "0")], &[]), "some speed with FP8 weights").losing(Loss::Capacity)),
    // The four hours are a guess. We end a stalled launch ourselves, so the limit need only be out of the way.
    row(&[Other], |log| log.says("Timed out waiting for engines to send|Timed out waiting for engine core|VLLM_ENGINE_READY_TIMEOUT_S") && !log.is_in_nccl_setup(),
        "vLLM's own limit on the engine's start ran out",
        "raise VLLM_ENGINE_READY_TIMEOUT_S above its default of 600")
        .outside().cure(remedy("longer_start", Fixed(&[("VLLM_ENGINE_READY_TIMEOUT_S", "14400")], &[]), "nothing")
            .since(Feature::EngineReadyTimeout)),
    row(&[Other], signs::is_compile_cache_bad,
        "code from the compile cache crashed, or could not be loaded",
        "remove `torch_compile_cache` from VLLM_CACHE_ROOT (by default ~/.cache/vllm), or set VLLM_DISABLE_COMPILE_CACHE=1")
        .cure(remedy("fresh_cache", settings::FRESH_CACHE, "the time of a compilation, at every boot until the damaged cache is removed")
            .lasting(Lasts::OneBoot).needing(Need::EmptyFolder).shown()),

    // The machine and the install.
    row(&[HostMemory, Other], |log| log.shows(Sign::SharedMemory),
        "/dev/shm is too small",
        "give Docker `--shm-size 8g` or `--ipc=host`, or mount a memory-backed emptyDir there in Kubernetes")
        .of_spreading(),
    row(&[Other], |log| log.says("NCCL error|ncclSystemError|ncclInternalError|ncclUnhandledCudaError|DistBackendError|Watchdog caught collective") || log.ran("pynccl"),
        "NCCL failed",
        "the first suspect is a small /dev/shm (`--shm-size 8g` or `--ipc=host`); NCCL_DEBUG=INFO shows the reason")
        .of_spreading(),
    row(&[Other], |log| log.says("Error 803|Error 804|unsupported display driver|forward compatibility was attempted"),
        "the image's CUDA compatibility library does not suit the host's driver",
        "take its `compat` folder out of LD_LIBRARY_PATH and /etc/ld.so.conf.d, or put the host's libcuda first")
        .outside(),
    row(&[Other], |log| log.says("driver on your system is too old|driver version is insufficient|unsupported toolchain|cudaErrorUnsupportedPtxVersion|cudaErrorInsufficientDriver"),
        "the NVIDIA driver is older than this build of vLLM needs",
        "update the driver, or install a build for the CUDA version that `nvidia-smi` shows")
        .outside(),
    row(&[Other], |log| log.says("Found no NVIDIA driver|No CUDA GPUs are available|No HIP GPUs are available|Failed to infer device type|libcuda.so.1: cannot open|Driver/library version mismatch|NVMLError_LibRmVersionMismatch|NVMLError_DriverNotLoaded|CUDA unknown error|Error 802|CUDA driver initialization failed"),
        "vLLM finds no working driver or GPU",
        "check `nvidia-smi`, give a container `--gpus all`, reboot after a driver's update, keep CUDA's `compat` folder out of LD_LIBRARY_PATH, and start the fabric manager on an NVSwitch machine")
        .outside(),
    row(&[Other], |log| log.says("no kernel image is available|cudaErrorNoKernelImageForDevice"),
        "this build has no kernel for the card",
        "install a build of vLLM and torch for its compute capability"),
    row(&[Other], |log| log.says("Failed to find C compiler|Python.h|InvalidCxxCompiler|No working C++ compiler|directory: 'gcc'|directory: 'cc'|directory: 'g++'|directory: 'c++'|/gcc', '|/cc', '"),
        "Triton and torch cannot compile their helpers",
        "install gcc, g++ and Python's headers (`build-essential` and `python3-dev` on Debian), or point CC at a compiler")
        .outside(),
    row(&[Other], |log| log.says("Could not find nvcc|directory: 'nvcc'|/bin/nvcc'|nvcc: not found|directory: 'ninja'|Ninja build failed|Ninja is required|CUDA_HOME") && !signs::is_flashinfer_sampler_broken(log),
        "a kernel cannot be built",
        "install ninja and a CUDA toolkit of torch's version and set CUDA_HOME, or install built kernels with `vllm download-kernels`"),
    row(&[Other], |log| log.says("CUDA driver error: device not ready") || log.says("device not ready|CUDA driver error: unknown") && log.shows(Sign::Wsl),
        "under WSL2 the driver fails in this way when torch maps expandable segments",
        "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False"),
    row(&[Other], |log| log.says("No space left on device|Disk quota exceeded"),
        "a disk is full",
        "free some of it, or move the caches with HF_HOME and VLLM_CACHE_ROOT")
        .outside(),
    row(&[Other], |log| log.shows(Sign::PortTaken) || log.says("has the port|listen on vLLM's address"),
        "another process has the port",
        "stop it, or choose another `--port`")
        .outside(),
    row(&[Other], signs::is_segfault,
        "a process of vLLM crashed in native code with a segmentation fault, which is no sign of too little RAM",
        "PYTHONFAULTHANDLER=1 shows where; check that the driver, torch and any kernels were built for one another"),
    row(&[Hang], |log| log.phase < Phase::Serving,
        "the start stopped making progress",
        "if it is only slow, raise `--ladder-stall-timeout` or `--ladder-spin-timeout`")
        .of_spreading(),

    // Settings that vLLM refuses.
    row(ERRORS, |log| log.says("is not valid for this configuration|Invalid attention backend|Unknown attention backend|elected backend|VLLM_ATTENTION_BACKEND|--attention-backend|Sinks are only supported in"),
        "vLLM refused the attention backend that was chosen",
        "drop `--attention-backend` and VLLM_ATTENTION_BACKEND, so that vLLM chooses one"),
    row(&[Other], |log| log.says("No valid attention backend"),
        "no attention backend suits this model on this card",
        "the error gives each one's reason; change the `--dtype`, `--block-size` or `--kv-cache-dtype` that it names"),
    row(ERRORS, |log| log.says("Bfloat16 is only supported on|does not support bfloat16|bfloat16 is not supported on|Feature '.bf16' requires"),
        "the card lacks bfloat16",
        "pass `--dtype half`")
        .outside(),
    row(ERRORS, |log| log.says("does not support float16|is not supported for quantization method"),
        "the model does not run in this type",
        "pass a `--dtype` that the error lists, or `--dtype float32` if the card lacks bfloat16"),
    row(ERRORS, |log| log.says("type fp8e4nv not supported|not supported for the current GPU. Minimum capability"),
        "the card lacks the type of these weights or of this cache",
        "drop `--kv-cache-dtype` and `--quantization`, or use a checkpoint in AWQ, GPTQ or 16 bits"),
    row(ERRORS, |log| log.shows(Sign::NeedsPinning) && !log.shows(Sign::Wsl),
        "vLLM needs pinned memory, and has none",
        "under WSL2 set VLLM_WSL2_ENABLE_PIN_MEMORY=1; otherwise leave out `--cpu-offload-gb` and set VLLM_USE_V2_MODEL_RUNNER=0"),
    row(ERRORS, |log| log.figure(Figure::MediaItemTokens).is_some(),
        "one image or video must fit a batch",
        "raise `--max-num-batched-tokens` to the item's size, which the error gives"),
    row(&[FlagRejected], |log| log.figure(Figure::MediaItemTokens).is_none() && !log.says("custom_all_reduce."),
        "vLLM refused a setting",
        "remove or change the one that the error names"),

    // Memory, where the fix is the user's to choose.
    row(&[HostMemory], |log| log.shows(Sign::SwapSpace),
        "the swap space does not fit the host's RAM",
        "lower `--swap-space`, which is taken for each GPU"),
    row(&[HostMemory], signs::is_short_of_ram,
        "the host's RAM ran out",
        "raise the memory limit, or lower `--cpu-offload-gb` (it takes up to twice its size in RAM) and `--mm-processor-cache-gb`"),
    row(&[HostMemory], |log| signs::is_short_of_ram(log) && log.shows(Sign::Killed) && !log.shows(Sign::KilledByKernel),
        "a SIGKILL usually comes from the kernel's OOM killer, but earlyoom or a person can send one too",
        "`journalctl -k` tells"),
    row(&[Weights], |log| log.shows(Sign::LoadsDraft) || log.ran("spec_decode/"),
        "the model itself fitted, and its draft did not",
        "drop `--speculative-config`, which costs far less speed than an offload, or allow the step smaller_draft")
        .like(&[("smaller_draft", flag::SPECULATION)]),
    row(&[KvCapacity], signs::is_cache_mostly_windows,
        "much of a request's cache does not follow its length, as when sliding windows hold whole batches",
        "a lower `--max-num-batched-tokens` may keep the whole context")
        .like(&[("smaller_batches", flag::BATCH)]),
    row(&[KvCapacity], signs::is_graph_estimate_to_blame,
        "vLLM's estimate of the CUDA graphs has taken what the cache lacks",
        "if it is too high, set VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS=0 and leave the graphs room beside the share"),
    row(ANY_OOM, signs::may_be_media,
        "smaller images and videos need less memory",
        "Qwen's models take `--mm-processor-kwargs '{\"max_pixels\": 1003520}'`, and `--language-model-only` drops them altogether")
        .like(&[("fewer_pixels", flag::MEDIA_PROCESSOR), ("text_only", flag::TEXT_ONLY)]),
    row(ANY_OOM, |log| log.shows(Sign::PromptLogprobs),
        "a request for prompt logprobs did this, since each of its tokens gets the whole vocabulary",
        "refuse such requests, or lower `--max-num-batched-tokens`")
        .like(&[("smaller_batches", flag::BATCH)]),
    row(ANY_OOM, |log| log.shows(Sign::WakingUp),
        "it could not wake up, because the memory that it gave back is in use",
        "free it before `/wake_up`"),
    row(&[Other], |log| log.shows(Sign::FlashInferWorkspace),
        "FlashInfer's fixed workspace is full, not the GPU",
        "lower `--max-num-seqs` or raise VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE"),
    row(&[GpuBusy], |log| log.shows(Sign::ProfilingRace),
        "another process freed memory while vLLM was measuring",
        "the same flags should work once it is steady"),
    row(&[GpuBusy], |log| !log.shows(Sign::ProfilingRace),
        "the card is in use",
        "stop the other process, or choose another card with CUDA_VISIBLE_DEVICES"),

    // Logs that lack the error.
    row(&[Cause::None], Diagnosis::is_in_nccl_setup,
        "the log ends in NCCL's set-up, where GPUs hang if peer-to-peer transfers do not work",
        "if it stays there, set NCCL_P2P_DISABLE=1 and pass `--disable-custom-all-reduce`"),
    row(&[Other], signs::has_lost_error,
        "this line only points at an earlier error, which is not here",
        "look above it in the whole log, and save both streams with `> vllm.log 2>&1`"),
    row(&[Other], |log| signs::has_lost_error(log) && log.phase > Phase::Starting,
        "if the log is whole, the engine was killed without a word, most often for the host's RAM",
        "see `journalctl -k`, or the pod's last state"),
];

const fn row(
    causes: &'static [Cause],
    sign: fn(&Diagnosis) -> bool,
    meaning: &'static str,
    advice: &'static str,
) -> Failure {
    Failure { meaning, advice, remedy: None, causes, sign, is_outside: false, is_of_spreading: false, like_steps: &[] }
}

impl Failure {
    const fn outside(self) -> Self {
        Self { is_outside: true, ..self }
    }

    const fn of_spreading(self) -> Self {
        Self { is_of_spreading: true, ..self }
    }

    const fn like(self, like_steps: &'static [(&'static str, &'static str)]) -> Self {
        Self { like_steps, ..self }
    }

    const fn cure(self, remedy: Remedy) -> Self {
        Self { remedy: Some(remedy), ..self }
    }
}

const fn remedy(step: &'static str, setting: Setting, gives_up: &'static str) -> Remedy {
    Remedy {
        step,
        setting,
        gives_up,
        loss: Loss::Nothing,
        lasts: Lasts::Anywhere,
        need: None,
        has_degrees: false,
        feature: None,
        is_shown: false,
    }
}

impl Remedy {
    const fn losing(self, loss: Loss) -> Self {
        Self { loss, ..self }
    }

    const fn lasting(self, lasts: Lasts) -> Self {
        Self { lasts, ..self }
    }

    const fn needing(self, need: Need) -> Self {
        Self { need: Some(need), ..self }
    }

    const fn since(self, feature: Feature) -> Self {
        Self { feature: Some(feature), ..self }
    }

    const fn by_degrees(self) -> Self {
        Self { has_degrees: true, ..self }
    }

    const fn shown(self) -> Self {
        Self { is_shown: true, ..self }
    }
}
