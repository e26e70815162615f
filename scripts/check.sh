#!/usr/bin/env bash
# Checks the format, lints and tests. It needs only Rust; .ci/run checks the rest.
# Usage: scripts/check.sh [ARGUMENTS OF `cargo test`]
set -euo pipefail
cd "$(dirname "$0")/.."

cargo fmt --all --check
# rustfmt does not follow the macro that declares the steps.
rustfmt --edition 2024 --check src/ladder/steps/*.rs
cargo clippy --locked --workspace --all-targets -- -D warnings
cargo test --locked "$@"
