#!/usr/bin/env python3
"""Checks vllm-ladder against a real GPU. It needs PyTorch, and a card with nothing else running on it.

It compares NVML's figures with CUDA's, and provokes and diagnoses a real CUDA OOM. Run with the Python
that has vLLM, it also rescues a server, and compares one start with the same start on a simulated card
(which needs gcc). Usage: scripts/check_gpu.py [--ladder PROGRAM] [--model MODEL]
"""

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

GIB = 1 << 30
REPOSITORY = Path(__file__).resolve().parent.parent
SIM_CARD = REPOSITORY / "tests/sim_card"
sys.path.append(str(SIM_CARD))

# How far the simulated start may be from the real one. Graphs are only shown: real starts differ tenfold in them.
TOLERANCES = {"weights_gib": 0.02, "kv_tokens": 0.05, "activation_gib": None, "graphs_gib": None}

MEASURE = """
import json, sys, torch
held = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
free, total = torch.cuda.mem_get_info()
card = torch.cuda.get_device_properties(0)
shape = {"name": card.name, "capability": [card.major, card.minor], "multiprocessors": card.multi_processor_count}
print(json.dumps({"free": free, "total": total, **shape}), flush=True)
sys.stdin.read()
"""

# The function has the name that it has in vLLM, from which the detector tells the phase.
OVERFLOW = """
import torch
def load_model():
    return [torch.empty(1 << 30, dtype=torch.uint8, device="cuda") for _ in range(100_000)]
load_model()
"""


def report(passed: bool, what: str) -> bool:
    print(f"{'ok  ' if passed else 'FAIL'} {what}", flush=True)
    return passed


def ask(ladder: str, *words: str, log: str | None = None) -> Any:
    command = [ladder, *words, "--ladder-format", "json"]
    return json.loads(subprocess.run(command, input=log, stdout=subprocess.PIPE, text=True, check=True).stdout)


def measure(ladder: str) -> tuple[Any, Any]:
    """The card by CUDA, and the cards by our NVML, while a process holds 1 GiB."""
    with subprocess.Popen([sys.executable, "-c", MEASURE], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout is not None
        line = holder.stdout.readline()
        if not line:
            sys.exit("PyTorch cannot use a GPU here.")
        return json.loads(line), ask(ladder, "plan", "no-model")["gpus"]


def nvml_agrees_with_cuda(cuda: Any, gpus: Any) -> bool:
    if not gpus:
        return report(False, "NVML shows no GPU")
    total, free, ours = cuda["total"] / GIB, cuda["free"] / GIB, gpus[0]
    return report(
        abs(ours["total_gib"] - total) < 0.1 and abs(ours["free_gib"] - free) < 0.1,
        f"{cuda['name']}: CUDA has {free:.2f} of {total:.2f} GiB free, NVML {ours['free_gib']:.2f} of "
        f"{ours['total_gib']:.2f}, held by {ours['holders']}",
    )


def a_real_oom_is_diagnosed(ladder: str) -> bool:
    log = subprocess.run([sys.executable, "-c", OVERFLOW], capture_output=True, text=True, check=False).stderr
    found = ask(ladder, "diagnose", log=log)
    is_right = found["cause"] == "weights" and found["figures"].get("tried_gib") == 1
    return report(is_right, f"a real OOM is `{found['cause']}`, with {found['figures']}")


def a_real_vllm_is_rescued(ladder: str, model: str) -> bool:
    if not shutil.which("vllm"):
        print("skip no `vllm` on PATH, so no rescue was tried")
        return True
    flags = ["--host", "127.0.0.1", "--port", "18002", "--kv-cache-memory-bytes", "104857600"]
    try:
        found = ask(ladder, "find", model, *flags, "--ladder-min-context", "512")
    except subprocess.CalledProcessError as error:
        return report(False, f"the rescue ended with exit code {error.returncode}")
    return report(bool(found["changes"]), f"rescued: vllm serve {' '.join(found['args'])}")


def the_simulated_card_agrees(cuda: Any, work: Path) -> bool:
    """Starts one model with dummy weights on this card, and on a simulated one of its size and kind."""
    if not importlib.util.find_spec("vllm"):
        print("skip this Python has no vLLM, so no start was compared")
        return True
    from simcard import models
    from simcard.card import Card
    from simcard.environment import environment
    from simcard.probe import probe

    context_mib = (cuda["total"] - cuda["free"] - GIB) >> 20
    card = Card(cuda["name"], cuda["total"] / GIB, tuple(cuda["capability"]), cuda["multiprocessors"], context_mib)
    # With 12 layers it weighs 3 GiB, and fits a card of 8.
    models.make(SIM_CARD / "models/llama-3.2-3b.json", work / "model", layers=12)
    sides = {
        "real": os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        "simulated": environment(card, work / "ledger") | {"CUDA_VISIBLE_DEVICES": "0"},
    }
    starts = {}
    for side, variables in sides.items():
        # Both compile from nothing, since a warm cache changes the profiling peak.
        variables["VLLM_CACHE_ROOT"] = str(work / side)
        starts[side] = probe([str(work / "model"), "--max-model-len", "4096"], 18002, work / f"{side}.log", variables)
        if starts[side]["outcome"] != "served":
            return report(False, f"the {side} start: {starts[side]}")
    results = []
    for name, tolerance in TOLERANCES.items():
        real, simulated = starts["real"].get(name), starts["simulated"].get(name)
        is_close = tolerance is None or bool(real and simulated and abs(simulated / real - 1) <= tolerance)
        results.append(report(is_close, f"{name}: {real} on this card, {simulated} simulated"))
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ladder", default=shutil.which("vllm-ladder") or REPOSITORY / "target/release/vllm-ladder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    ladder = str(options.ladder)
    if not shutil.which(ladder):
        sys.exit(f"{ladder} is missing: run `cargo build --release`, or give --ladder.")
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    with tempfile.TemporaryDirectory() as state:
        os.environ["VLLM_LADDER_STATE_DIR"] = state
        cuda, gpus = measure(ladder)
        results = [
            nvml_agrees_with_cuda(cuda, gpus),
            a_real_oom_is_diagnosed(ladder),
            a_real_vllm_is_rescued(ladder, options.model),
            the_simulated_card_agrees(cuda, Path(state)),
        ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
