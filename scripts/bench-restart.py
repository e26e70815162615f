"""See bench-restart.sh. The model has two layers and is compiled, and its card is too small for the whole context."""

import argparse
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

CONFIG = Path(__file__).parent.parent / "tests/sim_card/models/llama-3.1-8b.json"
CARD = ["--card", "rtx4090", "--gib", "7.5"]
TYPED = ["model", "--load-format", "dummy", "--host", "127.0.0.1", "--port", "19300", "--max-num-seqs", "8"]
URL = "http://127.0.0.1:19300"
# Four times the model's own, so that its two layers need a cache of 4 GiB.
CONTEXT = 524_288
IDLE_SECONDS = 65
HANG_TIMEOUT = "30s"
PATIENCE_SECONDS = 1200


def simcard(*words: str) -> str:
    return subprocess.run([sys.executable, "-m", "simcard", *words], check=True, capture_output=True, text=True).stdout


def answers(path: str, body: bytes | None = None) -> bool:
    request = urllib.request.Request(URL + path, body, {"content-type": "application/json"})
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30).close()
    except OSError:
        return False
    return True


def events(kind: str) -> list[dict[str, Any]]:
    lines = Path("events").read_text().split("\n")[:-1] if Path("events").exists() else []
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def seconds_until(condition: Callable[[], bool], process: psutil.Popen) -> float:
    began = time.monotonic()
    while not condition():
        if process.poll() is not None or time.monotonic() - began > PATIENCE_SECONDS:
            raise SystemExit(f"It did not get there:\n{Path('log').read_text()[-4000:]}")
        time.sleep(0.05)
    return time.monotonic() - began


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return float(sum(sum(process.cpu_times()[:4]) for process in processes))


@contextmanager
def started(words: list[str], environment: dict[str, str]) -> Iterator[psutil.Popen]:
    Path("events").unlink(missing_ok=True)
    with Path("log").open("w") as log:
        process = psutil.Popen(words, env=environment, stdout=log, stderr=log)
    try:
        yield process
    finally:
        family = [process, *process.children(recursive=True)] if process.poll() is None else []
        if family:
            process.terminate()
        for survivor in psutil.wait_procs(family, timeout=60)[1]:
            survivor.kill()


def time_start(name: str, process: psutil.Popen, is_ready: Callable[[], bool]) -> float:
    seconds = seconds_until(is_ready, process)
    cpu = cpu_seconds([process, *process.children(recursive=True)])
    # A warm start of a model on the Transformers backend logs this line too, with a far shorter time.
    compiling = sum(map(float, re.findall(r"Compiling a graph .* takes ([\d.]+) s", Path("log").read_text())))
    context = "".join(f", context {ready['context']}" for ready in events("ready"))
    print(f"{name}: ready in {seconds:.1f} s with {cpu:.1f} s of CPU, {compiling:.2f} s compiling{context}", flush=True)
    return seconds


def idle(ladder: psutil.Popen) -> None:
    def own_nanoseconds() -> int:
        return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{ladder.pid}/task").glob("*/schedstat"))

    before = own_nanoseconds()
    time.sleep(IDLE_SECONDS)
    milliseconds, probes = (own_nanoseconds() - before) / 1e6, Path("log").read_text().count("GET /health_generate")
    print(f"Idle for {IDLE_SECONDS} s: {milliseconds:.0f} ms of our CPU, and {probes} probes", flush=True)


def freeze(ladder: psutil.Popen) -> None:
    engine = next(child for child in ladder.children(recursive=True) if "EngineCore" in " ".join(child.cmdline()))
    engine.send_signal(signal.SIGSTOP)
    request = json.dumps({"prompt": "Hello", "max_tokens": 1}).encode()
    total = 0.0
    for what, condition in [
        ("not ready", lambda: bool(events("unresponsive"))),
        ("killed", lambda: bool(events("failed"))),
        ("answering again", lambda: answers("/v1/completions", request)),
    ]:
        total += seconds_until(condition, ladder)
        print(f"After a freeze, with a limit of {HANG_TIMEOUT}: {what} at {total:.0f} s", flush=True)


def measure(program: Path, rounds: int) -> None:
    simcard("model", str(CONFIG), "model", "--layers", "2")
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": CONTEXT}))
    environment = json.loads(simcard("env", *CARD, "--ledger", str(Path("ledger").resolve())))
    environment["VLLM_CACHE_ROOT"] = str(Path("compiled").resolve())
    ours = [str(program), "serve", *TYPED, "--ladder-state-dir", "state", "--ladder-events", "events"]
    with started(ours, environment) as process:
        time_start("First boot", process, lambda: bool(events("ready")))
    plain = [str(Path(sys.executable).with_name("vllm")), "serve", *events("launch")[-1]["args"]]
    print("Its flags:", *plain[2:])
    ratios = []
    for number in range(1, rounds + 1):
        is_last = number == rounds
        with started(plain, environment) as process:
            baseline = time_start("Plain vllm serve", process, lambda: answers("/health"))
        with started(ours + (["--ladder-hang-timeout", HANG_TIMEOUT] if is_last else []), environment) as process:
            ratios.append(time_start("Restart", process, lambda: bool(events("ready"))) / baseline)
            if number == 1:
                idle(process)
            if is_last:
                print(f"A restart takes {statistics.median(ratios):.2f} of the plain time; the target is 1.1")
                freeze(process)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("program", type=Path)
    parser.add_argument("--rounds", type=int, choices=range(2, 10), default=3)
    options = parser.parse_args()
    program = options.program.resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        measure(program, options.rounds)


if __name__ == "__main__":
    main()
