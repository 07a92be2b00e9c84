"""Look-ahead and memory are bounded, and what crosses from a worker belongs to the caller."""

import collections
import errno
import gc
import mmap
import multiprocessing.synchronize
import os
import random
import time
from itertools import islice

import numpy as np
import pytest
import torch

import torch_loaders as tl
from tests.support import plain
from tests.workers.watching import IN_PROCESSES, KINDS, WAYS, baseline, left_since, source, workers
from torch_loaders.workers.channel import Channel
from torch_loaders.workers.pickling import dumps, loads


def shared_bytes():
    """The size of the channels' shared memory."""
    sizes = 0
    for name in os.listdir("/proc/self/fd"):
        if os.path.exists(path := f"/proc/self/fd/{name}") and "memfd:torch_loaders" in os.readlink(path):
            sizes += os.stat(path).st_size
    return sizes


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_slow_consumer_stops_the_workers(kind, way, tmp_path):
    made = np.frombuffer(mmap.mmap(-1, 100), np.uint8)

    def decode(row):
        made[row["id"]] = 1
        return {"image": np.ones(1 << 20, np.uint8)}

    for step, _ in enumerate(islice(WAYS[way](source(kind, tmp_path), decode), 40), 1):
        time.sleep(0.003)
        assert made.sum() <= step + 12  # depth 4, and two pieces for each of two workers
        assert shared_bytes() <= 12 << 20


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
def test_large_arrays_cross_by_shared_memory_and_stay_the_callers(way, tmp_path):
    rows, used = [], 0
    for row in WAYS[way](source("stream", tmp_path), image):
        rows.append(row)
        used = max(used, shared_bytes())
    assert used >= 160_000
    assert_intact(rows)
    for row in rows:
        row["image"] += 1000
        row["image"] -= 1000
    assert_intact(rows)


@pytest.mark.parametrize("way", ["map processes", "loader"])
def test_full_shared_memory_takes_the_slower_path(way, tmp_path, monkeypatch):
    def write_up_to_200_kb(file, data, offset, write=os.pwrite):
        if offset >= 200_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(file, data[: 200_000 - offset], offset)

    monkeypatch.setattr(os, "pwrite", write_up_to_200_kb)
    assert_intact(list(WAYS[way](source("stream", tmp_path).map(image), dict)))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # from torch's half-built iterator
def test_no_room_even_for_locks_is_a_clear_error(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(multiprocessing.synchronize.SemLock, "__init__", refuse)
    before = baseline()
    with pytest.raises(tl.WorkerError, match="/dev/shm"):
        iter(tl.from_iterable(range(3)).loader(num_workers=1))
    gc.collect()
    assert not left_since(before)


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


def test_a_channel_never_writes_over_an_unread_message():
    rng, (near, far), unread = random.Random(0), Channel.pair(), collections.deque()
    for number in range(300):
        if len(unread) < 6 and (not unread or rng.random() < 0.55):
            unread.append(np.full(rng.randrange(10_000, 50_000), number))
            far.send(dumps(unread[-1]))
        else:
            assert np.array_equal(loads(near.receive()), unread.popleft())
            near.send(dumps("thanks"))
            far.receive()
        assert os.fstat(far.files[0]).st_size < 12 * 400_000
    near.close()
    far.close()
