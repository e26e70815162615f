#!/usr/bin/env bash
# Installs the official vLLM wheel into a cache folder, and prints the install's folder. LADDER_TEST_CACHE moves the
# cache.
# Usage: scripts/install-vllm.sh [RELEASE]; by default the one in src/vllm/newest.txt.
set -euo pipefail

repository=$(cd "$(dirname "$0")/.." && pwd)
version=${1:-$(<"$repository/src/vllm/newest.txt")}
prefix=${LADDER_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/vllm-ladder-tests}/vllm-$version
pins=$repository/tests/real_vllm/pins/$version.txt

if [[ ! -f $pins ]]; then
  echo "No pinned packages for vLLM $version; choose a release from ${pins%/*}." >&2
  exit 2
fi

if ! cmp -s "$pins" "$prefix/pins.txt"; then
  echo "Installing vLLM $version into $prefix. It takes about 10 GB of disk; delete the folder to undo." >&2
  python3 -m venv "$prefix"
  "$prefix/bin/pip" install --quiet --disable-pip-version-check uv >&2
  "$prefix/bin/uv" pip install --quiet --no-cache -p "$prefix/bin/python" -r "$pins" >&2
  cp "$pins" "$prefix/pins.txt"
fi

echo "$prefix"
