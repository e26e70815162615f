//! Holds the text of decisions, so that each change of one shows in a diff.
//!
//! `INSTA_UPDATE=always cargo test --test it snapshots` writes the snapshots anew.

use std::fmt::Write;
use std::fs;

use serde_json::Value;
use testkit::world::Model;
use testkit::{Rig, World};

use crate::{LADDER, informed, repository, strings};

/// The model, the card, the release, and the rest of the command.
const DEPLOYMENTS: &[(&str, &str, &str, &str)] = &[
    ("llama-3.1-8b", "H100", "0.35.0", ""),
    ("llama-3.1-8b", "4090", "0.35.0", ""),
    ("llama-3.1-8b", "4090", "0.35.0", "--max-model-len 131072"),
    ("llama-3.1-8b", "4090", "0.35.0", "--max-model-len auto"),
    ("llama-3.1-8b", "4090", "0.35.0", "--max-model-len 65536 --ladder-keep max-model-len"),
    ("llama-3.1-8b", "4090", "0.35.0", "--ladder-target 4x8K"),
    ("llama-3.1-8b", "4090", "0.35.0", "--ladder-budget 19GiB"),
    ("llama-3.1-8b", "4090", "0.35.0", "--ladder-min-concurrency 4"),
    ("llama-3.1-8b", "4090", "0.35.0", "--max-model-len 131072 --ladder-gpu-memory 18.25GiB"),
    ("llama-3.1-8b", "4090", "0.27.0", ""),
    ("llama-3.1-8b", "4090", "0.10.2", ""),
    ("llama-3.1-8b", "4090", "0.6.6", ""),
    ("llama-3.1-8b", "T4", "0.35.0", "--max-model-len 8192"),
    ("llama-3.1-8b", "T4", "0.35.0", "-tp 2"),
    ("llama-3.1-8b", "T4", "0.35.0", "--ladder-gpus 3"),
    ("llama-3.1-8b", "DGX Spark", "0.35.0", ""),
    ("llama-3.2-3b", "4060", "0.35.0", ""),
    ("llama-3.2-3b", "L4", "0.35.0", "--ladder-budget needed --max-model-len 8192"),
    ("qwen3-8b", "A10G", "0.35.0", "--max-model-len 16384 --max-num-batched-tokens 65536 --max-num-seqs 1024"),
    ("qwen3-8b", "4090", "0.10.2", "--max-model-len 16384 --gpu-memory-utilization 0.98"),
    ("qwen2.5-14b", "4090", "0.35.0", ""),
    ("qwen2.5-14b", "4090", "0.35.0", "--ladder-gpus 2"),
    ("qwen2.5-14b", "4090", "0.35.0", "--ladder-config keep-accuracy"),
    ("qwen3-30b-a3b", "L40S", "0.35.0", ""),
    ("qwen3-30b-a3b", "4090", "0.35.0", ""),
    ("qwen3-30b-a3b", "4090", "0.35.0", "--ladder-host-memory 8GiB"),
    ("qwen2.5-vl-7b", "L4", "0.35.0", ""),
    ("qwen3-vl-8b", "4090", "0.35.0", ""),
    ("gemma-3-12b", "5090", "0.35.0", ""),
    ("gemma-2-9b", "3090", "0.10.2", ""),
    ("qwen3.5-9b", "4090", "0.35.0", ""),
    ("qwen3.6-27b", "A100 80GB", "0.35.0", "--gpu-memory-utilization 0.8"),
    ("70b", "H100", "0.35.0", "--ladder-gpus 4"),
    ("70b", "H100", "0.35.0", ""),
    ("70b", "4090", "0.35.0", "--ladder-host-memory 512GiB"),
];

/// The fields that say what was decided, and why.
fn decision(report: &Value, changes: &str, fields: &[&str]) -> String {
    let mut text = String::new();
    for field in fields.iter().filter(|field| !report.pointer(field).is_none_or(Value::is_null)) {
        writeln!(text, "  {}: {}", &field[1..], report.pointer(field).unwrap()).unwrap();
    }
    for change in report[changes].as_array().unwrap() {
        let variables = change["env"].as_object().unwrap().iter().map(|(name, value)| format!("{name}={value}"));
        let setting: Vec<_> = variables.chain(strings(&change["args"])).collect();
        let (step, why) = (change["step"].as_str().unwrap(), change["why"].as_str().unwrap());
        writeln!(text, "  {step}: {}\n    because {why}", setting.join(" ")).unwrap();
    }
    for hint in strings(&report["hints"]) {
        writeln!(text, "  hint: {hint}").unwrap();
    }
    text
}

#[test]
fn plans() {
    let (rig, mut text) = (Rig::bare(LADDER), String::new());
    rig.write("70b/config.json", Model::billions(70).config().to_string());
    for (model, card, release, rest) in DEPLOYMENTS {
        if let Ok(config) = fs::read(repository(&format!("tests/sim_card/models/{model}.json"))) {
            rig.write(&format!("{model}/config.json"), config);
        }
        let mut command = rig.command(&format!(
            "plan {model} --ladder-release {release} --ladder-host-memory 128GiB --ladder-format json {rest}"
        ));
        assert_eq!(rig.spawn(command.args(["--ladder-gpu", card])).wait(), 0, "{}", rig.told());
        let fields = ["/verdict", "/reason", "/missing_gib", "/figures/kv_tokens"];
        let plan = decision(&rig.read("stdout").parse().unwrap(), "changes", &fields);
        writeln!(text, "{}\n{plan}", format!("{model} on {card}, vLLM {release} {rest}").trim_end()).unwrap();
    }
    insta::assert_snapshot!(text);
}

#[test]
fn diagnoses() {
    let (rig, mut text) = (Rig::bare(LADDER), String::new());
    let (fixtures, mut logs) = (repository("tests/fixtures"), vec![]);
    let releases = fs::read_dir(fixtures.join("real-logs")).unwrap().map(|entry| entry.unwrap().path());
    for folder in releases.filter(|path| path.is_dir()).chain(["logs", "field-logs"].map(|name| fixtures.join(name))) {
        logs.extend(fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()));
    }
    logs.retain(|path| path.extension().is_some_and(|ending| ending == "log" || ending == "stdout"));
    logs.sort();
    for path in logs {
        let other_stream = fs::read(path.with_extension("stderr")).unwrap_or_default();
        let log = [fs::read(&path).unwrap(), other_stream].concat();
        if log.trim_ascii().is_empty() {
            continue;
        }
        rig.write("vllm.log", log);
        let report = decision(&rig.json("diagnose vllm.log"), "next", &["/cause", "/missing_gib"]);
        writeln!(text, "{}\n{report}", path.strip_prefix(&fixtures).unwrap().display()).unwrap();
    }
    insta::assert_snapshot!(text);
}

#[test]
fn exports() {
    let rig = informed(&World::default());
    rig.output("find MODEL --max-model-len 131072");
    let mut text = String::new();
    for format in ["shell", "vllm-config", "systemd", "compose", "kubernetes"] {
        writeln!(text, "== {format}\n{}", rig.output(&format!("show --format {format}"))).unwrap();
    }
    let folder = rig.path("").display().to_string();
    let text = text.replace(folder.trim_end_matches('/'), "/FOLDER").replace(&rig.port.to_string(), "PORT");
    let date = regex::Regex::new(r"\d{4}-\d\d-\d\d(T[\d:]+Z)?").unwrap();
    insta::assert_snapshot!(date.replace_all(&text, "DATE"));
}
