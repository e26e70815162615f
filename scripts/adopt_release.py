#!/usr/bin/env python3
"""Reads a release of vLLM, writes the tables that follow from it, and reports what of ours it no longer has.

Run it with the Python of an installed vLLM, whose packages the wheel borrows. CONTRIBUTING.md has the recipe.
It exits with 1 if something needs a person's attention.
"""

import argparse
import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import re
import runpy
import sys
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

ROOT = Path(__file__).resolve().parents[1]
OPTIONS = ROOT / "src/vllm/options.txt"
NAMES = ROOT / "tests/real_vllm/names.txt"
# Anything shorter is found somewhere in every release.
SHORTEST_PHRASE = 10


def version_key(release: str) -> tuple[int, ...]:
    return tuple(int(part) for part in release.split("."))


class Table:
    """A set of rows for each release. The file has each row once for every run of releases that has it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        lines = path.read_text().splitlines()
        self.comments = [line for line in lines if line.startswith("#")]
        releases, *rows = lines[len(self.comments) :]
        self.rows: dict[str, set[str]] = {release: set() for release in releases.split()}
        for line in rows:
            row, _, run = line.rpartition(" | ")
            first, last = map(version_key, run.split())
            for release in filter(lambda release: first <= version_key(release) <= last, self.rows):
                self.rows[release].add(row)

    def before(self, release: str) -> set[str]:
        """The rows of the last release that was read before this one."""
        earlier = [other for other in self.rows if version_key(other) < version_key(release)]
        return self.rows[max(earlier, key=version_key)] if earlier else set()

    def write(self, release: str, rows: set[str]) -> None:
        self.rows[release] = rows
        releases = sorted(self.rows, key=version_key)
        runs: list[list[str]] = []
        for index, current in enumerate(releases):
            going_on = {run[0]: run for run in runs if index and run[2] == releases[index - 1]}
            for row in self.rows[current]:
                if row in going_on:
                    going_on[row][2] = current
                else:
                    runs.append([row, current, current])
        runs.sort(key=lambda run: (run[0].split()[0], version_key(run[1]) if run[0].startswith("-") else (), run[0]))
        lines = [*self.comments, " ".join(releases), *(f"{row} | {first} {last}" for row, first, last in runs)]
        self.path.write_text("\n".join(lines) + "\n")


class MissingPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for the packages that a wheel requires and this Python lacks. A parser needs only their names."""

    def __init__(self, requirements: Iterable[str]) -> None:
        names = (re.split(r"[^\w-]", line)[0] for line in requirements if "extra ==" not in line)
        modules = {name.lower().replace("-", "_") for name in names}
        self.modules = {module for module in modules if importlib.util.find_spec(module) is None}

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        is_absent = name.partition(".")[0] in self.modules
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_absent else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = MagicMock().__getattr__


def unpack(wheel: Path, folder: str) -> None:
    """Puts the wheel in the place of the installed vLLM. Its compiled parts suit another torch, and stay out."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder, [name for name in archive.namelist() if name.endswith((".py", "METADATA"))])
    sys.path.insert(0, folder)
    sys.meta_path.append(MissingPackages(importlib.metadata.requires("vllm") or []))


def opposite(spelling: str) -> str:
    return re.sub(r"^--(en|dis)able-", lambda found: "--disable-" if found[1] == "en" else "--enable-", spelling)


def option_row(action: argparse.Action, spellings: set[str]) -> str:
    name = next(spelling for spelling in action.option_strings if re.fullmatch(r"--[^_]+", spelling))
    negations = spellings & {f"--no-{name[2:]}", opposite(name)} - {name}
    aliases = sorted(spelling for spelling in spellings - negations - {name} if "_" not in spelling)
    switch = ("switch", "toggle", "pair")[len(negations)]
    count = {None: "one", 1: "one", 0: switch, "?": "optional"}.get(action.nargs, "many")
    # Other defaults are objects or random names, or are decided once vLLM knows the model and the card.
    is_plain = type(action.default) in (bool, int, float, str) and re.fullmatch(r"[\w./-]{1,24}", str(action.default))
    default = [f"={action.default}".removesuffix(".0")] if is_plain else []
    return " ".join([name, count, *aliases, *default])


def options() -> set[str]:
    _, serve, _ = runpy.run_path(str(ROOT / "src/host/install/parser.py"))["build"]()
    # An action's own list leaves out the spellings that are hidden from the help.
    spellings = defaultdict(set)
    for spelling, action in serve._option_string_actions.items():
        spellings[action].add(spelling)
    return {option_row(action, spellings[action]) for action in spellings if action.dest != "help"}


def product_source(pattern: str) -> str:
    files = (path for path in sorted(ROOT.glob(pattern)) if not path.stem.endswith("tests"))
    return "\n".join(path.read_text().partition("#[cfg(test)]\nmod tests {")[0] for path in files)


def listed(name: str) -> set[str]:
    """The first word of each row in one of the tables that people keep."""
    return set(re.findall(r"^[\w*-]+", (ROOT / "src/vllm" / name).read_text(), re.MULTILINE))


def phrases(pattern: str) -> Iterator[str]:
    """The stretches of plain text in one of the detector's patterns."""
    # Group openings, classes, placeholders, escapes, optional characters and operators each end a phrase.
    special = r"\(\?(?:<\w+>|\w*:|\w+\))|\[(?:\\.|[^\]])*\]|\{\w*\}|\\x\w\w|\\\w|[^\\)\]][?*]|[()|^$.+*?]"
    marked = re.sub(rf"\\([^\w])|{special}", lambda found: found[1] or "\n", pattern)
    return (phrase.strip() for phrase in marked.split("\n") if len(phrase.replace(" ", "")) >= SHORTEST_PHRASE)


def our_names() -> set[str]:
    """What we look for in vLLM's output or give it, each as `KIND NAME`. Much of it belongs to other programs."""
    detector, steps, whole = (product_source(f"src/{part}**/*.rs") for part in ("detect/", "ladder/steps/", ""))
    patterns = [plain or fenced for plain, fenced in re.findall(r'\br"([^"]*)"|\br#"(.*?)"#', detector)]
    kinds = {
        "message": [phrase for pattern in patterns for phrase in phrases(pattern)],
        "frame": re.findall(r'^\s*\("(\w+)", [A-Z]', product_source("src/detect/frames.rs"), re.MULTILINE),
        "variable": re.findall(r'"(VLLM_\w+)"', whole) + [name for name in listed("variables.txt") if "*" not in name],
        "metric": re.findall(r'"(vllm:\w+?)(?:_total)?\b', whole),
        "setting": re.findall(r'(?<!name: )"([a-zA-Z][a-zA-Z\d]*_\w+)"', steps),
    }
    return {f"{kind} {name}" for kind, names in kinds.items() for name in names}


def found_names(names: set[str], package: Path) -> set[str]:
    source = "\n".join(path.read_text(errors="replace") for path in package.rglob("*.py"))
    # The detector ignores white space, and Python joins strings that follow one another.
    squeezed = re.sub(r"""(?:""|'')(?:f|r)?|["'][fr]["']""", "", "".join(source.split()))
    functions = set(re.findall(r"\bdef _*(\w+)", source))
    words = set(re.findall(r"\w+", source))

    def is_found(kind: str, name: str) -> bool:
        if kind == "frame":
            return any(function.startswith(name) for function in functions)
        return name.replace(" ", "") in squeezed if kind in ("message", "metric") else name in words

    return {name for name in names if is_found(*name.split(" ", 1))}


def by_flag(rows: set[str]) -> dict[str, str]:
    return {row.split()[0][2:]: row for row in rows}


def step_flags() -> set[str]:
    steps = product_source("src/ladder/steps/**/*.rs")
    constants = re.findall(r'const (\w+): &str = "([\w-]+)"', product_source("src/vllm/flag.rs"))
    named = {flag for constant, flag in constants if re.search(rf"\bflag::{constant}\b", steps)}
    return named | set(re.findall(r'"([a-z][a-z\d-]+)"', steps))


def unclassed(flags: Iterable[str]) -> list[str]:
    classed = {f"--{flag}" for flag in listed("flags.txt")}
    return [f"--{flag}" for flag in flags if classed.isdisjoint([f"--{flag}", opposite(f"--{flag}")])]


def report(heading: str, lines: Iterable[str]) -> bool:
    lines = sorted(lines)
    if lines:
        print(f"{heading}:", *(f"  {line}" for line in lines), sep="\n")
    return bool(lines)


def examine(is_check: bool) -> bool:
    """Returns whether something needs attention."""
    vllm = importlib.metadata.distribution("vllm")
    release = ".".join(re.findall(r"\d+", vllm.version)[:3])
    option_table, name_table = Table(OPTIONS), Table(NAMES)
    rows, ours = options(), our_names()
    found = found_names(ours, Path(importlib.import_module("vllm").__path__[0]))
    flags, earlier = by_flag(rows), by_flag(option_table.before(release))
    print(f"vLLM {release} has {len(flags)} flags, and {len(found)} of the names and phrases that we use.")

    expected = name_table.rows.get(release) or name_table.before(release)
    is_pinned = (ROOT / f"tests/real_vllm/pins/{release}.txt").exists()
    is_newest = all(version_key(other) <= version_key(release) for other in option_table.rows)
    findings = [
        report("It no longer has these, which we use", (expected & ours) - found),
        report("Class these in src/vllm/flags.txt", unclassed(flags) if is_pinned or is_newest else []),
    ]
    if is_check:
        differing = rows ^ option_table.rows.get(release, set())
        lines = (f"{row} (only in {'vLLM' if row in rows else 'the table'})" for row in differing)
        return any([*findings, report(f"{OPTIONS.relative_to(ROOT)} is out of date; run this without --check", lines)])

    lost = earlier.keys() - flags.keys()
    findings.append(report("It no longer has these flags, which steps use", (f"--{f}" for f in lost & step_flags())))
    without_successor = (f"--{flag}" for flag in lost - listed("successors.txt"))
    report("These flags are gone, and not in src/vllm/successors.txt", without_successor)
    changed = (flag for flag in flags.keys() & earlier.keys() if flags[flag] != earlier[flag])
    report("These flags have changed", (f"{earlier[flag]}  ->  {flags[flag]}" for flag in changed))
    option_table.write(release, rows)
    name_table.write(release, found)
    return any(findings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", nargs="?", type=Path, help="by default the vLLM that this Python has")
    parser.add_argument("--check", action="store_true", help="write nothing, and hold the tables to the release")
    given = parser.parse_args()
    if given.wheel and not zipfile.is_zipfile(given.wheel):
        parser.error(f"{given.wheel} is not a wheel; get one with `pip download --no-deps vllm==RELEASE`")
    if importlib.util.find_spec("torch") is None:
        parser.error("this Python lacks vLLM's packages; use `$(scripts/install-vllm.sh)/bin/python`")
    # The tables must not depend on this machine's cards or plugins.
    os.environ.update(VLLM_PLUGINS="", CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1", VLLM_LOGGING_LEVEL="ERROR")
    with tempfile.TemporaryDirectory() as folder:
        if given.wheel:
            unpack(given.wheel, folder)
        sys.exit(examine(given.check))


if __name__ == "__main__":
    main()
