"""Maps that go on past a bad row and leave a `Failed` in its place, and the limit on how many may fail."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from ..core.columns import ITEM, Columns
from ..core.counts import Place
from ..core.errors import DataError, MissingColumn, RowError, UserFailure
from ..core.indexed import Link
from ..core.node import Node
from ..core.ragged import Array
from .custom import CustomStage
from .map import Map, RandomMap

_FEWEST_ROWS, _MOST_ROWS = 400, 1000  # among which failures are weighed
_CAUSE_CHARACTERS = 300
FOR_A_TRACEBACK = 'on_error="raise" gives the first traceback'


@dataclass(frozen=True)
class Failed:
    """Stands among a chunk's items for one that could not be made. It holds text, so that it crosses processes."""

    cause: str


def failures_in(item: Any) -> dict[int, Failed]:
    """By slot, the rows of an item that failed. A batch that failed as a whole has the slot 0."""
    rows = item[ITEM] if isinstance(item, Mapping) and ITEM in item else [item]
    return {slot: row for slot, row in enumerate(rows) if isinstance(row, Failed)}


def place_of(row: Link) -> Place:
    """Where a bad row is counted, once however often it is read. A line will not do: it may give several rows."""
    while not row.node.stores_rows and "joined" not in row.node.reshapes and (links := row.node.links(*row[1:3])):
        row = links[0]
    return str(row.node.signature()), row.row


class Forgiving(Map):
    """The step above it, which skips or replaces, sees to it that no `Failed` gets further."""

    on_error = ""
    alike: tuple[str, ...] = ()

    def is_bad_row(self, error: RowError | UserFailure) -> bool:
        return isinstance(error, UserFailure) and not isinstance(error.__cause__, MemoryError | ImportError)

    def strictly(self, columns: Columns, keys: Array | None) -> Columns:
        return super().__call__(columns, keys)

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        parts: list[Columns] = []
        start = 0
        while start < len(columns):
            try:
                parts.append(self.strictly(columns.slice(start, len(columns)), None if keys is None else keys[start:]))
                break
            except (RowError, UserFailure) as error:
                bad = start + error.index
                if not self.is_bad_row(error):
                    error.index, error.finished = bad, None
                    raise
                if isinstance(error.finished, Columns):
                    parts.append(error.finished)
                else:
                    parts.append(self(columns.slice(start, bad), None if keys is None else keys[start:bad]))
                parts.append(Columns.of_items([Failed(_cause_of(error))]))
                start = bad + 1
        return Columns.concat(parts)

    def source_of(self, name: str) -> str | None:
        """Another row has other values, but for those that it was chosen by."""
        return super().source_of(name) if name in self.alike else None

    def inputs_for(self, names: Sequence[str], upstream: Node) -> None:
        return None

    def key(self) -> Any:
        return *super().key(), self.on_error


class ForgivingRandomMap(Forgiving, RandomMap):
    pass


class ForgivingTransform(Forgiving, CustomStage):
    def is_bad_row(self, error: RowError | UserFailure) -> bool:
        return isinstance(error, RowError) and not isinstance(error, MissingColumn)


def _cause_of(error: RowError | UserFailure) -> str:
    text = str(error) if isinstance(error, RowError) else f"{type(error.__cause__).__name__}: {error.__cause__}"
    return text[:_CAUSE_CHARACTERS]


def check_share(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= 1:
        raise ValueError(f"{name} is a share of the rows, above 0 and at most 1, not {value!r}")
    return float(value)


class Tolerance:
    """Watches one reader's latest rows, so that a fault which begins late in a run is found as fast as an early one."""

    def __init__(self, most: float, step: str) -> None:
        self.most, self.step = most, step
        self.rows = 0
        self.failed_at: deque[int] = deque(maxlen=_MOST_ROWS)

    def passed(self, rows: int) -> None:
        self.rows += rows

    def failed(self, where: str, cause: str) -> None:
        self.rows += 1
        self.failed_at.append(self.rows)
        window = min(self.rows, _MOST_ROWS)
        failures = sum(at > self.rows - window for at in list(self.failed_at))  # a copy: threads share it
        if failures > self.most * max(window, _FEWEST_ROWS):
            raise DataError(
                f"too many rows fail in {self.step}: {failures} of the last {window}, the latest at {where}: {cause}. "
                f"If the data is that bad, raise max_failed={self.most}; otherwise {FOR_A_TRACEBACK}"
            )
