#!/usr/bin/env python3
"""Checks vllm-ladder against a real GPU. It needs PyTorch, and a card with nothing else running on it.

It compares NVML's figures with CUDA's, provokes and diagnoses a real CUDA OOM, and rescues a real
vLLM if one is installed. Usage: scripts/check_gpu.py [--ladder PROGRAM] [--model MODEL]
"""

import argparse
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

MEASURE = """
import json, sys, torch
held = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
free, total = torch.cuda.mem_get_info()
print(json.dumps({"free": free, "total": total, "name": torch.cuda.get_device_name()}), flush=True)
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


def nvml_agrees_with_cuda(ladder: str) -> bool:
    with subprocess.Popen([sys.executable, "-c", MEASURE], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout is not None
        line = holder.stdout.readline()
        if not line:
            sys.exit("PyTorch cannot use a GPU here.")
        cuda, gpus = json.loads(line), ask(ladder, "plan", "no-model")["gpus"]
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
        results = [
            nvml_agrees_with_cuda(ladder),
            a_real_oom_is_diagnosed(ladder),
            a_real_vllm_is_rescued(ladder, options.model),
        ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
