"""Runs the benchmark, or what is left of it, and prints the results."""

import argparse
import fcntl
import hashlib
import json
import subprocess
import sys
from pathlib import Path

from . import report
from .cases import BY_NAME, NEW, Case
from .store import Store
from .trial import FLOOR, exit_on_sigterm

WAYS = ["ladder", "typed", "auto", "fixed"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench-sim-card.sh", description=__doc__)
    parser.add_argument("ladder", type=Path, help="the vllm-ladder program to try")
    parser.add_argument("--cache", type=Path, required=True, help="the folder of the vLLM installs")
    parser.add_argument("--work", type=Path, help="where launches and results are kept; by default in CACHE")
    parser.add_argument("--case", action="append", choices=BY_NAME, help="only this case; repeatable")
    parser.add_argument("--way", action="append", choices=WAYS, help="only this way of starting; repeatable")
    parser.add_argument("--report", action="store_true", help="launch nothing, and print the results so far")
    options = parser.parse_args()
    if not options.ladder.is_file():
        parser.error(f"{options.ladder} is missing: build it with `cargo build`")
    return options


class Benchmark:
    def __init__(self, ladder: Path, cache: Path, work: Path) -> None:
        self.ladder, self.cache, self.work = ladder.resolve(), cache, work.resolve()
        self.build = hashlib.sha256(ladder.read_bytes()).hexdigest()[:10]

    def result_file(self, case: Case, way: str) -> Path:
        name = f"ladder-{self.build}" if way == "ladder" else way
        return self.work / case.name / "results" / f"{name}.json"

    def run(self, case: Case, way: str) -> None:
        folder, result = self.work / case.name, self.result_file(case, way)
        folder.mkdir(parents=True, exist_ok=True)
        # Two runs of one case would share its card.
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not result.exists():
                self.run_trial(case, way, folder, result)

    def run_trial(self, case: Case, way: str, folder: Path, result: Path) -> None:
        print(f"{case.name}: {way}, into {result}", file=sys.stderr)
        python = self.cache / f"vllm-{case.release}/bin/python"
        on_card = [python, "-m", "simcard", "run", *case.card_options(), "--ledger", folder / "ledger", "--"]
        command = [*on_card, python, "-m", "benchmark.trial", folder, way, result, self.ladder]
        with subprocess.Popen(list(map(str, command))) as trial:
            try:
                trial.wait()
            finally:
                trial.terminate()

    def row(self, case: Case) -> report.Row:
        files = {way: self.result_file(case, way) for way in WAYS}
        results = {way: json.loads(file.read_text()) for way, file in files.items() if file.exists()}
        served = [launch for launch in Store(self.work / case.name).launches() if launch.get("context", 0) >= FLOOR]
        on_cards = [launch["context"] for launch in served if report.is_on_cards(launch["flags"])]
        return report.Row(case, results, max([case.known_context, *on_cards]))


def main() -> None:
    options = parse()
    exit_on_sigterm()
    benchmark = Benchmark(options.ladder, options.cache, options.work or options.cache / f"benchmark-{NEW}")
    cases = [BY_NAME[name] for name in options.case or BY_NAME]
    trials = [] if options.report else [(case, way) for way in options.way or WAYS for case in cases]
    for trial in trials:
        benchmark.run(*trial)
    print(report.tables([benchmark.row(case) for case in cases]))
    sys.exit(not all(benchmark.result_file(*trial).exists() for trial in trials))


if __name__ == "__main__":
    main()
