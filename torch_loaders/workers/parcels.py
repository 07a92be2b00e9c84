"""How a feed's items get from worker processes to the consumer: in parcels, each of which the consumer asks for.

A parcel holds one item, unless the items are small and both sides get through them in microseconds.
"""

from __future__ import annotations

import functools
import queue
from time import perf_counter
from typing import Any, NamedTuple

from ..core.columns import Columns
from ..core.errors import WorkerError
from ..core.state.feed import Feed, Items, Start, in_turn
from ..core.stream import Lane
from .pickling import Failure
from .processes import Processes
from .waiting import POLL_SECONDS

_CONSUMING_SECONDS = 0.002
_MAKING_SECONDS = 0.01
_MOST_BYTES = 1 << 18
_MOST_ITEMS = 1024


class Parcel(NamedTuple):
    pairs: list[tuple[Any, Any]]
    last: bool
    failure: Failure | None = None  # comes after the pairs


class Packer:
    """In a worker: answers a request for a number of items. The first request of a pass says where it begins."""

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self.items: Items | None = None

    def __call__(self, request: tuple[int, tuple[Start, Lane] | None]) -> Parcel:
        wanted, beginning = request
        pairs, size, deadline = [], 0, perf_counter() + _MAKING_SECONDS
        try:
            if beginning:
                self.items = None
                self.items = self.feed.open(*beginning)
            for pair in self.items or ():
                pairs.append(pair)
                size += Columns.of_items([pair[0]]).nbytes
                if len(pairs) >= wanted or size >= _MOST_BYTES or perf_counter() > deadline:
                    return Parcel(pairs, False)
        except BaseException as error:
            return Parcel(pairs, True, Failure(error))
        return Parcel(pairs, True)


class Crew:
    """Workers that read `feed`, one pass at a time. `options` are the DataLoader's."""

    def __init__(self, feed: Feed, count: int, ahead: int, timeout: float, options: dict[str, Any]) -> None:
        self.count, self.ahead, self.timeout = count, ahead, timeout
        self.inboxes: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in range(count)]
        self.owed = [0] * count  # parcels asked for and not yet taken
        self.waited = 0.0
        self.processes = Processes(Packer(feed), feed.node, count, functools.partial(_put, self.inboxes), **options)

    @property
    def usable(self) -> bool:
        return self.processes.usable

    def close(self) -> None:
        self.processes.close()

    def begin(self, start: Start, lane: Lane) -> Items:
        """Set the workers going, and give their items in turn."""
        stale = list(self.owed)
        for worker in range(self.count):
            self._ask(worker, 1, (start, lane.split(Lane(worker, self.count))))
            for _ in range(self.ahead - 1):
                self._ask(worker, 1)
        return in_turn([self._items_of(worker, stale[worker]) for worker in range(self.count)])

    def _ask(self, worker: int, wanted: int, beginning: tuple[Start, Lane] | None = None) -> None:
        self.owed[worker] += 1
        self.processes.send(worker, (wanted, beginning))

    def _items_of(self, worker: int, stale: int) -> Items:
        for _ in range(stale):  # asked for in an earlier pass
            self._take(worker)
        wanted = 1
        while True:
            if isinstance(parcel := self._take(worker), Failure):
                raise parcel.error
            if not parcel.last:
                self._ask(worker, wanted)
            count, began = len(parcel.pairs), perf_counter() - self.waited
            parcel.pairs.reverse()
            while parcel.pairs:  # keeps no item that it has handed over
                yield parcel.pairs.pop()
            if parcel.failure:
                raise parcel.failure.error
            if parcel.last:
                return
            busy = max(perf_counter() - self.waited - began, 1e-9) / self.count
            wanted = max(min(int(count * _CONSUMING_SECONDS / busy), 2 * wanted, _MOST_ITEMS), 1)

    def _take(self, worker: int) -> Any:
        began = perf_counter()
        if not self.processes.usable:
            self.processes.check()
        while True:
            try:
                parcel = self.inboxes[worker].get(timeout=POLL_SECONDS)
                break
            except queue.Empty:
                pass
            self.processes.check()
            if self.timeout and perf_counter() - began > self.timeout:
                raise WorkerError(f"worker {worker} timed out: it made no item in {self.timeout} seconds")
        self.owed[worker] -= 1
        self.waited += perf_counter() - began
        return parcel


def _put(inboxes: list[Any], worker: int, reply: Any) -> None:
    inboxes[worker].put(reply)
