//! The ladders that are compiled in. Each lists all its steps, since a `skip` or an `allow` would enter its records' keys.

macro_rules! presets {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../configs/", $name, ".yaml")))),*]
    };
}

const PRESETS: [(&str, &str); 6] =
    presets!("default", "keep-context", "keep-accuracy", "keep-speed", "shared-gpu", "anything");

pub const DEFAULT: &str = PRESETS[0].1;

pub fn names() -> Vec<&'static str> {
    PRESETS.iter().map(|(name, _)| *name).collect()
}

/// The preset's own spelling of its name, and its text.
pub fn find(name: &str) -> Option<(&'static str, &'static str)> {
    let name = name.to_lowercase().replace('_', "-");
    PRESETS.into_iter().find(|(preset, _)| *preset == name)
}

pub fn named(name: &str) -> Option<&'static str> {
    find(name).map(|(_, text)| text)
}
