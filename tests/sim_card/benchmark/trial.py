"""Tries one way of starting one case, and writes its result. It runs on the case's card."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from simcard import models

from . import playback
from .cases import BY_NAME, OLD, Case
from .store import COMMON_FLAGS, Json, Store, parse_flags, words_of, write_json

MODELS = Path(__file__).parents[1] / "models"
# The ladder's default floor. A baseline must reach it too.
FLOOR = 4096
# Fixed, so that the ladder's limit for offload does not depend on what else this machine is doing.
HOST_MEMORY = "96GiB"
# Each is added to those before it.
FIXED_LIST = [
    ("cap_context", "--max-model-len", str(FLOOR)),
    ("fp8_cache", "--kv-cache-dtype", "fp8"),
    ("fewer_seqs", "--max-num-seqs", "16"),
    ("eager", "--enforce-eager", ""),
    *(("cpu_offload", "--cpu-offload-gb", gib) for gib in ("4", "8", "16")),
]

Attempt = tuple[list[str], dict[str, str]]


def attempts(case: Case, way: str) -> Iterator[Attempt]:
    """The steps and flags of each launch that a baseline would make."""
    flags = parse_flags(case.flags.split())
    if way in ("typed", "fixed"):
        yield [], flags
    if way == "auto" and case.release != OLD:
        yield ["cap_context"], flags | {"--max-model-len": "auto"}
    if way == "fixed":
        for count in range(1, len(FIXED_LIST) + 1):
            taken = FIXED_LIST[:count]
            yield list(dict.fromkeys(step for step, _, _ in taken)), flags | {flag: value for _, flag, value in taken}


def try_baseline(store: Store, case: Case, way: str) -> Json:
    launches = 0
    for steps, flags in attempts(case, way):
        launch = store.launch(flags, {})
        launches += 1
        if launch.get("context", 0) >= FLOOR:
            return {"launches": launches, "context": launch["context"], "steps": steps, "flags": flags}
    return {"launches": launches}


def try_ladder(store: Store, case: Case, ladder: str, transcript: Path) -> Json:
    with tempfile.TemporaryDirectory() as state, transcript.open("wb") as output:
        events_file = Path(state, "events")
        ours = ["--ladder-state-dir", state, "--ladder-events", str(events_file), "--ladder-host-memory", HOST_MEMORY]
        # No kernel runs on the card, so an answer proves nothing, and a playback bears no load.
        ours += ["--ladder-prove", "none", *case.ladder_options.split()]
        command = [ladder, "find", str(store.model), *words_of(COMMON_FLAGS), *case.flags.split(), *ours]
        done = subprocess.run(command, env=playback.install(store), stdout=output, stderr=output, check=False)
        events = [json.loads(line) for line in events_file.read_text().splitlines()]
    launches = [event for event in events if event["event"] == "launch"]
    result: Json = {"launches": len(launches), "exit_code": done.returncode}
    result["tried"] = [{"flags": parse_flags(launch["args"]), "env": launch["env"]} for launch in launches]
    for ready in (event for event in events if event["event"] == "ready" and done.returncode == 0):
        steps = [change["step"] for change in ready["changes"]]
        result |= {"context": ready["context"], "steps": steps, "flags": result["tried"][-1]["flags"]}
    return result


@contextlib.contextmanager
def neighbour(case: Case) -> Iterator[None]:
    options = [*case.card_options(), "--ledger", os.environ["SIMCARD_LEDGER"]]
    command = [sys.executable, "-m", "simcard", "hold", *options, str(case.neighbour_gib)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as holder:
        try:
            if not (holder.stdout and holder.stdout.readline()):
                raise SystemExit("benchmark: the neighbour did not start")
            yield
        finally:
            holder.kill()


def exit_on_sigterm() -> None:
    """By an exception, so that what was started is ended too."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def main(folder: str, way: str, result_file: str, ladder: str) -> None:
    exit_on_sigterm()
    store, result = Store(Path(folder)), Path(result_file)
    case = BY_NAME[store.folder.name]
    models.make(MODELS / f"{case.model}.json", store.model)
    result.parent.mkdir(exist_ok=True)
    if case.is_allotted:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(case.count)))
    with neighbour(case) if case.neighbour_gib else contextlib.nullcontext():
        if way == "ladder":
            write_json(result, try_ladder(store, case, ladder, result.with_suffix(".log")))
        else:
            write_json(result, try_baseline(store, case, way))


if __name__ == "__main__":
    main(*sys.argv[1:])
