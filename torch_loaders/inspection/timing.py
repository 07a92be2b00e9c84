"""A copy of a tree with a stopwatch around each node. The nodes know nothing of it, so ordinary reads pay nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from ..cache.parts import Parts
from ..core.columns import Columns, Reader
from ..core.indexed import Indexed, Span
from ..core.node import Node
from ..core.ragged import Array
from ..core.stream import Chunk, Context, Position, Stream
from ..core.tape import Pieces, Tape
from ..workers.parallel_indexed import ParallelMapped

T = TypeVar("T")


class _Nested(threading.local):
    seconds = 0.0  # spent so far in the stopwatches inside the one that is running


_nested = _Nested()


@dataclasses.dataclass
class Stopwatch:
    """The time that a step took by itself, without the steps that it called, and the rows that it gave."""

    seconds: float = 0.0
    rows: int = 0

    def call(self, fn: Callable[..., T], *arguments: Any) -> T:
        outer, _nested.seconds = _nested.seconds, 0.0
        began = time.perf_counter()
        try:
            return fn(*arguments)
        finally:
            took = time.perf_counter() - began
            self.seconds += took - _nested.seconds
            _nested.seconds = outer + took

    def reader(self, plan: Callable[..., Reader], *arguments: Any) -> Reader:
        read = self.call(plan, *arguments)

        def counting(start: int, stop: int) -> Columns:
            self.rows += stop - start
            return self.call(read, start, stop)

        return counting


def is_open(node: Node) -> bool:
    """Whether the steps before `node` run in this process when it is read."""
    return not isinstance(node, Parts | ParallelMapped)


def timed(node: Node, watches: dict[Node, Stopwatch]) -> Node:
    """A node with the same rows, which notes in `watches` what each step of `node` takes."""
    watch = watches.setdefault(node, Stopwatch())
    inner = node.with_children(lambda child: timed(child, watches)) if is_open(node) else node
    return (_TimedIndexed if isinstance(node, Indexed) else _TimedStream)(inner, watch)


class _Timed(Node):
    def __init__(self, child: Node, watch: Stopwatch) -> None:
        self.child, self.watch, self.traits = child, watch, child.traits
        self.has_endless_tape = getattr(child, "has_endless_tape", False)

    def label(self) -> str:
        return self.child.label()

    def order(self) -> None:
        return None

    def resume_signature(self) -> list[Any]:
        return self.child.resume_signature()


class _TimedStream(_Timed, Stream):
    def read(self, context: Context, position: Position = None) -> Iterator[Chunk]:
        chunks: Any = self.child.read(context, position)
        with contextlib.closing(chunks):
            while (chunk := self.watch.call(next, chunks, None)) is not None:
                self.watch.rows += len(chunk.columns)
                yield chunk


class _TimedIndexed(_Timed, Indexed):
    child: Indexed

    @property
    def length(self) -> int:
        return self.child.length

    def plan(self, rows: Array, epoch: int) -> Reader:
        return self.watch.reader(self.child.plan, rows, epoch)

    def plan_spans(self, rows: Array, starts: Array, stops: Array, epoch: int, names: Sequence[str]) -> Reader:
        return self.watch.reader(self.child.plan_spans, rows, starts, stops, epoch, names)

    def lengths(self, rows: Array, epoch: int, name: str) -> Array:
        return self.watch.call(self.child.lengths, rows, epoch, name)

    def row_keys(self, rows: Array, epoch: int, seed: int) -> Array:
        return self.child.row_keys(rows, epoch, seed)

    def trace(self, row: int, epoch: int) -> list[Span]:
        return self.child.trace(row, epoch)

    def resumed(self, position: Any, epoch: int) -> Indexed:
        return self.replaced(child=self.child.resumed(position, epoch))

    def advance(self, position: Any, count: int, epoch: int) -> Any:
        return self.child.advance(position, count, epoch)

    def total_tokens(self, names: Sequence[str]) -> int:
        return self.child.total_tokens(names)

    def tape(self, epoch: int, names: Sequence[str]) -> Tape:
        return _TimedTape(self.watch.call(self.child.tape, epoch, names), self.watch)


class _TimedTape(Tape):
    def __init__(self, tape: Tape, watch: Stopwatch) -> None:
        super().__init__(tape.node, tape.epoch, tape.names, tape.total)
        self.tape, self.watch = tape, watch

    def row_at(self, tokens: Array) -> Array:
        return self.watch.call(self.tape.row_at, tokens)

    def start_of(self, rows: Array) -> Array:
        return self.watch.call(self.tape.start_of, rows)

    def pieces(self, starts: Array, stops: Array) -> Pieces:
        return self.watch.call(self.tape.pieces, starts, stops)

    def plan(self, starts: Array, stops: Array) -> Reader:
        return self.watch.reader(self.tape.plan, starts, stops)
