//! How many bytes a checkpoint's `quantization_config` gives each weight of a module.

use std::collections::{BTreeMap, HashSet};

use regex::RegexSet;
use serde_json::{Map, Value};

use super::config::{Config, number};

/// Four bits, and an 8-bit scale for every 16 or 32 weights.
const NVFP4: f64 = 0.5 + 1.0 / 16.0;
const MXFP4: f64 = 0.5 + 1.0 / 32.0;
const MXFP8: f64 = 1.0 + 1.0 / 32.0;
/// What checkpoints put before `layers.`.
const PREFIXES: [&str; 5] = ["", "model.", "model.language_model.", "language_model.model.", "backbone."];

pub struct Quantization {
    /// The modules of each scheme, where it names them, with its bytes for each weight.
    schemes: Vec<(Option<Modules>, f64)>,
    skipped: Modules,
    expert_bytes: Option<f64>,
    /// gpt-oss's format, whose kernels pad the experts and leave all else alone.
    pub is_experts_only: bool,
    /// Other tools leave a draft head at 16 bits.
    pub covers_draft: bool,
}

pub fn stated(config: &Config) -> Option<&Value> {
    // Older compressed-tensors checkpoints have the second name.
    let places = ["quantization_config", "compression_config"].map(|key| [&config.whole[key], &config.text[key]]);
    places.into_iter().flatten().find(|stated| stated.is_object())
}

/// ModelOpt's own file does not name it.
pub fn method(stated: &Value) -> String {
    stated["quant_method"].as_str().unwrap_or("modelopt").to_lowercase()
}

pub fn has_fp8_cache(config: &Config) -> bool {
    stated(config).is_some_and(|stated| stated["kv_cache_scheme"].is_object() || stated["kv_cache_quant_algo"] == "FP8")
}

/// The bytes for each weight that `--quantization` leaves of a 16-bit checkpoint.
pub fn bytes_on_load(method: &str) -> Option<f64> {
    match method {
        "bitsandbytes" | "nvfp4" => Some(NVFP4),
        _ if method.contains("fp8") || method.starts_with("int8") => Some(1.0),
        _ => None,
    }
}

impl Quantization {
    pub fn read(config: &Config) -> Result<Option<Self>, String> {
        let Some(stated) = stated(config) else { return Ok(None) };
        let method = method(stated);
        let groups = stated["config_groups"].as_object().into_iter().flatten();
        let mixed = stated["quantized_layers"].as_object().filter(|_| stated["quant_algo"] == "MIXED_PRECISION");
        let mut schemes = mixed.map(mixed_schemes).transpose()?.unwrap_or_default();
        schemes.extend(groups.filter_map(|(_, group)| group_scheme(group)));
        if schemes.is_empty() {
            schemes.push((None, uniform_bytes(&method, stated).ok_or_else(|| unknown(&method))?));
        }
        // A scheme that names its modules outranks one for all.
        schemes.sort_by_key(|(modules, _)| modules.is_none());
        let keys = ["ignore", "modules_to_not_convert", "exclude_modules", "ignored_layers", "llm_int8_skip_modules"];
        // GPTQ names the modules that it skips by an expression after `-:`.
        let rules = stated["dynamic"].as_object().into_iter().flatten();
        let excluded: Vec<_> = rules.filter_map(|(rule, _)| Some(format!("re:{}", rule.strip_prefix("-:")?))).collect();
        let skipped = keys.iter().flat_map(|key| names(&stated[key])).chain(excluded.iter().map(String::as_str));
        Ok(Some(Self {
            schemes,
            skipped: Modules::new(skipped),
            expert_bytes: (config.text["expert_dtype"] == "fp4").then_some(MXFP4),
            is_experts_only: method == "mxfp4",
            covers_draft: method == "fp8",
        }))
    }

    /// `None` for a module that stays as it is. `name` has no prefix, as in `layers.3.mlp.down_proj`.
    pub fn bytes(&self, name: &str) -> Option<f64> {
        let is_expert = name.contains(".experts.");
        if self.skipped.contains(name) || self.is_experts_only && !is_expert {
            return None;
        }
        let applies = |modules: &Option<Modules>| modules.as_ref().map_or(name != "lm_head", |m| m.contains(name));
        let scheme = self.schemes.iter().find(|(modules, _)| applies(modules));
        self.expert_bytes.filter(|_| is_expert).or(scheme.map(|(_, bytes)| *bytes))
    }

    /// The least that a module can take, even if we misread which scheme it has.
    pub fn fewest_bytes(&self) -> f64 {
        self.schemes.iter().map(|(_, bytes)| *bytes).fold(f64::INFINITY, f64::min)
    }
}

fn names(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// Each group of weights comes with a 16-bit scale, and a zero point unless it is symmetric.
fn grouped(bits: f64, group: Option<f64>, is_symmetric: bool) -> f64 {
    bits / 8.0 + group.map_or(0.0, |group| (2.0 + if is_symmetric { 0.0 } else { bits / 8.0 }) / group)
}

fn group_scheme(group: &Value) -> Option<(Option<Modules>, f64)> {
    let weights = &group["weights"];
    let (bits, size) = (number(weights, &["num_bits"])?, number(weights, &["group_size"]));
    let bytes = match weights["type"].as_str() {
        Some("float") if bits < 5.0 => 0.5 + 1.0 / size.unwrap_or(16.0),
        _ => grouped(bits, size, weights["symmetric"] != false),
    };
    let is_for_all = group["targets"].is_null() || names(&group["targets"]).any(|target| target == "Linear");
    Some(((!is_for_all).then(|| Modules::new(names(&group["targets"]))), bytes))
}

/// ModelOpt names the algorithm of each module that it has quantized.
fn mixed_schemes(layers: &Map<String, Value>) -> Result<Vec<(Option<Modules>, f64)>, String> {
    let mut by_algorithm = BTreeMap::<_, Vec<_>>::new();
    for (name, layer) in layers {
        by_algorithm.entry(layer["quant_algo"].as_str().unwrap_or_default()).or_default().push(name.as_str());
    }
    let scheme = |(algorithm, names): (&str, Vec<&str>)| {
        Ok((Some(Modules::new(names.into_iter())), modelopt_bytes(algorithm).ok_or_else(|| unknown(algorithm))?))
    };
    by_algorithm.into_iter().map(scheme).collect()
}

fn modelopt_bytes(algorithm: &str) -> Option<f64> {
    match algorithm.to_uppercase() {
        name if name.contains("NVFP4") => Some(NVFP4),
        name if name.contains("MXFP4") => Some(MXFP4),
        name if name == "MXFP8" => Some(MXFP8),
        // `W4A8_AWQ` and its like have only their activations at eight bits.
        name if !name.starts_with("W4") && (name.contains("FP8") || name.contains("INT8")) => Some(1.0),
        _ => None,
    }
}

pub fn unknown(method: &str) -> String {
    format!("we do not know the quantization `{}`", crate::text::shorten(method, 40))
}

fn uniform_bytes(method: &str, stated: &Value) -> Option<f64> {
    match method {
        "fp8" | "fbgemm_fp8" | "mxfp8" => Some(1.0),
        "awq" | "gptq" | "auto-round" => {
            Some(grouped(number(stated, &["bits", "w_bit"])?, number(stated, &["group_size", "q_group_size"]), false))
        }
        "mxfp4" => Some(MXFP4),
        "bitsandbytes" => Some(if stated["load_in_8bit"] == true { 1.0 } else { NVFP4 }),
        _ => modelopt_bytes(stated["quant_algo"].as_str()?),
    }
}

/// Modules named outright, by a glob, or by a regular expression after `re:`.
struct Modules {
    named: HashSet<String>,
    patterns: RegexSet,
}

impl Modules {
    fn new<'a>(entries: impl Iterator<Item = &'a str>) -> Self {
        let (mut named, mut patterns) = (HashSet::new(), vec![]);
        for entry in entries {
            let short = PREFIXES.iter().rev().find_map(|prefix| entry.strip_prefix(prefix)).unwrap_or(entry);
            let short = short.trim_start_matches("language_model.");
            let stem = short.trim_end_matches(['*', '.']);
            if let Some(expression) = entry.strip_prefix("re:") {
                patterns.push(format!("^(?:{expression})"));
            } else if stem.contains('*') {
                patterns.push(format!(r"^{}(\.|$)", regex::escape(short).replace(r"\*", ".*")));
            } else if stem != "layers" {
                // A checkpoint with no quantized layer would have no such config.
                named.insert(stem.to_owned());
            }
        }
        // Python's expressions have look-arounds that ours lack. Those modules count as quantized, the smaller size.
        let each_valid = || RegexSet::new(patterns.iter().filter(|pattern| regex::Regex::new(pattern).is_ok()));
        Self { named, patterns: RegexSet::new(&patterns).or_else(|_| each_valid()).unwrap_or_default() }
    }

    fn contains(&self, name: &str) -> bool {
        let mut parents = name.match_indices('.').map(|(end, _)| &name[..end]).chain([name]);
        parents.any(|parent| self.named.contains(parent))
            || name.split('.').any(|part| self.named.contains(part))
            || !self.patterns.is_empty()
                && PREFIXES.iter().any(|prefix| self.patterns.is_match(&format!("{prefix}{name}")))
    }
}
