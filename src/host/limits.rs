//! Software that gives a process less of a card than NVML shows, or more.

use super::gpus::Gpu;
use super::{files, variable, variables};

/// How the names of each one's variables begin.
const BY_VARIABLE: [(&str, &str); 6] = [
    ("CUDA_MPS_", "MPS"),
    ("CUDA_DEVICE_MEMORY_LIMIT", "HAMi"),
    ("CUDA_OVERSUBSCRIBE", "HAMi"),
    ("RUNAI_GPU_MEMORY_", "Run:ai"),
    ("ALIYUN_COM_GPU_MEM", "cGPU"),
    ("NVSHARE_", "nvshare"),
];
/// Parts of the names of preloaded libraries that stand between vLLM and the driver.
const HOOK_WORDS: [&str; 6] = ["gpu", "cuda-control", "cuda_hook", "hami", "nvshare", "runai"];
/// `nvidia-cuda-mps-server`, as the kernel shortens it.
const MPS_SERVER: &str = "nvidia-cuda-mps";

/// The name of what limits these cards, if anything shows it.
pub fn limiter(gpus: &[Gpu]) -> Option<String> {
    let is_set = |start: &str| variables().any(|(name, value)| name.starts_with(start) && !value.is_empty());
    let by_variable = BY_VARIABLE.into_iter().find(|(start, _)| is_set(start)).map(|(_, name)| name);
    let has_mps_server = gpus.iter().flat_map(|gpu| &gpu.holders).any(|holder| holder.starts_with(MPS_SERVER));
    by_variable.or(has_mps_server.then_some("MPS")).map(str::to_owned).or_else(preloaded_hook)
}

fn preloaded_hook() -> Option<String> {
    let lists = [variable("LD_PRELOAD"), files::read_text("/etc/ld.so.preload")];
    let paths = lists.iter().flatten().flat_map(|list| list.split([':', ' ', '\n']));
    let hook =
        paths.map(|path| files::name_of(path.as_ref())).find(|name| HOOK_WORDS.iter().any(|word| name.contains(word)));
    hook.map(|name| format!("the preloaded {name}"))
}

/// Under this limit CUDA states the limit as free, and the whole card as the total.
pub fn apply_mps_limit(visible: &mut [Gpu]) {
    let Some(limits) = variable("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT") else { return };
    for (index, gpu) in visible.iter_mut().enumerate() {
        if let Some(gib) = mps_limit_gib(&limits, index, &gpu.uuid).filter(|gib| *gib < gpu.free_gib) {
            gpu.free_gib = gib;
            gpu.holders.push(format!("MPS, which leaves this server {gib:.1} GiB"));
        }
    }
}

/// `limits` is written `0=7678M,GPU-1a2b=8G`.
fn mps_limit_gib(limits: &str, index: usize, uuid: &str) -> Option<f64> {
    let is_ours = |card: &str| card.parse() == Ok(index) || card.starts_with("GPU-") && uuid.starts_with(card);
    let mut entries = limits.split(',').filter_map(|entry| entry.trim_matches([' ', '"', '\'']).split_once('='));
    let size = entries.find(|(card, _)| is_ours(card))?.1.to_uppercase();
    let size = size.trim_end_matches('B');
    let (number, per_gib) =
        size.strip_suffix('G').map(|gib| (gib, 1.0)).or(size.strip_suffix('M').map(|mib| (mib, 1024.0)))?;
    Some(f64::from(number.parse::<u32>().ok()?) / per_gib)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_found_by_index_or_uuid() {
        let limit = |index, uuid| mps_limit_gib("0=7680M,GPU-1a=8GB,2=much", index, uuid);
        assert_eq!([limit(0, "GPU-ff"), limit(1, "GPU-1a2b")], [Some(7.5), Some(8.0)]);
        assert_eq!([limit(1, "GPU-ff"), limit(2, "GPU-ff")], [None, None]);
    }
}
