"""Reading a feed in a DataLoader's worker processes, with an exact position."""

from __future__ import annotations

import contextlib
from typing import Any

from ..core.indexed import Indexed
from ..core.node import Node, lazy
from ..core.state.feed import Feed, Items, Start, in_turn, stream_lanes
from ..core.stream import Lane
from .parallel_map import with_workers
from .parallel_pieces import Workers
from .parcels import Crew
from .prefetch import Threaded, in_thread, read_with
from .processes import can_start_processes

_FOR_DATALOADER = ("worker_init_fn", "multiprocessing_context", "generator")


class InWorkers(Feed):
    """`options` are the DataLoader's. With `divide` false, a stream keeps the order that one reader gives it."""

    inner: Feed

    def __init__(self, inner: Feed, options: dict[str, Any], divide: bool, name: str) -> None:
        self.inner, self.node, self.options, self.divide, self.name = inner, inner.node, options, divide, name
        self.count, self.ahead = int(options["num_workers"]), int(options.get("prefetch_factor") or 2)

    def label(self) -> str:
        return self.name

    def lanes(self) -> int:
        return self.count if (self.divide or isinstance(self.node, Indexed)) and not self.node.traits.on_device else 1

    @lazy
    def idle(self) -> list[Crew]:
        """Persistent workers between passes. A pass that begins while another has them starts workers of its own."""
        return []

    def open(self, start: Start, lane: Lane) -> Items:
        readers = self.lanes()
        if not can_start_processes():  # this is a worker already
            lanes = [Lane(number, readers) for number in range(readers)] if self.divide else [lane]
            return in_turn([self.inner.open(start, each) for each in (lanes if lane.total == 1 else [lane])])
        workers = Workers(self.count, processes=True)
        if self.node.traits.on_device or (readers < self.count and with_workers(self.node, workers) is not self.node):
            # One thread here reads, and hands the user's functions to the workers.
            return in_thread(read_with(workers, self.inner, start, lane), self.count * self.ahead)
        if not isinstance(self.node, Indexed):
            stream_lanes(start.position, readers * lane.total)
        # Conversions come after the crossing: a worker may touch neither an accelerator nor JAX.
        steps, there = self.inner.steps(), Feed(self.node)
        for step in steps:
            there = step.replaced(inner=there) if isinstance(step, Threaded | InWorkers) else there
        items = self._pass(there, readers, start, lane)
        next(items)  # the workers start now, and end even if nothing is ever read
        here: Feed = _Opened(self.node, items)
        for step in steps:
            here = here if isinstance(step, Threaded | InWorkers) else step.replaced(inner=here)
        return here.open(start, lane)

    def _pass(self, feed: Feed, readers: int, start: Start, lane: Lane) -> Items:
        crew = self.idle.pop() if self.idle else None
        if crew is None or not crew.usable:
            options = {name: self.options.get(name) for name in _FOR_DATALOADER}
            crew = Crew(feed, readers, self.ahead, self.options.get("timeout") or 0, options)
        sound = False
        try:
            with contextlib.closing(crew.begin(start, lane)) as items:
                yield None, None
                yield from items
            sound = True
        except GeneratorExit:
            sound = True
            raise
        finally:
            if sound and self.options.get("persistent_workers") and not self.idle:
                self.idle.append(crew)
            else:
                crew.close()

    def close(self) -> None:
        while self.idle:
            self.idle.pop().close()
        super().close()


class _Opened(Feed):
    def __init__(self, node: Node, items: Items) -> None:
        self.node, self.items = node, [items]

    def open(self, start: Start, lane: Lane) -> Items:
        return self.items.pop()
