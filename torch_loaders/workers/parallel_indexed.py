"""An indexed pipe's map in workers, which get row numbers and read the rows themselves."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from typing import Any

from typing_extensions import Self

from ..core.columns import Columns, Reader
from ..core.indexed import Indexed
from ..core.mapped import Mapped
from ..core.node import all_counters
from ..core.ragged import Array
from .executor import Executor
from .parallel_step import ParallelStep, Tasks

_MOST_RESUMED = 8


class ParallelMapped(ParallelStep, Mapped, stored_as=Mapped.stored_as):
    runs_child_in_workers = True
    starts: tuple[str, ...] = ()  # the arguments of `resumed`, as JSON: the workers hold the node as it was before

    def run_by(self, executor: Executor) -> Self:
        read = functools.partial(_read, self.serial(), {})
        return self.replaced(tasks=Tasks(executor, read, all_counters(self), pinned=False))

    def resumed(self, position: Any, epoch: int) -> Indexed:
        node = super().resumed(position, epoch)
        if self.tasks and node is not self:
            return node.replaced(starts=(*self.starts, json.dumps([position, epoch])))
        return node

    def remade(self, row: int, rows: Indexed) -> Indexed:
        return self.replaced(child=rows, tasks=None)

    def plan(self, rows: Array, epoch: int) -> Reader:
        if self.tasks and self.tasks.executor.can_run:
            return _ReadAhead(functools.partial(_results, self.tasks, self.starts, self.items_together(), rows, epoch))
        return super().plan(rows, epoch)


def _read(node: Indexed, known: dict[Any, Indexed], starts: Any, rows: Array, epoch: int) -> Iterator[Columns]:
    """In a worker: the rows, or those before a bad one and then its error. `known` remembers resumed nodes."""
    if (resumed := known.get(starts)) is None:
        if len(known) >= _MOST_RESUMED:
            known.clear()
        resumed = known[starts] = functools.reduce(lambda each, at: each.resumed(*json.loads(at)), starts, node)
    read = resumed.plan(rows, epoch)
    try:
        yield read(0, len(rows))
    except Exception:
        yield from (read(row, row + 1) for row in range(len(rows) - 1))
        raise


def _results(tasks: Tasks, starts: Any, together: int, rows: Array, epoch: int, first: int) -> Iterator[Columns]:
    def calls(start: int) -> Iterator[tuple[int, Any]]:
        share = -(-len(rows) // tasks.executor.count)
        while len(some := rows[start : start + -(-min(tasks.pacer.rows, share) // together) * together]):
            start += len(some)
            yield len(some), (starts, some, epoch)

    for count, job in tasks.in_order(calls(first)):
        yield from tasks.results(job, count)


class _ReadAhead:
    """A reader that expects to be asked for the next rows, and has the workers make them already.

    It keeps the rows of its last read, since those before a bad row are asked for again.
    """

    def __init__(self, results_from: Any) -> None:
        self.results_from = results_from
        self._restart(0)

    def _restart(self, row: int) -> None:
        self.results: Iterator[Columns] = self.results_from(row)
        self.first, self.held = row, Columns({}, 0)
        self.error: Exception | None = None

    def __call__(self, start: int, stop: int) -> Columns:
        if not self.first <= start <= self.first + len(self.held):
            self._restart(start)
        parts = [self.held.slice(start - self.first, len(self.held))]
        missing = stop - start - len(parts[0])
        while missing > 0 and not self.error:
            try:
                parts.append(next(self.results))
                missing -= len(parts[-1])
            except Exception as error:
                self.error = error
        self.first, self.held = start, Columns.concat(parts)
        if self.error and missing > 0:
            raise self.error
        return self.held.slice(0, stop - start)
