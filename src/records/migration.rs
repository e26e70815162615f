//! Reads what the releases 554e454 and fb61668 stored. All of it is frozen, and none follows today's ladders.
//!
//! A record that is found under a former key moves to the current one when its server next serves.

use serde_json::{Value, json};

use super::key::step_terms;
use super::{Hardware, Record};
use crate::config::Settings;
use crate::detect::Cause;
use crate::host::gpus::Gpu;

/// `hash` gives the key of this deployment with these cards and these terms of its ladder.
pub(super) fn former_keys(settings: &Settings, gpus: &[Gpu], hash: impl Fn(&[Gpu], &Value) -> String) -> Vec<String> {
    let listed = || settings.ladder.listed().map(step_terms).filter(|step| !was_left_out(step)).collect();
    let Some(steps) = settings.preset.map_or_else(|| Some(listed()), preset_steps) else { return vec![] };
    let demands = &settings.ladder.demands;
    let mut terms = vec![json!(steps), json!(demands.min_context), json!(demands.min_concurrency), json!(demands.keep)];
    terms.extend(demands.target.map(|target| json!(target)));
    terms.extend(demands.budget.map(|budget| json!(budget)));
    let terms = Value::from(terms);
    // 554e454 knew only NVML's cards.
    let without_cards = gpus.iter().any(|gpu| gpu.is_from_sysfs).then(|| hash(&[], &terms));
    [hash(gpus, &terms)].into_iter().chain(without_cards).collect()
}

/// The steps that fb61668 added to its default ladder did not count, unless they had other limits.
fn was_left_out(step: &Value) -> bool {
    let plain = ["fewer_jobs", "pin_memory", "fit_media_item", "no_video", "take_margin", "offload_experts"];
    plain.iter().any(|name| *step == json!([name, {}])) || *step == json!(["fewer_pixels", { "min": 1_048_576 }])
}

/// The steps that counted in each built-in ladder.
fn preset_steps(preset: &str) -> Option<Vec<Value>> {
    const BATCHES: &str = "fewer_seqs smaller_batches fewer_graphs limit_media";
    let (before, after) = match preset {
        "default" => ("cap_context raise_share fp8_cache", "eager cpu_offload"),
        "keep-context" => ("raise_share fp8_cache", "eager cpu_offload cap_context"),
        "keep-accuracy" => ("cap_context raise_share", "eager cpu_offload"),
        "keep-speed" => ("cap_context raise_share fp8_cache", ""),
        "shared-gpu" => ("cap_context fp8_cache", "eager cpu_offload"),
        "anything" => ("cap_context raise_share fp8_cache", "eager tensor_parallel quantize text_only cpu_offload"),
        _ => return None,
    };
    let limits = |name: &str| match name {
        "wait" => json!({ "retries": 2, "timeout": 30.0 }),
        "lower_share" if preset == "shared-gpu" => json!({ "max": 0.85, "min": 0.05 }),
        "lower_share" => json!({ "min": 0.05 }),
        "raise_share" => json!({ "max": 0.95 }),
        "fp8_cache" => json!({ "dtype": "fp8" }),
        "fewer_seqs" | "fewer_graphs" => json!({ "min": 8 }),
        "smaller_batches" => json!({ "min": 1024 }),
        "limit_media" => json!({ "min": 1 }),
        _ => json!({}),
    };
    let names = format!("wait defragment lower_share {before} {BATCHES} {after}");
    Some(names.split_whitespace().map(|name| json!([name, limits(name)])).collect())
}

/// Parses a record. One of 554e454 has no `basis`, and says the same in other fields.
pub(super) fn record(value: Value) -> serde_json::Result<Record> {
    let has_basis = value.get("basis").is_some();
    let mut record: Record = serde_json::from_value(value)?;
    if !has_basis {
        let was_busy = record.flag_set.changes.iter().any(|change| change.cause == Cause::GpuBusy);
        record.basis.free_gib = Hardware::least_free_gib(&record.gpus);
        record.basis.is_owed_to_neighbour = record.owed_to_neighbour || was_busy;
    }
    Ok(record)
}
