//! Every message that the detector knows, in one table.
//!
//! Patterns are matched against text with all white space removed, so that a message is found however it was
//! wrapped; spaces in a pattern are only for the reader. `{name}` captures a [`Figure`], and `{}` skips a number.

use std::sync::{LazyLock, OnceLock};

use regex::bytes::{Regex, RegexBuilder, RegexSet, RegexSetBuilder};

use super::{Cause, Figure, Figures, Phase, Sign};
use crate::vllm::flag;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Carries only a phase, a sign or figures.
    Note,
    /// One of the first lines of a launch.
    Banner,
    /// Shows that the server is still answering.
    Alive,
    /// Says that something failed and leaves the cause to an earlier line.
    Pointer,
    /// A pointer that is also a launch's last word.
    LastWord,
    /// An allocator's warning, which is the cause only if the launch then dies without another.
    OomWarning,
    Failure(Failure),
    /// Adds figures to a failure on the same line.
    Detail,
    /// Looks like trouble, and is none.
    Harmless,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The message names its cause, and vLLM never goes on after it.
    Named(Cause),
    /// vLLM refuses this flag. It is empty where the pattern covers several.
    Rejected(&'static str),
    /// The device ran out; frames or the phase tell the cause.
    Oom,
    /// The same, in words that we have not seen before.
    RewordedOom,
    HostOom,
    /// A shell reports a signal that means a lack of RAM, without saying that it hit vLLM rather than a helper.
    Signalled,
    /// Looks like one of the rows below it, and is not.
    Unrelated,
}

#[derive(Clone, Copy)]
pub struct Message {
    pattern: &'static str,
    pub role: Role,
    pub phase: Option<Phase>,
    pub sign: Option<Sign>,
    pub only_after: Option<Sign>,
}

const fn row(role: Role, pattern: &'static str) -> Message {
    Message { pattern, role, phase: None, sign: None, only_after: None }
}

const fn note(pattern: &'static str) -> Message {
    row(Role::Note, pattern)
}

const fn marker(phase: Phase, pattern: &'static str) -> Message {
    note(pattern).at(phase)
}

const fn sign(sign: Sign, pattern: &'static str) -> Message {
    note(pattern).sign(sign)
}

const fn failure(kind: Failure, pattern: &'static str) -> Message {
    row(Role::Failure(kind), pattern)
}

const fn named(cause: Cause, pattern: &'static str) -> Message {
    failure(Failure::Named(cause), pattern)
}

const fn rejected(flag: &'static str, pattern: &'static str) -> Message {
    failure(Failure::Rejected(flag), pattern)
}

const fn detail(pattern: &'static str) -> Message {
    row(Role::Detail, pattern)
}

impl Message {
    const fn at(self, phase: Phase) -> Self {
        Self { phase: Some(phase), ..self }
    }

    const fn sign(self, sign: Sign) -> Self {
        Self { sign: Some(sign), ..self }
    }

    const fn only_after(self, sign: Sign) -> Self {
        Self { only_after: Some(sign), ..self }
    }
}

/// Stands for the allocator variables where a rejection names no flag.
const ALLOCATOR: &str = "PYTORCH_CUDA_ALLOC_CONF";

/// Of the failures that match one line, the first counts.
#[rustfmt::skip]
const MESSAGES: &[Message] = &[
    // Progress.
    row(Role::Banner, r"vLLM (API)? server version \d|█ version \d|non-default args:|^args: Namespace\(|^usage: vllm").at(Phase::Arguments),
    note(r"Using max model len {max_seq_len}"),
    note(r"Chunked prefill is enabled with max_num_batched_tokens={batch_tokens}"),
    sign(Sign::Qwen2, r"Resolved architecture: Qwen2"),
    sign(Sign::Qwen3Vision, r"Resolved architecture: Qwen3\w*ForConditionalGeneration"),
    sign(Sign::GptOss, r"Resolved architecture: GptOss"),
    sign(Sign::Unquantized, r"LLM engine .* quantization=None"),
    sign(Sign::CannotPin, r"Using 'pin_memory=False' as WSL is detected"),
    sign(Sign::Wsl, r"WSL is detected|CUDA graphs on WSL2|microsoft-standard-WSL2|/usr/lib/wsl/"),
    marker(Phase::Device, r"Initializing an? (V[01])? LLM engine"),
    note(r"LLM engine .* max_seq_len={max_seq_len},"),
    sign(Sign::Cpu, r"LLM engine .* device_config=cpu|detected platform cpu|CPU KV cache size|Available memory on node"),
    sign(Sign::V0Engine, r"Initializing (an|a V0) LLM engine"),
    sign(Sign::FellBackToV0, r"--kv-cache-dtype is not supported by the V1 Engine\. Falling back"),
    sign(Sign::Unchunked, r"LLM engine .* (enable_chunked_prefill|chunked_prefill_enabled)=False"),
    sign(Sign::SeveralRanks, r"world_size=([2-9]|\d\d+) rank=\d+ local_rank|vLLM is using nccl=="),
    sign(Sign::HubUnreachable, r"Error retrieving (file list|safetensors).*(Server [Ee]rror|Too Many Requests|Max retries|[Cc]onnect|timed out|name resolution|not known)|Cannot connect to Hugging Face Hub"),
    sign(Sign::LoadsDraft, r"Loading draft(er)? model"),
    sign(Sign::LoadedCompileCache, r"Directly load (the|AOT)"),
    sign(Sign::Segfault, r"Segmentation fault|Segfault encountered|segfault at|SIGSEGV|status=11/SEGV|status=139|Failed core proc\(s\): \{[^}]*: -11|exit ?code:? (-11|139)"),
    marker(Phase::Weights, r"Starting to load model|Loading model from scratch|Loading \w+ checkpoint shards|Loading weights took"),
    note(r"Total CPU offloaded parameters: {offloaded_gib}"),
    sign(Sign::OffloadSkipped, r"CPU offloading skips weights|Not offloading .* left in the CPU offload budget"),
    marker(Phase::Profiling, r"(Model loading|Loading model weights) took {weights_gib} Gi?B"),
    marker(Phase::Profiling, r"Encoder cache will be initialized").sign(Sign::Multimodal),
    note(r"with a budget of {encoder_tokens} tokens, and profiled with {encoder_items}"),
    sign(Sign::ProfiledVideo, r"and profiled with \d+ video items"),
    marker(Phase::Profiling, r"Dynamo bytecode transform|torch\.compile t(akes|ook)|Initial profiling/warmup run took"),
    marker(Phase::GraphCapture, r"Profiling CUDA graph memory"),
    note(r"Estimated CUDA graph memory: {graphs_gib} GiB"),
    sign(Sign::GraphsEstimated, r"CUDA graph memory profiling is enabled"),
    sign(Sign::GraphsNotEstimated, r"CUDA graph memory profiling is disabled"),
    sign(Sign::NotExtensible, r"Disabling the extensible KV cache"),
    sign(Sign::Extensible, r"extensible KV cache (already takes|it defaults|is sized)|Memory after warmup:|Extended KV cache to"),
    marker(Phase::KvSizing, r"Available KV cache memory: (?<kv_first_gib>{kv_available_gib}) GiB"),
    marker(Phase::KvSizing, r"(Explicitly|Auto) set \({kv_available_gib}/{}\) GiB for KV cache"),
    marker(Phase::KvSizing, r"reserved {kv_available_gib} GiB memory for KV Cache as specified").sign(Sign::FixedCache),
    note(r"can use total_gpu_memory \({total_gib} GiB\)"),
    note(r"activation peak memory takes {activations_gib} GiB; the rest of the memory reserved for KV Cache is {kv_available_gib} GiB"),
    marker(Phase::KvAllocation, r"\x23 (GPU|cuda|rocm) blocks:"),
    marker(Phase::KvAllocation, r"KV cache size: {kv_tokens} tokens"),
    note(r"Maximum concurrency for {} tokens per request: {concurrency}x"),
    note(r"reduced (max_model_len)? from {fitted_from_len} to {fitted_len} (to fit|\()"),
    note(r"Lowering max_model_len from {fitted_from_len} to {fitted_len} for"),
    note(r"Auto-fit max_model_len: (using max_model_len=|full model context length) {fitted_len}"),
    marker(Phase::Warmup, r"Compile and warming up model for size|JIT kernel warmup starting"),
    marker(Phase::GraphCapture, r"Capturing (CUDA graph|cudagraphs)"),
    marker(Phase::Warmup, r"Graph capturing finished in {} secs(, took {graphs_gib} GiB)?"),
    marker(Phase::FinalSizing, r"Memory after warmup:").sign(Sign::AfterWarmup),
    note(r"{activations_gib} GiB kept for transient .* KV cache blocks \({kv_available_gib} GiB\) fit within the requested {budget_gib}"),
    note(r"Memory after warmup: {warm_free_gib} GiB free(, {committed_gib} GiB committed)?"),
    note(r"Free memory on device \({start_free_gib}/{total_gib} GiB\) on startup\. Desired"),
    note(r"Actual usage is ({} GiB for weight|{consumed_gib} GiB for consumed memory [^,]*), {activations_gib} GiB for peak activation"),
    marker(Phase::EngineUp, r"init engine \(profile, create kv cache"),
    marker(Phase::EngineUp, r"Starting vLLM (API)? server .*on").sign(Sign::AboutToListen),
    marker(Phase::Serving, r"Application startup complete|vLLM gRPC server started|server is ready to accept requests").sign(Sign::AboutToListen),
    row(Role::Alive, r#"Avg prompt throughput|"POST /(v\d|generate|pooling|classify|score|rerank|invocations)\S* HTTP/1\.1" 200"#).at(Phase::Serving),
    sign(Sign::Preempted, r"is preempted by|Preemptions: [1-9]"),
    sign(Sign::ShuttingDown, r"API server: shutdown triggered|Shutting down FastAPI HTTP server"),
    sign(Sign::ShuttingDown, r"EngineCore: trigger received signal").only_after(Sign::AboutToListen),
    row(Role::Harmless, r"resource_tracker: process died unexpectedly"),

    // Failures that vLLM words itself.
    named(Cause::GpuBusy, r"Free memory on device [\w:]* \({free_gib}/{total_gib} GiB\) on startup is less than").at(Phase::Device),
    named(Cause::GpuBusy, r"Available memory on node {} \({free_gib}/{total_gib} GiB\) on startup is less than").at(Phase::Device),
    detail(r"on startup is less than [^(]* \({share}, {budget_gib} GiB"),
    named(Cause::KvCapacity, r"on kv cache allocation is less than requested memory for kv \((-[\d.]+|0\.0+|0)/").sign(Sign::EmptyCache).at(Phase::KvSizing),
    named(Cause::GpuBusy, r"on kv cache allocation is less than requested memory for kv \({kv_requested_gib}/{budget_gib} GiB").at(Phase::KvSizing),
    named(Cause::KvAllocation, r"on kv cache allocation is less than requested memory for kv \({kv_requested_gib} GiB").at(Phase::KvAllocation),
    detail(r"Available memory on node {} \({free_gib}/{total_gib} GiB\)"),
    named(Cause::GpuBusy, r"Error in memory profiling\. Initial").sign(Sign::ProfilingRace).at(Phase::Profiling),
    named(Cause::Weights, r"Failed to load model - not enough GPU memory").at(Phase::Weights),
    named(Cause::KvCapacity, r"To serve at least one request with the model").at(Phase::KvSizing),
    detail(r"Try increasing `gpu_memory_utilization`").sign(Sign::CacheTooSmall),
    detail(r"max seq len \({max_seq_len}\)"),
    detail(r"\({kv_needed_gib} GiB KV cache is needed"),
    detail(r"larger than the available KV cache memory \({kv_available_gib} GiB"),
    detail(r"estimated maximum model length is {estimated_max_len}\."),
    detail(r"CUDA graphs and warmup|CUDA graph capture and warmup left").sign(Sign::AfterWarmup),
    named(Cause::KvCapacity, r"is larger than the maximum number of tokens that can be stored in KV cache (\({kv_tokens}\))?").at(Phase::KvSizing),
    named(Cause::KvCapacity, r"No available memory for the cache blocks|Cannot auto-fit max_model_len: not enough").sign(Sign::EmptyCache).at(Phase::KvSizing),
    named(Cause::KvCapacity, r"Externally held weights on device .* exceed the desired|GPU decoding reserves .* available for the KV cache").sign(Sign::EmptyCache),
    named(Cause::KvCapacity, r"The worker already uses {process_gib} GiB .* more than the {budget_gib} GiB").sign(Sign::Cpu).at(Phase::KvSizing),
    named(Cause::KvCapacity, r"max_num_seqs \({seqs}\) exceeds available Mamba cache blocks \({mamba_blocks}\)").at(Phase::KvSizing),
    failure(Failure::Oom, r"[Oo]ut of memory (occurred when|while) warming up (the)? (sampler|pooler)").at(Phase::Warmup),
    detail(r"with {seqs} dummy requests"),

    // Host memory.
    named(Cause::HostMemory, r"Insufficient space in /dev/shm|Error while creating shared memory segment|No space left on device.*/(psm_|dev/shm)").sign(Sign::SharedMemory),
    failure(Failure::HostOom, r"FAILED: \[code=137\]|'ninja'.* exit status 137|Killed signal terminated program|nvcc error .* signal 9").sign(Sign::BuildKilled),
    failure(Failure::Signalled, r"Bus error").sign(Sign::SharedMemory),
    failure(Failure::Signalled, r"^Killed$|\d Killed (vllm|python)").sign(Sign::Killed),
    named(Cause::HostMemory, r"Too large swap space").sign(Sign::SwapSpace),
    named(Cause::HostMemory, r"Killed process {} \((?i:vllm|python|ray|pt_main)|oom-kill:.*task=(?i:vllm|python|ray|pt_main)|killed by the OOM killer|result 'oom-kill'|OOMKilled").sign(Sign::KilledByKernel),
    named(Cause::HostMemory, r"killed due to (the node running low on memory|memory pressure)"),
    failure(Failure::Unrelated, r"^(Memory cgroup)? [Oo]ut of memory: Kill|^oom-kill:|invoked oom-killer"),
    failure(Failure::Oom, r"DefaultCPUAllocator: (can't allocate|not enough) memory").only_after(Sign::Cpu),
    failure(Failure::Oom, r"^MemoryError: (CUDA|HIP) out of memory").sign(Sign::CudaOom),
    failure(Failure::HostOom, r"DefaultCPUAllocator: (can't allocate|not enough) memory|Cannot allocate memory|std::bad_alloc|^MemoryError|ArrayMemoryError"),

    // Settings that vLLM refuses. The ladder undoes the step that made them.
    rejected("", r"error: (unrecognized arguments:|argument|ambiguous option:) .*(--max.model.len|--max.num.(seqs|batched)|memory.util|--kv.cache|--cpu.offload|enforce.eager|cuda.?graph|--limit.mm|language.model.only|--quantization|tensor.parallel|--swap.space|--compilation.config|custom.all.reduce)"),
    failure(Failure::Unrelated, r"No valid attention backend.*kv_cache_dtype[=:](auto|None)"),
    rejected(flag::CACHE_DTYPE, r"kv_cache_dtype not supported|does not support \w* (quantized)? kv-cache|FP8 KV cache (is not supported|is unsupported|not yet supported|on CPU requires)|is not supported with --kv-cache-dtype|kv-cache is not supported with fp8 checkpoints|type fp8e4nv not supported|for fp8_ds_mla|not supported by the CPU attention backend on this host|(?i:unsupported|unknown|invalid) (data type of)? kv.?cache"),
    rejected(flag::CACHE_DTYPE, r"(?i)(fp8|int8|quantized)\w* KV.?cache (dtype)? (requires|needs|(is)? only supported|(is)? not (yet|currently)? (supported|implemented))|(fp8|int8) KV.?cache (mode requires|does not support)|with an (fp8|int8) KV.?cache requires|(does|do) not support (an)? (fp8|int8)\w* KV.?cache"),
    rejected(flag::CACHE_DTYPE, r"CPU backend only supports V1").only_after(Sign::FellBackToV0),
    rejected(flag::BATCH, r"max_num_batched_tokens \({}\) is smaller than max_model_len").sign(Sign::Unchunked),
    rejected(flag::BATCH, r"must be greater than or equal to max_num_seqs|is larger than max_num_batched_tokens|Chunked prefill is disabled, but one step fits only|Consider increasing max_num_batched_tokens or|Prefill chunks aligned to \d+ tokens need|Increase max_num_batched_tokens to accommodate"),
    rejected("max-loras", r"requires max_cpu_loras == max_loras"),
    rejected("mamba-ssm-cache-dtype", r"Stochastic rounding for Mamba cache requires"),
    rejected(flag::TEXT_ONLY, r"--language-model-only is incompatible with"),
    detail(r"max_tokens_per_mm_item \({media_item_tokens}\) is larger than max_num_batched_tokens \({batch_tokens}\)"),
    rejected(flag::CONTEXT, r"is greater than the derived max_model_len|cannot be greater than the max_model_len|cannot be larger than target_max_model_len"),
    rejected(flag::SEQS, r"cannot be greater than max_num_seqs"),
    rejected(flag::EAGER, r"Adaptive verification requires full CUDA graphs"),
    rejected(flag::OFFLOAD, r"CPU offloading requires uva").sign(Sign::NeedsPinning),
    rejected(flag::DECODE_CONTEXT_PARALLEL, r"must be divisible by dcp_size|Decode context parallelism for GQA|decode-context-parallel-size` \(\d+\) exceeds"),
    rejected(flag::LORA_RANK, r"is greater than max_lora_rank"),
    rejected(flag::TENSOR_PARALLEL, r"must be divisible by tensor parallel size|is larger than the number of available GPUs|Error: \d+ is not divisible by \d|is not divisible by weight quantization block"),
    rejected(flag::PIPELINE_PARALLEL, r"Pipeline parallelism is (not supported|only supported)"),
    rejected(flag::OFFLOAD, r"when CPU weight offloading is enabled|does not support CPU offload"),
    rejected(flag::QUANTIZATION, r"Quantization method specified in the model config|Unknown quantization method|is not supported for the current GPU\. Minimum capability|quantization is currently not supported in|Cannot find the config file for|no longer supports online quantization"),
    rejected(flag::MAX_CAPTURE, r"(capture|graph).sizes?.* are mutually exclusive|customized max_cudagraph_capture_size|No valid cudagraph sizes after rounding|cannot be combined with the prefill and decode CUDA graph"),
    rejected(ALLOCATOR, r"Expandable segments are not compatible|is incompatible with PYTORCH_\w*ALLOC_CONF|custom_all_reduce\.cuh:\d+ 'invalid argument'"),
    rejected(flag::SHARE, r"GPU memory utilization must be less than"),

    // Failures that libraries word.
    failure(Failure::Unrelated, r"Address already in use").sign(Sign::PortTaken),
    failure(Failure::Unrelated, r"No space left on device|Disk quota exceeded|(Connect|Connection|HTTP|Safetensor)Error|valid model identifier|Repository Not Found").sign(Sign::Surroundings),
    failure(Failure::Unrelated, r"UVA is not available").sign(Sign::NeedsPinning),
    failure(Failure::Unrelated, r"Cuda error .*custom_all_reduce\S*:\d+ '[^o]|Watchdog caught collective operation timeout"),
    failure(Failure::Unrelated, r"in memory space [sv]mem"),
    failure(Failure::Unrelated, r"Buffer overflow when allocating memory for").sign(Sign::FlashInferWorkspace),
    failure(Failure::Unrelated, r"out of resource: shared memory|Workspace is locked|(^vllm|\.py|\.main) (serve)?: error:|Segmentation fault|Segfault encountered|terminate called after|Illegal instruction|Fatal Python error|double free or corruption"),
    row(Role::OomWarning, r"NCCL WARN .*out of memory|Cuda failure .*'out of memory'").sign(Sign::NcclOom),
    row(Role::OomWarning, r"memory allocation failed with OOM|memory mapping failed with OOM|OOM detected, falling back"),
    failure(Failure::Oom, r"NCCL error.*unhandled cuda error").only_after(Sign::NcclOom),
    failure(Failure::Oom, r"(CUDA|HIP|[XN]PU) out of memory|(CUDA|HIP|CUDART) (driver)? [Ee]rror: out of memory|UR_RESULT_ERROR_OUT_OF_(RESOURCES|DEVICE)|Triton Error \[(CUDA|HIP)\]: .*out of memory|(CU|HIP)BLAS_STATUS_ALLOC_FAILED|CUDNN_STATUS_ALLOC_FAILED|GPU driver error 2:|CUDA_ERROR_OUT_OF_MEMORY|hipErrorOutOfMemory|NVML_SUCCESS == r INTERNAL ASSERT FAILED.*CachingAllocator").sign(Sign::CudaOom),
    detail(r"Tried to allocate (?<tried_gib>[\d.]+([KMGT]iB|bytes))"),
    detail(r"total capac[it]+y of (?<total_gib>[\d.]+[MGT]iB) of which (?<free_gib>[\d.]+([KMGT]iB|bytes)) is free"),
    detail(r"; (?<total_gib>[\d.]+GiB) total capacity; (?<allocated_gib>[\d.]+[MG]iB) already allocated;"),
    detail(r"; (?<free_gib>[\d.]+([KMG]iB|bytes)) free;"),
    detail(r"this process has (?<process_gib>[\d.]+[MGT]iB) memory in use"),
    detail(r"allocated memory (?<allocated_gib>[\d.]+([KMGT]iB|bytes)) is allocated"),
    detail(r"and (?<reserved_unallocated_gib>[\d.]+([KMGT]iB|bytes)) is reserved by PyTorch but"),
    failure(Failure::RewordedOom, r"(?i)out[-_]?of[-_]?(device|gpu)?[-_]?memory|(not enough|insufficient|exhausted) (free)? (gpu|device|cuda|video)? (memory|vram)|(memory|vram|hbm) (pool)? (is|was)? exhausted|(failed|unable) to allocate .*(gpu|device|cuda)|RESOURCE_EXHAUSTED|(?-i:(^|[^A-Z])OOM([^A-Z]|E|$))"),
    // pydantic gives the reason on the line below its error.
    failure(Failure::Unrelated, r"^(Value error|Assertion failed),"),

    // Lines that only point at an earlier one.
    row(Role::LastWord, r"Failed core proc\(s\): \{[^}]*: -9").sign(Sign::Killed),
    row(Role::LastWord, r"Failed core proc\(s\): \{[^}]*: -7").sign(Sign::SharedMemory),
    row(Role::LastWord, r"Engine core initialization failed|Engine process failed to start|Main process exited, code=\w+, status=[1-9]"),
    row(Role::Pointer, r"died (unexpectedly)?.*exit ?code:? -9|status=9/KILL").sign(Sign::Killed),
    row(Role::Pointer, r"EngineCore (failed to start|encountered a|hit an exception)|WorkerProc (failed|hit an exception|initialization failed)|died unexpectedly|engine core exited unexpectedly|EngineDeadError|Error executing method|Worker failed with error"),
];

static SET: LazyLock<RegexSet> = LazyLock::new(|| {
    let patterns = MESSAGES.iter().map(|message| expand(message.pattern));
    let mut builder = RegexSetBuilder::new(patterns);
    // A cache that overflows makes matching 40 times slower; the overhead benchmark shows it.
    builder.unicode(false).ignore_whitespace(true).dfa_size_limit(2 << 20).build().expect("the table is valid")
});

/// Most rows never match in a given log, so each is compiled on first use.
static COMPILED: [OnceLock<Regex>; MESSAGES.len()] = [const { OnceLock::new() }; MESSAGES.len()];

fn expand(pattern: &str) -> String {
    const NUMBER: &str = r"-?\d+(?:,\d\d\d)*(?:\.\d+)?";
    let mut expanded = String::new();
    let mut rest = pattern;
    while let Some((before, after)) = rest.split_once('{') {
        expanded.push_str(before);
        rest = if let Some((name, after)) = after.split_once('}').filter(|_| !before.ends_with('\\')) {
            let group = if name.is_empty() { ":".into() } else { format!("<{name}>") };
            expanded.extend(["(?", &group, NUMBER, ")"]);
            after
        } else {
            expanded.push('{');
            after
        };
    }
    expanded + rest
}

pub struct Match(usize);

pub fn matches(squeezed: &[u8]) -> Vec<Match> {
    SET.matches(squeezed).into_iter().map(Match).collect()
}

impl Match {
    pub fn message(&self) -> &'static Message {
        &MESSAGES[self.0]
    }

    pub fn read_figures(&self, squeezed: &[u8], figures: &mut Figures) {
        let regex = COMPILED[self.0].get_or_init(|| {
            let mut builder = RegexBuilder::new(&expand(self.message().pattern));
            builder.unicode(false).ignore_whitespace(true).build().expect("the table is valid")
        });
        let Some(captures) = regex.captures(squeezed) else { return };
        for name in regex.capture_names().flatten() {
            if let (Ok(figure), Some(text)) = (name.parse::<Figure>(), captures.name(name)) {
                figures.read(figure, &String::from_utf8_lossy(text.as_bytes()));
            }
        }
    }

    pub fn has_figures(&self) -> bool {
        self.message().pattern.contains(['{', '<'])
    }
}
