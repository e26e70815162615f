//! Tells whose cards this vLLM will use, and reads those that it will see.

use std::path::Path;

use super::driver::Driver;
use super::gpus::Gpu;
use super::install::Install;
use super::visible::{self, Selection};
use super::{files, jetson, memory, variable};
use crate::vllm::Flags;

/// NVIDIA's driver on Linux, and Windows' under WSL.
const NVIDIA_SIGNS: [&str; 3] = ["/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Platform {
    Rocm,
    /// One without cards that we can read, such as the CPU.
    Other,
    /// The usual build, for CUDA, has no tag in its version; nor has one whose version we cannot find.
    Unstated,
}

impl Platform {
    fn of(version: Option<&str>, target_device: Option<&str>) -> Self {
        let is_tagged = |tag| version.is_some_and(|version| version.contains(tag));
        match target_device {
            _ if is_tagged("cpu") || is_tagged("xpu") => Self::Other,
            Some("rocm") => Self::Rocm,
            None | Some("cuda") if is_tagged("rocm") => Self::Rocm,
            None | Some("cuda") => Self::Unstated,
            Some(_) => Self::Other,
        }
    }
}

/// The cards in vLLM's order; none where there are none that we can read. An error is worth a warning.
pub async fn visible_gpus(driver: &mut Driver, install: &Install, flags: &Flags) -> Result<Vec<Gpu>, String> {
    let platform = Platform::of(install.version.as_deref(), variable("VLLM_TARGET_DEVICE").as_deref());
    let [cuda, hip, rocr] = ["CUDA", "HIP", "ROCR"].map(|name| std::env::var(format!("{name}_VISIBLE_DEVICES")).ok());
    let selection = Selection {
        visible: cuda.as_deref(),
        is_in_bus_order: variable("CUDA_DEVICE_ORDER").is_some_and(|order| order == "PCI_BUS_ID"),
        device_ids: flags.text("device-ids").filter(|_| !flags.uses_ray()),
        ranks: flags.ranks() as usize,
    };
    let in_doubt = |doubt| format!("going by vLLM's log alone, because {doubt}");
    match platform {
        Platform::Other => return Ok(vec![]),
        Platform::Rocm => {}
        Platform::Unstated => {
            let nvidia = nvidia_gpus(driver).await?;
            // A static build cannot load NVML, and must not take an AMD card beside it for the one in use.
            if !nvidia.is_empty() || NVIDIA_SIGNS.iter().any(|sign| Path::new(sign).exists()) {
                return visible::resolve(&nvidia, &selection).map_err(in_doubt);
            }
        }
    }
    let amd = driver.read_amd().await?;
    // Many a machine that serves from its CPU has an APU, which only a vLLM for ROCm would use.
    let may_use_apu = platform == Platform::Rocm || install.words.is_empty();
    if amd.iter().all(|gpu| gpu.is_unified && !may_use_apu) {
        return Ok(vec![]);
    }
    visible::resolve_rocm(&amd, rocr.as_deref(), hip.as_deref(), &selection).map_err(in_doubt)
}

pub fn is_cpu(install: &Install) -> bool {
    install.version.as_ref().is_some_and(|version| version.contains("cpu"))
        || variable("VLLM_TARGET_DEVICE").is_some_and(|device| device == "cpu")
}

/// vLLM goes by the kernel's name. A custom kernel keeps the other signs.
pub fn is_wsl() -> bool {
    let kernel = files::read_text("/proc/sys/kernel/osrelease").unwrap_or_default();
    kernel.to_lowercase().contains("microsoft")
        || Path::new("/dev/dxg").exists()
        || variable("WSL_DISTRO_NAME").is_some()
}

async fn nvidia_gpus(driver: &mut Driver) -> Result<Vec<Gpu>, String> {
    match driver.read_nvidia().await {
        Ok(gpus) if gpus.iter().any(|gpu| gpu.unread_because.is_none()) => Ok(gpus),
        nothing => jetson::read(Path::new("/"), memory::ram()).map_or(nothing, |gpu| Ok(vec![gpu])),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_and_the_target_device_tell_the_platform() {
        for (version, target, platform) in [
            (Some("0.35.0"), None, Platform::Unstated),
            (Some("0.35.0+cu130"), Some("cuda"), Platform::Unstated),
            (Some("0.35.0+rocm721"), None, Platform::Rocm),
            (None, Some("rocm"), Platform::Rocm),
            (Some("0.35.1.dev4+g1a2b3c.cpu"), None, Platform::Other),
            (Some("0.35.0"), Some("tpu"), Platform::Other),
        ] {
            assert_eq!(Platform::of(version, target), platform, "{version:?}");
        }
    }
}
