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
    known_context: int
    """The longest that is known to serve with the weights on the cards; zero if nothing is."""

    def longest_context(self) -> int:
        return max(self.known_context, *(int(result.get("context", 0)) for result in self.results.values()))


def is_on_cards(flags: dict[str, str]) -> bool:
    """The input embeddings do not count, since only a row of them is read for each token."""
    return OFFLOAD not in flags or flags.get("--cpu-offload-params") == "embed_tokens"


def tables(rows: list[Row]) -> str:
    ways = [way for way in COLUMNS if any(way in row.results for row in rows)]
    head = ["Case", *(COLUMNS[way] for way in ways), "Best known on the cards"]
    cases = [[_deployment(row.case), *(_cell(row.results.get(way)) for way in ways), _known(row)] for row in rows]
    summaries = {COLUMNS[way]: _summary(rows, way) for way in ways}
    totals = [[label, *(summary[label] for summary in summaries.values())] for label in _summary(rows, "ladder")]
    return f"{_table(head, cases)}\n\n{_table(['', *summaries], totals)}"


def _table(head: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in [head, *rows]]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def _deployment(case: Case) -> str:
    parts = [case.model, case.card if case.count == 1 else f"{case.count} x {case.card}", case.release]
    parts += [f"`{words}`" for words in (case.flags, case.ladder_options, case.more_card_options) if words]
    parts += ["allotted"] if case.is_allotted else []
    parts += [f"{case.neighbour_gib:g} GiB held"] if case.neighbour_gib else []
    return f"`{case.name}`: {', '.join(parts)}"


def _known(row: Row) -> str:
    return f"{row.known_context:,}" if row.known_context else "none"


def _cell(result: Json | None) -> str:
    if result is None:
        return "not run"
    if "context" not in result:
        return {0: "no launch", 1: "fails"}.get(result["launches"], f"fails in {result['launches']}")
    offload = f" {result['flags'][OFFLOAD]} GiB" if OFFLOAD in result["flags"] else ""
    steps = [step + offload if step in ("cpu_offload", "offload_experts") else step for step in result["steps"]]
    return f"{result['launches']}; {result['context']:,}; {', '.join(steps) or 'nothing'}"


def _summary(rows: list[Row], way: str) -> dict[str, str]:
    tried = [row for row in rows if way in row.results]
    rescued = [row for row in tried if "context" in row.results[way]]
    offloaded = [row for row in rescued if not is_on_cards(row.results[way]["flags"])]
    launches = [row.results[way]["launches"] for row in rescued]
    contexts = [row.results[way]["context"] / row.longest_context() for row in rescued]
    return {
        "Rescued": f"{len(rescued)} of {len(tried)}",
        "Launches for a rescue: mean": f"{statistics.mean(launches):.2f}" if rescued else "-",
        "Launches for a rescue: most": str(max(launches, default="-")),
        "Context, of the case's longest: median": f"{statistics.median(contexts):.0%}" if rescued else "-",
        "The same: least": f"{min(contexts):.0%}" if rescued else "-",
        "Rescues with offload": str(len(offloaded)),
        "The same, where a start without it is known": str(sum(row.known_context > 0 for row in offloaded)),
    }
