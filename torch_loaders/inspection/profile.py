"""`profile`: what each step costs, and how long the consumer waits."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Generator, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from ..cache.node import Cache
from ..core.errors import check_int
from ..core.indexed import Indexed
from ..core.node import Node
from ..core.state.cursor import Cursor
from ..core.state.feed import Converted, Feed, Start
from ..core.stream import Lane
from ..tokenize.stage import TokenizerStage
from ..transforms.map import Convert, Map
from ..workers.parallel_indexed import ParallelMapped
from .display import Bar, Block, Line, Report, Table, counted, shortened
from .timing import Stopwatch, is_open, timed
from .tree import first_items, outline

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
    feed.node.prepare()
    watches: dict[Node, Stopwatch] = {}
    node = timed(feed.node, watches)
    if isinstance(node, Indexed):
        _ = node.length  # a plan that is made once, as by `pack(method="fit")`, belongs to the set-up
    for watch in watches.values():
        watch.seconds, watch.rows = 0.0, 0
    setup = time.perf_counter() - began

    conversions = [(step, Stopwatch()) for step in feed.steps() if isinstance(step, Converted)]
    handing, count, deadline = Stopwatch(), 0, time.perf_counter() + _SECONDS
    with contextlib.closing(first_items(node, start, steps)) as items:
        while (item := handing.call(next, items, items)) is not items:
            count += 1
            for step, watch in conversions:
                item, watch.rows = watch.call(step.convert, item), count
            if steps is None and time.perf_counter() > deadline:
                break

    named = {step: label for label, step in reversed(list(outline(feed.node, is_open)))}
    stages = [StageTime(_name(label, step), watches[step].rows, watches[step].seconds) for step, label in named.items()]
    stages = [*reversed(stages), StageTime("(handing over)", count, handing.seconds)]
    stages += [StageTime(step.label(), watch.rows, watch.seconds) for step, watch in conversions]
    worst = max(named, key=lambda step: watches[step].seconds)
    advice = _advice(worst) if watches[worst].seconds == max(stage.seconds for stage in stages) else ""
    return Profile(stages, count, setup, _waiting(feed, start, count), advice)


def _name(label: str, step: Node) -> str:
    return f"{label} and the steps before it" if isinstance(step, ParallelMapped) else label


def _waiting(feed: Feed, start: Start, count: int) -> Waiting:
    """The same items again, now through the pipe's own threads and workers."""
    waiting = Waiting()
    # A copy, so that workers which the pipe keeps between passes are left alone.
    with contextlib.closing(waiting.over(islice(_delivered(feed.over(feed.node), start), count))) as items:
        for _ in items:
            pass
    return waiting


def _delivered(feed: Feed, start: Start) -> Iterator[Any]:
    yield from feed.open(start, Lane())


def _advice(node: Node) -> str:
    stage = getattr(node, "stage", None)
    if isinstance(stage, TokenizerStage) or (node.source_files() and not isinstance(node, Indexed)):
        return "A cache() after it would do this work once."
    if isinstance(stage, Map) and not isinstance(stage, Convert):
        return "Give it more workers, or, unless it is random, a cache() after it."
    if isinstance(node, Cache):
        return "If the cache is larger than memory, shuffle(window=) keeps reads local."
    return ""
