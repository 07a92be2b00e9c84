"""`Executor`: generator functions run in threads or processes, with their values and errors delivered in order."""

from __future__ import annotations

import itertools
import queue
import threading
from collections.abc import Generator, Sequence
from time import perf_counter
from typing import Any

from ..core.counts import Counts
from ..core.errors import WorkerError
from .messages import Function, Inbox, Limit, Reply, Request
from .processes import Processes, ProcessOptions
from .start_method import can_start_processes
from .threads import POLL_SECONDS, Threads, check_wanted

_SET_BY_ADD = ("functions", "counters", "pinned")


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
        self.pinned = False  # whether some function's jobs must stay in the thread in which they began
        self.waited = 0.0  # seconds spent waiting for replies
        self.lock, self.job_numbers = threading.Lock(), itertools.count()
        self.dropped: list[list[int]] = [[] for _ in range(count)]  # for each worker, the jobs that it may forget

    def __reduce__(self) -> tuple[Any, ...]:
        return Executor, (self.count, self.options), {name: vars(self)[name] for name in _SET_BY_ADD}

    @property
    def can_run(self) -> bool:
        return self.options is None or can_start_processes()

    def add(self, function: Function, counters: Sequence[Counts] = (), pinned: bool = True) -> int:
        """The number by which to call `function`. What it adds to `counters` in a worker process is added here too.

        Unless it is `pinned`, any free thread may go on with a job of it, which must then be only one reply ahead.
        """
        self.functions.append(function)
        self.pinned |= pinned
        self.counters += [new for new in counters if not any(new is known for known in self.counters)]
        return len(self.functions) - 1

    def submit(self, function: int, arguments: Any, limit: Limit, ahead: int = 1, worker: int | None = None) -> Job:
        """Begin a call in `worker`, or in any. It stays `ahead` replies ahead of its reader."""
        with self.lock:
            workers = self.workers = self.workers or self._start()
            number = next(self.job_numbers)
            worker = workers.choose(number) if worker is None else worker
            dropped = [self.dropped[worker].pop() for _ in range(len(self.dropped[worker]))]
        job = Job(self, workers, worker, Request(number, limit))
        for request in (Request(number, limit, (function, arguments), dropped), *[job.request] * (ahead - 1)):
            workers.send(worker, request, job.inbox)
        return job

    def _start(self) -> Threads | Processes:
        self._check()
        if self.options is None:
            return Threads(self.count, self.functions, self.pinned)
        return Processes(self.count, self.functions, self.counters, self.options)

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


class Job:
    """One call in one worker. Iterating gives its values, in a list for each reply, and then raises its error."""

    def __init__(self, executor: Executor, workers: Threads | Processes, worker: int, request: Request) -> None:
        self.executor, self.workers, self.worker, self.inbox = executor, workers, worker, Inbox()
        self.request = request  # for each further reply; the reader may change its limit
        self.seconds = 0.0  # that the worker took

    def __iter__(self) -> Generator[list[Any], None, None]:
        last = False
        while not last:
            values, last, failure, seconds = self.executor.wait(self) if self.inbox.empty() else self.inbox.get()
            self.seconds += seconds
            if not last:
                self.workers.send(self.worker, self.request, self.inbox)
            yield values
            if failure:
                raise failure.error

    def __del__(self) -> None:
        self.executor.dropped[self.worker].append(self.request.job)
