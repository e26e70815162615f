#!/usr/bin/env bash
# Boots the stand-in for vLLM with faults and signals at random moments, and stops at the first leak, hang or wrong
# exit code.
# Usage: scripts/soak.sh [BOOTS] [SEED]
set -euo pipefail
cd "$(dirname "$0")/.."
SOAK_BOOTS=${1:-1000} SOAK_SEED=${2:-1} cargo bench --locked --quiet --bench soak
