//! vLLM's line shapes and error messages, release by release.

use std::cell::RefCell;
use std::io::{Write, stderr, stdout};

use crate::World;
use crate::memory::{Failure, Place, Regime, Run};

thread_local! {
    static CAPTURED: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// What `work` logs on this thread, which is then not printed.
pub fn captured(work: impl FnOnce()) -> String {
    CAPTURED.set(Some(String::new()));
    work();
    CAPTURED.take().unwrap_or_default()
}

fn emit(mut stream: impl Write, text: &str) {
    CAPTURED.with_borrow_mut(|captured| match captured {
        Some(captured) => captured.push_str(text),
        None => drop(stream.write_all(text.as_bytes())),
    });
}

pub struct Log<'a> {
    pub world: &'a World,
    pub process: &'static str,
}

impl Log<'_> {
    fn prefix(&self) -> String {
        let tag = format!("({} pid={})", self.process, std::process::id());
        match self.world.minor() {
            ..10 => String::new(),
            10..=11 => format!("\x1b[1;36m{tag}\x1b[0;0m "),
            _ => format!("{tag} "),
        }
    }

    pub fn record(&self, level: &str, text: &str) {
        let place = if self.world.minor() < 8 { "engine.py:366]" } else { "[core.py:718]" };
        let lines: Vec<_> =
            text.lines().map(|line| format!("{}{level} 12-25 09:07:05 {place} {line}", self.prefix())).collect();
        emit(stdout(), &(lines.join("\r\n") + "\n"));
    }

    pub fn info(&self, text: &str) {
        if !self.world.is_quiet {
            self.record("INFO", text);
        }
    }

    /// From 0.32 what bypasses the logger has no prefix.
    pub fn raw(&self, text: &str) {
        let prefix = if self.world.minor() < 32 { self.prefix() } else { String::new() };
        let lines: Vec<_> = text.lines().map(|line| format!("{prefix}{line}\n")).collect();
        emit(stderr(), &lines.concat());
    }

    pub fn failure(&self, headline: &str, failure: &Failure, run: &Run) {
        if self.world.is_cryptic && matches!(failure, Failure::Oom { .. }) {
            return self.record("ERROR", "DeviceArenaError: the accelerator ran out of memory");
        }
        let text = traceback(&format!("run_engine_core {}", frames(failure, run)), &self.message(failure, run));
        self.record("ERROR", &format!("{headline}\n{text}"));
    }

    fn message(&self, failure: &Failure, run: &Run) -> String {
        let (total, minor) = (self.world.gpu.total_gib, self.world.minor());
        let hint = match (run.regime, run.after_warmup) {
            (Regime::Extensible, Some(_)) => {
                "The extensible KV cache already takes all device memory left after the model, its activations, CUDA graphs and warmup; decrease `max_model_len`."
            }
            (Regime::Extensible, None) => {
                "The extensible KV cache already takes all device memory left after the model and its activations; decrease `max_model_len`."
            }
            _ => "Try increasing `gpu_memory_utilization` or decreasing `max_model_len` when initializing the engine.",
        };
        match *failure {
            Failure::Refused(ref text) => format!("ValueError: {text}"),
            Failure::Busy { free, share } => format!(
                "ValueError: Free memory on device {}({free:.2}/{total:.2} GiB) on startup is less than desired GPU memory utilization ({share}, {:.2} GiB). Decrease GPU memory utilization or reduce GPU memory used by other processes.",
                if minor >= 14 { "cuda:0 " } else { "" },
                share * total
            ),
            Failure::Oom { place: Place::Device, .. } => "torch.AcceleratorError: CUDA error: out of memory".into(),
            Failure::Oom { tried, free, idle, .. } => {
                let own = total - self.world.gpu.neighbour_gib - free;
                format!(
                    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {}. GPU 0 has a total capacity of {total:.2} GiB of which {} is free. Including non-PyTorch memory, this process has {} memory in use. Of the allocated memory {} is allocated by PyTorch, and {} is reserved by PyTorch but unallocated. If reserved but unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation.",
                    size(tried),
                    size(free),
                    size(own),
                    size((own - idle - self.world.habits.context_gib).max(0.0)),
                    size(idle)
                )
            }
            Failure::NoBlocks => format!("ValueError: No available memory for the cache blocks. {hint}"),
            Failure::TooLong { estimate, .. } if minor < 8 => {
                format!(
                    "ValueError: The model's max seq len ({}) is larger than the maximum number of tokens that can be stored in KV cache ({estimate}). {hint}",
                    run.context
                )
            }
            Failure::TooLong { needed, available, estimate } => {
                let estimate = if estimate > 0 && minor > 8 {
                    format!("Based on the available memory, the estimated maximum model length is {estimate}. ")
                } else {
                    String::new()
                };
                let owner = if minor <= 20 { "models's" } else { "model's" };
                format!(
                    "ValueError: To serve at least one request with the {owner} max seq len ({}), ({needed:.2} GiB KV cache is needed, which is larger than the available KV cache memory ({available:.2} GiB). {estimate}{hint}",
                    run.context
                )
            }
            Failure::TooManyStates { seqs, blocks } => {
                format!(
                    "ValueError: max_num_seqs ({seqs}) exceeds available Mamba cache blocks ({blocks}). Each decode sequence requires one Mamba cache block, so CUDA graph capture cannot proceed. Please lower max_num_seqs to at most {blocks} or increase gpu_memory_utilization."
                )
            }
            Failure::KilledByKernel => unreachable!("the kernel leaves no message"),
        }
    }
}

fn size(gib: f64) -> String {
    if gib >= 1.0 { format!("{gib:.2} GiB") } else { format!("{:.2} MiB", gib * 1024.0) }
}

pub fn traceback(functions: &str, error: &str) -> String {
    let frame = |function| {
        format!(
            "  File \"/srv/venv/lib/python3.12/site-packages/vllm/v1/engine/core.py\", line 709, in {function}\n    return func(*args, **kwargs)\n           ^^^^^^^^^^^^^^^^^^^^^\n"
        )
    };
    format!(
        "Traceback (most recent call last):\n{}{error}",
        functions.split(' ').map(frame).collect::<Vec<_>>().concat()
    )
}

fn frames(failure: &Failure, run: &Run) -> &'static str {
    match failure {
        Failure::Busy { .. } | Failure::Oom { place: Place::Device, .. } => "__init__ _init_executor init_device",
        Failure::Refused(_) | Failure::KilledByKernel | Failure::Oom { place: Place::Weights, .. } => {
            "__init__ _init_executor load_model initialize_model create_weights"
        }
        Failure::Oom { place, .. } => match place {
            Place::Forward => "_initialize_kv_caches determine_available_memory profile_run _dummy_run forward",
            Place::Encoder => "_initialize_kv_caches determine_available_memory profile_run embed_multimodal forward",
            Place::ProfileSampler => {
                "_initialize_kv_caches determine_available_memory profile_run _dummy_sampler_run forward sample"
            }
            Place::TrialCapture => {
                "_initialize_kv_caches determine_available_memory profile_cudagraph_memory _dummy_run"
            }
            Place::Allocation => {
                "_initialize_kv_caches initialize_from_config initialize_kv_cache _allocate_kv_cache_tensors"
            }
            Place::Autotune => "_initialize_kv_caches compile_or_warm_up_model kernel_warmup _dummy_run",
            Place::Capture => "_initialize_kv_caches compile_or_warm_up_model capture_model _dummy_run forward",
            Place::WarmSampler => "_initialize_kv_caches compile_or_warm_up_model _dummy_sampler_run forward sample",
            _ => "run_busy_loop _process_engine_step step execute_model forward",
        },
        _ if run.after_warmup.is_some() => {
            "_initialize_kv_caches finalize_extensible_kv_cache _check_enough_kv_cache_memory"
        }
        _ => "_initialize_kv_caches get_kv_cache_configs _check_enough_kv_cache_memory",
    }
}
