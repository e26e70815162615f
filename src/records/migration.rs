//! Reads what the releases 554e454 and fb61668 stored. The tables here are theirs, so never update them.
//!
//! A record that is found under a former key moves to the current one when its server next serves.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::key::{Inputs, step_terms, without_secrets};
use super::{Hardware, Record};
use crate::config::Settings;
use crate::detect::Cause;
use crate::host::gpus::Gpu;
use crate::ladder::Loss;
use crate::vllm::Command;

/// `hash` gives the key of this deployment with these inputs, these cards and these terms of its ladder.
pub(super) fn former_keys(
    command: &Command,
    settings: &Settings,
    gpus: &[Gpu],
    hash: impl Fn(&Inputs, &[Gpu], &Value) -> String,
) -> Vec<String> {
    let listed = || settings.ladder.listed().map(step_terms).filter(|step| !was_left_out(step)).collect();
    let Some(steps) = settings.preset.map_or_else(|| Some(listed()), preset_steps) else { return vec![] };
    let demands = &settings.ladder.demands;
    if demands.min_speed.is_some() || !settings.skip.is_empty() || !settings.allow.is_empty() {
        return vec![];
    }
    let mut terms = vec![json!(steps), json!(demands.min_context), json!(demands.min_concurrency), json!(demands.keep)];
    terms.extend(demands.target.map(|target| json!(target)));
    terms.extend(demands.budget.map(|budget| json!(budget)));
    let terms = Value::from(terms);
    // 554e454 knew only NVML's cards.
    let cards = [gpus].into_iter().chain(gpus.iter().any(|gpu| gpu.is_from_sysfs).then_some(&[][..]));
    // A secret inside a value counted as plain text, unless those releases recognised it.
    let commands = [without_secrets(command), command.inlined()];
    let key = |command, gpus: &[Gpu]| hash(&Inputs::of(command, gpus, was_secret_name), gpus, &terms);
    let mut keys: Vec<_> = cards.flat_map(|gpus| commands.each_ref().map(|command| key(command, gpus))).collect();
    keys.dedup();
    keys
}

fn was_secret_name(name: &str) -> bool {
    const OF_A_VOCABULARY: &str = "per from eos bos pad unk sep cls mask image video audio vision start end stop \
        special think first last next true false implicit";
    let endings = ["api_key", "api_keys", "apikey", "access_key", "access_key_id", "private_key", "account_key"];
    let words = ["secret", "password", "passwd", "credential", "authorization"];
    let name = name.to_lowercase().replace('-', "_");
    match name.rsplit('_').collect::<Vec<_>>()[..] {
        ["file" | "path" | "dir" | "directory", ..] => false,
        ["token", kind, ..] => !OF_A_VOCABULARY.split(' ').any(|word| word == kind),
        ["token"] => true,
        _ => endings.iter().any(|ending| name.ends_with(ending)) || words.iter().any(|word| name.contains(word)),
    }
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

/// Parses any stored file. Its changes may lack `loss`.
pub(super) fn parse<T: DeserializeOwned>(mut value: Value) -> serde_json::Result<T> {
    add_losses(&mut value);
    serde_json::from_value(value)
}

fn add_losses(value: &mut Value) {
    match value {
        Value::Object(change) if change.contains_key("step") && change.contains_key("gives_up") => {
            let loss = match change["step"].as_str() {
                Some("target" | "budget") => Loss::AskedFor,
                Some("eager") => Loss::Speed,
                Some("cpu_offload" | "offload_experts") => Loss::MuchSpeed,
                _ => Loss::Capacity,
            };
            change.entry("loss").or_insert(json!(loss));
        }
        Value::Object(fields) => fields.values_mut().for_each(add_losses),
        Value::Array(items) => items.iter_mut().for_each(add_losses),
        _ => {}
    }
}

/// Parses a record. One of 554e454 has no `basis`, and says the same in other fields.
pub(super) fn record(value: Value) -> serde_json::Result<Record> {
    let has_basis = value.get("basis").is_some();
    let mut record: Record = parse(value)?;
    if !has_basis {
        let was_busy = record.flag_set.changes.iter().any(|change| change.cause == Cause::GpuBusy);
        record.validity.free_gib = Hardware::least_free_gib(&record.gpus);
        record.validity.is_owed_to_neighbour = record.owed_to_neighbour || was_busy;
    }
    Ok(record)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_gets_the_loss_of_its_step_unless_it_has_one() {
        let change = |step: &str| json!({ "step": step, "gives_up": "" });
        let mut custom = change("eager");
        custom["loss"] = json!("capacity");
        let stored = json!({ "changes": [change("budget"), change("fp8_cache"), change("eager"), change("cpu_offload"), custom] });
        let parsed: Value = parse(stored).unwrap();
        let losses: Vec<_> = parsed["changes"].as_array().unwrap().iter().map(|it| it["loss"].clone()).collect();
        assert_eq!(losses, ["asked_for", "capacity", "speed", "much_speed", "capacity"]);
    }
}
