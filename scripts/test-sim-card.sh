#!/usr/bin/env bash
# Checks the simulated card, and runs the tests of the real vLLM on it, installing vLLM first if need be.
# Usage: scripts/test-sim-card.sh [all|PART_OF_A_TEST_NAME]; with neither, the core set that CI runs.
set -euo pipefail
cd "$(dirname "$0")/.."

case ${1:-} in
  "") filter=sim_card::core_set ;;
  all) filter=sim_card:: ;;
  *) filter=$1 ;;
esac

scripts/install-vllm.sh 0.10.2 >/dev/null
prefix=$(scripts/install-vllm.sh)
export LADDER_TEST_INSTALLS=${prefix%/*}
cargo test --locked --test it --no-run

ledger=$(mktemp)
trap 'rm -f "$ledger"' EXIT
if [[ $filter == sim_card::* ]]; then
  (cd tests/sim_card && ../../scripts/loopback-only.sh "$prefix/bin/python" -m simcard run --gib 8 --count 2 \
    --ledger "$ledger" -- python -m unittest test_card)
fi
scripts/loopback-only.sh cargo test --locked --offline --test it -- \
  --ignored --test-threads "${RUST_TEST_THREADS:-2}" --show-output --skip real_vllm "$filter"
