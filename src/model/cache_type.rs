//! The values of `--kv-cache-dtype`, and of the flags that set the type of Mamba states.

use crate::vllm::Flags;

/// The first outranks the second.
const STATE_TYPE_FLAGS: [&str; 2] = ["mamba-ssm-cache-dtype", "mamba-cache-dtype"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CacheType {
    /// The model's own width.
    #[default]
    Auto,
    Fp8,
    /// Values of this many bits, with a scale for each head and token.
    PerTokenHead(u8),
    /// Keys and values of these many bits (`turboquant/config.py`).
    TurboQuant {
        key_bits: u8,
        value_bits: u8,
    },
    /// A type whose layout we do not know.
    Other,
}

impl CacheType {
    pub fn parse(name: &str) -> Self {
        match name {
            "auto" | "float16" | "bfloat16" => Self::Auto,
            "int8_per_token_head" | "fp8_per_token_head" => Self::PerTokenHead(8),
            "int4_per_token_head" => Self::PerTokenHead(4),
            "turboquant_k8v4" => Self::TurboQuant { key_bits: 8, value_bits: 4 },
            "turboquant_4bit_nc" => Self::TurboQuant { key_bits: 4, value_bits: 4 },
            "turboquant_k3v4_nc" => Self::TurboQuant { key_bits: 3, value_bits: 4 },
            "turboquant_3bit_nc" => Self::TurboQuant { key_bits: 3, value_bits: 3 },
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
            Self::TurboQuant { key_bits, value_bits } => {
                // A value has a scale and a zero point, and a key below 8 bits its norm.
                let extras = if key_bits < 8 { 6.0 } else { 4.0 };
                Some(values / 2.0 * f64::from(key_bits + value_bits) / 8.0 + extras)
            }
            Self::Other => None,
        }
    }
}

/// The width of a Mamba state's values, where the flags set it.
pub fn state_bytes(flags: &Flags) -> Option<f64> {
    STATE_TYPE_FLAGS.iter().find_map(|flag| float_bytes(flags.text(flag)?))
}

pub fn flag_of_unknown_state_type(flags: &Flags) -> Option<&'static str> {
    let is_unknown = |name: &str| name != "auto" && float_bytes(name).is_none();
    STATE_TYPE_FLAGS.into_iter().find(|flag| flags.text(flag).is_some_and(is_unknown))
}

fn float_bytes(name: &str) -> Option<f64> {
    match name {
        "float32" => Some(4.0),
        "float16" | "bfloat16" => Some(2.0),
        _ => None,
    }
}
