"""`zip`: row i of each pipe, side by side."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from ..core.columns import ITEM, Columns, Reader
from ..core.errors import DataError
from ..core.indexed import Indexed, Link
from ..core.mapped import as_stream
from ..core.node import Combined, Node
from ..core.ragged import Array
from ..core.search import Search, all_of
from ..core.stream import Chunk, Context, Stream, keep_lane
from .rules import checked_inputs

_REMEDY = (
    "if they are files that pair up line by line, pass keep_blank=True to read_text(); "
    "otherwise cut the longer ones with take(n), or repeat() the shorter ones"
)


def zip_nodes(nodes: Sequence[Node]) -> Node:
    inputs = checked_inputs(nodes, "zip()")
    if any(step.replaces_rows for node in inputs for step in node.running()):
        warnings.warn(
            'zip() after on_error="replace" pairs a stand-in with what belongs to the failed row: '
            "unless the pipes are unrelated, move that step after zip()",
            stacklevel=3,
        )
    if all(isinstance(node, Indexed) for node in inputs):
        return Zip(inputs)
    return StreamZip([as_stream(node) for node in inputs])


def side_by_side(parts: Sequence[Columns]) -> Columns:
    """One dict of all columns where all rows are dicts, else a tuple of the rows."""
    if not any(ITEM in part for part in parts):
        _check_distinct(parts)
        stored = {name: column for part in parts for name, column in part.stored.items()}
        dtypes = {name: dtype for part in parts for name, dtype in part.dtypes.items() if name in part}
        return Columns(stored, len(parts[0]), dtypes)
    return Columns.of_items([_joined(items) for items in zip(*(part.rows() for part in parts), strict=True)])


def _joined(items: tuple[Any, ...]) -> Any:
    if not all(isinstance(item, dict) for item in items):
        return items
    _check_distinct(items)
    return {name: value for item in items for name, value in item.items()}


def _check_distinct(parts: Sequence[Any]) -> None:
    names = [name for part in parts for name in part]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise DataError(f"more than one pipe of zip() has the column {twice!r}: rename() it, or select() the others")


class _Zipped(Combined):
    picks_by_number = True

    def __init__(self, inputs: Sequence[Node]) -> None:
        super().__init__(inputs)
        endless = [node.traits.endless for node in inputs]
        # An endless input is cut short, so under a shuffle other rows of it are used in each epoch.
        cut = not all(endless) and any(node.traits.endless and node.traits.shuffled for node in inputs)
        self.traits = self.traits.but(endless=all(endless), same_rows=self.traits.same_rows and not cut)

    def spec(self) -> str:
        return f"zip({len(self.inputs)} pipes)"


class Zip(_Zipped, Indexed, stored_as="Zip"):
    inputs: tuple[Indexed, ...]

    @property
    def length(self) -> int:
        lengths = [node.length for node in self.inputs if self.traits.endless or not node.traits.endless]
        if len(set(lengths)) > 1:
            raise DataError(f"the pipes of zip() have {lengths} rows: {_REMEDY}")
        return lengths[0]

    def plan(self, rows: Array, epoch: int) -> Reader:
        readers = [node.plan(rows, epoch) for node in self.inputs]
        return lambda start, stop: side_by_side([read(start, stop) for read in readers])

    def links(self, row: int, epoch: int) -> list[Link]:
        return [Link(node, row, epoch, source=str(number)) for number, node in enumerate(self.inputs)]

    def holding(self, rows: range, epoch: int, search: Search) -> Array:
        return all_of(search.within(node, rows, epoch) for node in self.inputs)


class StreamZip(_Zipped, Stream, stored_as="StreamZip"):
    """Every reader reads the inputs whole and in file order: nothing else keeps their rows paired."""

    inputs: tuple[Stream, ...]

    def chunks(self, context: Context, mark: Any) -> Iterator[Chunk]:
        seen, positions = mark or (0, [None] * len(self.inputs))
        sources = [node.read(context.undivided(), at) for node, at in zip(self.inputs, positions, strict=True)]
        held: list[Any] = [None] * len(sources)
        while True:
            held = [chunk or next(source, None) for chunk, source in zip(held, sources, strict=True)]
            if not all(held):
                if any(chunk and not node.traits.endless for chunk, node in zip(held, self.inputs, strict=True)):
                    raise DataError(
                        f"pipe {held.index(None)} of zip() ends after {seen} rows, before others: {_REMEDY}"
                    )
                return
            count = min(len(chunk.columns) for chunk in held)
            parts = [chunk.columns.slice(0, count) for chunk in held]
            rows = side_by_side(parts).with_origin(parts[0].origin)
            yield Chunk(keep_lane(rows, seen, context.reader), [seen, [chunk.position() for chunk in held]])
            held = [chunk.slice(count, len(chunk.columns)) if count < len(chunk.columns) else None for chunk in held]
            seen += count
