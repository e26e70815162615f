#!/usr/bin/env bash
# Installs the official vLLM wheel, the CPU test plugin and a small model into a cache folder, and prints
# the install's folder. LADDER_TEST_CACHE moves the cache.
# Usage: scripts/install-cpu-vllm.sh [0.35.0|0.10.2] [MORE_MODELS...]
set -euo pipefail

version=${1:-0.35.0}
source_dir=$(cd "$(dirname "$0")/../tests/real_vllm" && pwd)
cache=${LADDER_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/vllm-ladder-tests}
prefix=$cache/vllm-$version
pins=$source_dir/pins/$version.txt

if [[ ! -f $pins ]]; then
  echo "No pinned packages for vLLM $version; choose 0.35.0 or 0.10.2." >&2
  exit 2
fi

if ! cmp -s "$pins" "$prefix/pins.txt"; then
  echo "Installing vLLM $version into $prefix. It takes about 10 GB of disk; delete the folder to undo." >&2
  python3 -m venv "$prefix"
  "$prefix/bin/pip" install --quiet --disable-pip-version-check uv >&2
  "$prefix/bin/uv" pip install --quiet --no-cache -p "$prefix/bin/python" -r "$pins" >&2
  cp "$pins" "$prefix/pins.txt"
fi

if ! diff -rq -x __pycache__ -x build -x '*.egg-info' "$source_dir/plugin" "$prefix/plugin" >/dev/null 2>&1; then
  # The plugin's build writes beside its source, so it is built from a copy.
  rm -rf "$prefix/plugin"
  cp -r "$source_dir/plugin" "$prefix/plugin"
  "$prefix/bin/uv" pip install --quiet --no-cache --reinstall -p "$prefix/bin/python" "$prefix/plugin" >&2 ||
    { rm -rf "$prefix/plugin"; exit 1; }
fi

# The tests then run offline.
for model in HuggingFaceTB/SmolLM2-135M-Instruct "${@:2}"; do
  if [[ ! -e $cache/huggingface/${model//\//--}.complete ]]; then
    echo "Downloading $model (under 1 GB) into $cache/huggingface." >&2
    HF_HOME=$cache/huggingface "$prefix/bin/python" -c 'import sys, huggingface_hub as hub
hub.snapshot_download(sys.argv[1], allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns="*/*")' "$model" >&2
    touch "$cache/huggingface/${model//\//--}.complete"
  fi
done

echo "$prefix"
