"""What the parallel maps share: their workers, and the pieces of rows that those get."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from ..core.columns import Columns
from ..core.node import Node
from .pickling import Failure
from .pool import Pool, ProcessPool, ThreadPool
from .processes import Handler, can_start_processes

_PIECE_SECONDS = 0.02
_PIECE_BYTES = 1 << 20
_PIECE_ROWS = 1024


class Workers:
    """How many threads or processes a step has. Its copies share this object, so closing the step reaches them all."""

    def __init__(self, number: int, processes: bool) -> None:
        self.number, self.processes = number, processes
        self.pools: weakref.WeakSet[Pool] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, (self.number, self.processes)

    @property
    def usable(self) -> bool:
        """A worker process cannot have processes of its own, and does their work itself."""
        return not self.processes or can_start_processes()

    def start(self, fn: Handler, node: Node) -> Pool:
        pool = ProcessPool(fn, self.number, node) if self.processes else ThreadPool(fn, self.number)
        self.pools.add(pool)
        return pool

    def close(self) -> None:
        for pool in list(self.pools):
            pool.close()

    def shown_in(self, label: str) -> str:
        return f"{label[:-1]}, workers={self.number}{', processes=True' * self.processes})"


class Done(NamedTuple):
    """A piece's rows, or those before the `row` on which step number `step` failed."""

    columns: Columns
    seconds: float
    failure: Failure | None = None
    step: int = 0
    row: int = 0
    by_user: bool = False


class Pace:
    """Sizes the pieces: large enough to be worth sending, small enough to spread evenly and to bound memory."""

    def __init__(self) -> None:
        self.rows = 1

    def note(self, rows: int, nbytes: int, seconds: float) -> None:
        growth = min(_PIECE_SECONDS / max(seconds, 1e-9), _PIECE_BYTES / max(nbytes, 1), 4)
        self.rows = max(min(int(rows * growth), _PIECE_ROWS), 1)
