"""`take` and `skip`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from ..core.errors import StateError, check_int
from ..core.indexed import Indexed, Remainder, Route, View, Wrapping, unpack
from ..core.node import Node, Traits
from ..core.ragged import Array
from ..core.resumable import Change
from ..core.search import Search
from ..core.stream import END, Chunk, Context, Counting, Position, keep_lane, marked
from .rules import warn_of_stand_ins


def take(node: Node, count: int) -> Node:
    count = check_int("n", count)
    return Take(node, count) if isinstance(node, Indexed) else StreamRange(node, 0, count)


def skip(node: Node, count: int) -> Node:
    count = check_int("n", count)
    warn_of_stand_ins(node, "skip() or a slice")
    return Skip(node, count) if isinstance(node, Indexed) else StreamRange(node, count, None)


def _subset(traits: Traits) -> Traits:
    return traits.but(same_rows=traits.same_rows and not traits.shuffled)


class Take(Wrapping, View, stored_as="Take"):
    child: Indexed
    keeps_items = picks_by_number = True

    def __init__(self, child: Indexed, count: int) -> None:
        self.child, self.count, self.item_limit = child, count, count
        self.traits = _subset(child.traits).but(endless=False)

    def spec(self) -> str:
        return f"take({self.count})"

    @property
    def length(self) -> int:
        return min(self.count, self.child.length)

    def routes(self, rows: Array, epoch: int) -> list[Route]:
        return [Route(self.child, epoch, rows)]

    def holding(self, rows: range, epoch: int, search: Search) -> Array:
        return search.within(self.child, rows, epoch)

    def resumed(self, position: Any, epoch: int) -> Indexed:
        taken, inner = unpack(position, "taken")
        return Take(self.child.resumed(inner, epoch), max(self.count - taken, 0))

    def advance(self, position: Any, count: int, epoch: int) -> Any:
        taken, inner = unpack(position, "taken")
        count = min(count, self.resumed(position, epoch).length)
        return {"taken": taken + count, "of": self.child.advance(inner, count, epoch)}

    def used(self, position: Any, epoch: int) -> int:
        return self.child.used(unpack(position, "taken")[1], epoch)

    def child_position(self, position: Any, epoch: int) -> Any:
        return position["of"]

    def resume_signature(self) -> list[Any]:
        return [*self.child.resume_signature(), "take"]  # without the count: a run may be extended


class Skip(Remainder, stored_as="Skip"):
    keeps_items = picks_by_number = True

    def __init__(self, child: Indexed, count: int) -> None:
        super().__init__(child, count)
        self.traits = _subset(child.traits)

    def spec(self) -> str:
        return f"skip({self.start})"

    def resumed(self, position: Any, epoch: int) -> Indexed:
        return self.child.resumed(self.advance(position, 0, epoch), epoch)

    def advance(self, position: Any, count: int, epoch: int) -> Any:
        return self.child.advance(position or self.child.advance(None, self.start, epoch), count, epoch)

    def resume_signature(self) -> list[Any]:
        return [*self.child.resume_signature(), self.spec()]

    def used(self, position: Any, epoch: int) -> int:
        return (
            self.child.used(position, epoch) - self.child.used(self.advance(None, 0, epoch), epoch) if position else 0
        )

    def as_saved(self, saved: list[Any]) -> Any:
        return self.over_saved(saved)

    def carried(self, old: Any, position: Any, change: Change) -> Any:
        return self.child.carried(old.child, position, change)


def _mark(seen: int, row: int, position: Position) -> list[Any]:
    return [seen + row, position]


class StreamRange(Counting, stored_as="StreamRange"):
    """Rows `start:stop` of the undivided stream, so that they are the same rows under any number of workers."""

    keeps_columns = True
    keeps_items = picks_by_number = True

    def __init__(self, child: Any, start: int, stop: int | None) -> None:
        self.child, self.start, self.stop, self.rows_before_first = child, start, stop, start
        self.traits = _subset(child.traits).but(endless=child.traits.endless and stop is None)

    def spec(self) -> str:
        return f"skip({self.start})" if self.stop is None else f"take({self.stop})"

    def resume_signature(self) -> list[Any]:
        return [*self.child.counted_signature(), self.spec() if self.stop is None else "take"]

    def end(self) -> Position:
        return END if self.stop is None else [[self.stop, END], 0]

    def carried(self, old: Any, position: Any, change: Change) -> Any:
        if isinstance(position, dict):  # an indexed pipe's
            seen, inner = (self.start, position) if self.stop is None else unpack(position, "taken")
            return [[seen, self.child.carried(old.child, inner, change)], 0]
        if old is self or position == END:
            return position
        context = change.context.undivided()
        if change.context.reader.total > 1:
            raise StateError(
                f"several workers read {self.label()}, so the steps before it cannot change: keep them as they were"
            )
        seen, inner = old.replaced(stop=None).settled(context, position)  # the saved count may have been higher
        if inner == END:
            inner = old.child.after(context, None, seen)
        return [[seen, inner and self.child.carried(old.child, inner, change._replace(context=context))], 0]

    def chunks(self, context: Context, mark: Any) -> Iterator[Chunk]:
        seen, position = mark or (0, None)
        if self.stop is not None and seen >= self.stop:
            return
        if position == END:  # it had ended at a lower count, and only reading finds that place
            position = self.child.after(context.undivided(), None, seen)
        for chunk in self.child.read(context.undivided(), position):
            count = len(chunk.columns)
            first, last = max(self.start - seen, 0), count if self.stop is None else min(self.stop - seen, count)
            if first < last:
                if context.on_unshuffled:
                    context.on_unshuffled(seen + last - self.start)
                kept = chunk.slice(first, last)
                kept = kept._replace(columns=keep_lane(kept.columns, seen + first - self.start, context.reader))
                yield marked(kept, functools.partial(_mark, seen + first), self.exact and context.reader.total == 1)
            seen += count
            if self.stop is not None and seen >= self.stop:
                return
