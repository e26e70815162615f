#!/usr/bin/env python3
"""Starts the newest vLLM on the simulated card over a range of settings, and prints what each start took.

Usage, from tests/sim_card, with the Python that has vLLM:

    python -m simcard run --card rtx4090 --gib 60 -- python ../../scripts/sweep_sim_card.py [FIRST_CASE [LAST_CASE]]

Each line of the output is one start as JSON, with sizes in GiB. Models keep only a few layers, since a pass frees one
layer's activations before the next. Only the graphs follow the layer count.
"""

import importlib
import json
import os
import re
import shlex
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

Json = dict[str, Any]

GIB = 1 << 30
MODELS = Path(__file__).resolve().parents[1] / "tests/sim_card/models"
EAGER = "--enforce-eager --max-model-len 8192"
GRAPHS = "--max-model-len 8192"
NO_VIDEO = """--limit-mm-per-prompt '{"video":0}'"""
# The model, the layers that it keeps, and vLLM's flags.
CASES = [
    ("llama-3.1-8b", 2, EAGER),
    ("llama-3.1-8b", 2, f"{EAGER} --max-num-seqs 16"),
    ("llama-3.1-8b", 2, f"{EAGER} --max-num-seqs 16 --max-num-batched-tokens 512"),
    ("llama-3.1-8b", 2, f"{EAGER} --max-num-seqs 1024 --max-num-batched-tokens 8192"),
    ("llama-3.1-8b", 2, f"{EAGER} --max-num-seqs 16 --max-num-batched-tokens 32768"),
    ("llama-3.1-8b", 2, f"{EAGER} --max-num-seqs 16 --max-logprobs 0"),
    ("llama-3.1-8b", 2, f"{EAGER} --kv-cache-dtype fp8"),
    ("gemma-2-9b", 2, EAGER),
    ("qwen3-30b-a3b", 2, f"{EAGER} --max-num-batched-tokens 8192"),
    ("qwen3.5-9b", 4, f"{EAGER} --language-model-only --max-num-batched-tokens 8192"),
    ("qwen2.5-vl-7b", 2, "--enforce-eager --max-model-len 32768"),
    ("qwen2.5-vl-7b", 2, f"{EAGER} {NO_VIDEO}"),
    ("qwen2.5-vl-7b", 2, f"""{EAGER} --mm-processor-kwargs '{{"max_pixels":802816}}'"""),
    ("qwen3-vl-8b", 4, EAGER),
    ("gemma-3-12b", 6, EAGER),
    ("llama-3.1-8b", 2, GRAPHS),
    ("llama-3.1-8b", 2, f"{GRAPHS} --max-num-seqs 16"),
    ("llama-3.1-8b", 2, f"{GRAPHS} --max-num-batched-tokens 16384"),
    ("llama-3.1-8b", 2, f"{GRAPHS} --kv-cache-dtype fp8"),
    ("llama-3.1-8b", 8, GRAPHS),
    ("qwen3.5-9b", 4, f"{GRAPHS} --language-model-only"),
    ("qwen3-8b", 2, f"{EAGER} --enable-lora --max-loras 4 --max-lora-rank 64"),
    ("qwen3.5-9b", 4, f"{GRAPHS} --language-model-only --max-num-seqs 32"),
    ("qwen3.6-27b", 8, f"{EAGER} --language-model-only --max-num-seqs 64 --kv-cache-dtype fp8"),
    ("qwen3.5-9b", 8, f"""{EAGER} --max-num-seqs 32 -sc '{{"method":"mtp","num_speculative_tokens":3}}'"""),
    ("qwen3-30b-a3b", 2, f"{GRAPHS} --max-cudagraph-capture-size 64"),
    ("llama-3.1-8b", 8, f"{GRAPHS} -cc.cudagraph_mode FULL_DECODE_ONLY"),
    ("qwen3-8b", 2, GRAPHS),
    ("qwen3-8b", 2, f"{GRAPHS} --cpu-offload-params embed_tokens --cpu-offload-gb 1.2"),
]
LOGGED = {
    "weights": r"Model loading took ([\d.]+) GiB",
    "consumed": r"([\d.]+) GiB for consumed memory",
    "peak": r"([\d.]+) GiB for peak activation",
    "graphs": r"Graph capturing finished in \d+ secs, took (-?[\d.]+) GiB",
    "first_cache": r"Available KV cache memory: (-?[\d.]+) GiB",
    "free_after_warmup": r"Memory after warmup: ([\d.]+) GiB free",
    "committed": r"([\d.]+) GiB committed to the KV cache",
    "transient": r"([\d.]+) GiB kept for transient",
    "transient_allocated": r"([\d.]+) GiB allocated at peak",
    "cache": r"KV cache blocks \(([\d.]+) GiB\)",
    "concurrency": r"tokens per request: ([\d.]+)x",
    "encoder_tokens": r"with a budget of (\d+) tokens",
}


def cut(config: Json, layers: int) -> Json:
    text = config.get("text_config", config)
    text["num_hidden_layers"] = layers
    if "layer_types" in text:
        text["layer_types"] = text["layer_types"][:layers]
    return config


def watch(owner: Any, method: str, name: str, peaks: Json) -> None:
    """Notes how far the first call of a method raises torch's allocations."""
    cuda = importlib.import_module("torch").cuda
    original: Callable[..., Any] = getattr(owner, method)

    def watched(*args: Any, **kwargs: Any) -> Any:
        setattr(owner, method, original)
        earlier_peak, before = cuda.max_memory_allocated(), cuda.memory_allocated()
        cuda.reset_peak_memory_stats()
        result = original(*args, **kwargs)
        peaks[name] = round((cuda.max_memory_allocated() - before) / GIB, 3)
        # vLLM reads the peak of the whole run afterwards, so the one that was reset is put back.
        cuda.caching_allocator_delete(cuda.caching_allocator_alloc(max(1, earlier_peak - cuda.memory_allocated())))
        return result

    setattr(owner, method, watched)


def start(folder: Path, flags: str) -> Json:
    vllm = importlib.import_module("vllm")
    runner = importlib.import_module("vllm.v1.worker.gpu.model_runner").GPUModelRunner
    encoder = importlib.import_module("vllm.v1.worker.gpu.mm.encoder_runner").EncoderRunner
    peaks: Json = {}
    watch(encoder, "profile_encoder_cache", "encoder", peaks)
    watch(runner, "_dummy_run", "forward", peaks)
    watch(runner, "_dummy_sampler_run", "sampler", peaks)
    parser = vllm.EngineArgs.add_cli_args(importlib.import_module("vllm.utils.argparse_utils").FlexibleArgumentParser())
    defaults = ["--max-num-seqs", "256", "--max-num-batched-tokens", "2048", "--load-format", "dummy"]
    options = parser.parse_args(["--model", str(folder), *defaults, *shlex.split(flags)])
    vllm.LLMEngine.from_engine_args(vllm.EngineArgs.from_cli_args(options))
    return peaks


def measure(model: str, layers: int, flags: str, home: Path) -> Json:
    config, log, peaks = home / "config.json", home / "log", home / "peaks.json"
    config.write_text(json.dumps(cut(json.loads((MODELS / f"{model}.json").read_text()), layers)))
    # A child for each start gives the card back, and shares the slow imports.
    if (child := os.fork()) == 0:
        with log.open("w") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        try:
            importlib.import_module("simcard.models").make(config, home / "model")
            peaks.write_text(json.dumps(start(home / "model", flags)))
        finally:
            # The engine's threads would hold up a normal exit, which is also what would print an error.
            traceback.print_exc()
            os._exit(0)
    os.waitpid(child, 0)
    text = log.read_text(errors="replace")
    if not peaks.exists():
        raise SystemExit(f"{model} {flags} did not start:\n{text[-3000:]}")
    logged = {name: float(found[-1]) for name, pattern in LOGGED.items() if (found := re.findall(pattern, text))}
    case = {"vllm": importlib.import_module("vllm").__version__, "model": model, "layers": layers, "flags": flags}
    return {**case, **json.loads(peaks.read_text()), **logged}


def main() -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    for module in "vllm.v1.engine.llm_engine", "vllm.v1.worker.gpu_worker", "vllm.v1.worker.gpu.model_runner":
        importlib.import_module(module)
    first = int(sys.argv[1]) if len(sys.argv) > 1 else 0
    last = int(sys.argv[2]) if len(sys.argv) > 2 else len(CASES)
    for case in CASES[first : last + 1]:
        with tempfile.TemporaryDirectory() as home:
            print(json.dumps(measure(*case, Path(home))), flush=True)


if __name__ == "__main__":
    main()
