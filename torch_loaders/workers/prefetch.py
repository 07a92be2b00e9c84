"""`prefetch` with threads."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
import weakref
from typing import Any

from ..core.indexed import Indexed
from ..core.state.feed import Feed, Items, Start, in_turn
from ..core.stream import Lane
from .parallel_map import with_workers
from .parallel_pieces import Workers
from .waiting import join_threads, start_thread

_IDLE_SECONDS, _PAUSE_SECONDS = 0.004, 0.0003


class Threaded(Feed):
    """Thread k of n makes items k, k + n, ... of an indexed pipe.

    A stream has one order only if one thread reads it, so there the n threads run the user's functions.
    """

    inner: Feed

    def __init__(self, inner: Feed, depth: int, workers: int) -> None:
        self.inner, self.node, self.depth, self.workers = inner, inner.node, depth, workers

    def label(self) -> str:
        return f"prefetch(depth={self.depth}, workers={self.workers})"

    def open(self, start: Start, lane: Lane) -> Items:
        if self.workers == 1:
            return in_thread(self.inner.open(start, lane), self.depth)
        if not isinstance(self.node, Indexed):
            return in_thread(read_with(Workers(self.workers, processes=False), self.inner, start, lane), self.depth)
        lanes = [lane.split(Lane(number, self.workers)) for number in range(self.workers)]
        return in_turn([in_thread(self.inner.open(start, each), -(-self.depth // self.workers)) for each in lanes])


def read_with(workers: Workers, feed: Feed, start: Start, lane: Lane) -> Items:
    """The items of `feed`, with the user's functions run by `workers`, which end with the pass."""

    def items(pairs: Items) -> Items:
        with contextlib.closing(workers):
            yield from pairs

    return items(feed.over(with_workers(feed.node, workers)).open(start, lane))


def in_thread(items: Items, depth: int) -> Items:
    """The same items, made in a thread that starts now and runs at most `depth` ahead. Closing the result ends it."""
    consumer = _consume(items, depth)
    next(consumer)  # started, so that its clean-up runs even if nothing is ever read
    return consumer


def _consume(items: Items, depth: int) -> Items:
    ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
    permits: queue.SimpleQueue[bool] = queue.SimpleQueue()
    stop = threading.Event()
    for _ in range(depth):
        permits.put(True)
    thread = start_thread("prefetch", stop, _produce, items, ready, permits, stop)
    # Also called at exit, where a thread that is still inside torch or Arrow can abort the process.
    end = weakref.finalize(ready, _end, thread, permits, stop)
    try:
        yield None, None
        while (pair := ready.get()) is not None:
            if isinstance(pair, BaseException):
                raise pair
            permits.put(True)
            yield pair
    finally:
        end()


def _end(thread: threading.Thread, permits: Any, stop: threading.Event) -> None:
    stop.set()
    permits.put(True)
    join_threads([thread], 3)


def _produce(items: Items, ready: Any, permits: Any, stop: threading.Event) -> None:
    try:
        with contextlib.closing(items):
            _wait_for_room(permits)
            while not stop.is_set() and (pair := next(items, None)) is not None:
                ready.put(pair)
                _wait_for_room(permits)
        ready.put(None)
    except BaseException as error:
        if not stop.is_set():  # else nobody will take it, and it would keep these frames alive
            ready.put(error)


def _wait_for_room(permits: Any) -> None:
    """A slow consumer that has just made room needs the GIL a moment longer, to begin its step."""
    began = time.perf_counter()
    permits.get()
    if time.perf_counter() - began > _IDLE_SECONDS:
        time.sleep(_PAUSE_SECONDS)
