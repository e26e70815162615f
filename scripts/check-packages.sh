#!/usr/bin/env bash
# Builds this machine's wheel, the crate and a git install, installs each outside the checkout, and rescues a server
# with it. The git install is of the last commit. The wheel and the bare program are left in dist/.
# Usage: scripts/check-packages.sh
set -euo pipefail
cd "$(dirname "$0")/.."
repository=$PWD
processor=$(uname -m)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
vllm_home=$(scripts/install-cpu-vllm.sh)
# The three builds share their dependencies.
export CARGO_TARGET_DIR=$repository/target/packages

set -a
# shellcheck source=tests/real_vllm/quiet.env
source tests/real_vllm/quiet.env
set +a
unset PYTHONDONTWRITEBYTECODE

# rescue PROGRAM [OPTIONS...]: a real vLLM whose cache is too small must come up, with no PATH to go by.
rescue() {
  (cd "$work" && HF_HOME=$(dirname "$vllm_home")/huggingface HF_HUB_OFFLINE=1 PATH=/usr/bin:/bin \
    "$1" find HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 --port 18001 --kv-cache-memory-bytes 104857600 \
    --ladder-fresh --ladder-state-dir state "${@:2}" 2>log) | grep -- '--max-model-len 4352' ||
    { cat "$work/log" >&2; exit 1; }
}

installs_one_program() {
  [[ $(ls "$1/bin") == vllm-ladder ]] || { echo "$1/bin holds more than vllm-ladder." >&2; exit 1; }
}

names_the_commit() {
  "$1" --version | grep -F "($(git rev-parse --short=9 HEAD))" || { echo "$1 does not name the commit." >&2; exit 1; }
}

# cargo would take what it built from one source for another's, and so the commit that was compiled in.
forget_last_build() {
  cargo clean --quiet --release --package vllm-ladder
}

echo "== wheel"
rm -f dist/*"$processor".whl
scripts/build-wheel.sh
python3 -m venv "$work/venv"
"$work/venv/bin/pip" install --quiet --disable-pip-version-check --no-index dist/*"$processor".whl
ln -s "$vllm_home/bin/vllm" "$work/venv/bin/vllm"
[[ $(python3 -m zipfile -l dist/*"$processor".whl | grep -c '/scripts/') == 1 ]]
echo "It needs $(objdump -T "$work/venv/bin/vllm-ladder" | grep -o 'GLIBC_[0-9.]*' | sort -V | tail -n 1)."
tar -xzOf "dist/vllm-ladder-$processor-linux.tar.gz" vllm-ladder | cmp - "$work/venv/bin/vllm-ladder"
names_the_commit "$work/venv/bin/vllm-ladder"
rescue "$work/venv/bin/vllm-ladder"

echo "== cargo package"
cargo package --quiet --locked --no-verify --allow-dirty --package vllm-ladder
tar -xzf "$CARGO_TARGET_DIR"/package/vllm-ladder-*.crate -C "$work"
forget_last_build
cargo install --quiet --locked --path "$work"/vllm-ladder-* --root "$work/crate"
installs_one_program "$work/crate"
rescue "$work/crate/bin/vllm-ladder" --ladder-vllm "$vllm_home/bin/vllm"

echo "== cargo install --git"
forget_last_build
cargo install --quiet --locked --git "file://$repository" vllm-ladder --root "$work/git"
installs_one_program "$work/git"
names_the_commit "$work/git/bin/vllm-ladder"
rescue "$work/git/bin/vllm-ladder" --ladder-vllm "$vllm_home/bin/vllm"
