"""Endless loading of cached image and video features from a record folder."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Generator, Mapping
from multiprocessing.process import BaseProcess
from typing import Any, Self, cast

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
from ._feature_worker import FeatureWorker, parse_features
from ._queue_workers import BalancedQueues, QueueWorkers

__all__ = ["BalancedQueues", "DataLoader", "DataLoaderBase", "FeatureDataLoader", "FeatureWorker"]

_MOST_DROPPED = 10_000  # in a row, or two passes if those are longer


class DataLoaderBase:
    """An endless iterator of `[batch]`. Subclasses define `_open`."""

    _batches: Generator[Any, None, None] | None = None
    _closed = False

    def _open(self) -> Generator[Any, None, None]:
        """Start the background work, and return its batches from the current position on."""
        raise NotImplementedError

    def _stop(self) -> None:
        batches, self._batches = self._batches, None
        if batches:
            batches.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[Any]:
        if self._closed:
            raise ValueError("this loader is closed")
        try:
            self._batches = self._batches or self._open()
            return [next(self._batches)]
        except BaseException:
            self._stop()  # a later call starts again at the same batch
            raise

    def next(self) -> list[Any]:
        return self.__next__()

    def __call__(self) -> list[Any]:
        return self.__next__()

    def close(self) -> None:
        """End the workers."""
        self._closed = True
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class DataLoader(DataLoaderBase):
    """Batches of what `worker` makes of each record in part `shard_id` of the folder `dataset`.

    `worker` turns a record into a dict of lists, or None to drop it. It is a function `(record, rng)`, or a subclass of
    `multiprocessing.Process` that takes records from its `reader_queue` and puts results on its `worker_queue`.
    A function runs in `num_workers` processes; in threads with `processes=False`; in the caller with `num_workers=0`.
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

        self._source = Records(dataset, plain=True)
        builtin = self._worker is parse_features
        self._records = self._in_order(self._source)
        self._most_dropped = max(2 * -(-self._source.length // self.num_shards), _MOST_DROPPED)
        stage = _OneDrawMap if builtin else _WorkerMap
        self._results = self._records.then(stage(self._worker, self.seed + self.shard_id))
        self._used = [0]  # records behind the batches received, since the loaded state
        self.workers: list[BaseProcess] = []
        self._batches = self._open()

    def _in_order(self, source: Records) -> Pipe:
        part = _part(Pipe(source), self.shard_id, self.num_shards)
        return (part.shuffle(seed=self.seed + self.shard_id) if self.shuffle else part).repeat().shard(0, 1)

    @functools.cached_property
    def pipe(self) -> Pipe:
        """The records, in the order in which the workers get them."""
        return self._in_order(self._source)

    def state_dict(self) -> dict[str, Any]:
        """As JSON, the position after the batches received. It loads under any `num_workers` and `batch_size`."""
        return self._results.state_dict(steps=self._used[0])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on at the next record. A `Process` worker's own random state starts anew."""
        if self._closed:
            raise StateError("this loader is closed")
        self._results.load_state_dict(state)
        self._stop()
        self._used = [0]
        self._batches = self._open()

    def _open(self) -> Generator[Any, None, None]:
        state = self.state_dict()
        self._results.load_state_dict(state)
        self._used = [0]
        join = functools.partial(_joined, contiguous=self.contiguous)
        if self._worker is parse_features:  # it drops nothing, so whole batches can be made in the background
            return _started(_counted(self._prefetched(join, state), self._used, self.batch_size))
        node = cast(Indexed, node_of(self._records)).resumed(state["position"], state["epoch"])
        describe = functools.partial(node.describe, epoch=state["epoch"])
        results: Any
        if self._has_queues:
            records = (row for chunk in node.scan(range(node.length), state["epoch"]) for row in chunk.rows())
            first = self.seed + self.shard_id * self.num_workers
            bounds = self.prefetch_count * self.batch_size, self.queue_depth * self.batch_size
            results = QueueWorkers(self._worker, range(first, first + self.num_workers), records, describe, *bounds)
            self.workers = results.workers
        else:
            results = _started(_flattened(self._prefetched(list, state)))
        return _started(_batches(results, self._used, self.batch_size, join, self._most_dropped, describe))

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


def _part(records: Pipe, number: int, total: int) -> Pipe:
    """Parts have ceil(n / total) records, as codewithgpu's do, unless that would leave the last one empty."""
    if number >= total:
        raise ValueError(f"shard_id must be less than num_shards, not {number} of {total}")
    count = len(records)
    if count < total:
        raise DataError(f"{node_of(records).label()} has {count} records, too few for {total} shards")
    size = -(-count // total)
    if size * (total - 1) < count:
        return records.skip(number * size).take(size)
    start = number * count // total
    return records.skip(start).take((number + 1) * count // total - start)


class _WorkerMap(RandomMap):
    """The worker's results as they are: packing them into columns would turn their lists into arrays."""

    def gather(self, results: list[Any]) -> Columns:
        return Columns.of_items(results)


class _OneDraw(int):
    def random(self) -> float:
        return (self >> 11) / 2**53


class _OneDrawMap(_WorkerMap):
    """For a worker that draws one number: making a whole generator would take as long as reading the record."""

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        assert keys is not None
        return self.gather(
            call_on_each(lambda pair: self.fn(*pair), zip(columns.rows(), map(_OneDraw, keys.tolist()), strict=True))
        )


def _started(items: Generator[Any, None, None]) -> Generator[Any, None, None]:
    """Past its first, empty item, so that its clean-up runs even if nothing is ever read."""
    next(items)
    return items


# These generators hold no reference to the loader, so that dropping it ends the workers at once.


def _flattened(lists: Pipe) -> Generator[Any, None, None]:
    with lists:
        iterator = iter(lists)
        yield None
        for results in iterator:
            yield from results


def _counted(batches: Pipe, used: list[int], size: int) -> Generator[Any, None, None]:
    with batches:
        iterator = iter(batches)
        yield None
        for batch in iterator:
            used[0] += size
            yield batch


def _batches(
    results: Any, used: list[int], size: int, join: Any, most_dropped: int, describe: Any
) -> Generator[Any, None, None]:
    """Batches of `size` results that are not None."""
    with contextlib.closing(results):
        yield None
        kept: list[Any] = []
        dropped = 0
        for row, result in enumerate(results):
            dropped = dropped + 1 if result is None else 0
            if dropped >= most_dropped:
                raise DataError(f"the worker dropped {most_dropped} records in a row, so no batch will ever come")
            if dropped:
                continue
            if not isinstance(result, dict) or not all(map(_is_list, result.values())):
                raise DataError(f"{describe(row)}: a worker must give a dict of lists or None, not {result!r:.80}")
            kept.append(result)
            if len(kept) == size:
                try:
                    batch = join(kept)
                except DataError as error:
                    raise DataError(f"the batch that ends at {describe(row)}: {error}") from None
                used[0], kept = row + 1, []
                yield batch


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
