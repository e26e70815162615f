//! What the functions named in a traceback say about where it happened.

use super::{Phase, Sign, Site};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Frame {
    /// The top of vLLM's engine or of a worker, which does not go on after an exception gets there.
    Entry,
    /// The top of a thread, whose process does go on.
    Thread,
    /// Encloses a whole phase.
    Encloses(Phase),
    /// Runs while profiling and again while warming up.
    DummySampler,
    WorkerLoop,
    Step,
    In(Site),
    /// Proves what a quiet log has no line for.
    Shows(Sign),
    CapacityCheck,
    PinsHostMemory,
    UpdatesMambaStates,
}

use Frame::{
    CapacityCheck, DummySampler, Encloses, Entry, In, PinsHostMemory, Shows, Step, Thread, UpdatesMambaStates,
    WorkerLoop,
};

/// Function names without leading underscores. Where phases nest, the outer one comes first and decides.
const FRAMES: &[(&str, Frame)] = &[
    ("run_busy_loop", Encloses(Phase::Serving)),
    ("run_engine_loop", Encloses(Phase::Serving)),
    ("process_engine_step", Encloses(Phase::Serving)),
    ("engine_step", Encloses(Phase::Serving)),
    ("wake_up", Encloses(Phase::Serving)),
    ("profile_cudagraph_memory", Encloses(Phase::GraphCapture)),
    ("determine_available_memory", Encloses(Phase::Profiling)),
    ("determine_num_available_blocks", Encloses(Phase::Profiling)),
    ("finalize_extensible_kv_cache", Encloses(Phase::FinalSizing)),
    ("extend_kv_cache", Encloses(Phase::FinalSizing)),
    ("run_kv_cache_sizing_warmup", Encloses(Phase::Warmup)),
    ("kernel_warmup", Encloses(Phase::Warmup)),
    ("warmup_kernels", Encloses(Phase::Warmup)),
    ("capture_model", Encloses(Phase::GraphCapture)),
    ("compile_or_warm_up_model", Encloses(Phase::Warmup)),
    ("profile_run", Encloses(Phase::Profiling)),
    ("load_model", Encloses(Phase::Weights)),
    ("initialize_model", Encloses(Phase::Weights)),
    ("create_weights", Encloses(Phase::Weights)),
    ("load_weights", Encloses(Phase::Weights)),
    ("process_weights_after_loading", Encloses(Phase::Weights)),
    ("transform_w_q", Encloses(Phase::Weights)),
    ("gptq_marlin_repack", Encloses(Phase::Weights)),
    ("gptq_marlin_moe_repack", Encloses(Phase::Weights)),
    ("awq_marlin_repack", Encloses(Phase::Weights)),
    ("awq_marlin_moe_repack", Encloses(Phase::Weights)),
    ("weight_loader", Encloses(Phase::Weights)),
    ("make_layers", Encloses(Phase::Weights)),
    ("init_device", Encloses(Phase::Device)),
    ("request_memory", Encloses(Phase::Device)),
    ("get_kv_cache_config", Encloses(Phase::KvSizing)),
    ("plan_kv_cache", Encloses(Phase::KvSizing)),
    ("initialize_from_config", Encloses(Phase::KvAllocation)),
    ("initialize_kv_cache", Encloses(Phase::KvAllocation)),
    ("allocate_kv_cache", Encloses(Phase::KvAllocation)),
    ("init_cache_engine", Encloses(Phase::KvAllocation)),
    ("create_engine_config", Encloses(Phase::Arguments)),
    ("profile_cudagraph_memory", Shows(Sign::TrialCapture)),
    ("finalize_extensible_kv_cache", Shows(Sign::Extensible)),
    ("extend_kv_cache", Shows(Sign::Extensible)),
    ("run_kv_cache_sizing_warmup", Shows(Sign::Extensible)),
    ("wake_up", Shows(Sign::WakingUp)),
    ("get_prompt_logprobs", Shows(Sign::PromptLogprobs)),
    ("compute_prompt_logprobs", Shows(Sign::PromptLogprobs)),
    ("torch_sdpa_wrapper", Shows(Sign::QuadraticEncoder)),
    ("vit_torch_sdpa_wrapper", Shows(Sign::QuadraticEncoder)),
    ("apply_sdpa", Shows(Sign::QuadraticEncoder)),
    ("load_draft_model", Shows(Sign::LoadsDraft)),
    ("load_eagle_model", Shows(Sign::LoadsDraft)),
    ("causal_conv1d_update", UpdatesMambaStates),
    ("check_enough_kv_cache_memory", CapacityCheck),
    ("dummy_sampler_run", DummySampler),
    ("dummy_pooler_run", DummySampler),
    ("embed_multimodal", In(Site::MediaEncoder)),
    ("get_multimodal_embeddings", In(Site::MediaEncoder)),
    ("execute_mm_encoder", In(Site::MediaEncoder)),
    ("process_image_input", In(Site::MediaEncoder)),
    ("process_video_input", In(Site::MediaEncoder)),
    ("dummy_sampler_run", In(Site::Sampler)),
    ("dummy_pooler_run", In(Site::Sampler)),
    ("sample", In(Site::Sampler)),
    ("compute_logits", In(Site::Sampler)),
    ("dummy_run", In(Site::Model)),
    ("forward", In(Site::Model)),
    ("cutlass_fused_moe", In(Site::Model)),
    ("fused_experts", In(Site::Model)),
    ("fused_marlin_moe", In(Site::Model)),
    ("maybe_offload_to_cpu", PinsHostMemory),
    ("device_loading_context", PinsHostMemory),
    ("offload_to_cpu_internal", PinsHostMemory),
    ("update_cpu_storage_from_param", PinsHostMemory),
    ("allocate_embedding_weight", PinsHostMemory),
    ("execute_model", Step),
    ("sample_tokens", Step),
    ("worker_busy_loop", WorkerLoop),
    ("worker_busy_loop", Entry),
    ("worker_main", Entry),
    ("run_engine_core", Entry),
    ("run_mp_engine", Entry),
    ("run_engine_loop", Entry),
    ("execute_method", Entry),
    ("bootstrap_inner", Thread),
];

/// The known functions in one traceback, or in a chain of them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Frames {
    seen: u128,
    any: bool,
    starts_a_process: bool,
}

impl Frames {
    /// Matches by prefix, because in a wrapped log the source line can run on after the name.
    pub fn add(&mut self, function: &str) {
        let function = function.trim_start_matches('_');
        // An import that fails has `<module>` too, but below the frame that caught it.
        let is_main = ["<module>", "run_module_as_main", "bootstrap"].iter().any(|name| function.starts_with(name));
        self.starts_a_process |= is_main && !self.any;
        self.any = true;
        // This one encloses every phase from profiling on, and so tells nothing.
        if function.starts_with("initialize_kv_caches") {
            return;
        }
        for (index, _) in FRAMES.iter().enumerate().filter(|(_, (name, _))| function.starts_with(name)) {
            self.seen |= 1 << index;
        }
    }

    fn iter(self) -> impl Iterator<Item = Frame> {
        FRAMES.iter().enumerate().filter(move |(index, _)| self.seen >> index & 1 == 1).map(|(_, (_, frame))| *frame)
    }

    fn has(self, wanted: Frame) -> bool {
        self.iter().any(|frame| frame == wanted)
    }

    pub fn exist(self) -> bool {
        self.any
    }

    pub fn reach_the_engine(self) -> bool {
        self.has(Entry) && !self.has(Thread)
    }

    /// Whether the exception ended some process, which may be a mere helper.
    pub fn end_a_process(self) -> bool {
        self.starts_a_process && !self.has(Thread)
    }

    pub fn end_a_thread(self) -> bool {
        self.has(Thread)
    }

    pub fn signs(self) -> impl Iterator<Item = Sign> {
        self.iter().filter_map(|frame| if let Shows(sign) = frame { Some(sign) } else { None })
    }

    pub fn check_capacity(self) -> bool {
        self.has(CapacityCheck)
    }

    pub fn update_mamba_states(self) -> bool {
        self.has(UpdatesMambaStates) && self.phase() != Some(Phase::Serving)
    }

    pub fn pin_host_memory(self) -> bool {
        self.has(PinsHostMemory)
    }

    pub fn phase(self) -> Option<Phase> {
        let enclosing = self.iter().find_map(|frame| if let Encloses(phase) = frame { Some(phase) } else { None });
        enclosing.or((self.has(WorkerLoop) && self.has(Step)).then_some(Phase::Serving))
    }

    pub fn run_dummy_sampler(self) -> bool {
        self.has(DummySampler)
    }

    pub fn site(self) -> Option<Site> {
        self.iter().find_map(|frame| if let In(site) = frame { Some(site) } else { None })
    }
}

const _: () = assert!(FRAMES.len() <= u128::BITS as usize);
