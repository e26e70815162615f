#!/usr/bin/env bash
# Scores the planner on simulated fleets. FLEETS sets their number (30), and FLEET_SEED the first seed.
# Usage: scripts/fleets.sh
set -euo pipefail
cd "$(dirname "$0")/.."

cargo test --locked --lib large_fleets -- --ignored --nocapture
