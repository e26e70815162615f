#!/usr/bin/env bash
# Rescues full-size deployments on the real vLLM and a simulated card, beside two baselines. It keeps every launch, so
# it can be stopped and run again. See docs/figures.md.
# Usage: scripts/bench-sim-card.sh PROGRAM [--case NAME]... [--way WAY]... [--work FOLDER] [--report]
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)

"$scripts/install-vllm.sh" 0.10.2 >/dev/null
prefix=$("$scripts/install-vllm.sh")
export PYTHONPATH=$scripts/../tests/sim_card
exec "$scripts/loopback-only.sh" nice -n 10 "$prefix/bin/python" -m benchmark --cache "${prefix%/*}" "$@"
