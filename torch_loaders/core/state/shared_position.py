"""A little memory shared between a pipe and its copies in worker processes."""

from __future__ import annotations

import json
import mmap
import os
import tempfile
import weakref
from multiprocessing import context, reduction
from typing import Any

from ..errors import StateError
from ..stream import Lane
from .feed import Start

_SIZE = 1 << 20  # untouched pages cost nothing
_GENERATION, _LENGTH, _WORKERS, _RESUMED, _PASSES, _COUNTING, _RECEIVED, _DONE = range(8)
_MOST_WORKERS = 2048
_MADE = _DONE + _MOST_WORKERS
_MESSAGE = 8 * (_MADE + _MOST_WORKERS)


def spawning() -> bool:
    """Whether this pickle is on its way to a new process, which can be handed descriptors."""
    return context.get_spawning_popen() is not None


class SharedPosition:
    """The owner posts where the next pass starts; workers note that they ran, and that they finished.

    It has no name, so nothing outlives the processes. Forked workers inherit an anonymous map, which takes no
    descriptor; the first spawn adds a map of an unlinked file, and every write goes to both.
    """

    def __init__(self, descriptor: Any = None, owner: int | None = None) -> None:
        self.owner = owner or os.getpid()
        self.descriptor: int | None = None
        if descriptor is None:
            self.maps = [mmap.mmap(-1, _SIZE)]
        else:
            self.maps = [mmap.mmap(number := descriptor.detach(), _SIZE)]
            os.close(number)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.descriptor is None:
            with tempfile.TemporaryFile() as file:
                file.write(self.maps[0][: _MESSAGE + self._get(_LENGTH)])
                file.truncate(_SIZE)
                file.flush()
                self.descriptor = os.dup(file.fileno())
            weakref.finalize(self, os.close, self.descriptor)
            self.maps.append(mmap.mmap(self.descriptor, _SIZE))
        return SharedPosition, (reduction.DupFd(self.descriptor), self.owner)

    def _get(self, slot: int) -> int:
        return max(int.from_bytes(memory[8 * slot : 8 * slot + 8], "little") for memory in self.maps)

    def _write(self, offset: int, data: bytes) -> None:
        for memory in self.maps:
            memory[offset : offset + len(data)] = data

    def _set(self, slot: int, value: int) -> None:
        self._write(8 * slot, value.to_bytes(8, "little"))

    @property
    def generation(self) -> int:
        return self._get(_GENERATION)

    def post(self, start: Start) -> None:
        message = json.dumps(start).encode()
        if _MESSAGE + len(message) > _SIZE:
            raise StateError(f"a position of {len(message)} bytes is too large to send to the workers")
        self._write(_MESSAGE, message)
        self._set(_LENGTH, len(message))
        self._set(_DONE, 0)
        self._set(_GENERATION, self.generation + 1)

    def read(self) -> Start:
        return Start(*json.loads(self.maps[-1][_MESSAGE : _MESSAGE + self._get(_LENGTH)]))

    def note_pass(self, worker: Lane, resumed: bool) -> None:
        self._set(_RESUMED, resumed)
        self._set(_WORKERS, worker.total)
        if resumed and not worker.number:  # only then: the other workers may not have seen yet that it is used up
            self._set(_DONE, 0)
            self._set(_RECEIVED, 0)

    def note_counting(self, counting: bool) -> None:
        """Whether the consumer of the workers that start now will call `note_received`."""
        self._set(_COUNTING, counting)

    def note_received(self, items: int) -> None:
        """The consumer has received `items` more."""
        self._set(_RECEIVED, self._get(_RECEIVED) + items)

    def take_pass(self) -> tuple[int, bool] | None:
        """The number of workers that began a pass since the last call, and whether they resumed."""
        if not (workers := self._get(_WORKERS)):
            return None
        self._set(_WORKERS, 0)
        return workers, bool(self._get(_RESUMED))

    def note_finished(self, worker: int, workers: int, pass_id: int, made: int) -> None:
        """Worker `worker` has made its last item of the posted position. All workers of one pass share `pass_id`."""
        self._set(_MADE + worker, made)
        self._set(_DONE + worker, pass_id % 2**40 * _MOST_WORKERS + workers)

    @property
    def finished(self) -> bool:
        """Whether the posted position is used up. Workers run ahead, so their end alone does not tell."""
        first = self._get(_DONE)
        workers = range(first % _MOST_WORKERS)
        if not first or any(self._get(_DONE + worker) != first for worker in workers):
            return False
        if not (received := self._get(_RECEIVED)) and not self._get(_COUNTING):
            return True  # nobody counts for this consumer, so it is taken to receive all that is made
        return received >= sum(self._get(_MADE + worker) for worker in workers)

    @property
    def passes(self) -> int:
        """Whole passes that workers have made since the last `set_epoch`."""
        return self._get(_PASSES)

    @passes.setter
    def passes(self, count: int) -> None:
        self._set(_PASSES, count)
