//! The stand-in's own reading of a command line.

use std::collections::BTreeMap;

use serde_json::Value;

/// Flags that came with a release, and are refused before it.
const INTRODUCED: [(&str, u32); 6] = [
    ("kv-cache-memory-bytes", 10),
    ("max-cudagraph-capture-size", 11),
    ("cuda-graph-sizes", 9),
    ("language-model-only", 17),
    ("cpu-offload-params", 17),
    ("uds", 10),
];

const ALIASES: [(&str, &str); 4] = [
    ("-tp", "tensor-parallel-size"),
    ("-pp", "pipeline-parallel-size"),
    ("-q", "quantization"),
    ("-cc", "compilation-config"),
];

#[derive(Clone, Debug, Default)]
pub struct Words(BTreeMap<String, Vec<String>>);

impl Words {
    pub fn parse(words: &[String]) -> Self {
        let mut flags = BTreeMap::<String, Vec<String>>::new();
        let mut current = "model".to_owned();
        for word in words {
            let word = &spelt_out(word);
            match word.strip_prefix("--") {
                Some(flag) => {
                    let (name, value) =
                        flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value.to_owned())));
                    current = name.replace('_', "-");
                    flags.insert(current.clone(), value.into_iter().collect());
                }
                None => flags.entry(current.clone()).or_default().push(word.clone()),
            }
        }
        if let Some(path) = flags.get("config").and_then(|values| values.first()) {
            let file: BTreeMap<String, Value> = serde_yaml::from_slice(&std::fs::read(path).unwrap()).unwrap();
            let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            for (key, value) in file.into_iter().filter(|(_, value)| *value != false) {
                let values = match &value {
                    Value::Bool(_) => vec![],
                    Value::Array(items) => items.iter().map(text).collect(),
                    other => vec![text(other)],
                };
                flags.entry(key.replace('_', "-")).or_insert(values);
            }
        }
        Self(flags)
    }

    /// The module does nothing with a positional model, or with the flags of the `serve` subcommand.
    pub fn of_module(words: &[String]) -> Self {
        let first_flag = words.iter().position(|word| word.starts_with('-')).unwrap_or(words.len());
        let mut words = Self::parse(&words[first_flag..]);
        words.0.retain(|flag, _| !["headless", "grpc", "api-server-count"].contains(&flag.as_str()));
        words
    }

    pub fn has(&self, flag: &str) -> bool {
        self.0.contains_key(flag)
    }

    pub fn text(&self, flag: &str) -> Option<&str> {
        Some(self.0.get(flag)?.first()?)
    }

    pub fn number(&self, flag: &str) -> Option<f64> {
        let text = self.text(flag)?;
        let suffixes = [("k", 1e3), ("K", 1024.0), ("G", crate::world::GIB), ("", 1.0)];
        suffixes.into_iter().find_map(|(suffix, scale)| Some(text.strip_suffix(suffix)?.parse::<f64>().ok()? * scale))
    }

    pub fn count(&self, flag: &str) -> Option<u64> {
        self.number(flag).map(|number| number as u64)
    }

    /// What argparse would say.
    pub fn complaint(&self, minor: u32) -> Option<String> {
        let is_unknown = |flag: &&String| {
            flag.starts_with("bogus")
                || flag.starts_with("ladder")
                || *flag == "cuda-graph-sizes" && minor > 12
                || INTRODUCED.iter().any(|(name, since)| name == flag && minor < *since)
        };
        let auto = (self.text("max-model-len") == Some("auto") && minor < 14)
            .then(|| "argument --max-model-len: invalid human_readable_int value: 'auto'".into());
        self.0.keys().find(is_unknown).map(|flag| format!("unrecognized arguments: --{flag}")).or(auto)
    }

    /// As a Python dict, with the key in clear up to 0.27.
    pub fn echo(&self, minor: u32) -> String {
        let entry = |(flag, values): (&String, &Vec<String>)| {
            let value = match values.first() {
                _ if flag == "api-key" => {
                    if minor <= 27 {
                        format!("['{}']", values.join("', '"))
                    } else {
                        "'***'".into()
                    }
                }
                None => "True".into(),
                Some(value) if value == "auto" && flag == "max-model-len" => "-1".into(),
                Some(value) => {
                    self.number(flag).map_or_else(|| format!("'{}'", value.escape_debug()), |number| number.to_string())
                }
            };
            format!("'{}': {value}", flag.replace('-', "_"))
        };
        format!("{{{}}}", self.0.iter().map(entry).collect::<Vec<_>>().join(", "))
    }
}

fn spelt_out(word: &str) -> String {
    let (name, rest) = word.split_at(word.find(['.', '=']).unwrap_or(word.len()));
    ALIASES
        .iter()
        .find(|(alias, _)| *alias == name)
        .map_or_else(|| word.to_owned(), |(_, flag)| format!("--{flag}{rest}"))
}

/// Which steps are captured as CUDA graphs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Graphs {
    #[default]
    All,
    Piecewise,
    DecodeOnly,
    None,
}

/// The settings that bear on memory.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    pub share: Option<f64>,
    pub cache_bytes: Option<f64>,
    pub context: Option<u64>,
    pub fits_context: bool,
    pub fp8: bool,
    pub seqs: Option<u64>,
    pub batch: Option<u64>,
    pub asks_for_chunks: bool,
    pub largest_graph: Option<u64>,
    /// The limit on the graphs of prefills alone.
    pub largest_prefill_graph: Option<u64>,
    pub largest_decode_graph: Option<u64>,
    pub graphs: Graphs,
    /// The limit on images.
    pub media_items: Option<u64>,
    pub video_items: Option<u64>,
    pub max_pixels: Option<u64>,
    pub has_no_logprobs: bool,
    pub eager: bool,
    pub offload_gib: f64,
    pub offloads_experts_only: bool,
    pub offloads_embeddings_only: bool,
    /// The tensor parallel size.
    pub ranks: Option<u64>,
    /// The pipeline parallel size.
    pub stages: Option<u64>,
    /// The width of a recurrent state's values.
    pub state_bytes: Option<u64>,
    pub quantizes: bool,
    pub expandable: bool,
    /// The model's name says that it is a 4-bit build.
    pub is_awq_build: bool,
}

impl Options {
    pub fn of(words: &Words, expandable: bool) -> Self {
        let json =
            |flag| words.text(flag).and_then(|text| serde_json::from_str::<Value>(text).ok()).unwrap_or_default();
        let compilation = json("compilation-config");
        let configured = compilation["cudagraph_capture_sizes"]
            .as_array()
            .and_then(|sizes| sizes.iter().filter_map(Value::as_u64).max());
        let mode = compilation["cudagraph_mode"].as_str().map(str::to_uppercase);
        let mode = words.text("compilation-config.cudagraph-mode").map(str::to_uppercase).or(mode);
        let limit = |modality: &str| {
            words.has("language-model-only").then_some(0).or(json("limit-mm-per-prompt")[modality].as_u64())
        };
        Self {
            share: words.number("gpu-memory-utilization"),
            cache_bytes: words.number("kv-cache-memory-bytes"),
            context: words.count("max-model-len"),
            fits_context: words.text("max-model-len") == Some("auto"),
            fp8: words.text("kv-cache-dtype").is_some_and(|dtype| dtype.starts_with("fp8")),
            seqs: words.count("max-num-seqs"),
            batch: words.count("max-num-batched-tokens"),
            asks_for_chunks: words.has("enable-chunked-prefill"),
            largest_graph: words.count("max-cudagraph-capture-size").or(words.count("cuda-graph-sizes")).or(configured),
            largest_prefill_graph: compilation["max_prefill_cudagraph_capture_tokens"].as_u64(),
            largest_decode_graph: compilation["max_decode_cudagraph_capture_requests"].as_u64(),
            graphs: match mode.as_deref() {
                Some("PIECEWISE") => Graphs::Piecewise,
                Some("FULL_DECODE_ONLY") => Graphs::DecodeOnly,
                Some("NONE") => Graphs::None,
                _ => Graphs::All,
            },
            media_items: limit("image"),
            video_items: limit("video"),
            max_pixels: json("mm-processor-kwargs")["max_pixels"].as_u64(),
            has_no_logprobs: words.count("max-logprobs") == Some(0),
            eager: words.has("enforce-eager"),
            offload_gib: words.number("cpu-offload-gb").unwrap_or(0.0),
            offloads_experts_only: words.text("cpu-offload-params") == Some("experts"),
            offloads_embeddings_only: words.text("cpu-offload-params") == Some("embed_tokens"),
            ranks: words.count("tensor-parallel-size"),
            stages: words.count("pipeline-parallel-size"),
            state_bytes: match words.text("mamba-ssm-cache-dtype") {
                Some("float32") => Some(4),
                Some("float16" | "bfloat16") => Some(2),
                _ => None,
            },
            quantizes: words.text("quantization").is_some_and(|method| method.starts_with("fp8")),
            expandable,
            is_awq_build: words.text("model").is_some_and(|name| name.ends_with("awq")),
        }
    }

    pub fn gpus(&self) -> u64 {
        self.ranks.unwrap_or(1) * self.stages.unwrap_or(1)
    }
}
