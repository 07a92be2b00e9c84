"""Look-ahead and memory are bounded, and what crosses from a worker belongs to the caller."""

import collections
import errno
import mmap
import multiprocessing.synchronize
import os
import threading
import time
from itertools import islice

import numpy as np
import pytest
import torch

import torch_loaders as tl
from tests.support import plain
from tests.workers.watching import IN_PROCESSES, KINDS, WAYS, baseline, left_since, source, workers


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_slow_consumer_stops_the_workers(kind, way, tmp_path):
    made = np.frombuffer(mmap.mmap(-1, 100), np.uint8)

    def decode(row):
        made[row["id"]] = 1
        return {"image": np.ones(1 << 20, np.uint8)}

    for step, _ in enumerate(islice(WAYS[way](source(kind, tmp_path), decode), 40), 1):
        time.sleep(0.003)
        assert made.sum() <= step + 12  # depth 4, and two tasks for each of two workers


@pytest.mark.parametrize("processes", [False, True])
@pytest.mark.parametrize("depth", [2, 16])
def test_depth_is_how_many_items_are_made_ahead(depth, processes):
    made = np.frombuffer(mmap.mmap(-1, 100), np.uint8)

    def note(batch):
        made[batch[0] // 256] = 1
        return batch

    pipe = tl.from_iterable(range(25_600)).batch(256).map(note).prefetch(depth, workers=2, processes=processes)
    for step, _ in enumerate(islice(pipe, 10), 1):
        time.sleep(0.02)
        assert made.sum() <= step + depth
    assert made.sum() > depth // 2


def test_workers_share_an_index_of_two_million_rows():
    pipe = tl.from_arrays({"id": np.arange(2_000_000), "x": np.ones((2_000_000, 8))}).shuffle().batch(4096)
    batches = iter(pipe.loader(num_workers=4))
    sizes = []
    for count in (40, 400):
        collections.deque(islice(batches, count), 0)
        sizes.append([worker.memory_full_info().uss for worker in workers()])
    assert len(sizes[0]) == 4
    assert all(late - early < 10 << 20 for early, late in zip(*sizes, strict=True))  # the data is 137 MB


def image(row):
    return {"image": np.full((300, 100), row["id"], np.int32), "tensor": torch.full((5000,), row["id"])}


def assert_intact(rows):
    assert sorted(int(row["image"][0, 0]) for row in rows) == list(range(100))
    for row in rows:
        assert (row["image"] == int(row["tensor"][0])).all() and (row["tensor"] == row["tensor"][0]).all()


@pytest.mark.parametrize("way", IN_PROCESSES)
def test_large_arrays_stay_the_callers(way, tmp_path):
    rows = list(WAYS[way](source("stream", tmp_path), image))
    assert_intact(rows)
    for row in rows:
        row["image"] += 1000
        row["image"] -= 1000
    assert_intact(rows)


@pytest.mark.parametrize("way", ["map processes", "loader"])
def test_workers_need_no_shared_memory_not_even_for_locks(way, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(multiprocessing.synchronize.SemLock, "__init__", refuse)
    before, rows = baseline(), []
    for row in WAYS[way](source("stream", tmp_path).map(image), dict):
        rows.append(row)
        assert len(rows) > 1 or "shared maps" not in left_since(before)
    assert_intact(rows)


Point = collections.namedtuple("Point", "x y")


def test_values_of_any_kind_arrive_as_they_were_made():
    class Local:
        pass

    def make(_):
        grid = np.arange(20_000).reshape(100, 200)
        arrays = [grid.T, grid[::2, ::3], grid[:0], grid.astype(">f4"), grid.astype("M8[s]"), np.array(3), np.int8(4)]
        tensors = [
            torch.tensor(grid)[1:, 5:],
            torch.ones(3000, dtype=torch.bfloat16),
            torch.ones(2, requires_grad=True),
        ]
        return (*arrays, *tensors, torch.tensor(True), b"x" * 100_000, Point(1, "é"), None, Local())

    pipe = tl.from_iterable([0]).map(make)
    (expected,), (found,) = pipe, pipe.prefetch(processes=True)
    assert plain(found[:-1]) == plain(expected[:-1])
    for describe in (type, lambda value: [getattr(value, name, None) for name in ("dtype", "shape", "requires_grad")]):
        assert list(map(describe, found)) == list(map(describe, expected))


@pytest.mark.parametrize("processes", [False, True])
def test_a_flat_map_in_workers_is_not_drained(processes):
    made = np.frombuffer(mmap.mmap(-1, 8 * 20), np.int64)

    def samples(shard):
        thread = threading.get_ident()
        for number in range(10_000):
            assert threading.get_ident() == thread  # as a database's cursor demands
            made[shard] += 1
            yield {"shard": shard, "number": number, "jpg": bytes(50_000)}

    serial = tl.from_iterable(range(20)).flat_map(samples)
    pipe = serial.prefetch(workers=2, processes=processes)
    for step, row in enumerate(islice(pipe, 500)):
        assert (row["shard"], row["number"]) == (0, step)
        assert made.sum() <= step + 600  # a few megabytes for each of five tasks, of 500 in a shard
    serial.load_state_dict(pipe.state_dict())
    assert next(iter(serial))["number"] == 500
