"""The one way to make parts. A plan gives tasks, `PartMaker.build_part` runs each, and the records are committed.

`cache()` and a rank's share are planned and committed in plan.py, and `save()` in save.py.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..core.columns import Columns
from ..core.errors import check_int
from ..core.mapped import as_stream
from ..core.node import Node
from ..core.stream import Context
from ..io.source_file import SourceFile
from ..workers.info import is_first_process
from .folder import CacheFolder, check_unchanged
from .layout import Record
from .outdated import CURRENT
from .part_writer import write_part
from .parts import OnePart
from .saved_folder import SavedFolder

T = TypeVar("T")
R = TypeVar("R")

MOST_THREADS = 4  # each holds a segment, and tokenizers bring threads of their own


class PartTask(NamedTuple):
    """One part to make. It holds no lock or open file, so another process could take it."""

    partitions: Sequence[Node]  # their rows, one after another, are the part's
    folder: CacheFolder | SavedFolder
    key: str  # a cache's key of the part; in a saved folder, its number

    @property
    def files(self) -> list[SourceFile]:
        return [file for node in self.partitions for step in node.running() for file in step.source_files()]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def build_threads(node: Node, workers: int | None) -> int:
    if workers is not None:
        return check_int("workers", workers, 1)
    # The user's functions are not known to be safe in threads.
    return 1 if node.traits.user_code else min(os.cpu_count() or 1, MOST_THREADS)


def step_labels(node: Node) -> list[str]:
    return [label for step in node.walk() if (label := step.label())]


class PartMaker:
    """Runs tasks in this process, under one progress bar."""

    def __init__(self, title: str = "Building the cache", epoch: int = 0) -> None:
        self.epoch, self.progress = epoch, _Progress(title)
        self.ready, self.cancelled = threading.Lock(), threading.Event()
        self.begun: Iterator[Columns] | None = None  # the rows of the only task, if it must not be started again

    def build_all(self, tasks: Sequence[PartTask], workers: int) -> list[Record]:
        self.progress.tasks = tasks
        try:
            return run_shared(self.build_part, tasks, workers)
        finally:
            self.cancelled.set()
            self.progress.close()

    def build_part(self, task: PartTask, wait: bool = True) -> Record | None:
        """Find or make the part. Without `wait`, None if another process is making it."""
        if record := task.folder.add_part(task.key, lambda draft: self._write(task, draft), wait):
            self.progress.add_part(task.size)
        return record

    def _write(self, task: PartTask, draft: Path) -> Record:
        with self.ready:  # one thread loads the tokenizer; the others wait for it
            self.progress.show()
            task.partitions[0].prepare()
        try:
            return write_part(self.begun or self.read(task.partitions), draft) | CURRENT
        finally:  # after an error too: a file that is being written is the better explanation of a broken line
            for file in task.files:
                check_unchanged(file)

    def read(self, partitions: Sequence[Node]) -> Iterator[Columns]:
        return chain.from_iterable(map(self._chunks, partitions))

    def _chunks(self, partition: Node) -> Iterator[Columns]:
        source = next(partition.walk())
        for chunk in as_stream(partition).read(Context(self.epoch)):
            if self.cancelled.is_set():
                raise InterruptedError("the build was interrupted")
            columns, origin = chunk.columns, chunk.columns.origin
            self.progress.add_rows(len(columns))
            if isinstance(source, OnePart) and origin:  # its rows are counted from 1; it knows their lines
                files, lines = source.whole.origins(origin.lines - 1 + source.start)
                columns = columns.with_origin(origin._replace(files=files, lines=lines))
            yield columns


class _Progress:
    """Counts source bytes in finished parts, whoever built them. One process shows it, on a terminal or notebook."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.tasks: Sequence[PartTask] = ()
        self.parts = self.bytes = self.rows = 0
        self.bar: Any = None

    def show(self) -> None:
        in_notebook = hasattr(getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)(), "kernel")
        if self.bar is None and (in_notebook or (sys.stderr and sys.stderr.isatty())) and is_first_process():
            from tqdm import tqdm

            total = sum(task.size for task in self.tasks)
            self.bar = type("Bar", (tqdm,), {"monitor_interval": 0})(  # no monitor: its thread would never end
                desc=self.title,
                total=total or len(self.tasks),
                initial=self.bytes if total else self.parts,
                unit="B" if total else "part",
                unit_scale=bool(total),
                miniters=0,
                file=sys.stdout if in_notebook else sys.stderr,
            )

    def add_part(self, size: int) -> None:
        self.parts, self.bytes = self.parts + 1, self.bytes + size
        self.add_rows(0)

    def add_rows(self, count: int) -> None:
        self.rows += count
        if self.bar is not None:
            self.bar.set_postfix_str(f"{self.parts}/{len(self.tasks)} files, {self.rows:,} rows", refresh=False)
            self.bar.update((self.bytes if self.bar.unit == "B" else self.parts) - self.bar.n)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def run_shared(fn: Callable[[T, bool], R | None], tasks: Sequence[T], workers: int) -> list[Any]:
    """`fn(task, wait)` for each task. Processes share the work by passing over what others have begun, until last."""
    results = run_all(lambda task: fn(task, False), tasks, workers)
    return [result or fn(task, True) for task, result in zip(tasks, results, strict=True)]


def run_all(fn: Callable[[T], R], tasks: Sequence[T], workers: int) -> list[R]:
    """`fn` on each task, in threads. After an error no task starts, and those under way are finished."""
    if workers == 1 or len(tasks) <= 1:
        return [fn(task) for task in tasks]
    pool = ThreadPoolExecutor(workers, thread_name_prefix="torch_loaders-cache")
    try:
        futures = [pool.submit(fn, task) for task in tasks]
        wait(futures, return_when=FIRST_EXCEPTION)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a whole file
    pool.shutdown()
    return [future.result() for future in futures if not future.cancelled()]
