"""The index of `read_webdataset`: when it is built, and what it spares."""

import gc
import gzip
import os
import tracemalloc

import psutil
import pytest

import torch_loaders as tl
from tests.media.shards import classes, members_of, picture, rows_of, tar_of, write_shards, write_tar
from tests.ranks import run_ranks
from tests.s3 import FaultyProxy, bucket  # noqa: F401
from tests.support import through_json
from torch_loaders.cache.upkeep import list_caches, prune
from torch_loaders.media import webdataset

# ruff: noqa: F811 (the fixture is imported)


def indexed(paths, **options):
    return tl.read_webdataset(paths, indexed=True, **options)


@pytest.fixture
def built(monkeypatch):
    """The names of the shards that are indexed."""
    names, build = [], webdataset.build_index

    def noting(file, *options):
        names.append(os.path.basename(file.path))
        return build(file, *options)

    monkeypatch.setattr(webdataset, "build_index", noting)
    return names


def test_only_new_and_changed_shards_are_indexed(tmp_path, built, cache_folder):
    assert len(indexed(write_shards(tmp_path, [2, 2]))) == 4
    write_tar(tmp_path / "001.tar", members_of([7, 8]))
    write_tar(tmp_path / "002.tar", members_of([9]))
    assert classes(indexed(tmp_path)) == classes(indexed(tmp_path / "*.tar")) == [0, 1, 7, 8, 9]
    assert built == ["000.tar", "001.tar", "001.tar", "002.tar"]
    assert len(list(cache_folder.rglob("*.index"))) == 3


@pytest.mark.parametrize("count", [3, 1200], ids=["read", "mapped"])
def test_a_damaged_index_is_built_again(count, tmp_path, cache_folder):
    len(indexed(write_shards(tmp_path, [count])))
    (index,) = cache_folder.rglob("*.index")
    whole = index.read_bytes()
    body = whole.index(b"\n") + 1
    for damaged in (b"", whole[:-9], whole[:body] + b"\1" + whole[body + 1 :], whole.replace(b"<u4", b"<u2", 1)):
        index.unlink()
        index.write_bytes(damaged)
        assert list(indexed(tmp_path)[:3]) == rows_of(range(3)) and index.read_bytes() == whole


def test_a_cache_folder_that_cannot_be_written(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCH_LOADERS_CACHE", str(tmp_path / "file"))
    assert classes(indexed(write_shards(tmp_path / "data", [2, 2]))) == [0, 1, 2, 3]
    assert caplog.text.count("tar index cannot be kept") == 1


def test_indexes_are_listed_spared_and_pruned(tmp_path, cache_folder):
    pipe = indexed(write_shards(tmp_path, [2, 3]))
    len(pipe)
    (info,) = list_caches()
    assert (info.rows, info.parts, info.in_use, info.steps) == (5, 2, True, [f"tar index of {tmp_path}/"])
    assert info.bytes == sum(path.stat().st_size for path in cache_folder.rglob("*.index"))
    assert len(prune(older_than=0).spared) == 1
    del pipe
    gc.collect()
    assert prune().bytes < info.bytes and list_caches()[0].parts == 2
    assert len(prune(older_than=0).removed) == 1 and not list(cache_folder.glob("*/indexes/*"))


def test_ranks_index_each_shard_once_and_resume_on_other_ranks(tmp_path):
    folder = write_shards(tmp_path / "data", [4] * 6)

    def train(rank):
        build, names = webdataset.build_index, []
        webdataset.build_index = lambda file, *options: names.append(file.path) or build(file, *options)
        batches = iter(pipe := indexed(folder).shuffle(0).shard().batch(3))
        return classes(next(batches) for _ in range(2)), pipe.state_dict(), names

    (first, state, names), (second, _, others) = run_ranks(train, 2, init=False)
    assert sorted(names + others) == sorted(map(str, folder.iterdir()))
    seen = first + second
    for rank in range(3):
        (pipe := indexed(folder).shuffle(0).shard(rank, 3).batch(2)).load_state_dict(through_json(state))
        seen += classes(pipe)
    assert sorted(seen) == list(range(24))


def test_no_shard_stays_open(tmp_path):
    write_shards(tmp_path, [1] * 100)
    before = psutil.Process().num_fds()
    for pipe in (indexed(tmp_path).shuffle(0), indexed(tmp_path).cache()):
        assert sorted(classes(pipe)) == list(range(100))
        assert psutil.Process().num_fds() < before + 5


def test_a_shard_that_changes_during_a_pass_is_an_error(tmp_path):
    rows = iter(indexed(write_shards(tmp_path, [3, 50])))
    next(rows)
    write_tar(tmp_path / "001.tar", members_of(range(100, 150)))
    with pytest.raises(tl.DataError, match=r"001\.tar: the file changed"):
        list(rows)


def test_a_cache_is_built_shard_by_shard(tmp_path, cache_folder):
    write_shards(tmp_path, [2, 3, 4])
    assert classes(indexed(tmp_path / "{000..001}.tar").cache()) == list(range(5))
    parts = set(cache_folder.rglob("*.arrow"))
    assert classes(indexed(tmp_path).cache()) == list(range(9))
    assert len(parts) == 2 and len(set(cache_folder.rglob("*.arrow")) - parts) == 1


def test_find_asks_no_other_row(tmp_path, monkeypatch):
    write_tar(tmp_path / "001.tar", [("bad.cls", b"x"), *members_of(range(50, 90))])
    pipe = indexed(write_shards(tmp_path, [50]), on_error="skip").shuffle(1)
    asked, locate = set(), webdataset.IndexedTarShards.locate
    monkeypatch.setattr(webdataset.IndexedTarShards, "locate", lambda self, row: asked.add(row) or locate(self, row))
    (found,) = pipe.find("001.tar", 4)
    assert pipe[found.step]["cls"] == 52 and asked == {52}
    assert not pipe.find("001.tar", 1) and not pipe.find("001.tar", 42) and not pipe.find("001.tar", 0)


def test_repr_does_not_index_large_shards(tmp_path, built, monkeypatch):
    monkeypatch.setattr(webdataset, "_QUICKLY_INDEXED", 100)
    pipe = indexed(write_shards(tmp_path, [5]))
    assert "would be indexed" in repr(pipe) and not built
    assert len(pipe) == 5 and "5 rows" in repr(pipe)


@pytest.mark.parametrize("kind", ["stream", "gzip", "indexed"])
def test_memory_does_not_follow_the_size_of_a_shard(kind, tmp_path):
    data = tar_of(members_of(range(200), 250_000))
    (tmp_path / "a.tar").write_bytes(gzip.compress(data, 1) if kind == "gzip" else data)
    tracemalloc.start()
    try:
        assert classes(tl.read_webdataset(tmp_path, indexed=kind == "indexed")) == list(range(200))
        assert tracemalloc.get_traced_memory()[1] < len(data) // 3
    finally:
        tracemalloc.stop()


def fetched(proxy):
    total = sum(stop - start for start, stop in proxy.ranges)
    proxy.ranges.clear()
    return total


def test_in_a_bucket_only_what_is_needed_is_fetched(bucket):
    image = picture(30, 20) + bytes(20_000)
    members = [member for n in range(40) for member in [(f"s{n}.jpg", image), *members_of([n])]]
    bucket.put({"0.tar": tar_of(members[:80]), "1.tar": tar_of(members[80:]), "0.parquet": b"side"})
    with FaultyProxy(bucket.endpoint, ["cut", 503]) as proxy:
        assert len(indexed(bucket.url, sizes=True, storage_options=proxy.options)) == 40
        pipe = indexed(bucket.url, sizes=True, storage_options=proxy.options)
        pipe.state_dict()  # samples the shards
        fetched(proxy)
        chosen = pipe.where(lambda some: (some["cls"] % 4 == 0) & (some["width"] == 30), ["cls", "width"])
        assert len(chosen) == 10 and fetched(proxy) < 6 * len(image)
        rows = list(chosen.shuffle(0))
        assert len(proxy.ranges) == 10 and fetched(proxy) < 12 * len(image)
    added = {"jpg": image, "width": 30, "height": 20}
    assert sorted(rows, key=lambda row: row["cls"]) == [row | added for row in rows_of(range(0, 40, 4))]


def test_a_stream_in_a_bucket_resumes_in_the_middle_of_a_shard(bucket):
    data = tar_of(members_of(range(60), 50_000))
    bucket.put({"0.tar": data, "1.tar.gz": gzip.compress(tar_of(members_of([60])))})
    rows = iter(pipe := tl.read_webdataset(bucket.url, storage_options=bucket.options))
    assert classes(next(rows) for _ in range(55)) == list(range(55))
    with FaultyProxy(bucket.endpoint) as proxy:
        resumed = tl.read_webdataset(bucket.url, storage_options=proxy.options)
        resumed.load_state_dict(through_json(pipe.state_dict()))
        assert list(resumed) == [*rows_of(range(55, 60), 50_000), *rows_of([60])]
        assert fetched(proxy) < len(data) * 2 // 3


@pytest.mark.parametrize("is_indexed", [False, True])
def test_a_failing_bucket_is_never_skipped(is_indexed, bucket):
    bucket.put({"0.tar": tar_of(members_of(range(60), 50_000))})
    with FaultyProxy(bucket.endpoint, [None, None, *[403] * 50]) as proxy:
        pipe = tl.read_webdataset(bucket.url, is_indexed, on_error="skip", storage_options=proxy.options)
        with pytest.raises(tl.DataError, match="cannot be read"):
            list(pipe)
    assert not pipe.counts
