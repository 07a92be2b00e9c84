"""An indexed pipe's map in workers, which get row numbers and read the rows themselves."""

from __future__ import annotations

import contextlib
import functools
import time
import weakref
from collections.abc import Generator, Iterator
from typing import Any

from ..core.columns import Columns, Reader
from ..core.indexed import Indexed
from ..core.mapped import Mapped
from ..core.node import Node, lazy
from ..core.ragged import Array
from ..core.stage import Stage
from .parallel_pieces import Done, Pace, Workers
from .pickling import Failure
from .pool import Pool


class ParallelMapped(Mapped):
    """The readers that `plan` gives out own the pool. A pass always holds one, so the pool ends with the pass."""

    runs_child_in_workers = True

    def __init__(self, child: Node, stage: Stage, workers: Workers) -> None:
        super().__init__(child, stage)
        self.workers = workers

    def label(self) -> str:
        return self.workers.shown_in(super().label())

    def close(self) -> None:
        self.workers.close()
        super().close()

    @lazy
    def pools(self) -> weakref.WeakSet[Pool]:
        return weakref.WeakSet()

    @lazy
    def pace(self) -> Pace:
        return Pace()

    def plan(self, rows: Array, epoch: int) -> Reader:
        pool = next((pool for pool in list(self.pools) if pool.usable), None)
        if not self.workers.usable or (len(rows) < 2 and not pool):
            return super().plan(rows, epoch)
        if not pool:
            serial = Mapped(self.child, self.stage)
            self.pools.add(pool := self.workers.start(functools.partial(_take, serial), serial))
        return _ReadAhead(pool, self.pace, rows, epoch)


def _take(node: Indexed, task: tuple[Array, int]) -> Done:
    began, (rows, epoch) = time.perf_counter(), task
    read, good = node.plan(rows, epoch), []
    try:
        return Done(read(0, len(rows)), time.perf_counter() - began)
    except Exception as error:
        failure = Failure(error)
    with contextlib.suppress(Exception):
        for row in range(len(rows) - 1):
            good.append(read(row, row + 1))
    return Done(Columns.concat(good), time.perf_counter() - began, failure)


class _ReadAhead:
    """A reader that expects to be asked for the next rows, and has the pool work on them already."""

    def __init__(self, pool: Pool, pace: Pace, rows: Array, epoch: int) -> None:
        self.pool: Any = pool
        self.pace, self.rows, self.epoch = pace, rows, epoch
        self.next_row: int | None = None
        self.failure: Failure | None = None

    def __call__(self, start: int, stop: int) -> Columns:
        if self.failure is None:
            try:
                return self._read(start, stop)
            except BaseException as error:
                if not isinstance(error, Exception) or not self.pool.usable:
                    self.pool.close()
                # A traceback keeps this reader, which must not keep the workers. The good rows may still be asked for.
                self.failure, self.pool = Failure(error), None
                self.pieces.close()
                self.next_row, self.held = start, Columns.concat(self.parts)
                raise
        assert self.next_row is not None
        if start < self.next_row or stop > self.next_row + len(self.held):
            raise self.failure.error
        return self.held.slice(start - self.next_row, stop - self.next_row)

    def _read(self, start: int, stop: int) -> Columns:
        self.parts: list[Columns] = []
        if start != self.next_row:
            self.pieces = _taken(weakref.proxy(self.pool), self.pace, self.rows, self.epoch, start)
            self.held = Columns({}, 0)
        missing = stop - start
        while missing:
            if not len(self.held):
                self.held = next(self.pieces)
            self.parts.append(self.held.slice(0, missing))
            self.held = self.held.slice(len(self.parts[-1]), len(self.held))
            missing -= len(self.parts[-1])
        self.next_row = stop
        return Columns.concat(self.parts)


def _taken(pool: Any, pace: Pace, rows: Array, epoch: int, first: int) -> Generator[Columns, None, None]:
    def tasks(start: int) -> Iterator[tuple[int, Any]]:
        while len(some := rows[start : start + min(pace.rows, -(-len(rows) // pool.workers))]):
            start += len(some)
            yield len(some), (some, epoch)

    for count, done in pool.in_order(tasks(first)):
        pace.note(count, done.columns.nbytes, done.seconds)
        if len(done.columns):
            yield done.columns
        if done.failure:
            raise done.failure.error
