//! The values of `--kv-cache-dtype`.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CacheType {
    /// The model's own width.
    #[default]
    Auto,
    Fp8,
    /// Values of this many bits, with a scale for each head and token.
    PerTokenHead(u8),
    /// A type whose layout we do not know.
    Other,
}

impl CacheType {
    pub fn parse(name: &str) -> Self {
        match name {
            "auto" | "float16" | "bfloat16" => Self::Auto,
            "int8_per_token_head" | "fp8_per_token_head" => Self::PerTokenHead(8),
            "int4_per_token_head" => Self::PerTokenHead(4),
            _ if name.starts_with("fp8") => Self::Fp8,
            _ => Self::Other,
        }
    }

    pub fn is_compressed(self) -> bool {
        self != Self::Auto
    }

    /// Its size as a part of a 16-bit cache, for heads of the usual size.
    pub fn share_of_16_bits(self) -> f64 {
        self.head_bytes(256.0, 2.0).map_or(1.0 / 3.0, |bytes| bytes / 512.0)
    }

    /// For the `values` of one head's key and value.
    pub(super) fn head_bytes(self, values: f64, value_bytes: f64) -> Option<f64> {
        match self {
            Self::Auto => Some(values * value_bytes),
            Self::Fp8 => Some(values),
            Self::PerTokenHead(bits) => Some(values * f64::from(bits) / 8.0 + 8.0),
            Self::Other => None,
        }
    }
}
