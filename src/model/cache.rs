//! The cache that one request needs, in vLLM's groups and pages (`v1/core/kv_cache_planning.py`).

use super::Split;
use super::cache_type::CacheType;
use super::layers::{Attention, Heads, Latent, Layer, Span, State};
use crate::amount::Amount;
use crate::text::GIB;

/// Beside Mamba layers, latent attention's kernels need blocks of a multiple of this.
const LATENT_BLOCK_TOKENS: f64 = 128.0;

/// Releases and backends pad groups differently.
const GROUPED: Amount = Amount::new(1.0, 1.0, 1.03);
/// Sparse attention's backends differ in their layouts, and some choose fp8 by themselves.
const SPARSE: Amount = Amount::new(0.5, 1.0, 1.2);

/// The settings that decide the cache's layout.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Paging {
    pub split: Split,
    pub cache_type: CacheType,
    pub block_tokens: u64,
    /// The tokens of all the batches that run at once.
    pub in_flight_tokens: u64,
    /// Zero without a draft.
    pub draft_tokens: u64,
    /// The width of a recurrent state's values, where the flags set it.
    pub state_bytes: Option<f64>,
    /// The earlier Mamba states that a request keeps for prefix caching.
    pub prefix_states: u64,
    /// Whether a layer with a window keeps only that, when others keep everything.
    pub frees_windows: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Content {
    Heads(Heads),
    Latent(Latent),
    /// So many bytes a token, in pages of their own size.
    Packed(f64),
    State(State),
}

/// Layers that cache the same.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Kind {
    content: Content,
    span: Span,
    layers: f64,
    draft_layers: f64,
}

/// A kind under given settings. `bytes` are for one token, or for one sequence's state.
#[derive(Clone, Copy)]
struct SizedKind {
    content: Content,
    span: Span,
    layers: f64,
    bytes: f64,
}

/// The pool's unit: one page for each layer of a group.
struct Block {
    tokens: f64,
    page_bytes: f64,
    layers: f64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Cache {
    kinds: Vec<Kind>,
    layers: f64,
    value_bytes: f64,
}

impl Cache {
    pub fn new(layers: &[Layer], draft: &[Layer], value_bytes: f64) -> Self {
        let mut cache = Self { kinds: vec![], layers: layers.len() as f64, value_bytes };
        for (index, layer) in layers.iter().chain(draft).enumerate().filter(|(_, layer)| !layer.shares_cache) {
            let mut add = |content, span| cache.add(content, span, index >= layers.len());
            match layer.attention {
                Some(Attention::Heads(heads)) => add(Content::Heads(heads), layer.span),
                Some(Attention::Latent(latent)) => add(Content::Latent(latent), layer.span),
                Some(Attention::Compressed(compressed)) => {
                    compressed.parts().for_each(|(bytes, span)| add(Content::Packed(bytes), span));
                }
                None => {}
            }
            if let Some(state) = layer.state {
                add(Content::State(state), Span::Full);
            }
        }
        cache
    }

    fn add(&mut self, content: Content, span: Span, is_draft: bool) {
        let (layers, draft_layers) = if is_draft { (0.0, 1.0) } else { (1.0, 0.0) };
        match self.kinds.iter_mut().find(|kind| (kind.content, kind.span) == (content, span)) {
            Some(kind) => (kind.layers, kind.draft_layers) = (kind.layers + layers, kind.draft_layers + draft_layers),
            None => self.kinds.push(Kind { content, span, layers, draft_layers }),
        }
    }

    /// The low figure leaves out the padding, which differs between releases and attention backends.
    pub fn request(&self, tokens: f64, paging: &Paging) -> Result<Amount, &'static str> {
        if self.kinds.iter().any(|kind| self.bytes(kind.content, paging).is_none()) {
            return Err("we do not know the layout of this cache type");
        }
        let tokens = (tokens / paging.split.decode_context as f64).ceil();
        let block_tokens = paging.block_tokens as f64;
        let unpadded: f64 = self.sized(paging).map(|kind| kind.layers * kind.unpadded_bytes(tokens, paging)).sum();
        let paged: f64 = match self.block(paging) {
            Some(block) => self.sized(paging).map(|kind| block.taken_by(&kind, tokens, paging)).sum(),
            None => (self.sized(paging))
                .map(|kind| kind.layers * kind.bytes * block_tokens * kind.blocks(tokens, block_tokens, paging))
                .sum(),
        };
        let range = match self.kinds.as_slice() {
            kinds if kinds.iter().any(Kind::is_sparse) => SPARSE,
            [] | [_] => Amount::exact(1.0),
            _ => GROUPED,
        };
        let stages = paging.split.pipeline as f64;
        let fullest = paged * self.fullest_stage(paging);
        Ok(Amount::new(unpadded.min(paged) / stages, fullest, fullest) * range / GIB)
    }

    /// The block that each running sequence needs for its states, or `None` for a model without any.
    pub fn state_gib(&self, paging: &Paging) -> Option<f64> {
        let block = self.block(paging).filter(|_| self.has_states())?;
        Some(block.layers * block.page_bytes * self.fullest_stage(paging) / GIB)
    }

    pub fn has_window(&self) -> bool {
        self.kinds.iter().any(|kind| matches!(kind.span, Span::Window(_)))
    }

    pub fn mixes_spans(&self) -> bool {
        self.kinds.iter().any(|kind| kind.span != self.kinds[0].span)
    }

    pub fn has_states(&self) -> bool {
        self.kinds.iter().any(|kind| matches!(kind.content, Content::State(_)))
    }

    /// The part of the layers that the fullest pipeline stage holds.
    fn fullest_stage(&self, paging: &Paging) -> f64 {
        (self.layers / paging.split.pipeline as f64).ceil() / self.layers.max(1.0)
    }

    /// TurboQuant leaves the first two layers and the last two alone, except in a hybrid.
    fn uncompressed_part(&self, cache_type: CacheType) -> f64 {
        let spares_layers = matches!(cache_type, CacheType::TurboQuant { .. }) && !self.has_states();
        if spares_layers { (4.0 / self.layers).min(1.0) } else { 0.0 }
    }

    fn bytes(&self, content: Content, paging: &Paging) -> Option<f64> {
        let ranks = paging.split.tensor as f64;
        match content {
            Content::Heads(heads) => {
                let bytes = |cache_type| heads.bytes(cache_type, self.value_bytes, ranks);
                let uncompressed = self.uncompressed_part(paging.cache_type);
                Some(uncompressed * bytes(CacheType::Auto)? + (1.0 - uncompressed) * bytes(paging.cache_type)?)
            }
            Content::Latent(latent) => latent.bytes(paging.cache_type, self.value_bytes),
            Content::Packed(bytes) => Some(bytes),
            Content::State(state) => {
                Some(state.bytes(self.value_bytes, paging.state_bytes, paging.draft_tokens as f64) / ranks)
            }
        }
    }

    fn sized(&self, paging: &Paging) -> impl Iterator<Item = SizedKind> {
        let has_full_layers = self.kinds.iter().any(|kind| kind.span == Span::Full);
        self.kinds.iter().filter_map(move |kind| {
            let layers = kind.layers + if paging.draft_tokens > 0 { kind.draft_layers } else { 0.0 };
            let span = if has_full_layers && !paging.frees_windows { Span::Full } else { kind.span };
            let bytes = self.bytes(kind.content, paging)?;
            (layers > 0.0).then_some(SizedKind { content: kind.content, span, layers, bytes })
        })
    }

    /// `None` where each layer keeps pages of its own size, because they all share one block table or are packed.
    fn block(&self, paging: &Paging) -> Option<Block> {
        let first = self.sized(paging).next()?;
        let is_one_table = !self.has_states() && self.sized(paging).all(|kind| kind.span == first.span);
        if is_one_table || matches!(first.content, Content::Packed(_)) {
            return None;
        }
        let widest = |of_states| {
            self.sized(paging).filter(|kind| kind.is_state() == of_states).map(|kind| kind.bytes).fold(0.0, f64::max)
        };
        let (token_bytes, state_bytes) = (widest(false), widest(true));
        let mut tokens = paging.block_tokens as f64;
        if state_bytes > 0.0 && token_bytes > 0.0 {
            if self.kinds.iter().any(|kind| matches!(kind.content, Content::Latent(_))) {
                tokens = tokens.max(LATENT_BLOCK_TOKENS);
            }
            tokens *= (state_bytes / (tokens * token_bytes)).ceil();
        }
        let counts = || self.sized(paging).map(|kind| kind.layers);
        let (fewest, most) = (counts().fold(f64::INFINITY, f64::min), counts().fold(0.0, f64::max));
        let layers = if most < 1.5 * fewest { most } else { fewest };
        Some(Block { tokens, page_bytes: (tokens * token_bytes).max(state_bytes), layers })
    }
}

impl Kind {
    fn is_sparse(&self) -> bool {
        matches!(self.content, Content::Packed(_) | Content::Latent(Latent { is_sparse: true, .. }))
    }
}

impl Block {
    /// A kind with smaller pages gets more tokens in each where they divide evenly, and padding otherwise.
    fn taken_by(&self, kind: &SizedKind, tokens: f64, paging: &Paging) -> f64 {
        let ratio = self.page_bytes / (kind.bytes * self.tokens);
        let block_tokens = self.tokens * if ratio.fract() == 0.0 { ratio } else { 1.0 };
        let groups = (kind.layers / self.layers).ceil();
        groups * kind.blocks(tokens, block_tokens, paging) * self.layers * self.page_bytes
    }
}

impl SizedKind {
    fn is_state(&self) -> bool {
        matches!(self.content, Content::State(_))
    }

    fn blocks(&self, tokens: f64, block_tokens: f64, paging: &Paging) -> f64 {
        let in_flight = paging.in_flight_tokens as f64;
        match self.span {
            _ if self.is_state() => (1 + paging.draft_tokens + paging.prefix_states) as f64,
            Span::Full => (tokens / block_tokens).ceil(),
            Span::Window(window) => (tokens.min(window - 1.0 + in_flight) / block_tokens).ceil() + 1.0,
            Span::Chunk(chunk) => (tokens.min(chunk + in_flight) / block_tokens).ceil(),
        }
    }

    /// What one layer stores. Some releases count one batch fewer in flight.
    fn unpadded_bytes(&self, tokens: f64, paging: &Paging) -> f64 {
        match self.span {
            _ if self.is_state() => self.bytes,
            Span::Full => self.bytes * tokens,
            Span::Window(span) | Span::Chunk(span) => {
                self.bytes * tokens.min(span + paging.in_flight_tokens as f64 / (paging.split.pipeline + 1) as f64)
            }
        }
    }
}
