"""Running the user's own `multiprocessing.Process` workers, which take single records from queues."""

from __future__ import annotations

import contextlib
import functools
import itertools
import multiprocessing
import os
import queue
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..core.errors import WorkerError, check_int
from ..distributed.failure import Failure
from ..distributed.pickling import ForNewProcess, loads
from ..workers.channel import Channel
from ..workers.process_group import ProcessGroup, follow_parent
from ..workers.threads import POLL_SECONDS, start_thread


class BalancedQueues:
    """`num` queues of `base_queue`'s size, used in turn. One object serves for putting or for getting, not both."""

    def __init__(self, base_queue: Any, num: int = 1, *, context: Any = None) -> None:
        threaded = isinstance(base_queue, queue.Queue)
        make: Any = queue.Queue if threaded else (context or multiprocessing).Queue
        size = base_queue.maxsize if threaded else base_queue._maxsize
        self.queues = [base_queue, *(make(size) for _ in range(check_int("num", num, 1) - 1))]
        self.index = 0

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        self.queues[self.index].put(obj, block, timeout)
        self.index = (self.index + 1) % len(self.queues)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        obj = self.queues[self.index].get(block, timeout)
        self.index = (self.index + 1) % len(self.queues)
        return obj

    def get_n(self, num: int = 1) -> list[Any]:
        """The next `num` items that are not None."""
        items: list[Any] = []
        while len(items) < num:
            if (obj := self.get()) is not None:
                items.append(obj)
        return items


class QueueWorkers(ProcessGroup):
    """An iterator of the workers' results for `records`, in order, until it is closed or dropped.

    Each worker has its two queues in its own process, where threads connect them to its channel. Here one thread feeds
    the workers in turn and another collects. `describe(n)` says where record n is from.
    """

    def __init__(
        self,
        kind: Callable[[], Any],
        seeds: range,
        records: Iterator[Any],
        describe: Callable[[int], str],
        in_progress: int,
        ready: int,
    ) -> None:
        super().__init__(terminate=True)
        self.describe, self.ready = describe, queue.Queue[Any](ready)
        workers, size = [kind() for _ in seeds], max(in_progress // (4 * len(seeds)), 1)
        methods = multiprocessing.get_all_start_methods()
        method = next((each for each in methods if isinstance(workers[0], _process_class(each))), None)
        with self.starting(method) as context:
            rooms = [context.Semaphore(size) for _ in seeds]  # for results that were sent and not yet collected
            for worker, seed, room in zip(workers, seeds, rooms, strict=True):
                worker.seed, worker.daemon = seed, True
                with self.connect() as far_end:
                    _start(worker, context, (far_end, room, size))
                    self.processes.append(worker)
            for target, ends in ((_feed, records), (_collect, rooms)):
                self.threads.append(start_thread(target, ends, self.channels, self.ready, self.closed))

    def __iter__(self) -> QueueWorkers:
        return self

    def __next__(self) -> Any:
        while True:
            try:
                result = self.ready.get(timeout=POLL_SECONDS)
            except queue.Empty:
                if fault := self.fault():
                    raise WorkerError(fault) from None
                continue
            if isinstance(result, _Crash):
                number = [worker.pid for worker in self.processes].index(result.pid)
                record = (result.taken - 1) * len(self.processes) + number
                where = f" at {self.describe(record)}" if result.taken else ""
                trace = result.failure.error.__notes__[-1]
                raise WorkerError(f"worker {number} (pid {result.pid}) failed{where}. {trace}")
            if isinstance(result, Failure):
                raise result.error
            return result


class _Crash(NamedTuple):
    """What a worker sends in place of a result when its `run` has raised, after taking `taken` records."""

    pid: int
    taken: int
    failure: Failure


def _process_class(method: str) -> Any:
    return multiprocessing.get_context(method).Process  # type: ignore[attr-defined]


def _start(worker: Any, context: Any, link: tuple[Any, ...]) -> None:
    """Start `worker` by the method of `context`, whatever its own class would choose, with `_run` around its `run`."""
    kind = type(worker)
    bases = (kind,) if isinstance(worker, context.Process) else (context.Process, kind)
    members = {
        "run": lambda self: _run(self, kind, *link),
        # By value, so that the class may come from a script or a notebook.
        "__reduce__": lambda self: (_spawned, (ForNewProcess((kind, vars(self))), link)),
    }
    worker.__class__ = type(kind.__name__, bases, members)
    try:
        worker.start()
    finally:
        worker.__class__ = kind
        link = ()  # a class lives until the next collection, and must not keep the semaphore


def _spawned(pickled: ForNewProcess, link: tuple[Any, ...]) -> Any:
    kind, state = pickled.get()
    worker = object.__new__(kind)
    vars(worker).update(state, run=functools.partial(_run, worker, kind, *link))
    return worker


class _RecordQueue(queue.Queue[Any]):
    """Holds messages, and gives the records in them."""

    taken = 0

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        message = super().get(block, timeout)
        self.taken += 1
        return loads(message)


def _run(worker: Any, kind: Any, connection: socket.socket, room: Any, size: int) -> None:
    """All that a worker process does."""
    follow_parent()
    channel, records, results = Channel(connection), _RecordQueue(size), queue.Queue[Any](size)
    worker.reader_queue, worker.worker_queue = records, results

    def receive() -> None:
        while message := channel.receive():
            records.put(message)

    def send() -> None:
        while room.acquire():
            try:
                channel.send(results.get())
            except Exception as error:
                channel.send(_Crash(os.getpid(), records.taken, Failure(error)))

    start_thread(receive)
    sender = start_thread(send)
    try:
        kind.run(worker)
    except Exception as error:
        results.put(_Crash(os.getpid(), records.taken, Failure(error)))
        sender.join()  # until the parent, having heard of it, ends this process


def _put(ready: Any, entry: Any, stop: threading.Event) -> None:
    while not stop.is_set():
        with contextlib.suppress(queue.Full):
            return ready.put(entry, timeout=POLL_SECONDS)


def _feed(records: Iterator[Any], channels: list[Channel], ready: Any, stop: threading.Event) -> None:
    try:
        for record, channel in zip(records, itertools.cycle(channels)):
            if not channel.send(record):
                return
    except Exception as error:
        _put(ready, Failure(error), stop)


def _collect(rooms: list[Any], channels: list[Channel], ready: Any, stop: threading.Event) -> None:
    try:
        for channel, room in itertools.cycle(zip(channels, rooms, strict=True)):
            if stop.is_set() or not (message := channel.receive()):  # a worker is gone, which the consumer finds out
                return
            room.release()
            _put(ready, loads(message), stop)
    except Exception as error:
        _put(ready, Failure(error), stop)
