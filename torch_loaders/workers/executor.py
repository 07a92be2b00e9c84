"""`Executor`: generator functions run in threads or processes, with their values and errors delivered in order."""

from __future__ import annotations

import functools
import itertools
import queue
import threading
from collections import deque
from collections.abc import Generator, Sequence
from time import perf_counter
from typing import Any

from ..core.counts import Counts
from ..core.errors import WorkerError
from .messages import Function, Limit, Reply, Request
from .processes import Processes, ProcessOptions
from .start_method import can_start_processes
from .threads import POLL_SECONDS, Threads, check_wanted

Inbox = queue.SimpleQueue[Reply]


class Executor:
    """`count` workers, which are processes if `options` are given and else threads.

    First `add` each function, then `submit` calls of them, from any thread. The workers start with the first call,
    and end when the executor is closed or dropped.
    """

    def __init__(self, count: int, options: ProcessOptions | None = None) -> None:
        self.count, self.options = count, options
        self.functions: list[Function] = []
        self.counters: list[Counts] = []
        self.workers: Threads | Processes | None = None
        self.closed = False
        self.waited = 0.0  # seconds spent waiting for replies
        self.lock, self.job_numbers = threading.Lock(), itertools.count()
        # For each worker: where the replies that it owes will go, and the jobs that it may forget.
        self.owed: list[deque[Inbox]] = [deque() for _ in range(count)]
        self.dropped: list[list[int]] = [[] for _ in range(count)]

    def __reduce__(self) -> tuple[Any, ...]:
        return Executor, (self.count, self.options), {"functions": self.functions, "counters": self.counters}

    @property
    def can_run(self) -> bool:
        return self.options is None or can_start_processes()

    def add(self, function: Function, counters: Sequence[Counts] = ()) -> int:
        """The number by which to call `function`. What it adds to `counters` in a worker process is added here too."""
        self.functions.append(function)
        self.counters += [new for new in counters if not any(new is known for known in self.counters)]
        return len(self.functions) - 1

    def submit(self, function: int, arguments: Any, limit: Limit, ahead: int = 1, worker: int | None = None) -> Job:
        """Begin a call in `worker`, by default the least busy one. It stays `ahead` replies ahead of its reader."""
        if worker is None:
            worker = min(range(self.count), key=lambda number: len(self.owed[number]))
        job = Job(self, worker, limit)
        self.ask(job, (function, arguments))
        for _ in range(ahead - 1):
            self.ask(job)
        return job

    def ask(self, job: Job, call: tuple[int, Any] | None = None) -> None:
        """Request one more reply for `job`."""
        with self.lock:
            self.workers = self.workers or self._start()
            owed, dropped = self.owed[job.worker], self.dropped[job.worker]
            request = Request(job.number, job.limit, call, [dropped.pop() for _ in range(len(dropped))])
            owed.append(job.inbox)
            try:
                self.workers.send(job.worker, request)
            except Exception as error:
                owed.pop()
                error.add_note("Rows that go to a worker process must be picklable; threads have no such need.")
                raise

    def _start(self) -> Threads | Processes:
        self._check()
        deliver = functools.partial(_deliver, self.owed)  # not a method: the workers must not keep this object alive
        if self.options is None:
            return Threads(self.count, self.functions, deliver)
        return Processes(self.count, self.functions, self.counters, deliver, self.options)

    def wait(self, job: Job) -> Reply:
        """The next reply for `job`."""
        began, timeout = perf_counter(), self.options and self.options.timeout
        while True:
            try:
                reply = job.inbox.get(timeout=POLL_SECONDS)
            except queue.Empty:
                pass
            else:
                self.waited += perf_counter() - began
                return reply
            self._check()
            if timeout and perf_counter() - began > timeout:
                raise WorkerError(f"worker {job.worker} timed out: it made no item in {timeout} seconds")

    def _check(self) -> None:
        check_wanted()
        if fault := self.fault():
            raise WorkerError(fault)

    def fault(self) -> str | None:
        """Why replies may never come, if that is so."""
        if self.closed:
            return "the workers were closed while their results were awaited"
        return self.workers.fault() if self.workers else None

    def close(self) -> None:
        self.closed = True
        if self.workers:
            self.workers.close()


def _deliver(owed: list[deque[Inbox]], worker: int, reply: Reply) -> None:
    owed[worker].popleft().put(reply)


class Job:
    """One call in one worker. Iterating gives its values, in a list for each reply, and then raises its error."""

    def __init__(self, executor: Executor, worker: int, limit: Limit) -> None:
        self.executor, self.worker, self.number = executor, worker, next(executor.job_numbers)
        self.limit = limit  # the reader may change it as it goes
        self.inbox = Inbox()
        self.seconds = 0.0  # that the worker took

    def __iter__(self) -> Generator[list[Any], None, None]:
        last = False
        while not last:
            values, last, failure, seconds = self.executor.wait(self)
            self.seconds += seconds
            if not last:
                self.executor.ask(self)
            yield values
            if failure:
                raise failure.error

    def __del__(self) -> None:
        self.executor.dropped[self.worker].append(self.number)
