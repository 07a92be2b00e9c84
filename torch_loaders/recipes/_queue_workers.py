"""Running the user's own `multiprocessing.Process` workers, which take single records from queues."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import queue
import signal
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle

from ..core.errors import WorkerError, check_int
from ..workers.exits import describe_exit, end_with_parent
from ..workers.start_method import starting
from ..workers.waiting import POLL_SECONDS

_TRACE_CHARACTERS = 4000  # fits a pipe's buffer, so that a dying worker never waits to send it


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


class QueueWorkers:
    """An iterator of the workers' results for `records`, in order, until it is closed or dropped.

    A thread feeds the workers and another collects, so that the consumer never waits on a queue that a dead worker
    left half written. `describe(n)` says where record n is from.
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
        self.describe = describe
        self.workers: list[Any] = [kind() for _ in seeds]
        self.ready: queue.Queue[Any] = queue.Queue(ready)
        self.reports: list[Any] = []
        queues: list[Any] = []
        threads: list[threading.Thread] = []
        stop = threading.Event()
        self.close = weakref.finalize(self, _stop, os.getpid(), stop, self.workers, queues, self.reports, threads)
        try:
            with starting(self.workers[0]._start_method) as context:
                size = max(in_progress // (2 * len(seeds)), 1)
                inputs, outputs = (BalancedQueues(context.Queue(size), len(seeds), context=context) for _ in range(2))
                queues += inputs.queues + outputs.queues
                for worker, seed, source, sink in zip(self.workers, seeds, inputs.queues, outputs.queues, strict=True):
                    worker.seed, worker.reader_queue, worker.worker_queue = seed, source, sink
                    self._start(worker, context)
            # With only the workers at the far ends, their death wakes whoever waits at ours.
            for source, sink in zip(inputs.queues, outputs.queues, strict=True):
                source._ignore_epipe = True
                source.cancel_join_thread()
                source._reader.close()
                sink._writer.close()
            for target, ends in ((_feed, (records, inputs)), (_collect, (outputs,))):
                arguments = (*ends, self.ready, stop)
                thread = threading.Thread(target=target, args=arguments, name="torch_loaders-queues", daemon=True)
                thread.start()
                threads.append(thread)
        except BaseException:
            self.close()
            raise

    def _start(self, worker: Any, context: Any) -> None:
        report, reporter = context.Pipe(duplex=False)
        self.reports.append(report)
        worker.daemon = True
        worker._Popen = functools.partial(_launch, context, reporter)
        try:
            worker.start()
        finally:
            del worker._Popen
            reporter.close()

    def __iter__(self) -> QueueWorkers:
        return self

    def __next__(self) -> Any:
        while True:
            try:
                result, error = self.ready.get(timeout=POLL_SECONDS)
            except queue.Empty:
                self._check()
                continue
            if error:
                raise error
            return result

    def _check(self) -> None:
        if not self.close.alive:
            raise WorkerError("the workers were closed while their results were awaited")
        for number, (worker, report) in enumerate(zip(self.workers, self.reports, strict=True)):
            if worker.is_alive():
                continue
            cause = describe_exit(worker.exitcode)
            with contextlib.suppress(EOFError, OSError):
                if report.poll():
                    taken, trace = report.recv()
                    where = f" at {self.describe((taken - 1) * len(self.workers) + number)}" if taken else ""
                    cause = f"failed{where}:\n{trace}"
            raise WorkerError(f"worker {number} (pid {worker.pid}) {cause}")


def _launch(context: Any, reporter: Any, worker: Any) -> Any:
    """What `worker.start()` calls to make its process."""
    if context.get_start_method() != "fork":
        return context.Process._Popen(_Spawned(worker, reporter))
    worker.run = functools.partial(_run_guarded, worker, reporter)
    try:
        return context.Process._Popen(worker)
    finally:
        del worker.run


class _Spawned:
    """Unpickles as the worker, guarded. Its class travels by value, so it may come from a script or a notebook."""

    def __init__(self, worker: Any, reporter: Any) -> None:
        self.worker, self.reporter, self._name = worker, reporter, worker.name

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self.worker).items() if name != "_Popen"}
        return _rebuild, (cloudpickle.dumps(type(self.worker)), state, self.reporter)


def _rebuild(kind: bytes, state: dict[str, Any], reporter: Any) -> Any:
    worker = object.__new__(cloudpickle.loads(kind))
    vars(worker).update(state, run=functools.partial(_run_guarded, worker, reporter))
    return worker


def _run_guarded(worker: Any, reporter: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on
    threading.Thread(target=end_with_parent, daemon=True).start()
    get, taken = worker.reader_queue.get, 0

    def counted_get(*args: Any, **options: Any) -> Any:
        nonlocal taken
        record = get(*args, **options)
        taken += 1
        return record

    def fail(*_: Any) -> None:
        reporter.send((taken, traceback.format_exc()[-_TRACE_CHARACTERS:]))
        os._exit(1)

    worker.reader_queue.get = counted_get
    worker.worker_queue._on_queue_feeder_error = fail  # a result that cannot be pickled would vanish
    worker.worker_queue.cancel_join_thread()
    try:
        type(worker).run(worker)
    except Exception:
        fail()


def _put(target: Any, value: Any, stop: threading.Event) -> bool:
    while not stop.is_set():
        with contextlib.suppress(queue.Full):
            target.put(value, timeout=POLL_SECONDS)
            return True
    return False


def _feed(records: Iterator[Any], inputs: BalancedQueues, ready: Any, stop: threading.Event) -> None:
    try:
        for record in records:
            if not _put(inputs, record, stop):
                return
    except Exception as error:
        _put(ready, (None, error), stop)


def _collect(outputs: BalancedQueues, ready: Any, stop: threading.Event) -> None:
    try:
        while _put(ready, (outputs.get(), None), stop):
            pass
    except (EOFError, OSError):
        return  # a worker is gone, which the consumer finds out
    except Exception as error:
        _put(ready, (None, error), stop)


def _stop(owner: int, stop: Any, workers: list[Any], queues: list[Any], reports: list[Any], threads: list[Any]) -> None:
    if os.getpid() != owner:
        return
    stop.set()
    started = [worker for worker in workers if worker.pid]
    for worker in started:
        worker.terminate()
    for worker in started:
        worker.join(0.5)
        worker.kill()
        worker.join()
        worker._popen.close()  # its descriptors; the worker's own close() would make is_alive() raise
        worker.reader_queue = worker.worker_queue = None
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(1)
    for each in queues:
        each.close()
        if each._thread:
            each._thread.join(1)
        each._reader.close()
        each._writer.close()
    for report in reports:
        report.close()
