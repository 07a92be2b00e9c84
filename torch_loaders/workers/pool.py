"""One function, called in threads or in worker processes, on pieces of work whose results are wanted in order."""

from __future__ import annotations

import functools
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any

from ..core.errors import WorkerError
from ..core.node import Node
from .pickling import Failure
from .processes import Handler, Processes
from .waiting import POLL_SECONDS, check_wanted, join_threads, start_thread

Ticket = queue.SimpleQueue[Any]
"""Where the result of one call arrives."""


class Pool:
    """It ends when it is closed or dropped. Several threads may use it at once."""

    workers: int
    close: Callable[[], Any]

    def submit(self, task: Any) -> Ticket:
        raise NotImplementedError

    @property
    def usable(self) -> bool:
        raise NotImplementedError

    def check(self) -> None:
        """Raises if no result may come."""
        check_wanted()
        if not self.usable:
            raise WorkerError("the workers were closed while their results were awaited")

    def result(self, ticket: Ticket) -> Any:
        if not self.usable:
            self.check()
        while True:
            try:
                result = ticket.get(timeout=POLL_SECONDS)
                break
            except queue.Empty:
                pass
            self.check()
        if isinstance(result, Failure):
            raise result.error
        return result

    def in_order(self, tasks: Iterable[tuple[Any, Any]]) -> Generator[tuple[Any, Any], None, None]:
        """For each (tag, task), the tag and the result. An error from `tasks` comes after the results before it."""
        waiting: deque[tuple[Any, Ticket]] = deque()
        remaining, failure = iter(tasks), None
        while True:
            try:
                tag, task = next(remaining)
                waiting.append((tag, self.submit(task)))
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            if len(waiting) > 2 * self.workers:
                tag, ticket = waiting.popleft()
                yield tag, self.result(ticket)
        while waiting:
            tag, ticket = waiting.popleft()
            yield tag, self.result(ticket)
        if failure:
            raise failure


class ThreadPool(Pool):
    """Unlike the standard library's, it lets the program exit while a call is stuck."""

    def __init__(self, fn: Handler, workers: int) -> None:
        self.workers = workers
        self.tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.stop = threading.Event()
        self.threads: list[threading.Thread] = []
        self.close = weakref.finalize(self, _end_threads, self.threads, self.tasks, self.stop)
        for _ in range(workers):
            self.threads.append(start_thread("map", self.stop, _work, fn, self.tasks, self.stop))

    @property
    def usable(self) -> bool:
        return not self.stop.is_set() and self.threads[0].is_alive()  # a forked copy has no threads

    def submit(self, task: Any) -> Ticket:
        self.tasks.put((task, ticket := Ticket()))
        return ticket


def _work(fn: Handler, tasks: Any, stop: threading.Event) -> None:
    while (entry := tasks.get()) and not stop.is_set():
        try:
            entry[1].put(fn(entry[0]))
        except BaseException as error:
            entry[1].put(Failure(error))


def _end_threads(threads: list[threading.Thread], tasks: Any, stop: threading.Event) -> None:
    stop.set()
    for _ in threads:
        tasks.put(None)
    join_threads(threads, 2)


class ProcessPool(Pool):
    """What `fn` adds to the counts of `node` is added in this process."""

    def __init__(self, fn: Handler, workers: int, node: Node) -> None:
        self.workers, self.lock = workers, threading.Lock()
        self.tickets: list[deque[Ticket]] = [deque() for _ in range(workers)]
        self.processes = Processes(fn, node, workers, functools.partial(_deliver, self.tickets))
        self.close = self.processes.close

    def submit(self, task: Any) -> Ticket:
        with self.lock:
            worker = min(range(self.workers), key=lambda number: len(self.tickets[number]))
            self.tickets[worker].append(ticket := Ticket())
            try:
                self.processes.send(worker, task)
            except Exception as error:
                self.tickets[worker].pop()
                error.add_note("Rows that go to a worker process must be picklable; threads have no such need.")
                raise
        return ticket

    @property
    def usable(self) -> bool:
        return self.processes.usable

    def check(self) -> None:
        self.processes.check()


def _deliver(tickets: list[deque[Ticket]], worker: int, reply: Any) -> None:
    tickets[worker].popleft().put(reply)
