"""The check on opening. No key sees all that a function depends on, so some rows are made again and compared.

Single rows from all over only raise a suspicion. It is settled by making the part as a build would, twice.
"""

from __future__ import annotations

import contextlib
import dataclasses
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch

from ..core.node import Node
from ..io.pieces import LinePiece
from .closeness import are_close
from .folder import CacheFolder
from .layout import Record
from .sampling import can_sample, samples, scattered, stored_rows
from .segments import Segments
from .tasks import PartTask, task_chunks
from .watch import Watch

T = TypeVar("T")

SECONDS = 0.5
_ROWS, _PARTS, _LEAST_PARTS = 64, 16, 2
_FIRST_ROWS, _LEAST_FIRST_ROWS = 16, 3  # of a part whose rows cannot be made singly
_ROWS_TO_REPEAT, _LEAST_TO_REPEAT = 2000, 8  # to see whether a function is random, if only now and then


class Finding(NamedTuple):
    kind: Literal["same", "stale", "random", "remembers"]
    where: str = ""


class _Difference(NamedTuple):
    row: int
    fresh: list[Any]  # from that row on


class Check:
    """It leaves the functions and the global random generators as they were, unless `spoiled` says otherwise."""

    def __init__(self, folder: CacheFolder, singly: bool) -> None:
        self.folder = folder
        self.singly = singly  # becomes false if rows that are made singly turn out to differ from a build's
        self.spoiled = False
        self._changes: list[str] = []
        self._partitions: list[Node] = []
        self._watch: Watch | None = None

    def __call__(self, tasks: Sequence[PartTask], records: Sequence[Record | None]) -> Finding:
        built = [(task, record) for task, record in zip(tasks, records, strict=True) if record]
        chosen = [_with_lines_known(*built[number]) for number in scattered(len(built), _PARTS)]
        chosen = [(task._replace(partitions=list(map(_uncounted, task.partitions))), record) for task, record in chosen]
        self._partitions = [partition for task, _ in chosen for partition in task.partitions]
        self._watch = Watch(self._partitions)
        if not self._watch.can_undo:
            return Finding("same")
        with _random_states_kept():
            for number, (task, record) in enumerate(chosen):
                if number == 0:
                    task.partitions[0].prepare()
                    end = time.monotonic() + SECONDS
                elif number >= _LEAST_PARTS and time.monotonic() > end:
                    break
                deadline = (now := time.monotonic()) + (end - now) / (len(chosen) - number)
                finding = self._check(task, Segments([record], self.folder.map_part), _ROWS // len(chosen), deadline)
                if self._changes and len(tasks) > 1:
                    return Finding("remembers", self._changes[0])
                if finding.kind != "same" or self.spoiled:
                    return finding
        return Finding("same")

    def _check(self, task: PartTask, part: Segments, rows: int, deadline: float) -> Finding:
        suspect = None
        if self.singly and can_sample(task):
            suspect = self._tried(lambda: _suspect(task, part, rows, deadline))
            if self._changes:  # so those rows say nothing
                suspect, self.singly = None, False
            elif suspect is None:
                return Finding("same")
        if self.spoiled:
            return Finding("same")
        until = (suspect, np.inf) if suspect else (_FIRST_ROWS, deadline)
        before = _random_states()
        if not (found := self._tried(lambda: _difference(task, part, *until))):
            self.singly = self.singly and not suspect
            return Finding("same")
        where = f"row {found.row} of {task.describe()}"
        if self.spoiled:
            return Finding("stale", where)
        between = _random_states()
        again = self._tried(lambda: _difference(task, part, found.row + 1, np.inf, len(found.fresh)))
        draws = before != between != _random_states()
        repeats = again and again.row == found.row and are_close(again.fresh, found.fresh)
        return Finding("stale" if repeats and not draws else "random", where)

    def _tried(self, run: Callable[[], T]) -> T:
        assert self._watch
        try:
            return run()
        finally:
            if changes := [*self._watch.iterators, *self._watch.changes()]:
                self._changes, self.spoiled = changes, not self._watch.undo()
                self._watch = Watch(self._partitions)


def _uncounted(node: Node) -> Node:
    """What the steps drop is counted in the part already. A source counts each place once anyway."""
    if node.stores_rows or not node.children:
        return node
    return node.with_children(_uncounted).uncounted(lambda kind, message: None)


def _with_lines_known(task: PartTask, record: Record) -> tuple[PartTask, Record]:
    def known(node: Node) -> Node:
        if isinstance(piece := node.piece, LinePiece):
            return node.replaced(piece=dataclasses.replace(piece, line_ends={(0, 0): record["first_line"] - 1}))
        return node.replaced(child=known(node.child))

    return task._replace(partitions=[known(task.partitions[0])]) if "first_line" in record else task, record


def _suspect(task: PartTask, part: Segments, rows: int, deadline: float) -> int | None:
    """How many of the part's rows to make in order, to get past a sampled one that differs."""
    try:
        differing = (each for each in samples(task, part, rows, deadline) if not are_close(each.fresh, each.stored))
        return next((each.stop + 1 for each in differing), None)
    except Exception:  # a function may need a full batch; and a real fault comes again
        return _FIRST_ROWS


def _difference(task: PartTask, part: Segments, stop: int, deadline: float, wanted: int = 0) -> _Difference | None:
    """The first of `stop` rows that differs, and `wanted` fresh rows from there, or as many as there is time for."""
    chunks, done = task_chunks(task, 0), 0
    for columns in chunks:
        fresh, stored = columns.rows(), stored_rows(part, done, min(done + len(columns), stop))
        for row in range(min(len(fresh), stop - done)):
            if row >= len(stored) or not are_close(fresh[row], stored[row]):
                later = (each for more in chunks for each in more.rows())
                return _Difference(done + row, _continued(fresh[row:], later, wanted))
        done += len(columns)
        if done >= stop or (done >= _LEAST_FIRST_ROWS and time.monotonic() > deadline):
            return None
    return _Difference(done, []) if done < part.rows[-1] else None


def _continued(rows: list[Any], later: Iterator[Any], wanted: int) -> list[Any]:
    deadline = np.inf if wanted else time.monotonic() + SECONDS / 2
    for row in later:
        if len(rows) >= (wanted or _ROWS_TO_REPEAT) or (len(rows) >= _LEAST_TO_REPEAT and time.monotonic() > deadline):
            break
        rows.append(row)
    return rows[: wanted or None]


def _random_states() -> tuple[Any, ...]:
    _, words, *rest = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), rest, torch.get_rng_state().numpy().tobytes()


@contextlib.contextmanager
def _random_states_kept() -> Iterator[None]:
    before, of_numpy, of_torch = _random_states(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        if _random_states() != before:
            random.setstate(before[0])
            np.random.set_state(of_numpy)
            torch.set_rng_state(of_torch)
