"""The results as Markdown: in full for the terminal, and as the tables of the manual."""

from __future__ import annotations

import os
import platform
import re
import textwrap
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from .environments import PEERS

PACKAGES = "torch numpy pyarrow fastokens tokenizers transformers datasets torchdata grain jax pillow webdataset"
_SLOT = re.compile(r"<!-- (machine|table: [\w -]+) -->\n(?:.+\n)*")  # a comment, and what follows it up to a blank line


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _figure(found: dict[str, Any] | None) -> str:
    if not found:
        return ""
    values = found["values"]
    return number(found["median"]) + (f" ({number(min(values))}–{number(max(values))})" if len(values) > 1 else "")


def table(results: list[dict[str, Any]]) -> str:
    """A column for each workload. A table of one workload also shows memory, where that was sampled."""
    names = list({name: None for result in results for name in [*result["contenders"], *result["absent"]]})
    columns = {}
    for result in results:
        cells = ["does not install" if n in result["absent"] else _figure(result["contenders"].get(n)) for n in names]
        columns[f"{result['heading']}, {result['unit']}".removeprefix(", ")] = cells
    memory = [results[0]["contenders"].get(name, {}).get("memory") for name in names]
    if len(results) == 1 and any(memory):
        columns["Peak MB"] = ["" if megabytes is None else f"{megabytes:,.0f}" for megabytes in memory]
    rows = [["", *columns], ["---", *["--:"] * len(columns)], *zip(names, *columns.values(), strict=True)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def section(name: str, result: dict[str, Any]) -> str:
    targets = "".join(f"{_target(target, result['unit'])}\n" for target in result["targets"])
    return f"### {name}\n\n{result['title']}.\n\n{table([result])}\n{targets}"


def _target(target: dict[str, Any], unit: str) -> str:
    what = target["contender"] + (", peak memory" if target["memory"] else "")
    if target["versus"]:
        what, unit = f"{what} against {target['versus']}", "times"
    elif target["memory"]:
        unit = "MB"
    bounds = [
        f"{word.replace('_', ' ')} {target[word]:g}" for word in ("at_least", "at_most") if target[word] is not None
    ]
    verdict = "met" if target["met"] else "**missed**"
    return f"- {what}: {number(target['figure'])} {unit}; the target, {' and '.join(bounds)}, is {verdict}."


def _machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    processor = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    versions = [f"{name} {metadata.version(name)}" for name in PACKAGES.split()]
    versions += [package.replace("==", " ") for package, _ in PEERS.values()]
    return textwrap.fill(
        f"Measured on {os.cpu_count()} cores of an {processor} with {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"under {platform.system()} and Python {platform.python_version()}, with {', '.join(versions)}.",
        120,
    )


def write_page(results: dict[str, Any], page: Path) -> None:
    def filled(slot: re.Match[str]) -> str:
        names = slot[1].split()[1:]
        if not results.keys() >= set(names):
            return slot[0]
        return f"<!-- {slot[1]} -->\n" + (table([results[name] for name in names]) if names else _machine() + "\n")

    page.write_text(_SLOT.sub(filled, page.read_text()))
