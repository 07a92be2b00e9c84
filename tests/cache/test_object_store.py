"""`save` to, and `load` from, a real S3 server."""

import itertools
import pickle
import threading

import numpy as np
import pytest

import torch_loaders as tl
from tests.cache.helpers import ROWS, cached, corpus, exact_items, flip_byte, node_of
from tests.ranks import run_ranks
from tests.s3 import FaultyProxy, bucket  # noqa: F401
from tests.support import items
from torch_loaders.cache import part_writer
from torch_loaders.cache.upkeep import list_caches, prune
from torch_loaders.io import remote

# ruff: noqa: F811

SEGMENTS, SEGMENT_ROWS = 96, 8
SEGMENT_BYTES = 9000  # roughly


@pytest.fixture
def saved(bucket, tmp_path, monkeypatch):
    """The same folder on disk and in the bucket: three parts of 32 segments."""
    rng = np.random.default_rng(0)
    rows = [{"input_ids": rng.integers(300, 50000, rng.integers(490, 510))} for _ in range(SEGMENTS * SEGMENT_ROWS)]
    monkeypatch.setattr(part_writer, "SEGMENT_BYTES", 1)
    monkeypatch.setattr("torch_loaders.transforms.map.Map.rows_at_once", SEGMENT_ROWS)
    monkeypatch.setattr("torch_loaders.core.indexed._USER_ROWS", SEGMENT_ROWS)
    monkeypatch.setattr("torch_loaders.core.roles._SAMPLE_ROWS", SEGMENT_ROWS)
    thirds = [tl.from_iterable(rows[start : start + 256]).map(dict) for start in (0, 256, 512)]
    tl.concat(thirds).save(tmp_path / "saved")
    bucket.put({path.name: path.read_bytes() for path in (tmp_path / "saved").glob("[pt]*")})
    return tl.load(tmp_path / "saved")


def pieces_in(folder):
    return list(folder.glob("v1/fetched/*/*.piece"))


def settle():
    for thread in threading.enumerate():
        if thread.name == "torch_loaders-fetch":
            thread.join(30)


@pytest.mark.parametrize("cache", [False, True])
def test_save_to_a_bucket(bucket, tmp_path, cache):
    data, options = corpus(tmp_path), {"storage_options": bucket.options}
    loaded = tl.load(bucket.url, **options)
    with pytest.raises(tl.DataError, match="not a folder that save"):
        len(loaded)
    (cached(data) if cache else tl.read_jsonl(data)).save(bucket.url + "/", **options)
    assert items(loaded) == items(pickle.loads(pickle.dumps(node_of(loaded))).take(np.arange(40), 0).rows()) == ROWS
    assert str(node_of(loaded).trace(27, 0)[0]) == f"{data}/3.jsonl, line 3"
    with pytest.raises(FileExistsError):
        tl.from_iterable(ROWS[:3]).save(bucket.url, **options)
    tl.from_iterable(ROWS[:3]).save(bucket.url, overwrite=True, **options)
    assert items(tl.load(bucket.url, **options)) == ROWS[:3]
    assert len(bucket.fs.ls(bucket.url)) == 2
    with pytest.raises(tl.DataError, match=f"{bucket.url}/other: cannot be written"):
        tl.from_iterable(ROWS).save(f"{bucket.url}/other", storage_options=bucket.options | {"secret": "wrong"})


def test_cut_connections(bucket, saved, monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0.001)
    with FaultyProxy(bucket.endpoint, ["cut", 503, None, *["cut", None, 500, None] * 5]) as proxy:
        loaded = tl.load(bucket.url, storage_options=proxy.options)
        assert exact_items(loaded.take(200).pack(300).batch(4)) == exact_items(saved.take(200).pack(300).batch(4))
        assert next(proxy.faults, "all met") == "all met"
        settle()


def test_an_outage_is_an_error_and_passes(bucket, saved, monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setattr(remote, "ATTEMPTS", 2)
    with FaultyProxy(bucket.endpoint, itertools.chain([None], itertools.repeat(502))) as proxy:
        loaded = tl.load(bucket.url, storage_options=proxy.options)
        with pytest.raises(tl.DataError, match=r"part-00000.*gave up after"):
            loaded[0]
        proxy.faults = iter(())
        assert items([loaded[0]]) == items([saved[0]])
        settle()


WINDOWED = {
    "rows": lambda pipe: pipe.shuffle(window=128).batch(4, pad="longest"),
    "pack, shuffle": lambda pipe: pipe.pack(500).shuffle(window=128).batch(4),
    "shuffle, pack": lambda pipe: pipe.shuffle(window=128).pack(500, boundaries=True).batch(4),
}


@pytest.mark.parametrize("steps", WINDOWED.values(), ids=WINDOWED)
def test_a_window_and_the_next_are_fetched_and_no_more(bucket, saved, cache_folder, steps):
    loaded = steps(tl.load(bucket.url, storage_options=bucket.options))
    batches = iter(loaded)
    first = next(batches)
    settle()
    fetched = sum(path.stat().st_size for path in pieces_in(cache_folder))
    assert fetched < 0.7 * SEGMENTS * SEGMENT_BYTES
    # The next window is there before any of its rows is asked for.
    expected = list(steps(saved))
    with FaultyProxy(bucket.endpoint) as proxy:
        other = steps(tl.load(bucket.url, storage_options=proxy.options))
        source = next(node_of(other).walk())
        source.segments.want = lambda segments: None
        assert items(other[step] for step in range(34, 60)) == items(expected[34:60])
        assert not [stop for start, stop in proxy.ranges[1:] if stop - start > 1000]
    assert exact_items([first, *batches]) == exact_items(expected)
    settle()


def test_ranks_and_workers_share_downloads(bucket, saved, cache_folder):
    def steps(pipe, rank):
        return pipe.pack(500).shuffle(window=64).shard(rank, 2).batch(2)

    def read(rank, url, options, budget):
        return items(
            steps(tl.load(url, disk_budget=budget, storage_options=options), rank).loader(num_workers=1 + rank)
        )

    expected = [items(steps(saved, rank)) for rank in range(2)]
    with FaultyProxy(bucket.endpoint) as proxy:
        assert run_ranks(read, 2, bucket.url, proxy.options, 1 << 30) == expected
    segments = [(start, stop) for start, stop in proxy.ranges if start]
    assert len(segments) == len(pieces_in(cache_folder)) >= SEGMENTS


def disk_use(folder):
    """Of the pieces in the folder, and of those that are removed but still mapped by this process."""
    with open("/proc/self/maps") as maps:
        ranges = [line.split()[0].split("-") for line in maps if str(folder) in line and "(deleted)" in line]
    total = sum(int(stop, 16) - int(start, 16) for start, stop in ranges)
    for path in folder.glob("v1/fetched/*/*.[pt][im]*"):
        try:
            total += path.stat().st_size
        except FileNotFoundError:
            continue
    return total


@pytest.mark.filterwarnings("error:load")
def test_the_disk_budget_holds(bucket, saved, cache_folder):
    budget = 60 * SEGMENT_BYTES
    loaded = tl.load(bucket.url, disk_budget=budget, storage_options=bucket.options)
    batches, uses = [], []
    for batch in loaded.shuffle(window=128).batch(4, pad="longest"):
        batches.append(batch)
        settle()
        uses.append(disk_use(cache_folder))
    assert budget / 2 < max(uses) <= budget
    assert items(batches) == items(saved.shuffle(window=128).batch(4, pad="longest"))


def test_too_small_a_budget(bucket, saved, monkeypatch):
    with pytest.raises(ValueError, match="disk_budget is in bytes"):
        len(tl.load(bucket.url, disk_budget=16, storage_options=bucket.options))
    monkeypatch.setattr("torch_loaders.core.indexed._USER_ROWS", 2)  # as if rows were large
    loaded = tl.load(bucket.url, disk_budget=3 * SEGMENT_BYTES, storage_options=bucket.options)
    with pytest.warns(UserWarning, match=r"again and again.*window="):
        assert items(loaded.take(64).shuffle().map(dict)) == items(saved.take(64).shuffle())
    settle()


def test_damage_here_is_mended_and_damage_there_is_named(bucket, saved, cache_folder, tmp_path):
    def first_rows():
        try:
            return items(tl.load(bucket.url, storage_options=bucket.options).take(20))
        finally:
            settle()

    assert first_rows() == items(saved.take(20))
    for path in pieces_in(cache_folder):
        flip_byte(path, -1)
    assert first_rows() == items(saved.take(20))
    (info,) = list_caches()
    assert (info.rows, info.sources) == (len(saved), [bucket.url]) and info.bytes > 0
    assert len(prune(older_than=0).removed) == 1 and not list(cache_folder.glob("v1/fetched/*"))
    (part,) = (tmp_path / "saved").glob("part-00000-*")
    flip_byte(part, 5000)
    bucket.put({part.name: part.read_bytes()})
    with pytest.raises(tl.DataError, match=f"{bucket.url}/{part.name}: bytes .* are damaged"):
        first_rows()
