"""A stream's maps in workers: this process reads the rows, and the workers transform them."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core.columns import Columns, Origin
from ..core.errors import RowError, UserFailure
from ..core.mapped import MappedStream, raise_at
from ..core.node import Node, Traits
from ..core.pace import Pacer
from ..core.permutation import derive, hash_rows
from ..core.ragged import Array
from ..core.stage import Stage
from ..core.stream import Chunk, Context, Position, Stream
from .parallel_pieces import Done, Pace, Workers
from .pickling import Failure


class ParallelMappedStream(MappedStream):
    def __init__(self, child: Node, stage: Stage, workers: Workers) -> None:
        super().__init__(child, stage)
        self.workers = workers

    def label(self) -> str:
        return self.workers.shown_in(super().label())

    def close(self) -> None:
        self.workers.close()
        super().close()

    def read(self, context: Context, position: Position = None) -> Iterator[Chunk]:
        if not self.workers.usable:
            return super().read(context, position)
        return ParallelSteps(self.child, [self], self.workers).read(context, position)


class _Upstream(Stream):
    """Stands for a step's child in a worker, which has no use for the source."""

    def __init__(self, traits: Traits) -> None:
        self.traits = traits


class ParallelSteps(Stream):
    """Consecutive maps, perhaps with a filter or flat map last, run on each piece in one go."""

    child: Stream

    def __init__(self, child: Any, steps: list[Any], workers: Workers) -> None:
        self.child, self.steps, self.workers, self.traits = child, steps, workers, steps[-1].traits
        self.one_to_one = isinstance(steps[-1], MappedStream)

    def read(self, context: Context, position: Position = None) -> Iterator[Chunk]:
        return self.chunks(context, position) if self.one_to_one else super().read(context, position)

    def chunks(self, context: Context, mark: Any) -> Iterator[Chunk]:
        steps = [step.replaced(child=_Upstream(step.child.traits)) for step in self.steps]
        pace, pool = Pace(), self.workers.start(functools.partial(_run_steps, steps, context.epoch), steps[0])
        with contextlib.closing(pool), contextlib.closing(self._pieces(context, mark, pace)) as pieces:
            for piece, done in pool.in_order(pieces):
                origin, columns = piece.columns.origin, done.columns
                pace.note(len(piece.columns), max(piece.columns.nbytes, columns.nbytes), done.seconds)
                if len(columns):
                    rows = columns.origin.lines
                    columns = columns.with_origin(origin.take(rows)._replace(ids=columns.origin.ids))
                    yield piece._replace(columns=columns) if self.one_to_one else Chunk(columns, piece.position())
                if done.failure:
                    error = done.failure.error
                    if done.by_user:
                        error = UserFailure()
                        error.__cause__ = done.failure.error
                    raise_at(error, origin.describe(done.row), steps[done.step])

    def _pieces(self, context: Context, position: Position, pace: Pace) -> Any:
        for chunk in self.child.read(context, position):
            start = 0
            while start < len(chunk.columns):
                piece = chunk.slice(start, start + pace.rows)
                start += len(piece.columns)
                assert piece.columns.origin, "a stream's chunks carry their origin"
                yield piece, (piece.columns.with_origin(None), piece.columns.origin.ids)


def _run_steps(steps: list[Any], epoch: int, task: tuple[Columns, Array]) -> Done:
    began, (columns, ids) = time.perf_counter(), task
    # Row numbers in the piece stand for the files and lines, which stay with the sender.
    origin = Origin(ids, *[np.arange(len(ids))] * 2)
    fault: tuple[Any, ...] = ()
    for number, step in enumerate(steps):
        columns = columns.with_origin(origin.take(slice(len(columns))))
        while len(columns):
            try:
                columns = _run_step(step, columns, epoch)
                break
            except (RowError, UserFailure) as error:
                by_user = isinstance(error, UserFailure)
                fault = (Failure(error.__cause__ or error if by_user else error), number, error.index, by_user)
                columns = columns.slice(0, min(error.index, len(columns) - 1))
    return Done(columns, time.perf_counter() - began, *fault)


def _run_step(step: Any, columns: Columns, epoch: int) -> Columns:
    assert columns.origin
    if not isinstance(step, MappedStream):
        return Columns.concat(list(step.expand(columns, Pacer(256))))
    keys = None if step.seed is None else hash_rows(derive("row", step.seed, epoch), columns.origin.ids)
    return step.run(columns, keys).with_origin(columns.origin)
