//! What each layer of a model is made of, by the keys of its config.

mod compressed;
mod heads;
mod latent;
mod state;

use serde_json::Value;

pub use compressed::Compressed;
pub use heads::Heads;
pub use latent::Latent;
pub use state::State;

use super::config::{Config, number};

/// Keys that tell of layers which we cannot size.
const UNSIZED_KEYS: [&str; 8] = [
    "block_configs",
    "cross_attention_layers",
    "attn_layer_period",
    "hybrid_layer_ids",
    "hybrid_layer_pattern",
    "block_types",
    "layer_group_size",
    "decoder_layers",
];

/// How far back a layer looks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Span {
    #[default]
    Full,
    Window(f64),
    Chunk(f64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Attention {
    Heads(Heads),
    Latent(Latent),
    Compressed(Compressed),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Experts {
    pub count: f64,
    pub active: f64,
    pub width: f64,
    /// The size of an expert's input, which is below the hidden size in a latent mixture.
    pub input: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Layer {
    pub attention: Option<Attention>,
    pub span: Span,
    /// Whether it reads an earlier layer's cache and has none of its own.
    pub shares_cache: bool,
    pub state: Option<State>,
    /// The width of the MLP that every token goes through, shared experts included.
    pub mlp: f64,
    pub experts: Option<Experts>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Attention(Span),
    State,
    /// Both, side by side.
    Parallel,
    Mlp,
    Experts,
}

pub fn read(config: &Config) -> Result<Vec<Layer>, String> {
    if let Some(key) = UNSIZED_KEYS.iter().find(|key| !config.text[key].is_null()) {
        return Err(format!("we do not know the layers that `{key}` describes"));
    }
    (0..config.layers()?).map(|index| layer(config, index, kind(config, index)?)).collect()
}

/// The layers of a multi-token prediction head that is stored with the model.
pub fn read_draft(config: &Config) -> Result<Vec<Layer>, String> {
    let index = config.layers()?;
    let kinds = if has_one_part_a_layer(config) { &[Kind::Experts][..] } else { &[] };
    let kinds = [Kind::Attention(Span::Full)].into_iter().chain(kinds.iter().copied());
    kinds.map(|kind| Ok(Layer { shares_cache: false, ..layer(config, index, kind)? })).collect()
}

/// In Nemotron-H a layer is a mixer or an MLP, not one of each.
pub fn has_one_part_a_layer(config: &Config) -> bool {
    config.family == "nemotron_h" || config.text["hybrid_override_pattern"].is_string()
}

fn is_listed(list: &Value, index: usize) -> bool {
    list.as_array().is_some_and(|list| list.iter().any(|item| item == index))
}

fn kind(config: &Config, index: usize) -> Result<Kind, String> {
    let text = &config.text;
    let window = config.find(&["sliding_window"]).filter(|_| text["use_sliding_window"] != false);
    let window = Kind::Attention(window.map_or(Span::Full, Span::Window));
    let chunk = Kind::Attention(config.find(&["attention_chunk_size"]).map_or(Span::Full, Span::Chunk));
    let full = Kind::Attention(Span::Full);
    let letter = text["hybrid_override_pattern"].as_str().and_then(|pattern| pattern.get(index..=index));
    if let Some(name) = letter.or(text["layer_types"][index].as_str()).or(text["layers_block_type"][index].as_str()) {
        return match name {
            _ if text["compress_ratios"].is_array() => Ok(full),
            "*" | "attention" | "full_attention" | "deepseek_sparse_attention" | "indexed_attention" => Ok(full),
            "sliding_attention" => Ok(window),
            "chunked_attention" => Ok(chunk),
            "M" | "mamba" | "linear_attention" | "conv" => Ok(Kind::State),
            "-" | "mlp" => Ok(Kind::Mlp),
            "E" | "moe" => Ok(Kind::Experts),
            _ => Err(format!("we do not know layers of the type `{}`", crate::text::shorten(name, 40))),
        };
    }
    let full_every = |key, other| {
        config.find(&[key]).map(|period| if (index + 1).is_multiple_of(period as usize) { full } else { other })
    };
    let periodic = full_every("full_attention_interval", Kind::State)
        .or_else(|| full_every("sliding_window_pattern", window))
        .or_else(|| full_every("no_rope_layer_interval", chunk));
    let full_layers = [&text["attn_layer_indices"], &text["full_attn_idxs"]].into_iter().find(|list| list.is_array());
    Ok(match (periodic, full_layers) {
        (Some(kind), _) => kind,
        (None, Some(list)) if is_listed(list, index) => full,
        (None, Some(_)) => Kind::State,
        _ if is_listed(&text["linear_attn_config"]["kda_layers"], index + 1) => Kind::State,
        _ if text["attn_type_list"][index] == 0 => Kind::State,
        _ if config.family == "falcon_h1" => Kind::Parallel,
        _ if has_one_part_a_layer(config)
            || config.find(&["mamba_d_state", "ssm_state_size", "state_size"]).is_some() =>
        {
            return Err("we cannot tell which of its layers are Mamba layers".into());
        }
        // Qwen2 uses its window only in the layers from this one on.
        _ if (index as f64) < config.get(&["max_window_layers"]) => full,
        _ if text["compress_ratios"].is_array() => full,
        _ => window,
    })
}

fn layer(config: &Config, index: usize, kind: Kind) -> Result<Layer, String> {
    let mut layer = Layer::default();
    if let Kind::Attention(span) = kind {
        layer.span = span;
    }
    if matches!(kind, Kind::Attention(_) | Kind::Parallel) {
        layer.attention = Some(attention(config, index, layer.span)?);
        layer.shares_cache = index as f64 >= config.layers()? as f64 - config.get(&["num_kv_shared_layers"]);
    }
    if matches!(kind, Kind::State | Kind::Parallel) {
        layer.state = Some(State::read(config)?);
    }
    let experts = match kind {
        Kind::Experts => Some(experts(config).ok_or("its config does not give the size of its experts")?),
        Kind::Mlp => None,
        _ if has_one_part_a_layer(config) => return Ok(layer),
        _ => experts(config).filter(|_| has_experts(config, index)),
    };
    layer.mlp = match experts {
        Some(_) if config.is_on("enable_moe_block") => dense_width(config)?,
        Some(experts) => shared_width(config, experts.width),
        None if layer.shares_cache && config.is_on("use_double_wide_mlp") => 2.0 * dense_width(config)?,
        None => dense_width(config)?,
    };
    Ok(Layer { experts, ..layer })
}

fn attention(config: &Config, index: usize, span: Span) -> Result<Attention, String> {
    if let Some(ratios) = config.text["compress_ratios"].as_array() {
        return Compressed::read(config, ratios.get(index).and_then(Value::as_f64)).map(Attention::Compressed);
    }
    if config.find(&["kv_lora_rank"]).is_some() {
        return Latent::read(config, index).map(Attention::Latent);
    }
    Heads::read(config, index, span).map(Attention::Heads)
}

pub fn dense_width(config: &Config) -> Result<f64, String> {
    let keys = ["intermediate_size_mlp", "dense_intermediate_size", "intermediate_size", "n_inner", "ffn_dim"];
    match config.find(&keys).or(config.find(&["ffn_hidden_size", "block_ff_dim"])) {
        Some(width) => Ok(width),
        None if config.family.starts_with("gpt") => Ok(4.0 * config.hidden()?),
        None => config.need(&["intermediate_size"]),
    }
}

fn shared_width(config: &Config, expert_width: f64) -> f64 {
    let stated = ["shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size"];
    let count = config.get(&["n_shared_experts", "num_shared_experts", "moe_num_shared_experts"]);
    config.find(&stated).unwrap_or(count * expert_width)
}

pub fn experts(config: &Config) -> Option<Experts> {
    let count = config.find(&["n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"])?;
    let active =
        ["num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_topk", "moe_k"];
    Some(Experts {
        count,
        active: config.find(&active).unwrap_or(2.0),
        width: config.find(&["moe_intermediate_size", "expert_intermediate_size", "intermediate_size"])?,
        input: config.find(&["moe_latent_size", "routed_expert_hidden_size"]).or(config.hidden().ok())?,
    })
}

fn has_experts(config: &Config, index: usize) -> bool {
    let text = &config.text;
    let step = number(text, &["decoder_sparse_step", "interleave_moe_layer_step"]).unwrap_or(1.0);
    index as f64 >= config.get(&["first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"])
        && (index + 1).is_multiple_of(step as usize)
        && !is_listed(&text["mlp_only_layers"], index)
        && text["mlp_layer_types"][index] != "dense"
        && text["moe_layer_freq"][index] != 0
        && text["enable_moe_block"] != false
}
