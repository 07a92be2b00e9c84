"""`profile`: what each step costs, and how long the consumer waits.

It reads a copy of the tree with a stopwatch around each node. The nodes know nothing of it, so other reads pay nothing.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from ..core.columns import Columns, Reader
from ..core.errors import check_int
from ..core.indexed import Indexed, Route, View
from ..core.node import Node
from ..core.ragged import Array
from ..core.state.cursor import Cursor
from ..core.state.feed import Feed, Start
from ..core.stream import Chunk, Context, Lane, Position, Stream
from ..core.tape import Tape
from .display import Bar, Block, Line, Report, Table, counted, shortened
from .tree import first_items, outline, private_copy

T = TypeVar("T")
_SECONDS = 1.0


class StageTime(NamedTuple):
    name: str
    rows: int  # that the step gave: batches, after `batch`
    seconds: float  # without the steps before it


@dataclasses.dataclass
class Waiting:
    """A consumer's time: waiting for its first item, waiting for the others, and at its own work."""

    items: int = 0
    first: float = 0.0
    waited: float = 0.0
    worked: float = 0.0

    def over(self, items: Iterable[T]) -> Generator[T, None, None]:
        asked, is_first = time.perf_counter(), True
        for item in items:
            received = time.perf_counter()
            if is_first:
                self.first += received - asked
            else:
                self.waited += received - asked
            self.items, is_first = self.items + 1, False
            try:
                yield item
            finally:
                asked = time.perf_counter()
                self.worked += asked - received


@dataclasses.dataclass(repr=False)
class Profile(Report):
    """`stages` come from one thread's pass over `items` items, after `setup` seconds of opening files and caches."""

    stages: list[StageTime]
    items: int
    setup: float
    consumer: Waiting
    advice: str = ""
    watched: bool = False

    @property
    def bottleneck(self) -> StageTime:
        return max(self.stages, key=lambda stage: stage.seconds)

    def watch(self, items: Iterable[T]) -> Iterator[T]:
        """The same items, for your own loop. From now on `consumer` tells how long that loop waits for them."""
        if not self.watched:
            self.watched, self.consumer = True, Waiting()
        return self.consumer.over(items)

    def _blocks(self) -> Iterator[Block]:
        total = sum(stage.seconds for stage in self.stages) or 1.0
        yield Line(f"{counted(self.items, 'item')} in {_time(total)}, after {_time(self.setup)} of set-up", True)
        yield Table(
            ["step", ">rows", ">time", ">share", ""],
            [
                [shortened(name, 70), f"{rows:,}", _time(seconds), f"{seconds / total:.0%}", Bar(seconds / total)]
                for name, rows, seconds in self.stages
            ],
        )
        worst = self.bottleneck
        verdict = f"Bottleneck: {worst.name.strip()}, with {worst.seconds / total:.0%} of the time. {self.advice}"
        yield Line(verdict.strip(), True)
        yield Line(self._waits())

    def _waits(self) -> str:
        items, first, waited, worked = dataclasses.astuple(self.consumer)
        who = "Your loop" if self.watched else "A consumer that does no work"
        if items < 2:
            return f"{who} waited {_time(first)} for its one item." if items else f"{who} got no item."
        share = f": {waited / (waited + worked):.1%} of its time" if self.watched else ""
        rest = f"{_time(waited)} for {items - 1:,} more ({_time(waited / (items - 1))} each)"
        return f"{who} waited {_time(first)} for the first item, then {rest}{share}."


def _time(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"


def profile(feed: Feed, cursor: Cursor, steps: int | None = None) -> Profile:
    steps = steps if steps is None else check_int("steps", steps, 1)
    start, began = cursor.start, time.perf_counter()
    feed = feed.over(private_copy(feed.node))  # a copy, so that workers which the pipe keeps are left alone too
    feed.node.prepare()
    watches: dict[Node, Stopwatch] = {}
    node = timed(feed.node, watches)
    if isinstance(node, Indexed):
        _ = node.length  # a plan that is made once, as by `pack(method="fit")`, belongs to the set-up
    for watch in watches.values():
        watch.seconds, watch.rows = 0.0, 0
    setup = time.perf_counter() - began

    conversions = [(step, Stopwatch()) for step in feed.steps() if step.convert]
    handing, count, deadline = Stopwatch(), 0, time.perf_counter() + _SECONDS
    with contextlib.closing(first_items(node, start, steps)) as items:
        while (item := handing.call(next, items, items)) is not items:
            count += 1
            for step, watch in conversions:
                item, watch.rows = watch.call(step.convert, item), count
            if steps is None and time.perf_counter() > deadline:
                break

    named = {step: label for label, step in reversed(list(outline(feed.node, _runs_child_here)))}
    stages = [StageTime(_name(label, step), watches[step].rows, watches[step].seconds) for step, label in named.items()]
    stages = [*reversed(stages), StageTime("(handing over)", count, handing.seconds)]
    stages += [StageTime(step.label(), watch.rows, watch.seconds) for step, watch in conversions]
    worst = max(named, key=lambda step: watches[step].seconds)
    advice = _advice(worst) if watches[worst].seconds == max(stage.seconds for stage in stages) else ""
    deque((waiting := Waiting()).over(_delivered(feed, start, count)), maxlen=0)
    return Profile(stages, count, setup, waiting, advice)


def _name(label: str, step: Node) -> str:
    return f"{label} and the steps before it" if step.runs_child_in_workers else label


def _delivered(feed: Feed, start: Start, count: int) -> Iterator[Any]:
    """The same items again, now through the pipe's own threads and workers, whose start counts as waiting."""
    with contextlib.closing(feed.open(start, Lane())) as items:
        yield from islice(items, count)


def _advice(node: Node) -> str:
    if node.decoder() or (node.source_files() and not isinstance(node, Indexed)):
        return "A cache() after it would do this work once."
    if node.runs_user_code and node.keeps_positions:
        return "Give it more workers, or, unless it is random, a cache() after it."
    return "If the cache is larger than memory, shuffle(window=) keeps reads local." if node.stores_rows else ""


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


def _runs_child_here(node: Node) -> bool:
    """Whether the steps before `node` run in this process when it is read."""
    return not (node.stores_rows or node.runs_child_in_workers)


def timed(node: Node, watches: dict[Node, Stopwatch]) -> Node:
    """A node with the same rows, which notes in `watches` what each step of `node` takes."""
    watch = watches.setdefault(node, Stopwatch())
    inner = node.with_children(lambda child: timed(child, watches)) if _runs_child_here(node) else node
    return (_TimedIndexed if isinstance(node, Indexed) else _TimedStream)(inner, watch)


class _Timed(Node):
    """Adds nothing to a signature, so that a state holds for the timed tree too."""

    keeps_positions = True

    def __init__(self, child: Node, watch: Stopwatch) -> None:
        self.child, self.watch, self.traits = child, watch, child.traits

    def spec(self) -> str:
        return ""

    def for_sample(self) -> Node:
        return self.child.for_sample()


class _TimedStream(_Timed, Stream):
    def read(self, context: Context, position: Position = None) -> Iterator[Chunk]:
        chunks: Any = self.child.read(context, position)
        with contextlib.closing(chunks):
            while (chunk := self.watch.call(next, chunks, None)) is not None:
                self.watch.rows += len(chunk.columns)
                yield chunk


class _TimedIndexed(_Timed, View):
    child: Indexed

    def routes(self, rows: Array, epoch: int) -> list[Route]:
        return [Route(self.child, epoch, rows)]

    def plan(self, rows: Array, epoch: int) -> Reader:
        return self.watch.reader(self.child.plan, rows, epoch)

    def plan_spans(self, rows: Array, starts: Array, stops: Array, epoch: int, names: Sequence[str]) -> Reader:
        return self.watch.reader(self.child.plan_spans, rows, starts, stops, epoch, names)

    def lengths(self, rows: Array, epoch: int, name: str) -> Array:
        return self.watch.call(self.child.lengths, rows, epoch, name)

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

    def plan(self, starts: Array, stops: Array) -> Reader:
        return self.watch.reader(self.tape.plan, starts, stops)
