"""Endless loading of cached image and video features from a record folder."""

from __future__ import annotations

import functools
import itertools
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from multiprocessing.process import BaseProcess
from typing import Any, cast

import numpy as np

from ..core.column import is_sequence
from ..core.columns import Columns
from ..core.errors import DataError, StateError, check_callable, check_int
from ..core.indexed import Indexed
from ..core.ragged import Array
from ..extend import node_of
from ..formats.records.source import Records
from ..pipe import Pipe
from ..transforms.map import RandomMap, call_on_each
from ._background import BackgroundLoader
from ._feature_records import ForeignRecords, endless_order
from ._feature_worker import FeatureWorker, parse_features
from ._queue_workers import BalancedQueues, QueueWorkers

__all__ = ["BalancedQueues", "DataLoader", "DataLoaderBase", "FeatureDataLoader", "FeatureWorker"]

_MOST_DROPPED = 10_000  # in a row, or two passes if those are longer


class DataLoaderBase(BackgroundLoader):
    """An endless iterator of `[batch]`."""

    def next(self) -> list[Any]:
        return self.__next__()

    def __call__(self) -> list[Any]:
        return self.__next__()


class DataLoader(DataLoaderBase):
    """Batches of what `worker` makes of each record in part `shard_id` of the folder `dataset`.

    `worker` turns a record into a dict of lists, or None to drop it. It is a function `(record, rng)`, or a subclass of
    `multiprocessing.Process` that takes records from its `reader_queue` and puts results on its `worker_queue`.
    A function runs in `num_workers` processes; in threads with `processes=False`; in the caller with `num_workers=0`.

    The options of codewithgpu's reader keep their meaning. `initial_fill` shuffles that many records at a time, in
    place of the whole part. Without `stick_to_partition`, each pass reads the next part. `dataset_getter(path=dataset)`
    opens records of another format. `max_examples` is the size of the data, and no limit.
    """

    def __init__(
        self,
        dataset: str | os.PathLike[str],
        worker: Any,
        *,
        batch_size: int = 1,
        num_workers: int = 1,
        shard_id: int = 0,
        num_shards: int = 1,
        seed: int = 1337,
        shuffle: bool = True,
        queue_depth: int = 2,
        prefetch_count: int = 50,
        contiguous: bool = True,
        processes: bool | None = None,
        max_examples: int | None = None,
        initial_fill: int | None = None,
        stick_to_partition: bool = True,
        dataset_getter: Callable[..., Any] | None = None,
    ) -> None:
        check_callable("worker", worker)
        self._worker: Any = parse_features if worker is FeatureWorker or type(worker) is FeatureWorker else worker
        self._has_queues = isinstance(self._worker, type) and issubclass(self._worker, BaseProcess)
        if isinstance(self._worker, BaseProcess):
            raise TypeError(f"worker must be the class {type(worker).__name__}, not an instance of it")
        if self._has_queues and processes is False:
            raise ValueError(f"{worker.__name__} is a Process, so it cannot run with processes=False")
        # Decoding a feature record costs less than sending it to another process would.
        self._processes = self._worker is not parse_features if processes is None else processes
        self.batch_size = check_int("batch_size", batch_size, 1)
        self.num_workers = check_int("num_workers", num_workers, int(self._has_queues))
        self.shard_id, self.num_shards = check_int("shard_id", shard_id), check_int("num_shards", num_shards, 1)
        self.seed, self.shuffle, self.contiguous = check_int("seed", seed, None), shuffle, contiguous
        self.queue_depth = check_int("queue_depth", queue_depth, 1)
        self.prefetch_count = check_int("prefetch_count", prefetch_count, 1)
        window = initial_fill if initial_fill is None else check_int("initial_fill", initial_fill, 1)

        if dataset_getter is not None:
            check_callable("dataset_getter", dataset_getter)
        records = Pipe(ForeignRecords(dataset_getter, dataset) if dataset_getter else Records(dataset, plain=True))
        if max_examples is not None and 0 < check_int("max_examples", max_examples, None) < len(records):
            warnings.warn(
                f"max_examples={max_examples} limits nothing, as in codewithgpu: all {len(records)} records are read",
                stacklevel=2,
            )
        order_seed = self.seed + self.shard_id if shuffle else None
        in_order = endless_order(records, self.shard_id, self.num_shards, stick_to_partition, order_seed, window)
        in_order = in_order.shard(0, 1)
        self._records = cast(Indexed, node_of(in_order))
        self._most_dropped = max(2 * -(-len(records) // (self.num_shards if stick_to_partition else 1)), _MOST_DROPPED)
        stage = _OneDrawMap if self._worker is parse_features else _WorkerMap
        self._results = in_order.then(stage(self._worker, self.seed + self.shard_id))
        self._used = 0  # records behind the batches received, since the workers started
        self.workers: list[BaseProcess] = []
        self._start_workers()

    @functools.cached_property
    def pipe(self) -> Pipe:
        """The records, in the order in which the workers get them."""
        return Pipe(self._records)

    def state_dict(self) -> dict[str, Any]:
        """As JSON, the position after the batches received. It loads under any `num_workers` and `batch_size`."""
        return self._results.state_dict(steps=self._used)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on at the next record. A `Process` worker's own random state starts anew."""
        if self._closed:
            raise StateError("this loader is closed")
        self._results.load_state_dict(state)
        self._stop()
        self._used = 0
        self._start_workers()

    def __next__(self) -> list[Any]:
        if self._closed:
            raise ValueError("this loader is closed")
        try:
            if not self._work:
                self._start_workers()
            if self._worker is not parse_features:
                return [self._batch_of_kept_results()]
            batch = next(self._items)
            self._used += self.batch_size
            return [batch]
        except BaseException:
            self._stop()  # a later call starts again at the same batch
            raise

    def _batch_of_kept_results(self) -> dict[str, Any]:
        """The next `batch_size` results that are not None, joined."""
        kept: list[Any] = []
        row, dropped = self._used - 1, 0
        while len(kept) < self.batch_size:
            row, result = row + 1, next(self._items)
            dropped = dropped + 1 if result is None else 0
            if dropped >= self._most_dropped:
                raise DataError(f"the worker dropped {dropped} records in a row, so no batch will ever come")
            if isinstance(result, dict) and all(map(_is_list, result.values())):
                kept.append(result)
            elif result is not None:
                raise DataError(f"{self._where(row)}: a worker must give a dict of lists or None, not {result!r:.80}")
        try:
            batch = _joined(kept, self.contiguous)
        except DataError as error:
            raise DataError(f"the batch that ends at {self._where(row)}: {error}") from None
        self._used = row + 1
        return batch

    def _start_workers(self) -> None:
        """From the current position on. `_items` then has a result for each record, or `FeatureWorker`'s batches."""
        state = self.state_dict()
        self._results.load_state_dict(state)
        self._used = 0
        node = self._records.resumed(state["position"], state["epoch"])
        self._where = functools.partial(node.describe, epoch=state["epoch"])
        if self._worker is parse_features:  # it drops nothing, so whole batches can be made in the background
            self._start(self._prefetched(functools.partial(_joined, contiguous=self.contiguous), state))
        elif self._has_queues:
            records = (row for chunk in node.scan(range(node.length), state["epoch"]) for row in chunk.rows())
            first = self.seed + self.shard_id * self.num_workers
            seeds = range(first, first + self.num_workers)
            bounds = self.prefetch_count * self.batch_size, self.queue_depth * self.batch_size
            self._start(QueueWorkers(self._worker, seeds, records, self._where, *bounds))
            self.workers = self._work.processes
        else:
            self._start(self._prefetched(list, state))
            self._items = itertools.chain.from_iterable(self._items)

    def _prefetched(self, collate: Any, state: Mapping[str, Any]) -> Pipe:
        """Each worker runs `queue_depth` batches ahead, as far as the bound on all of them allows."""
        batches = self._results.batch(self.batch_size).collate(collate)
        batches.load_state_dict(state)
        if not self.num_workers:
            return batches
        most = self.queue_depth + self.prefetch_count
        holds_the_gil = self._worker is parse_features and not self._processes  # so more threads would be slower
        workers = 1 if holds_the_gil else min(self.num_workers, most)
        return batches.prefetch(min(self.queue_depth, most // workers) * workers, workers, self._processes)


class FeatureDataLoader(DataLoader):
    """A `DataLoader` with `FeatureWorker`: batches of `latents`, `prompt` and `motion_flow`."""

    def __init__(self, dataset: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(dataset, FeatureWorker, **options)


class _WorkerMap(RandomMap):
    """The worker's results as they are: packing them into columns would turn their lists into arrays."""

    def gather(self, results: list[Any]) -> Columns:
        return Columns.of_items(results)


class _OneDraw(int):
    """A row's random key, in place of a generator."""

    def random(self) -> float:
        return (self >> 11) / 2**53


class _OneDrawMap(_WorkerMap):
    """For a worker that draws one number: making a whole generator would take as long as reading the record."""

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        assert keys is not None
        draws = map(_OneDraw, keys.tolist())
        return self.gather(call_on_each(lambda row: self.fn(row, next(draws)), columns.rows()))


def _is_list(values: Any) -> bool:
    return isinstance(values, list | tuple) or is_sequence(values)


def _joined(results: list[dict[str, Any]], contiguous: bool) -> dict[str, Any]:
    lists = defaultdict(list)
    for result in results:
        for name, values in result.items():
            lists[name].extend(values)
    return {
        name: _stacked(values) if contiguous and name == "latents" else list(map(_writable, values))
        for name, values in lists.items()
    }


def _writable(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) and not value.flags.writeable else value


def _stacked(latents: list[Any]) -> Array:
    try:
        return np.array(latents)
    except ValueError:
        shapes = sorted({tuple(np.shape(each)) for each in latents})
        raise DataError(f"latents of shapes {shapes} cannot be stacked: pass contiguous=False") from None
