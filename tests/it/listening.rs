//! The port of `--ladder-listen`.
