"""`on_error="skip"`: a stream without the rows on which a map failed."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from typing_extensions import Self

from ..core.columns import ITEM, Columns
from ..core.counts import Counts, Listener, Place
from ..core.indexed import Link
from ..core.mapped import blaming, rows_as_batch
from ..core.node import Node
from ..core.ragged import Array
from ..core.stream import Chunk, Context, Position, Stream
from .apply import WithFunction
from .failures import Failed, Tolerance, failures_in, place_of
from .item_rows import rows_in


class SkipFailed(WithFunction, stored_as="SkipFailed"):
    """Its positions are its child's, so a run that stopped at a bad row can go on from its state with this added."""

    step = "skip"
    declared = Node.declared
    keeps_positions = keeps_columns = by_row = passes_files = True
    is_quiet = False

    def __init__(self, mapped: Node, max_failed: float) -> None:
        super().__init__(mapped, failures_in)
        self.max_failed, self.name, self.counts = max_failed, mapped.label(), Counts()

    def label(self) -> str:
        return ""

    def order(self) -> None:  # type: ignore[override]
        return None

    def key(self) -> str:
        return self.step

    def for_sample(self) -> Node:
        return self.replaced(child=self.child.for_sample(), counts=Counts(), is_quiet=True)

    def uncounted(self, listener: Listener, skip_faults: bool = False) -> Self:
        return self.replaced(counts=Counts(), is_quiet=True)

    def partitions(self) -> list[Node]:
        return [self.replaced(child=part) for part in self.child.partitions()]

    def read(self, context: Context, position: Position = None) -> Iterator[Chunk]:
        tolerance = Tolerance(self.max_failed, self.name)
        for chunk in self.child.read(context, position):
            if ITEM not in chunk.columns:
                tolerance.passed(len(chunk.columns))
                yield chunk
                continue
            items = [self._rest(chunk.columns, *each, tolerance) for each in enumerate(chunk.columns.rows())]
            if len(kept := np.flatnonzero([not isinstance(item, Failed) for item in items])):
                gather = Columns.of_items if self.traits.batched else Columns.from_rows
                columns = gather([items[index] for index in kept], chunk.columns.source.take(kept))
                yield Chunk(columns, functools.partial(_position_after, chunk._replace(columns=Columns({}, 0)), kept))

    def _rest(self, columns: Columns, index: int, item: Any, tolerance: Tolerance) -> Any:
        """The item without its rows that failed, or a `Failed` if that is all of them."""
        failures = failures_in(item)
        rows = item[ITEM] if failures and self.traits.batched else [item]
        tolerance.passed(len(rows) - len(failures) if failures else rows_in(item, self))
        for slot, failure in failures.items():
            where, place = self._origin(columns, index, slot)
            log = "" if self.is_quiet else f"skipped {where}: {failure.cause}, in {self.name}"
            self.counts.add("skipped_rows", place=place, log=log)
            tolerance.failed(where, failure.cause)
        if not failures or len(failures) == len(rows):
            return failures.get(0, item)
        with blaming(self, lambda _: columns.source.describe(index)):
            return rows_as_batch(Columns.from_rows([row for row in rows if not isinstance(row, Failed)]))

    def _origin(self, columns: Columns, index: int, slot: int) -> tuple[str, Place]:
        """Of a row that failed: for people, and to count it once."""
        found = columns.source.locate(index)
        where = f"row {slot} of the batch that begins at {found}" if self.traits.batched else str(found)
        is_regrouped = any(step.makes_rows or step.reshapes for step in self.running() if isinstance(step, Stream))
        if is_regrouped or self.traits.batched or not (isinstance(found, Link) or found.file):
            return where, (str(columns.source.ids[index]), slot)  # other rows may have the same origin
        return where, place_of(found) if isinstance(found, Link) else (found.file, found.row)


def _position_after(chunk: Chunk, kept: Array, count: int) -> Position:
    return chunk.position(int(kept[count - 1]) + 1 if count else 0)
