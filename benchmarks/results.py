"""Measured tables as data: a folder for each machine, a file for each table and a line a row."""

import json
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

FOLDER = Path(__file__).with_name("results")
Row = dict[str, str]
# The columns that say what a row is of.
_LABELS = {"model", "program", "call", "graph", "requests", "fault", "figure", "mode", "options"}
_LABELS |= {"precision", "threads", "prompt", "part", "beams", "batch", "profile"}


def machine() -> str:
    """Virtual machines are vague about their CPU, so BENCH_MACHINE may name it."""
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return os.environ.get("BENCH_MACHINE") or found[1]


def read(machine: str, name: str) -> list[Row]:
    """Each row also has the commit that it was measured at."""
    return [*map(json.loads, _path(machine, name).read_text().splitlines())]


def names(machine: str) -> list[str]:
    return sorted(path.stem for path in _path(machine, "*").parent.glob("*.jsonl"))


def keep(name: str, rows: Sequence[Row]) -> None:
    """Rows that were not measured again stay, unless the table's columns have changed."""
    # Keeping results changes the tree, so only the source counts.
    commit = subprocess.getoutput("git log -1 --format=%h src")
    commit += "+" * bool(subprocess.getoutput("git status --porcelain src"))
    path, new = _path(machine(), name), [{**row, "commit": commit} for row in rows]
    old = read(machine(), name) if path.exists() else []
    alike = [row for row in old if row.keys() == new[0].keys()]
    merged = {tuple(row[c] for c in row if c in _LABELS): row for row in (*alike, *new)}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in merged.values()))


def number(cell: str) -> float:
    """The figure that a cell begins with, such as its median."""
    return float(re.match(r"[\d.]+", cell)[0])


def markdown(rows: Sequence[Row]) -> str:
    names = [name for name in rows[0] if name != "commit"]
    lines = [names, ["---"] * len(names), *([row[name] for name in names] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _path(machine: str, name: str) -> Path:
    return FOLDER / re.sub(r"\W+", "-", machine.lower()).strip("-") / f"{name}.jsonl"
