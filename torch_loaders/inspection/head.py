"""`head`: the first items, without building a cache where its first rows are all that they need."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ..cache.node import Cache
from ..core.columns import Columns
from ..core.errors import check_int
from ..core.indexed import Indexed, Span
from ..core.mapped import Mapped
from ..core.node import Node
from ..core.ragged import Array
from ..core.state.cursor import Cursor
from ..core.state.feed import Feed, Start
from ..core.stream import Context, Stream
from ..transforms.batch import Batch
from ..transforms.limit import Skip, Take
from ..transforms.repeat import Repeat
from ..transforms.shard import Shard
from ..transforms.tokens.pack import Pack
from .display import Block, Line, Report, counted
from .items import columns_table, item_blocks
from .tree import first_items

_IN_ORDER = (Mapped, Pack, Batch, Shard, Take, Skip, Repeat)  # their first items come from their child's first rows
_FEWEST_ROWS = 256  # as many as `pack` looks at to choose its columns
_MOST_BYTES = 64 << 20
_PRINTED = 20


class Head(Report, list[Any]):
    """A list of items that prints as text."""

    def __init__(self, items: list[Any], node: Node, start: Start) -> None:
        super().__init__(items)
        self._node, self._start = node, start

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def _row_blocks(self) -> Iterator[Block]:
        return item_blocks(self[:_PRINTED], self._node, self._start, quick=False)

    def _blocks(self) -> Iterator[Block]:
        yield Line(counted(len(self), "batch" if self._node.traits.batched else "row"), True)
        if self:
            yield columns_table(self)
            yield from self._row_blocks()
        if len(self) > _PRINTED:
            yield Line(f"… and {len(self) - _PRINTED:,} more, which this list holds")


def head(feed: Feed, cursor: Cursor, n: int = 5) -> Head:
    n, start = check_int("n", n), cursor.start
    node = (None if start.position else _without_cache(feed.node, n)) or feed.node
    items = [feed.converted(item) for item in first_items(node, start, n)] if n else []
    return Head(items, node, start)


class _FirstRows(Indexed):
    """Stands in for a cache that is not built, with the rows that it would begin with."""

    def __init__(self, cache: Cache, rows: Columns) -> None:
        self.child, self.traits, self.rows = cache.child, cache.traits, rows

    def label(self) -> str:
        return "cache()"

    @property
    def length(self) -> int:
        return len(self.rows)

    def take(self, rows: Array, epoch: int) -> Columns:
        return self.rows.take(rows).with_origin(None)

    def trace(self, row: int, epoch: int) -> list[Span]:
        assert self.rows.origin
        file, line = self.rows.origin.files[row], int(self.rows.origin.lines[row])
        return [Span(file, line, line - 1) if isinstance(file, str) else Span(None, None, line - 1)]


def _without_cache(node: Node, count: int) -> Node | None:
    """A node with the same first `count` items that needs no build, if `node` needs one and there is such a node."""
    steps = []
    while isinstance(node, _IN_ORDER):
        steps.append(node)
        node = node.child
    if not isinstance(node, Cache) or node.is_built():
        return None
    if not isinstance(node.child, Stream):
        return _stacked(steps, node.child)
    # Until the end of the data is seen, a second lap would begin too early, and a `take` would hide what is enough.
    first_lap = [step for step in steps if not isinstance(step, Repeat) or step.times == 0]
    while first_lap and isinstance(first_lap[0], Take | Mapped):
        count = min(count, step.count) if isinstance(step := first_lap.pop(0), Take) else count
    held: list[Columns] = []
    enough = _FEWEST_ROWS
    with contextlib.closing(node.child.read(Context())) as chunks:  # type: ignore[type-var]
        for chunk in chunks:
            held.append(chunk.columns)
            if sum(map(len, held)) >= enough:
                held = [Columns.concat(held)]
                rows, enough = _FirstRows(node, held[0]), 2 * len(held[0])
                if _stacked(first_lap, rows).length > count:  # one more, since the last may be cut short
                    return _stacked(steps, rows)
                if held[0].nbytes > _MOST_BYTES:
                    return None
    return _stacked(steps, _FirstRows(node, Columns.concat(held)))


def _stacked(steps: list[Any], node: Any) -> Any:
    for step in reversed(steps):
        node = step.replaced(child=node)
    return node
