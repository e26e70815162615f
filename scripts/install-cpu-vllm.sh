#!/usr/bin/env bash
# Adds the CPU test plugin and a small model to what install-vllm.sh installs, and prints the install's folder.
# Usage: scripts/install-cpu-vllm.sh [RELEASE [MORE_MODELS...]]
set -euo pipefail

prefix=$("$(dirname "$0")/install-vllm.sh" "${1:-}")
cache=${prefix%/*}
source_dir=$(cd "$(dirname "$0")/../tests/real_vllm" && pwd)

if ! diff -rq -x __pycache__ -x build -x '*.egg-info' "$source_dir/plugin" "$prefix/plugin" >/dev/null 2>&1; then
  # The plugin's build writes beside its source, so it is built from a copy.
  rm -rf "$prefix/plugin"
  cp -r "$source_dir/plugin" "$prefix/plugin"
  "$prefix/bin/uv" pip install --quiet --no-cache --reinstall -p "$prefix/bin/python" "$prefix/plugin" >&2 ||
    { rm -rf "$prefix/plugin"; exit 1; }
fi

# The tests then run offline. `snapshot_download` lists the files by commit, and a mirror may list only the branch.
for model in HuggingFaceTB/SmolLM2-135M-Instruct "${@:2}"; do
  if [[ ! -e $cache/huggingface/${model//\//--}.complete ]]; then
    echo "Downloading $model (under 1 GB) into $cache/huggingface." >&2
    HF_HOME=$cache/huggingface "$prefix/bin/python" -c 'import sys, huggingface_hub as hub
for name in hub.list_repo_files(sys.argv[1]):
    if "/" not in name and name.endswith((".json", ".txt", ".safetensors")):
        hub.hf_hub_download(sys.argv[1], name)' "$model" >&2
    touch "$cache/huggingface/${model//\//--}.complete"
  fi
done

echo "$prefix"
