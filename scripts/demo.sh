#!/usr/bin/env bash
# Shows Llama 3.1 8B fail on a 24 GiB card under plain `vllm serve`, and come up under vllm-ladder. vLLM is the real
# one and the card is simulated, so it needs no GPU and downloads no weights.
# Usage: [PROGRAM=vllm-ladder] scripts/demo.sh [PORT]; without PROGRAM, an installed one, it builds this checkout.
set -euo pipefail
cd "$(dirname "$0")/.."
repository=$PWD

port=${1:-18000}
[[ -n ${PROGRAM:-} ]] || cargo build --locked --quiet
program=$(realpath "$(command -v "${PROGRAM:-${CARGO_TARGET_DIR:-target}/debug/vllm-ladder}")")
python=$(scripts/install-vllm.sh)/bin/python

work=$(mktemp -d)
running=
clean_up() {
  if [[ -n $running ]] && kill "$running" 2>/dev/null; then wait "$running" || true; fi
  rm -rf "$work"
}
trap clean_up EXIT
cd "$work"

export PYTHONPATH=$repository/tests/sim_card
card=(--card rtx3090 --ledger ledger)
"$python" -m simcard model "$PYTHONPATH/models/llama-3.1-8b.json" llama-3.1-8b

echo "The card is a simulated RTX 3090. Each start takes about a minute, and most of vLLM's output is left out."
echo
echo '$ vllm serve llama-3.1-8b'
if "$python" -m simcard probe "${card[@]}" --port "$port" --log plain.log -- llama-3.1-8b >/dev/null; then
  echo "It should have failed." >&2
  exit 1
fi
grep --text --only-matching --max-count 1 'ValueError: .*' plain.log || { cat plain.log >&2; exit 1; }

echo
echo '$ vllm-ladder serve llama-3.1-8b'
"$python" -m simcard run "${card[@]}" -- "$program" serve llama-3.1-8b --load-format dummy --host 127.0.0.1 \
  --port "$port" --ladder-state-dir state --ladder-events events > >(grep --line-buffered --text '^vllm-ladder') 2>&1 &
running=$!

until grep -qs '"event":"ready"' events; do
  kill -0 "$running" 2>/dev/null || { wait "$running"; exit 1; }
  sleep 0.5
done

"$python" - "$port" <<'PYTHON'
import http.client, json, sys

connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
request = {"prompt": "Hello", "max_tokens": 8}
connection.request("POST", "/v1/completions", json.dumps(request), {"content-type": "application/json"})
answer = json.load(connection.getresponse())["choices"][0]["text"]
print(f"\nIt answers {answer!r}: a simulated card computes nothing.")
PYTHON
