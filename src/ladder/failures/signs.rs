//! The signs that take more than a line of the table.

use crate::detect::Cause::{Activations, KvCapacity, Other};
use crate::detect::{Diagnosis, Figure, Phase, Sign, Site};

/// Real graphs seldom take more. It is a guess.
const LARGE_GRAPHS_GIB: f64 = 3.0;

pub fn is_hub_down(log: &Diagnosis) -> bool {
    let is_down = log.says(
        "Server Error|Server error '5|Too Many Requests|couldn't connect to|LocalEntryNotFoundError|Max retries exceeded|\
         ConnectError|ConnectionError|ConnectTimeout|ReadTimeout|ProxyError|RemoteProtocolError|name resolution",
    );
    let is_of_hub = log.ran("huggingface_hub|transformers/utils/hub|repo_utils")
        || log.says("huggingface|HfHubHTTPError|/api/models/|/resolve/");
    // vLLM takes a failed listing for an empty repository.
    let follows = log.shows(Sign::HubUnreachable) && log.says("Invalid repository ID|Could not detect config format");
    let is_refusal = log.says(
        "401 Client|403 Client|403 Forbidden|GatedRepoError|RepositoryNotFoundError|RevisionNotFoundError|\
         OfflineModeIsEnabled|outgoing traffic has been disabled",
    );
    (is_down && is_of_hub || follows) && !is_refusal
}

pub fn is_cache_unwritable(log: &Diagnosis) -> bool {
    let makes_folder = log.ran("in makedirs|in mkdir");
    let is_denied = log.says("Read-only file system|Permission denied|PermissionError")
        || makes_folder && log.says("Not a directory|No such file or directory");
    let is_cache = log.says("/.cache|/.triton|/.config|/.tilelang|torchinductor|torch_compile_cache|/huggingface")
        || makes_folder
            && log.ran(
                "triton/|flashinfer/|huggingface_hub/|transformers/|_inductor/|vllm/compilation/|all_reduce_utils",
            );
    is_denied && is_cache && !log.says("No space left")
}

pub fn is_peer_to_peer_broken(log: &Diagnosis) -> bool {
    match log.cause {
        Other => {
            log.says("peer access is not supported|peer mapping resources exhausted")
                || log.is_in_nccl_setup() && log.says("Watchdog caught collective|Timed out waiting for engine")
        }
        _ => log.is_in_nccl_setup(),
    }
}

pub fn is_flashinfer_sampler_broken(log: &Diagnosis) -> bool {
    log.ran("flashinfer/sampling.py|in flashinfer_sample")
        || log.ran("topk_topp_sampler.py") && (log.ran("flashinfer/") || log.says("flashinfer|FlashInfer"))
        || log.says("cached_ops/sampling|FlashInfer top-p/top-k sampling unavailable")
}

pub fn is_compile_cache_bad(log: &Diagnosis) -> bool {
    let names_cache =
        log.says("torch_compile_cache|torch_aot_compile|torchinductor_|inductor_cache|triton_cache|/.triton/");
    let fails_to_load = log.says("corrupted compilation artifact|failed to get the hash of the compiled graph")
        || log.ran("compiler_interface.py in load|backends.py in load|backends.py in initialize_cache|standalone_compile.py in load|caching.py in deserialize|caching.py in load")
        || names_cache && log.says("Failed to import|file too short|invalid ELF header|FileNotFoundError|SyntaxError|Stale file handle")
        || log.ran("triton/runtime/cache.py|triton/compiler/compiler.py|_inductor/codecache.py|autotune_cache.py")
            && log.says("JSONDecodeError|UnpicklingError|EOFError|UnicodeDecodeError");
    let runs_cached_code = log.ran(
        "torch_compile_cache|torchinductor_|torch/_inductor/|aot_compile|vllm/compilation/caching.py|piecewise_backend",
    );
    let crashes =
        runs_cached_code || names_cache || is_segfault(log) || log.says("illegal memory access|illegal instruction");
    let is_starting = log.phase < Phase::EngineUp;
    (fails_to_load || log.shows(Sign::LoadedCompileCache) && crashes && is_starting)
        && !is_cache_unwritable(log)
        && !log.says("No space left")
}

pub fn is_segfault(log: &Diagnosis) -> bool {
    log.shows(Sign::Segfault) && (log.is_only_a_pointer || !log.trace.has_frames())
        || log.says("Segmentation fault|SIGSEGV|killed by signal 11|exited with code 139")
}

pub fn has_lost_error(log: &Diagnosis) -> bool {
    log.shows(Sign::LostError) && !is_segfault(log)
}

pub fn is_short_of_ram(log: &Diagnosis) -> bool {
    ![Sign::SharedMemory, Sign::SwapSpace, Sign::BuildKilled].into_iter().any(|sign| log.shows(sign))
}

pub fn may_be_media(log: &Diagnosis) -> bool {
    let is_unplaced = matches!(log.cause, Activations | KvCapacity) && log.site.is_none();
    log.site == Some(Site::MediaEncoder) || log.shows(Sign::Multimodal) && is_unplaced
}

/// The length that fits is far less than its part of the cache would suggest.
pub fn is_cache_mostly_windows(log: &Diagnosis) -> bool {
    let part = |of, whole| Some(log.figure(of)? / log.figure(whole)?);
    let parts = part(Figure::EstimatedMaxLen, Figure::MaxSeqLen).zip(part(Figure::KvAvailableGib, Figure::KvNeededGib));
    parts.is_some_and(|(of_length, of_cache)| of_length < 0.75 * of_cache && of_cache > 0.1)
}

pub fn is_graph_estimate_to_blame(log: &Diagnosis) -> bool {
    let lacking = log.figure(Figure::KvAvailableGib).map(|gib| log.figure(Figure::KvNeededGib).unwrap_or(0.0) - gib);
    let is_estimate = !log.shows(Sign::Extensible) && !log.shows(Sign::GraphsNotEstimated);
    let graphs = log.figure(Figure::GraphsGib).filter(|gib| is_estimate && *gib >= LARGE_GRAPHS_GIB);
    graphs.zip(lacking).is_some_and(|(graphs, lacking)| graphs > lacking)
}
