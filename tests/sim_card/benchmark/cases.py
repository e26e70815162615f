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
    without_offload: str = ""
    """Flags that serve with no offload, where neither baseline shows that there are such."""

    def card_options(self) -> list[str]:
        return ["--card", self.card, "--count", str(self.count)]


CASES = [
    Case("long-context", NEW, "llama-3.1-8b", "rtx3090"),
    Case(
        "small-card",
        NEW,
        "llama-3.2-3b",
        "rtx4060",
        without_offload="--max-model-len 8192 --max-num-seqs 16 --kv-cache-memory-bytes 1000000000 "
        "--gpu-memory-utilization 0.9",
    ),
    Case("vision", NEW, "qwen2.5-vl-7b", "l4"),
    Case("hybrid", NEW, "qwen3.6-27b", "a100-80", "--gpu-memory-utilization 0.8"),
    Case("neighbour", NEW, "qwen3-8b", "rtx4090", "--gpu-memory-utilization 0.9", neighbour_gib=4.5),
    Case("large-weights", NEW, "llama-3.1-8b", "t4", "--max-model-len 8192"),
    Case(
        "large-batches",
        NEW,
        "qwen3-8b",
        "a10g",
        "--max-model-len 16384 --max-num-batched-tokens 65536 --max-num-seqs 1024",
    ),
    Case("sliding-window", NEW, "gemma-3-12b", "rtx5090"),
    Case("two-cards", NEW, "llama-3.1-8b", "t4", "--tensor-parallel-size 2", count=2),
    Case("old-long-context", OLD, "llama-3.1-8b", "rtx4090"),
    Case("old-high-share", OLD, "qwen3-8b", "rtx4090", "--max-model-len 16384 --gpu-memory-utilization 0.98"),
    Case("old-sliding-window", OLD, "gemma-2-9b", "rtx3090"),
    Case("old-experts-neighbour", OLD, "qwen3-30b-a3b", "h100", neighbour_gib=12),
]
BY_NAME = {case.name: case for case in CASES}
