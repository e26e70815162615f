//! What a model's name says of its size.

use std::sync::LazyLock;

use regex::Regex;

use crate::text::GIB;

/// `32B` or `0.6b`, but not the `A3B` of active parameters.
static BILLIONS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?:^|[-_x])([0-9]{1,4}(?:\.[0-9]+)?)[Bb](?:$|[-_])").expect("a fixed pattern"));

/// The 16-bit weights of the smallest size in the name's last part.
pub fn weights_by_name(name: &str) -> Option<f64> {
    let last = name.trim_end_matches('/').rsplit('/').next()?;
    let sizes = BILLIONS.captures_iter(last).filter_map(|size| size[1].parse::<f64>().ok());
    sizes.reduce(f64::min).map(|billions| billions * 2e9 / GIB)
}
