#!/usr/bin/env bash
# Builds the wheel for one processor into dist/, and packs its program there alone. Both need only glibc 2.17.
# Usage: scripts/build-wheel.sh [x86_64|aarch64]
# For a processor other than this machine's, first run `rustup target add PROCESSOR-unknown-linux-gnu`.
set -euo pipefail
cd "$(dirname "$0")/.."

processor=${1:-$(uname -m)}
[[ $processor == x86_64 || $processor == aarch64 ]] || { echo "Name x86_64 or aarch64, not $processor." >&2; exit 2; }

tools=$(realpath -m "${CARGO_TARGET_DIR:-target}/maturin")
python3 -m venv "$tools"
"$tools/bin/pip" install --quiet --disable-pip-version-check 'maturin[zig]>=1.9,<2'

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# zig compiles the C code for either processor, and links against glibc 2.17 whichever glibc this machine has.
PATH=$tools/bin:$PATH maturin build --release --zig --compatibility manylinux2014 \
  --target "$processor-unknown-linux-gnu" --out "$work"

python3 -m zipfile --extract "$work"/*.whl "$work"
chmod 755 "$work"/*.data/scripts/vllm-ladder
mkdir -p dist
# An archive keeps the program executable through a download.
tar --create --gzip --file "dist/vllm-ladder-$processor-linux.tar.gz" --owner 0 --group 0 \
  LICENSE --directory "$work"/*.data/scripts vllm-ladder
mv "$work"/*.whl dist
