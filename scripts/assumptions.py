#!/usr/bin/env python3
"""Recomputes the measured rows of src/memory/assumptions.rs, and prints each beside the table's figures.

Usage: assumptions.py CONFIGS

CONFIGS is a folder with the `config.json` of each model, under the names that the real starts give in `config`.
Starts whose config is not there are left out. Of what only the simulated card shows, the sweep's stored output is read.
A low figure should be at most half the least value, a likely one the median, and a high one the ninth decile.
"""

import json
import math
import re
import shlex
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Samples = Iterator[tuple[str, float]]

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests/fixtures/memory"
GIB = 1 << 30
# The simulated card's size, less its context.
SWEEP_FREE_GIB = 60 - 386 / 1024


@dataclass
class Start:
    row: Json
    config: Json
    args: list[str]
    has_large_defaults: bool = False

    def option(self, name: str, default: float) -> float:
        return float(self.args[self.args.index(name) + 1]) if name in self.args else default

    def size(self, key: str) -> int:
        return int(self.config.get("text_config", self.config).get(key) or 0)

    @property
    def seqs(self) -> float:
        return self.option("--max-num-seqs", 1024 if self.has_large_defaults else 256)

    @property
    def batch(self) -> float:
        return self.option("--max-num-batched-tokens", 8192 if self.has_large_defaults else 2048)

    @property
    def logits(self) -> float:
        return self.seqs * self.size("vocab_size")

    @property
    def is_eager(self) -> bool:
        return "--enforce-eager" in self.args

    @property
    def is_plain(self) -> bool:
        """Whether it is a dense text model, whose peak is the sampler's or the MLP's."""
        unusual = ("vision_config", "num_experts", "num_local_experts", "n_routed_experts", "text_config")
        return not any(key in self.config for key in unusual) and "--runner" not in self.args

    def pass_gib(self, tokens: float) -> float:
        return tokens * (6 * self.size("intermediate_size") + 8 * self.size("hidden_size")) / GIB


def total_gib(row: Json) -> float:
    return float(row["gpu_total_gib"] or row["usual_total_gib"])


def real_samples(start: Start, encoders: dict[str, float]) -> Samples:
    row, minor = start.row, int(start.row["vllm"].split(".")[1])
    total = total_gib(row)
    is_hopper, is_parallel = row.get("capability") == "9.0", "--tensor-parallel-size" in start.args
    if is_hopper and "gpu_free_gib" in row:
        outside = total - row["gpu_free_gib"]
        yield ("LARGE_CARD_CONTEXT", outside) if row["gpus"] == 1 else ("DATA_CENTER_COMMUNICATORS", outside - 0.51)
    if is_hopper and "non_torch_gib" in row and minor < 28:
        if is_parallel:
            yield "DATA_CENTER_TENSOR_PARALLEL_BUFFERS", row["non_torch_gib"] - 0.25
        elif row["gpus"] == 1:
            yield "DATA_CENTER_OUTSIDE_TORCH", row["non_torch_gib"]
    if row.get("graphs_gib", 0) > 0 and start.size("num_hidden_layers"):
        limit = min(1024 if start.config["model_type"] == "gpt_oss" else min(2 * start.seqs, 512), start.batch)
        sizes = 3 + min(limit, 256) // 8 + max(limit - 256, 0) // 16
        layers = start.size("num_hidden_layers") / start.option("--pipeline-parallel-size", 1)
        pool = 0.05 + start.pass_gib(limit) / start.option("--tensor-parallel-size", 1)
        nodes = max(row["graphs_gib"] - pool, 0) * 1024 / sizes / layers
        yield "V2_GRAPH_NODES" if minor >= 28 else "GRAPH_NODES", nodes
    if minor >= 34 or not {"weights_gib", "kv_available_gib"} <= set(row):
        return
    share = start.option("--gpu-memory-utilization", 0.92 if minor >= 20 else 0.9)
    working = share * total - row["weights_gib"] - row["kv_available_gib"]
    if row["gpu"] == "GB10":
        has_media = "vision_config" in start.config and "--language-model-only" not in start.args
        encoder = encoders["gemma" if "gemma" in row["config"] else "qwen3"] if has_media else 0
        graphs = row.get("graphs_estimate_gib", 0) if minor >= 20 else 0
        yield "UNIFIED_HOST_GROWTH", working - graphs - max(encoder, 14 * start.logits / GIB) - 0.25
    if start.is_plain and row["gpus"] == 1 and start.pass_gib(start.batch) < 10 * start.logits / GIB:
        hidden = 2 * start.batch * start.size("hidden_size") / GIB
        if minor < 17:
            yield "SORTING_SAMPLER", (working - hidden - 0.07) * GIB / start.logits
        elif minor < 20 and "activation_gib" in row:
            yield "SAMPLER", (row["activation_gib"] - hidden) * GIB / start.logits


def simulated_samples(start: Start, by_flags: dict[tuple[str, str], Json]) -> Samples:
    row, hidden = start.row, start.size("hidden_size")
    late = SWEEP_FREE_GIB - row["consumed"] - row.get("graphs", 0) - row["free_after_warmup"] - row["committed"]
    if start.seqs >= 256:
        yield "FULL_SAMPLER", row["sampler"] * GIB / start.logits
    if "encoder" in row and (vision := start.config["vision_config"]):
        patches = row["encoder_tokens"] * (16 if "gemma" in row["model"] else 4)
        values = row["encoder"] * GIB / 2 / patches
        yield "ENCODER_MLP_COPIES", (values - 5.5 * vision["hidden_size"]) / vision["intermediate_size"]
    if "fp8" in start.args:
        if plain := by_flags.get((row["model"], row["flags"].removesuffix(" --kv-cache-dtype fp8"))):
            graphs = row.get("graphs", 0) - plain.get("graphs", 0)
            yield "FLASHINFER", plain["cache"] - row["cache"] - graphs
            yield from [("FLASHINFER_GRAPHS", graphs)] if graphs else []
        return
    if not start.is_eager or row["vllm"] != "0.35.0":
        yield "LATE_KERNELS", late
    if not start.is_plain or "--enable-lora" in start.args:
        return
    if start.seqs >= 256:
        yield "SAMPLER_STATE", (row["consumed"] - row["weights"] - 0.07) * GIB / start.logits
    copies = (row["forward"] * GIB / 2 / start.batch - 3 * start.size("intermediate_size")) / hidden
    if start.is_eager:
        yield "HIDDEN_COPIES", copies
    elif start.batch <= 2048 and row["model"].startswith("llama"):
        # vLLM counts a compilation's peak only on its Transformers backend.
        yield "COMPILE_COPY", row["forward"] * GIB / 2 / hidden / start.size("vocab_size")
    else:
        yield "COMPILED_HIDDEN_COPIES", copies
    if "--max-logprobs" in start.args or start.batch > start.option("--max-model-len", 0):
        yield "WARMUP_STEP" if start.is_eager else "COMPILED_WARMUP_STEP", row["transient"] / row["forward"]


def rows(name: str) -> list[Json]:
    return [json.loads(line) for line in (FIXTURES / name).read_text().splitlines()]


def samples(configs: Path) -> Samples:
    sweep = rows("sweep.jsonl")
    encoders = {row["model"].split("-")[0]: row["encoder"] for row in sweep if "encoder" in row}
    for row in rows("starts.jsonl"):
        if row["config"] and (configs / row["config"]).is_file():
            is_large = total_gib(row) >= 70 and row["gpu"] not in ("A100 80GB", "GB10")
            start = Start(row, json.loads((configs / row["config"]).read_text()), row["args"], is_large)
            yield from real_samples(start, encoders)
    by_flags = {(row["model"], row["flags"]): row for row in sweep if row["layers"] == 2}
    for row in sweep:
        config = json.loads((ROOT / f"tests/sim_card/models/{row['model']}.json").read_text())
        yield from simulated_samples(Start(row, config, shlex.split(row["flags"])), by_flags)


def main() -> None:
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    measured: dict[str, list[float]] = defaultdict(list)
    for name, value in samples(Path(sys.argv[1])):
        measured[name].append(value)
    table = re.findall(
        r"const (\w+): Assumption = row\(([\d., ]+), \w+\)", (ROOT / "src/memory/assumptions.rs").read_text()
    )
    print(f"{'':36}{'low, likely, high':>20}{'starts':>8}{'least':>8}{'its half':>10}{'median':>8}{'9th decile':>12}")
    for name, figures in table:
        if values := sorted(measured[name]):
            decile = values[math.ceil(0.9 * len(values)) - 1]
            seen = f"{values[0]:8.2f}{values[0] / 2:10.2f}{statistics.median(values):8.2f}{decile:12.2f}"
            print(f"{name:36}{figures:>20}{len(values):8}{seen}")


if __name__ == "__main__":
    main()
