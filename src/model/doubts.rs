//! What in a checkpoint's config we do not understand. With any of it, our figures are estimates.

use serde_json::Value;

use super::config::Config;
use super::quantization;
use crate::text::{matches_glob, shorten};
use crate::vllm::{Flags, flag};

const METHODS: [&str; 10] = [
    "fp8",
    "fbgemm_fp8",
    "mxfp8",
    "mxfp4",
    "awq",
    "gptq",
    "auto-round",
    "bitsandbytes",
    "compressed-tensors",
    "modelopt",
];

/// Those that we read, and those that tell only how the checkpoint was made.
const QUANTIZATION_KEYS: &str = "quant_method quant_algo bits w_bit group_size q_group_size config_groups \
    quantized_layers ignore ignored_layers exclude_modules modules_to_not_convert llm_int8_* load_in_* _load_in_* \
    bnb_4bit_* kv_cache_scheme kv_cache_quant_algo activation_scheme activation_scale_ub fmt scale_fmt \
    weight_block_size weight_per_tensor act_per_tensor format checkpoint_format packing_format pack_dtype data_type \
    sym zero_point desc_act static_groups true_sequential damp_* block_name_to_quantize backend do_fuse \
    fuse_max_seq_len modules_to_fuse exllama_config use_exllama use_cuda_fp16 *version producer meta model_* \
    quantization_status global_compression_ratio dataset iters nsamples seqlen batch_size lr minmax_lr";

/// A short reason for each.
pub fn of(config: &Config, flags: &Flags) -> Vec<String> {
    let mut doubts = Vec::new();
    if config.is_checked() {
        let listed =
            include_str!("keys.txt").lines().filter(|line| !line.starts_with('#')).flat_map(str::split_whitespace);
        doubts.extend(unlisted(&[&config.whole, &config.text], &listed.collect::<Vec<_>>(), "the model's config"));
    } else {
        doubts
            .push(format!("we have not checked how vLLM loads a model of the type `{}`", shorten(&config.family, 40)));
    }
    if let Some(stated) = quantization::stated(config) {
        doubts.extend(of_quantization(stated, flags));
    }
    doubts
}

fn of_quantization(stated: &Value, flags: &Flags) -> Option<String> {
    let method = quantization::method(stated);
    if !METHODS.contains(&method.as_str()) {
        return Some(quantization::unknown(&method));
    }
    // vLLM then quantizes the modules that the checkpoint left alone.
    let is_online = |asked: &str| asked.starts_with("fp8_per") || asked == "mxfp4" && method != "mxfp4";
    if flags.text(flag::QUANTIZATION).is_some_and(is_online) {
        return Some("we do not follow `--quantization` on a checkpoint that is quantized already".into());
    }
    // It replaces the checkpoint's own, where we merge the two.
    if flags.json("hf-overrides").contains_key("quantization_config") {
        return Some("we do not follow a `quantization_config` in `--hf-overrides`".into());
    }
    let mut listed: Vec<_> = QUANTIZATION_KEYS.split(' ').collect();
    if stated["dynamic"].as_object().is_some_and(|rules| rules.keys().all(|rule| rule.starts_with("-:"))) {
        listed.push("dynamic");
    }
    if stated["sparsity_config"]["format"] == "dense" {
        listed.push("sparsity_config");
    }
    if stated["lm_head"] == false {
        listed.push("lm_head");
    }
    unlisted(&[stated], &listed, "the model's `quantization_config`")
}

/// One reason for all the keys of these objects that are not listed. A key with nothing in it says nothing.
fn unlisted(objects: &[&Value], listed: &[&str], place: &str) -> Option<String> {
    let is_empty = |value: &Value| {
        value.is_null()
            || value.as_object().is_some_and(serde_json::Map::is_empty)
            || value.as_array().is_some_and(Vec::is_empty)
    };
    let entries = objects.iter().filter_map(|object| object.as_object()).flatten();
    let is_listed = |key: &str| listed.iter().any(|glob| matches_glob(glob, key));
    let keys: std::collections::BTreeSet<_> =
        entries.filter(|(key, value)| !is_empty(value) && !is_listed(key)).map(|(key, _)| key).collect();
    let first = shorten(keys.first()?, 60);
    Some(match keys.len() - 1 {
        0 => format!("we do not know what `{first}` in {place} does to memory"),
        more => format!("we do not know what `{first}` and {more} more in {place} do to memory"),
    })
}
