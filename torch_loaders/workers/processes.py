"""A DataLoader's worker processes, each with a channel of its own.

The DataLoader starts, numbers and seeds them. Its one result queue is not used: it costs about 1 ms an item, needs
room in /dev/shm, and blocks for good if a worker dies while writing to it.
"""

from __future__ import annotations

import contextlib
import errno
import gc
import itertools
import multiprocessing
import os
import queue
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils import signal_handling

from ..core.errors import WorkerError
from ..core.node import Node
from ..core.permutation import derive
from ..distributed.topology import Topology
from .channel import Channel
from .exits import describe_exit, end_with_parent
from .imports import forget_unfinished_imports
from .info import current_worker, topology_for_workers
from .pickling import Failure, dumps, dumps_for_spawn, loads
from .start_method import starting
from .tally import Tally
from .waiting import check_wanted, join_threads

Handler = Callable[[Any], Any]
"""Runs in a worker: gives the reply to a request. Each worker has its own copy, which may keep a state."""

_GRACE_SECONDS = 0.5  # for a worker to finish what it is doing, once its results are no longer wanted
_starts = itertools.count()
_starting = threading.RLock()
_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


def can_start_processes() -> bool:
    return not multiprocessing.current_process().daemon


class Processes:
    """`count` workers, until this object is closed or dropped. Each answers its requests in order.

    `on_reply(worker, reply)` is called from a thread, with a `Failure` if the handler raised; it must not refer to this
    object. What the workers add to the counts of `node` is added here. `options` are the DataLoader's.
    """

    def __init__(
        self, handler: Handler, node: Node, count: int, on_reply: Callable[[int, Any], None], **options: Any
    ) -> None:
        self.channels: list[Channel] = []
        self.threads: list[threading.Thread] = []
        started: list[Any] = []
        self.close = weakref.finalize(self, _stop, os.getpid(), started, self.channels, self.threads)
        try:
            with _starting:
                started.append(self._start(handler, node, count, options))
            self.workers = list(started[0]._workers)
            tally = Tally(node)
            for number, channel in enumerate(self.channels):
                arguments = (channel, number, on_reply, tally)
                thread = threading.Thread(target=_listen, args=arguments, name="torch_loaders-worker", daemon=True)
                thread.start()
                self.threads.append(thread)
        except BaseException:
            self.close()
            raise

    def _start(self, handler: Handler, node: Node, count: int, options: dict[str, Any]) -> Any:
        topology = topology_for_workers()
        if options.get("generator") is None:  # else the DataLoader would draw from torch's global one
            seed = derive("workers", torch.initial_seed(), topology.data_rank if topology else 0, next(_starts))
            options["generator"] = torch.Generator().manual_seed(seed)
        with contextlib.ExitStack() as stack:
            far_ends = []
            for _ in range(count):
                near, far = Channel.pair()
                stack.callback(far.close)
                self.channels.append(near)
                _channels.add(near)
                far_ends.append(far)
            server = _Server((handler, node, options.pop("worker_init_fn", None)), far_ends, topology)
            options["multiprocessing_context"] = stack.enter_context(starting(options.get("multiprocessing_context")))
            try:
                iterator: Any = iter(DataLoader(server, None, num_workers=count, prefetch_factor=1, **options))
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EROFS):
                    raise
                raise WorkerError(
                    f"worker processes need a few kilobytes of /dev/shm for their locks ({error.strerror}): "
                    "make room there, or use threads"
                ) from error
        server.work = None  # the iterator keeps the server, and must not keep the pipe alive
        # torch's SIGCHLD handler would raise a RuntimeError in the middle of whatever the main thread is doing.
        signal_handling._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False
        return iterator

    def send(self, worker: int, request: Any) -> None:
        """One thread at a time may call this. A dead worker is left for `check` to report."""
        parts = dumps(request)
        with contextlib.suppress(OSError):
            self.channels[worker].send(parts)

    @property
    def usable(self) -> bool:
        """False once they are closed, one has died, or this is a forked copy."""
        return self.close.alive and all(thread.is_alive() for thread in self.threads)

    def check(self) -> None:
        """Call this while waiting for a reply. Raises if none may come."""
        check_wanted()
        if not self.close.alive:
            raise WorkerError("the workers were closed while their results were awaited")
        for number, (worker, thread) in enumerate(zip(self.workers, self.threads, strict=True)):
            if not thread.is_alive() or not worker.is_alive():
                worker.join(1)
                raise WorkerError(f"worker {number} (pid {worker.pid}) {describe_exit(worker.exitcode)}")


def _listen(channel: Channel, number: int, on_reply: Any, tally: Tally) -> None:
    while True:
        try:
            parts = channel.receive()
        except (EOFError, OSError):
            return
        try:
            reply, counted = loads(parts)
        except Exception as error:
            error.add_note("while unpickling what a worker process made")
            reply, counted = Failure(error), {}
        tally.add(counted)
        on_reply(number, reply)
        del parts, reply


def _stop(owner: int, started: list[Any], channels: list[Channel], threads: list[threading.Thread]) -> None:
    if os.getpid() != owner:
        return
    for channel in channels:
        channel.hang_up()
    for iterator in started:
        deadline = time.monotonic() + _GRACE_SECONDS
        try:
            for worker in iterator._workers:
                worker.join(max(deadline - time.monotonic(), 0))
        finally:
            for worker in iterator._workers:
                worker.kill()
                worker.join()
        iterator._shutdown_workers()
        threads = [*threads, *(each._thread for each in iterator._index_queues if each._thread)]
        for worker in iterator._workers:
            worker._popen.close()  # its descriptors; after close(), a start in another thread could trip on it
    started.clear()
    join_threads(threads, 2)
    for channel in channels:
        channel.close()


class _Server(IterableDataset[Any]):
    """What the DataLoader runs. Asked for its first item, it answers requests until the parent hangs up."""

    def __init__(self, work: Any, channels: list[Channel], topology: Topology | None) -> None:
        self.work, self.channels, self.topology = work, channels, topology

    def __getstate__(self) -> dict[str, Any]:
        try:
            return vars(self) | {"work": dumps_for_spawn(self.work)}
        except Exception as error:
            error.add_note("Workers that are not forked get a pickle of the pipe, with all that its functions use.")
            raise

    def __iter__(self) -> Iterator[Any]:
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the parent to act on
        forget_unfinished_imports()
        gc.freeze()  # a collection would write to, and so copy, every object that a fork shares
        worker = current_worker(self.topology)
        assert worker
        channel = self.channels.pop(worker.lane.number)
        for other in self.channels:
            other.close()
        requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        hung_up = threading.Event()
        threading.Thread(target=_read_requests, args=(channel, requests, hung_up), daemon=True).start()
        threading.Thread(target=end_with_parent, daemon=True).start()
        answer = self._set_up(worker.lane.number)
        with contextlib.suppress(ConnectionError):
            while (request := requests.get()) and not hung_up.is_set():
                channel.send(answer(request))
        raise SystemExit
        yield

    def _set_up(self, number: int) -> Callable[[list[memoryview]], list[memoryview]]:
        try:
            handler, node, initialise = cloudpickle.loads(self.work) if isinstance(self.work, bytes) else self.work
            if initialise:
                initialise(number)
        except Exception as error:
            refusal = dumps((Failure(error), {}))
            return lambda _: refusal
        tally = Tally(node, True)

        def answer(request: list[memoryview]) -> list[memoryview]:
            try:
                reply = handler(loads(request))
            except BaseException as error:
                reply = Failure(error)
            counted = tally.news()
            try:
                return dumps((reply, counted))
            except Exception as error:
                error.add_note("What a worker process makes must be picklable; threads have no such need.")
                return dumps((Failure(error), counted))

        return answer


def _read_requests(channel: Channel, requests: Any, hung_up: threading.Event) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            requests.put(channel.receive())
    hung_up.set()
    requests.put(None)


def _forget_parents_workers() -> None:
    global _starting
    _starting = threading.RLock()
    for channel in list(_channels):
        channel.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_workers)
