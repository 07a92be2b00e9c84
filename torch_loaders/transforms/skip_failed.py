"""`on_error="skip"`: a stream without the rows on which a map failed."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np
from typing_extensions import Self

from ..core.columns import ITEM, Columns
from ..core.counts import Counts, Listener
from ..core.indexed import Link
from ..core.node import Node
from ..core.ragged import Array
from ..core.stream import Chunk, Context, Position, Stream
from .apply import WithFunction
from .failures import Failed, Tolerance, failures_in, place_of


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
            rows = chunk.columns.rows()
            for index, row in enumerate(rows):
                if isinstance(row, Failed):
                    self._note(chunk.columns, index, row, tolerance)
                else:
                    tolerance.passed(1)
            kept = np.flatnonzero([not isinstance(row, Failed) for row in rows])
            if len(kept):
                columns = Columns.from_rows([rows[index] for index in kept], chunk.columns.source.take(kept))
                yield Chunk(columns, functools.partial(_position_after, chunk._replace(columns=Columns({}, 0)), kept))

    def _note(self, columns: Columns, index: int, failure: Failed, tolerance: Tolerance) -> None:
        found = columns.source.locate(index)
        streams = [step for step in self.running() if isinstance(step, Stream)]
        if any(step.makes_rows or step.reshapes for step in streams) or not (isinstance(found, Link) or found.file):
            place = str(columns.source.ids[index]), 0  # other rows may have the same origin
        else:
            place = place_of(found) if isinstance(found, Link) else (found.file, found.row)
        log = "" if self.is_quiet else f"skipped {found}: {failure.cause}, in {self.name}"
        self.counts.add("skipped_rows", place=place, log=log)
        tolerance.failed(str(found), failure.cause)


def _position_after(chunk: Chunk, kept: Array, count: int) -> Position:
    return chunk.position(int(kept[count - 1]) + 1 if count else 0)
