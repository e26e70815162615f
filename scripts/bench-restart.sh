#!/usr/bin/env bash
# Times a restart, an idle server and the replacement of a frozen one, on the real vLLM and a simulated card.
# Usage: scripts/bench-restart.sh PROGRAM [--rounds N]
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)

prefix=$("$scripts/install-vllm.sh")
export PYTHONPATH=$scripts/../tests/sim_card
exec "$scripts/loopback-only.sh" "$prefix/bin/python" "$scripts/bench-restart.py" "$@"
