"""`prefetch` and `loader`: feeds whose items are made ahead of the consumer, in threads or in processes."""

from __future__ import annotations

import contextlib
from time import perf_counter
from typing import Any

from ..core.errors import check_int
from ..core.indexed import Indexed
from ..core.node import Node, all_counters, lazy
from ..core.pace import Pacer
from ..core.state.feed import Feed, Items, Start, in_turn, started, stream_lanes
from ..core.stream import Lane
from .executor import Executor, Job
from .messages import Limit, Request
from .parallel_map import spread
from .processes import ProcessOptions
from .start_method import can_start_processes

# Items that the consumer gets through in microseconds cross from a process in groups.
_GROUP = Limit(values=1024, nbytes=1 << 18, seconds=0.01)
_CONSUMING_SECONDS = 0.002


def prefetch(feed: Feed, depth: int = 4, workers: int = 1, processes: bool = False) -> Feed:
    depth, workers = check_int("depth", depth, 1), check_int("workers", workers)
    if not workers:
        return feed
    return InProcesses(feed, depth, workers, ProcessOptions()) if processes else InThreads(feed, depth, workers)


class _Prefetched(Feed):
    """Worker k of n makes items k, k + n, ... of an indexed pipe.

    A stream has one order only if one reader reads it, so there one thread reads, and the workers run the user's
    functions.
    """

    inner: Feed
    reads_ahead = True

    def __init__(self, inner: Feed, depth: int, workers: int) -> None:
        self.inner, self.node, self.depth, self.workers = inner, inner.node, depth, workers

    def begin(self, executor: Executor, calls: list[Any]) -> list[Job]:
        """Call the executor's one function in each worker. Together they stay `depth` items ahead."""
        ahead = -(-self.depth // len(calls))
        return [executor.submit(0, arguments, Limit(), ahead, worker) for worker, arguments in enumerate(calls)]

    def in_threads(self, node: Node, start: Start, lanes: list[Lane], resources: contextlib.ExitStack) -> Items:
        """The items of `node`, with a thread for each lane. Pass it to `started`. It closes `resources` at its end."""
        feed = self.inner if node is self.node else self.inner.over(node)
        with resources, contextlib.closing(Executor(len(lanes))) as executor:
            executor.add(iter)
            jobs = self.begin(executor, [(feed.open(start, lane),) for lane in lanes])
            yield None, None
            yield from in_turn([(pair for pairs in job for pair in pairs) for job in jobs])


class InThreads(_Prefetched):
    def label(self) -> str:
        return f"prefetch(depth={self.depth}, workers={self.workers})"

    def open(self, start: Start, lane: Lane) -> Items:
        node, lanes, resources = self.node, [lane], contextlib.ExitStack()
        if self.workers > 1 and isinstance(node, Indexed):  # all threads share the workers of a parallel map
            node, lanes = node.for_pass(resources), _divided(lane, self.workers)
        elif self.workers > 1:
            node = spread(node, Executor(self.workers), resources)
        return started(self.in_threads(node, start, lanes, resources))


class InProcesses(_Prefetched):
    """The workers of a loader divide a stream among them, as a DataLoader's do."""

    def __init__(self, inner: Feed, depth: int, workers: int, options: ProcessOptions, is_loader: bool = False) -> None:
        super().__init__(inner, depth, workers)
        self.options, self.is_loader = options, is_loader

    def label(self) -> str:
        if self.is_loader:
            return f"loader(num_workers={self.workers})"
        return f"prefetch(depth={self.depth}, workers={self.workers}, processes=True)"

    def lanes(self) -> int:
        divided = self.is_loader or isinstance(self.node, Indexed)
        return self.workers if divided and not self.node.traits.on_device else 1

    @lazy
    def idle(self) -> list[Executor]:
        """Persistent workers between passes. A pass that begins while another has them starts workers of its own."""
        return []

    def around(self, inner: Feed) -> Feed:
        return super().around(inner).replaced(idle=self.idle)

    def open(self, start: Start, lane: Lane) -> Items:
        lanes = _divided(lane, self.lanes())
        if not can_start_processes():
            lanes = lanes if self.is_loader and lane.total == 1 else [lane]
            return in_turn([self.inner.open(start, each) for each in lanes])
        if len(lanes) < self.workers or self.node.traits.on_device:
            executor, resources = Executor(self.workers, self.options), contextlib.ExitStack()
            node = spread(self.node, executor, resources)
            if executor.functions or self.node.traits.on_device:
                return started(self.in_threads(node, start, [lane], resources))
        if not isinstance(self.node, Indexed):
            stream_lanes(start.position, lanes[0].total)  # refuses a state that was saved under other workers
        # Conversions come after the crossing: a worker may touch neither an accelerator nor JAX.
        steps, there = self.inner.steps(), Feed(self.node)
        for step in steps:
            there = step.replaced(inner=there) if isinstance(step, _Prefetched) else there
        here: Feed = _Opened(self.node, started(self._in_processes(there, start, lanes)))
        for step in steps:
            here = here if isinstance(step, _Prefetched) else step.replaced(inner=here)
        return here.open(start, lane)

    def _in_processes(self, feed: Feed, start: Start, lanes: list[Lane]) -> Items:
        executor = self.idle.pop() if self.idle else None
        if executor is None or executor.fault():
            executor = Executor(len(lanes), self.options)
            executor.add(feed.open, all_counters(feed.node))
        try:
            jobs = self.begin(executor, [(start, lane) for lane in lanes])
            with contextlib.suppress(GeneratorExit):  # a pass that is left early leaves sound workers
                yield None, None
                yield from in_turn([_in_groups(job) for job in jobs])
            if self.options.persistent_workers and not self.idle:
                self.idle.append(executor)
        finally:
            if executor not in self.idle:
                executor.close()

    def close(self) -> None:
        while self.idle:
            self.idle.pop().close()
        super().close()


def _divided(lane: Lane, count: int) -> list[Lane]:
    return [lane.split(Lane(number, count)) for number in range(count)]


def _in_groups(job: Job) -> Items:
    """The items of `job`, of which each reply holds as many as the consumer gets through in a moment."""
    executor, pacer = job.executor, Pacer(_GROUP.values, _CONSUMING_SECONDS)
    for pairs in job:
        count, began = len(pairs), perf_counter() - executor.waited
        pairs.reverse()
        while pairs:  # keeps no item that it has handed over
            yield pairs.pop()
        pacer.note(count, 0, (perf_counter() - executor.waited - began) / executor.count)
        job.request = Request(job.request.job, Limit(pacer.rows, _GROUP.nbytes, _GROUP.seconds))


class _Opened(Feed):
    """Gives items that are already under way to the conversions that wrap it."""

    def __init__(self, node: Node, items: Items) -> None:
        self.node, self.items = node, [items]

    def open(self, start: Start, lane: Lane) -> Items:
        return self.items.pop()
