//! Numbers as vLLM's parser reads them.

/// Python's `int()`, which allows spaces around and underscores between the digits.
pub fn integer(text: &str) -> Option<u64> {
    without_underscores(text)?.parse().ok()
}

pub fn float(text: &str) -> Option<f64> {
    without_underscores(text)?.parse().ok().filter(|value: &f64| value.is_finite())
}

/// `32k` is 32000 and `32K` is 32768; only the lower case takes decimals.
pub fn with_suffix(text: &str) -> Option<u64> {
    let text = text.trim();
    let suffix = text.chars().last()?;
    let Some(position) = "kmgt".find(suffix.to_ascii_lowercase()) else { return integer(text) };
    let (digits, power) = (&text[..text.len() - 1], position as u32 + 1);
    if !digits.split('.').all(|part| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit())) {
        return None;
    }
    if suffix.is_ascii_uppercase() {
        digits.parse::<u64>().ok()?.checked_mul(1024_u64.pow(power))
    } else {
        Some((digits.parse::<f64>().ok()? * 1000_u64.pow(power) as f64) as u64)
    }
}

fn without_underscores(text: &str) -> Option<String> {
    let text = text.trim();
    text.split('_').all(|part| !part.is_empty()).then(|| text.replace('_', ""))
}
