//! Holds the ledger against what real vLLM took: starts on real cards, and a sweep on the simulated card.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{Amount, CacheFigure, Card, Facts, Knobs, Ledger, Part};
use crate::model::{Files, Model};
use crate::testing::{model_config, repository, words};
use crate::vllm::{Flags, Release};

/// The project's own configs that have the dimensions of those that the real starts name.
const OWN_CONFIGS: [(&str, &str); 9] = [
    ("Llama-3.1-8B.json", "llama-3.1-8b"),
    ("Llama-3.2-3B.json", "llama-3.2-3b"),
    ("Qwen2.5-14B-Instruct.json", "qwen2.5-14b"),
    ("Qwen2.5-VL-7B-Instruct.json", "qwen2.5-vl-7b"),
    ("Qwen3-30B-A3B-Instruct-2507.json", "qwen3-30b-a3b"),
    ("Qwen3-8B.json", "qwen3-8b"),
    ("Qwen3.5-27B.json", "qwen3.6-27b"),
    ("Qwen3.6-27B.json", "qwen3.6-27b"),
    ("gemma-3-12b-it.json", "gemma-3-12b"),
];

fn rows(name: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(repository("tests/fixtures/memory").join(name)).unwrap();
    text.lines().map(|line| line.parse().unwrap()).collect()
}

fn read(path: &Path) -> Option<Value> {
    Some(std::fs::read_to_string(path).ok()?.parse().unwrap())
}

fn estimate(files: &Files, flags: &Flags, release: Option<Release>, card: &Card) -> Ledger {
    let model = Model::new(files, flags, release);
    let facts = Facts { release, card: Some(card.clone()), model: Some(model), ..Facts::default() };
    Ledger::estimate(&Knobs::read(flags, &facts, 4096), &facts)
}

struct Start {
    line: usize,
    row: Value,
    ledger: Ledger,
}

impl Start {
    fn all(config_of: impl Fn(&str) -> Option<Value>) -> Vec<Self> {
        let start = |(row, line): (Value, usize)| {
            let files = Files { config: config_of(row["config"].as_str()?)?, ..Files::default() };
            let capability = row["capability"].as_str().and_then(|text| text.split_once('.'));
            let card = Card {
                name: row["gpu"].as_str()?.into(),
                total_gib: row["gpu_total_gib"].as_f64().or(row["usual_total_gib"].as_f64())?,
                others_gib: 0.0,
                capability: capability.map(|(major, minor)| (major.parse().unwrap(), minor.parse().unwrap())),
                is_unified: row["gpu"] == "GB10",
            };
            let flags = Flags::parse(&serde_json::from_value::<Vec<String>>(row["args"].clone()).unwrap());
            let ledger = estimate(&files, &flags, Release::parse(row["vllm"].as_str()?), &card);
            Some(Self { line, row, ledger })
        };
        rows("starts.jsonl").into_iter().zip(1..).filter_map(start).collect()
    }

    fn figure(&self, name: &str) -> Option<f64> {
        self.row[name].as_f64().filter(|value| *value > 0.0)
    }

    fn weights(&self) -> Option<(Amount, f64)> {
        Some((self.ledger.weights_on_card(), self.figure("weights_gib")?))
            .filter(|_| self.ledger[Part::Weights].is_known())
    }

    /// Under pipeline parallelism the logged figure may be another stage's than the fullest.
    fn cache(&self) -> Option<(Amount, f64)> {
        let is_staged = self.row["args"].to_string().contains("pipeline");
        Some((self.ledger.cache(), self.figure("kv_available_gib")?))
            .filter(|_| self.ledger[Part::Weights].is_known() && !is_staged)
    }

    fn requests(&self) -> Option<(f64, f64)> {
        let held = self.ledger.cache().likely / self.ledger.likely(Part::Request);
        Some((held, self.figure("max_concurrency")?)).filter(|_| self.ledger[Part::Request].is_known())
    }

    /// By how much the lowest figures overstate what the start needed. Above zero, we could cut a command that works.
    fn overstated_gib(&self) -> Option<f64> {
        let (cache, real) = self.cache()?;
        let real_spare = real * (1.0 - 1.0 / self.figure("max_concurrency")?);
        Some(real_spare - (cache.high - self.ledger.gib(Part::Request).low))
    }
}

fn decile(mut values: Vec<f64>, tenths: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() * tenths).div_ceil(10) - 1]
}

/// Prints the scores, and holds them to the targets.
fn judge(starts: &[Start]) {
    let weights: Vec<_> = starts.iter().filter_map(Start::weights).collect();
    let caches: Vec<_> = starts.iter().filter_map(Start::cache).collect();
    let tokens: Vec<_> =
        starts.iter().filter_map(Start::requests).map(|(ours, real)| (ours / real - 1.0).abs()).collect();
    let overstated: Vec<_> = starts.iter().filter_map(|start| Some((start.line, start.overstated_gib()?))).collect();
    let sized =
        starts.iter().filter(|start| start.ledger[Part::Weights].is_known() && start.ledger[Part::Request].is_known());
    let sized = sized.count() as f64 / starts.len() as f64;
    let weights_error = decile(weights.iter().map(|(ours, real)| (ours.likely / real - 1.0).abs()).collect(), 9);
    let cache_error = decile(caches.iter().map(|(ours, real)| (ours.likely - real).abs()).collect(), 9);
    let covered = caches.iter().filter(|(ours, real)| ours.low <= *real).count() as f64 / caches.len() as f64;
    let (tokens_median, tokens_error) = (decile(tokens.clone(), 5), decile(tokens, 9));
    let slack = -decile(overstated.iter().map(|(_, gib)| *gib).collect(), 5);
    let margin = decile(caches.iter().map(|(ours, _)| ours.likely - ours.low).collect(), 5);
    println!("{} starts, {:.0}% sized", starts.len(), 100.0 * sized);
    println!("error in weights, ninth decile: {:.1}%", 100.0 * weights_error);
    println!("error in the cache, ninth decile: {cache_error:.2} GiB");
    println!(
        "error in its tokens: {:.1}% at the median, {:.1}% at the ninth decile",
        100.0 * tokens_median,
        100.0 * tokens_error
    );
    println!(
        "the high figures hold for {:.0}%, and lie {margin:.2} GiB above the likely at the median",
        100.0 * covered
    );
    println!("the low figures lie {slack:.2} GiB below the real need at the median");

    assert_eq!(overstated.iter().filter(|(_, gib)| *gib > 0.0).collect::<Vec<_>>(), [&(0, 0.0); 0]);
    assert_eq!(weights.iter().find(|(ours, real)| ours.low > *real), None);
    assert!(sized >= 0.95 && weights_error <= 0.04 && cache_error <= 1.5 && covered >= 0.9);
    assert!(tokens_median <= 0.02 && tokens_error <= 0.1);
}

#[test]
fn the_real_starts_of_our_model_configs_are_met() {
    let own = |name: &str| Some(model_config(OWN_CONFIGS.iter().find(|(theirs, _)| *theirs == name)?.1));
    let starts = Start::all(own);
    assert!(starts.len() > 35);
    judge(&starts);
}

#[test]
#[ignore = "needs MODEL_CONFIGS, a folder with the configs that the real starts name"]
fn all_real_starts_are_met() {
    let folder = PathBuf::from(std::env::var_os("MODEL_CONFIGS").expect("MODEL_CONFIGS is not set"));
    judge(&Start::all(|name| read(&folder.join(name))));
}

/// Whole models that vLLM 0.35.0 started on simulated cards: the weights, the first figure and the cache.
#[test]
fn full_size_starts_on_the_simulated_card_are_met() {
    for (name, total_gib, capability, line, real) in [
        ("llama-3.1-8b", 23.56, (8, 6), "", [14.96, 7.41, 5.75]),
        ("llama-3.1-8b", 14.56, (7, 5), "-tp 2", [7.49, 6.66, 4.38]),
        ("llama-3.2-3b", 7.62, (8, 9), "--kv-cache-dtype fp8 --cpu-offload-gb 2 --max-num-seqs 128", [3.94, 2.8, 0.88]),
        ("gemma-3-12b", 31.36, (12, 0), "", [23.41, 6.62, 3.62]),
        ("qwen3-8b", 22.3, (8, 6), "--max-num-batched-tokens 65536 --max-num-seqs 1024", [15.27, 0.34, 0.0]),
        ("qwen2.5-vl-7b", 22.03, (8, 9), "--cpu-offload-gb 13.5 --max-num-seqs 192", [2.15, 4.8, 0.0]),
    ] {
        let card = Card { total_gib, capability: Some(capability), ..Card::default() };
        let files = Files { config: model_config(name), ..Files::default() };
        let ledger = estimate(&files, &Flags::parse(&words(line)), Some(Release(0, 35, 0)), &card);
        let ours =
            [ledger.weights_on_card(), ledger.cache_figure(CacheFigure::First), ledger.cache().max(Amount::ZERO)];
        for (ours, real) in ours.into_iter().zip(real) {
            assert!(
                (ours.low..=ours.high).contains(&real) && (ours.likely - real).abs() < 0.5,
                "{name}: {real}, {ours:?}"
            );
        }
    }
}

#[test]
fn the_sweep_on_the_simulated_card_is_met() {
    let card = Card { name: "RTX 4090".into(), total_gib: 60.0, capability: Some((8, 9)), ..Card::default() };
    for row in rows("sweep.jsonl") {
        let (name, line) = (row["model"].as_str().unwrap(), row["flags"].as_str().unwrap());
        let mut config = model_config(name);
        let text = if config["text_config"].is_object() { &mut config["text_config"] } else { &mut config };
        text["num_hidden_layers"] = row["layers"].clone();
        let processor = json!({"max_pixels": if name.starts_with("qwen2") { 12_845_056 } else { 16_777_216 }});
        let files = Files { config, processor, ..Files::default() };
        let ledger =
            estimate(&files, &Flags::parse(&words(line)), Release::parse(row["vllm"].as_str().unwrap()), &card);
        let real = |key: &str| row[key].as_f64().unwrap_or(0.0);
        // The logs have two decimals.
        let check = |what: &str, ours: Amount, real: f64, tolerance: f64| {
            let is_met = ours.low <= real + 0.006 && (ours.likely - real).abs() <= tolerance;
            assert!(is_met, "{name} {line}: {what} is {real}, and we expect {ours:?}");
        };
        let request = real("cache") / real("concurrency");
        check("one request", ledger.gib(Part::Request), request, 0.002 * request);
        check("the weights", ledger.weights_on_card(), real("weights"), 0.03 * real("weights"));
        check("the encoder", ledger.gib(Part::Encoder), real("encoder"), 0.15 * real("encoder"));
        check("the transient peak", ledger.transient(), real("transient"), 0.15 + 0.2 * real("transient"));
        check("the first figure", ledger.cache_figure(CacheFigure::First), real("first_cache"), 0.45);
        check("the cache", ledger.cache(), real("cache"), 0.5);
        assert!(ledger.cache().high >= real("cache"), "{name} {line}");
    }
}
