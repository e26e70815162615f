"""The results as two Markdown tables."""

import statistics
from dataclasses import dataclass

from .cases import Case
from .store import Json

COLUMNS = {"typed": "As typed", "auto": "`--max-model-len auto`", "fixed": "Fixed list", "ladder": "vllm-ladder"}
OFFLOAD = "--cpu-offload-gb"


@dataclass(frozen=True)
class Row:
    case: Case
    results: dict[str, Json]
    """By way of starting; a way that has not been tried yet is missing."""
    serves_without_offload: bool

    def longest_context(self) -> int:
        return max(int(result.get("context", 0)) for result in self.results.values())


def tables(rows: list[Row]) -> str:
    ways = list(COLUMNS)[1:]
    cases = [[_deployment(row.case), *(_cell(row.results.get(way)) for way in COLUMNS)] for row in rows]
    summaries = [_summary(rows, way) for way in ways]
    totals = [[label, *(summary[label] for summary in summaries)] for label in summaries[0]]
    return f"{_table(['Case', *COLUMNS.values()], cases)}\n\n{_table(['', *(COLUMNS[way] for way in ways)], totals)}"


def _table(head: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in [head, *rows]]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def _deployment(case: Case) -> str:
    parts = [case.model, case.card if case.count == 1 else f"{case.count} x {case.card}", case.release]
    parts += [f"`{case.flags}`"] if case.flags else []
    parts += [f"{case.neighbour_gib:g} GiB held"] if case.neighbour_gib else []
    return f"`{case.name}`: {', '.join(parts)}"


def _cell(result: Json | None) -> str:
    if result is None:
        return "not run"
    if "context" not in result:
        return {0: "no launch", 1: "fails"}.get(result["launches"], f"fails in {result['launches']}")
    offload = f" {result['flags'][OFFLOAD]} GiB" if OFFLOAD in result["flags"] else ""
    steps = [step + offload if step == "cpu_offload" else step for step in result["steps"]]
    return f"{result['launches']}; {result['context']:,}; {', '.join(steps) or 'nothing'}"


def _summary(rows: list[Row], way: str) -> dict[str, str]:
    tried = [row for row in rows if way in row.results]
    rescued = [row for row in tried if "context" in row.results[way]]
    offloaded = [row for row in rescued if OFFLOAD in row.results[way]["flags"]]
    launches = [row.results[way]["launches"] for row in rescued]
    contexts = [row.results[way]["context"] / row.longest_context() for row in rescued]
    return {
        "Rescued": f"{len(rescued)} of {len(tried)}",
        "Launches for a rescue: mean": f"{statistics.mean(launches):.2f}" if rescued else "-",
        "Launches for a rescue: most": str(max(launches, default="-")),
        "Context, of the case's longest: median": f"{statistics.median(contexts):.0%}" if rescued else "-",
        "The same: least": f"{min(contexts):.0%}" if rescued else "-",
        "Rescues with offload": str(len(offloaded)),
        "The same, where a start without it is known": str(sum(row.serves_without_offload for row in offloaded)),
    }
