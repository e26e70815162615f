"""The deployments. Each fails as typed."""

from dataclasses import dataclass
from pathlib import Path

NEW, OLD = (Path(__file__).parents[3] / "src/vllm/newest.txt").read_text().strip(), "0.10.2"


@dataclass(frozen=True)
class Case:
    name: str
    release: str
    model: str
    card: str
    flags: str = ""
    count: int = 1
    neighbour_gib: float = 0
    known_context: int = 0
    """The longest context that vLLM 0.35.0 or 0.10.2 is known to have served with all weights on the cards."""
    is_allotted: bool = False
    """Whether `CUDA_VISIBLE_DEVICES` names the cards."""
    ladder_options: str = ""
    more_card_options: str = ""

    def card_options(self) -> list[str]:
        return ["--card", self.card, "--count", str(self.count), *self.more_card_options.split()]


CASES = [
    Case("long-context", NEW, "llama-3.1-8b", "rtx3090", known_context=47_040),
    Case("small-card", NEW, "llama-3.2-3b", "rtx4060", known_context=4_160),
    Case("vision", NEW, "qwen2.5-vl-7b", "l4", known_context=18_688),
    Case("hybrid", NEW, "qwen3.6-27b", "a100-80", "--gpu-memory-utilization 0.8", known_context=152_256),
    Case(
        "neighbour", NEW, "qwen3-8b", "rtx4090", "--gpu-memory-utilization 0.9", neighbour_gib=4.5, known_context=4_224
    ),
    Case("large-weights", NEW, "llama-3.1-8b", "t4", "--max-model-len 8192"),
    Case(
        "large-batches",
        NEW,
        "qwen3-8b",
        "a10g",
        "--max-model-len 16384 --max-num-batched-tokens 65536 --max-num-seqs 1024",
        known_context=16_384,
    ),
    Case("sliding-window", NEW, "gemma-3-12b", "rtx5090", known_context=33_408),
    Case("two-cards", NEW, "llama-3.1-8b", "t4", "--tensor-parallel-size 2", count=2, known_context=71_616),
    Case("allotted-cards", NEW, "qwen2.5-14b", "rtx4090", count=2, is_allotted=True, known_context=32_768),
    Case("idle-cards", NEW, "llama-3.1-8b", "t4", "--max-model-len 32768", count=2, known_context=32_768),
    Case("three-cards", NEW, "qwen2.5-14b", "t4", "--max-model-len 8192", count=3),
    Case("fp8-weights", NEW, "qwen2.5-14b", "rtx4090", known_context=19_392),
    Case("experts", NEW, "qwen3-30b-a3b", "rtx4090"),
    Case("offload", NEW, "qwen2.5-14b", "rtx4090", ladder_options="--ladder-config keep-accuracy"),
    Case("large-graphs", NEW, "llama-3.2-3b", "l4", "--max-model-len 8192", more_card_options="--graph-node-kib 768"),
    Case("old-long-context", OLD, "llama-3.1-8b", "rtx4090", known_context=37_376),
    Case(
        "old-high-share",
        OLD,
        "qwen3-8b",
        "rtx4090",
        "--max-model-len 16384 --gpu-memory-utilization 0.98",
        known_context=16_384,
    ),
    Case("old-sliding-window", OLD, "gemma-2-9b", "rtx3090", known_context=8_192),
    Case("old-experts-neighbour", OLD, "qwen3-30b-a3b", "h100", neighbour_gib=12, known_context=32_256),
]
BY_NAME = {case.name: case for case in CASES}
