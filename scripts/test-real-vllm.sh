#!/usr/bin/env bash
# Runs the tests that need a real vLLM, installing it first if need be. 0.10.2 gets the supervision tests alone.
# Usage: scripts/test-real-vllm.sh [0.10.2]
set -euo pipefail
cd "$(dirname "$0")/.."

newest=$(<src/vllm/newest.txt)
version=${1:-$newest}
filter=real_vllm
[[ $version == "$newest" ]] || filter=real_vllm::supervision

LADDER_TEST_VLLM=$(scripts/install-cpu-vllm.sh "$version" HuggingFaceTB/SmolLM2-360M-Instruct)
export LADDER_TEST_VLLM
cargo test --locked --lib --test it -- --ignored --test-threads 2 --show-output "$filter"
