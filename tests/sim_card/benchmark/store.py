"""Keeps each real launch's flags, outcome and log, so that none is made twice."""

import hashlib
import itertools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simcard.probe import probe

Json = dict[str, Any]

PLAYBACK_PORT, REAL_PORT = 19100, 19101
# The same in every launch, so not part of what tells launches apart.
COMMON_FLAGS = {"--load-format": "dummy", "--host": "127.0.0.1", "--port": str(PLAYBACK_PORT)}


def parse_flags(words: list[str]) -> dict[str, str]:
    """Each flag with its value, or with "" for a switch. The last repeat wins, as in vLLM."""
    pairs = itertools.zip_longest(words, words[1:], fillvalue="--")
    flags = {}
    for word, following in pairs:
        if word.startswith("-") and not word[1:].isdigit():
            name, has_value, value = word.partition("=")
            flags[name] = value if has_value or following.startswith(("--", "-cc", "-O")) else following
    return {name: value for name, value in flags.items() if name not in COMMON_FLAGS}


def words_of(flags: dict[str, str]) -> list[str]:
    return [word for pair in flags.items() for word in pair if word]


def write_json(path: Path, content: Json) -> None:
    """Whole or not at all, since the benchmark may be stopped at any time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".part").write_text(json.dumps(content, indent=2) + "\n")
    path.with_suffix(".part").rename(path)


@dataclass(frozen=True)
class Store:
    """The launches of one case. `launch` must be called on that case's card."""

    folder: Path

    @property
    def model(self) -> Path:
        return self.folder / "model"

    def log(self, launch: Json) -> Path:
        return self.folder / "launches" / f"{launch['id']}.log"

    def launches(self) -> list[Json]:
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("launches/*.json"))]

    def launch(self, flags: dict[str, str], variables: dict[str, str]) -> Json:
        name = hashlib.sha256(json.dumps([flags, variables], sort_keys=True).encode()).hexdigest()[:10]
        launch: Json = {"id": name, "flags": flags, "env": variables}
        log = self.log(launch)
        if log.with_suffix(".json").exists():
            return dict(json.loads(log.with_suffix(".json").read_text()))
        log.parent.mkdir(exist_ok=True)
        launch |= probe([str(self.model), *words_of(flags)], REAL_PORT, log, os.environ | variables)
        # These would say something about this machine, and nothing about the deployment.
        if launch["outcome"] == "timed out" or b"simcard: " in log.read_bytes():
            raise SystemExit(f"benchmark: the simulation broke down; see {log}")
        write_json(log.with_suffix(".json"), launch)
        return launch
