//! The NVIDIA cards on which vLLM runs a checkpoint's format (`layers/quantization`, each `get_min_capability`).

use serde_json::Value;

use super::config::Config;
use super::quantization;
use crate::vllm::{Feature, Flags, Release, flag};

/// What a format asks of a card.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Requirement {
    /// Names the format and where it comes from.
    pub subject: String,
    pub capability: (u32, u32),
    pub cure: &'static str,
}

const OTHER_CHECKPOINT: &str = "use a 16-bit or a GPTQ checkpoint";

impl Requirement {
    pub(super) fn of_checkpoint(config: &Config, release: Release) -> Option<Self> {
        let stated = quantization::stated(config)?;
        let method = quantization::method(stated);
        let capability = least_capability(&method, stated, release)?;
        Some(Self { subject: format!("the checkpoint's format `{method}`"), capability, cure: OTHER_CHECKPOINT })
    }

    pub fn of_flags(flags: &Flags, release: Release) -> impl Iterator<Item = Self> {
        let quantization = flags.text(flag::QUANTIZATION).and_then(|method| {
            // On a 16-bit checkpoint, `mxfp4` has other kernels than gpt-oss's.
            let known =
                if method.starts_with("fp8_per_") { "fp8" } else { Some(method).filter(|own| *own != "mxfp4")? };
            let capability = least_capability(known, &Value::Null, release)?;
            Some(Self { subject: format!("`--quantization {known}`"), capability, cure: OTHER_CHECKPOINT })
        });
        let bfloat16 = Self { subject: "`--dtype bfloat16`".into(), capability: (8, 0), cure: "use `--dtype half`" };
        quantization.into_iter().chain((flags.text("dtype") == Some("bfloat16")).then_some(bfloat16))
    }
}

/// `None` for a format that runs on every card of vLLM's, or that we do not know.
fn least_capability(method: &str, stated: &Value, release: Release) -> Option<(u32, u32)> {
    // Marlin's kernels stand in wherever a card lacks the format's own units.
    let marlin = if release.has(Feature::MarlinOnTuring) { (7, 5) } else { (8, 0) };
    match method {
        "awq" | "awq_marlin" | "torchao" => Some((7, 5)),
        "mxfp4" | "fbgemm_fp8" | "experts_int8" => Some((8, 0)),
        "modelopt" if stated["quant_algo"] == "FP8" && release.has(Feature::ModelOptFp8OnAmpere) => Some((8, 0)),
        "modelopt" if stated["quant_algo"] == "FP8" => Some((8, 9)),
        "fp8" | "modelopt" | "modelopt_fp4" => Some(marlin),
        "compressed-tensors" => {
            let groups = stated["config_groups"].as_object()?.values().filter(|group| group["weights"].is_object());
            let has_own_kernel = |group: &Value| group["input_activations"]["type"] == "int";
            groups.map(|group| if has_own_kernel(group) { (7, 5) } else { marlin }).max()
        }
        _ => None,
    }
}
