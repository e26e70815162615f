#!/usr/bin/env bash
# Shows a real vLLM fail for lack of KV cache, and come up under vllm-ladder. It needs no GPU.
# Usage: scripts/demo.sh [PORT]
set -euo pipefail
cd "$(dirname "$0")/.."

port=${1:-18000}
model=HuggingFaceTB/SmolLM2-135M-Instruct
cargo build --locked --quiet
prefix=$(scripts/install-cpu-vllm.sh)

work=$(mktemp -d)
ladder=
clean_up() {
  if [[ -n $ladder ]] && kill "$ladder" 2>/dev/null; then wait "$ladder" || true; fi
  rm -rf "$work"
}
trap clean_up EXIT

set -a
# shellcheck source=tests/real_vllm/quiet.env
source tests/real_vllm/quiet.env
set +a
export HF_HOME=${prefix%/*}/huggingface HF_HUB_OFFLINE=1 PATH=$prefix/bin:$PATH
unset PYTHONDONTWRITEBYTECODE

echo "100 MiB of cache cannot hold this model's 8,192 tokens. Each launch takes about a minute."
echo "vLLM's own output is left out here."
"${CARGO_TARGET_DIR:-target}/debug/vllm-ladder" serve "$model" --host 127.0.0.1 --port "$port" \
  --kv-cache-memory-bytes 104857600 --ladder-state-dir "$work" --ladder-events "$work/events" \
  > >(grep --line-buffered --text '^vllm-ladder') 2>&1 &
ladder=$!

until grep -qs '"event":"ready"' "$work/events"; do
  kill -0 "$ladder" 2>/dev/null || { wait "$ladder"; exit 1; }
  sleep 0.5
done

"$prefix/bin/python" - "$port" "$model" <<'PYTHON'
import http.client, json, sys

prompt = "The capital of France is"
request = {"model": sys.argv[2], "prompt": prompt, "max_tokens": 8, "temperature": 0}
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
connection.request("POST", "/v1/completions", json.dumps(request), {"content-type": "application/json"})
print(f"Completion: {prompt}{json.load(connection.getresponse())['choices'][0]['text']}")
PYTHON
