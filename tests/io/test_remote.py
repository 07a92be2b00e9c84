import functools
import gc
import gzip
import http.server
import io
import itertools
import json
import multiprocessing
import pickle
import random
import threading
import weakref
import zipfile

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch.utils.data import DataLoader

import torch_loaders as tl
from tests.s3 import HOST, SECRET, FaultyProxy, bucket  # noqa: F401
from torch_loaders.core.errors import DataError
from torch_loaders.formats.jsonl import JsonLines
from torch_loaders.formats.parquet import Parquet
from torch_loaders.io import read_ahead, remote
from torch_loaders.io.paths import expand_paths

# ruff: noqa: F811 (the fixture is imported)

DATA = random.Random(0).randbytes(3_000_000)
ROWS = [{"id": index, "text": random.Random(index).randbytes(500).hex()} for index in range(3000)]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0.001)


def rows_of(file, reader=None, mark=None):
    return [row for block in (reader or JsonLines()).read(file, mark) for row in block.columns.rows()]


def test_listing_goes_past_a_thousand_keys_in_natural_order(bucket):
    names = [f"data/part-{index}.jsonl" for index in range(1010)]
    bucket.put(dict.fromkeys([*names, "data/_SUCCESS", "data/.part-1.jsonl", "data-old/a.jsonl"], b""))
    for path in ("data", "data/", "data/*.jsonl"):
        files = expand_paths([f"{bucket.url}/{path}"], bucket.options)
        assert [file.path for file in files] == [f"{bucket.url}/{name}" for name in names]


@pytest.mark.parametrize("store", ["s3", "memory"])
def test_urls_expand_as_local_paths_do(store, request, tmp_path):
    bucket = request.getfixturevalue("bucket") if store == "s3" else None
    root, options = (bucket.url, bucket.options) if bucket else (f"memory://{tmp_path}", {})
    names = ["a [v2]/x 1.txt", "b/10.txt", "b/2.txt", "b/[1].txt", "b/_SUCCESS", "b/_temporary/3.txt", "b/c/4.txt"]
    fsspec.filesystem(store, **options).pipe({f"{root}/{name}": name.encode() for name in names})
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    for path in ("a [v2]", "a [v2]/*.txt", "b", "b/[1].txt", "b/[0-9].txt", "b/*", "**/*.txt", "b/**", "b/_SUCCESS"):
        found = expand_paths([f"{root}/{path}"], options)
        expected = [file.read_range(0, 99) for file in expand_paths([f"{tmp_path}/{path}"])]
        assert [file.read_range(0, 99) for file in found] == expected, path
        assert [file.refreshed() for file in found] == found
    for path, cause in [("b/*.csv", "no file matches"), ("b/5.txt", "no such file"), ("d/*", "no file matches")]:
        with pytest.raises(DataError, match=cause):
            expand_paths([f"{root}/{path}"], options)


def test_formats_read_and_resume_from_a_bucket(bucket):
    parquet = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(ROWS), parquet, row_group_size=700)
    bucket.put({"a.jsonl": JSONL, "b.jsonl.gz": gzip.compress(JSONL, 1), "c.parquet": parquet.getvalue()})
    files = expand_paths([bucket.url], bucket.options)
    for file, reader in zip(files, [JsonLines(), JsonLines(), Parquet()], strict=True):
        assert rows_of(pickle.loads(pickle.dumps(file)), reader) == ROWS
        *_, last = reader.read(file)
        assert rows_of(file, reader, last.mark) == ROWS[last.lines[0] - 1 :]
        assert not file.is_local and SECRET not in repr(file)


def test_a_cut_or_failed_reply_is_asked_for_again(bucket):
    bucket.put({"a": DATA})
    with FaultyProxy(bucket.endpoint, ["cut", 503, 500, "cut"]) as proxy:
        (file,) = expand_paths([f"{bucket.url}/a"], proxy.options)
        assert file.read_range(1000, 9000) == DATA[1000:9000]
    assert proxy.ranges == [(1000, 9000)] * 5


def test_a_range_costs_one_request(bucket):
    bucket.put({"a": DATA})
    with FaultyProxy(bucket.endpoint) as proxy:
        (file,) = expand_paths([f"{bucket.url}/a"], proxy.options)
        proxy.methods.clear()
        assert [file.read_range(start, start + 9) for start in (0, 99)] == [DATA[:9], DATA[99:108]]
    assert proxy.methods == ["GET", "GET"]


@pytest.mark.parametrize("chain", ["simplecache", "filecache"])
def test_a_caching_chain_takes_folders_and_globs_and_copies_each_file_once(chain, bucket, tmp_path):
    parquet = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(ROWS), parquet)
    bucket.put({"j/0.jsonl": JSONL, "j/1.jsonl": b'{"id": -1}', "p/k=1/a.parquet": parquet.getvalue()})
    tl.from_iterable(ROWS[:3]).save(f"{bucket.url}/saved", storage_options=bucket.options)
    with FaultyProxy(bucket.endpoint) as proxy:
        url = f"{chain}::{bucket.url}"
        options = {"storage_options": {"s3": proxy.options, chain: {"cache_storage": str(tmp_path)}}}
        assert list(tl.load(f"{url}/saved", **options)) == ROWS[:3]
        assert list(tl.read_parquet(f"{url}/p", ["id", "k"], **options))[-1] == {"id": 2999, "k": 1}
        assert list(tl.read_jsonl(f"{url}/j/*.jsonl", **options)) == [*ROWS, {"id": -1}]
        pipe = tl.read_jsonl(f"{url}/j", **options)
        assert next(iter(pipe)) == ROWS[0]
        bucket.put({"j/0.jsonl": JSONL.replace(b"id", b"ID")})
        assert next(iter(pipe)) == ROWS[0], "the copy is read"
        bucket.put({"j/0.jsonl": JSONL[:-10]})
        with pytest.raises(DataError, match=r"but its copy .*: delete "):
            list(pipe)


def test_each_row_arrives_once_through_a_bad_connection(bucket):
    bucket.put({"a.jsonl.gz": gzip.compress(JSONL, 1)})
    with FaultyProxy(bucket.endpoint, itertools.cycle(["cut", 503, None])) as proxy:
        assert rows_of(*expand_paths([bucket.url], proxy.options)) == ROWS


@pytest.mark.parametrize(("status", "requests", "cause"), [(503, remote.ATTEMPTS, "gave up"), (403, 1, "Forbidden")])
def test_retries_are_bounded_and_an_outage_is_never_skipped(bucket, status, requests, cause):
    bucket.put({"a.jsonl": JSONL})
    with FaultyProxy(bucket.endpoint, itertools.repeat(status)) as proxy:
        (file,) = expand_paths([bucket.url], proxy.options)
        with pytest.raises(DataError, match=f"a.jsonl.*{cause}"):
            rows_of(file, JsonLines(on_error="skip"))
        assert len(proxy.ranges) == requests
        with pytest.raises(DataError, match=f"a.jsonl.*{cause}"):
            rows_of(file, Parquet(on_error="skip"))


@pytest.mark.parametrize("replacement", [DATA[::-1], b"short"], ids=["same size", "shorter"])
def test_an_object_replaced_in_mid_read_is_noticed(bucket, replacement):
    bucket.put({"a": DATA})
    (file,) = expand_paths([bucket.url], bucket.options)
    with file.open() as raw:
        assert raw.read(10) == DATA[:10]
        bucket.put({"a": replacement})
        with pytest.raises(DataError, match="has changed"):
            raw.read()
    assert file.refreshed().stamp != file.stamp
    assert file.refreshed().read_range(0, 5) == replacement[:5]


def test_reading_runs_ahead_fetches_each_byte_once_and_leaves_no_thread(bucket):
    bucket.put({"a": DATA})
    with FaultyProxy(bucket.endpoint) as proxy:
        (file,) = expand_paths([bucket.url], proxy.options)
        with file.open() as raw:
            assert raw.read(300_000) == DATA[:300_000]
            threads = [thread for thread in threading.enumerate() if "read-ahead" in thread.name]
            assert threads
            assert raw.read() == DATA[300_000:]
    assert sum(stop - start for start, stop in proxy.ranges) == len(DATA)
    for thread in threads:
        thread.join(10)
        assert not thread.is_alive()


def test_parquet_fetches_only_the_wanted_columns_and_each_byte_once(bucket, monkeypatch):
    monkeypatch.setattr(read_ahead, "REQUEST_BYTES", 100_000)
    rows = [{"a": row["text"][:300], "unwanted": row["text"], "b": {"c": row["text"][300:500]}} for row in ROWS]
    parquet = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), parquet, row_group_size=1000, compression="none")
    bucket.put({"a.parquet": parquet.getvalue()})
    with FaultyProxy(bucket.endpoint) as proxy:
        (file,) = expand_paths([bucket.url], proxy.options)
        assert rows_of(file, Parquet(["a", "b"])) == [{"a": row["a"], "b": row["b"]} for row in rows]
    assert sum(stop - start for start, stop in proxy.ranges) < 0.37 * file.size


def test_forked_workers_read_a_bucket_that_their_parent_has_read(bucket):
    bucket.put({f"{part}.jsonl": json.dumps(ROWS[part * 10 : part * 10 + 10]).encode() for part in range(4)})
    pipe = tl.read_jsonl(bucket.url, storage_options=bucket.options)
    assert list(pipe) == ROWS[:40] and SECRET not in repr(pipe) + json.dumps(pipe.state_dict())
    loader = DataLoader(pipe, batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=60)
    assert sorted(loader, key=lambda row: row["id"]) == ROWS[:40]


def test_an_open_file_works_in_a_forked_child(bucket):
    bucket.put({"a": DATA})
    (file,) = expand_paths([bucket.url], bucket.options)
    with file.open() as raw:
        raw.read(300_000)

        def read_rest():
            assert raw.read() == DATA[300_000:]

        child = multiprocessing.get_context("fork").Process(target=read_rest, daemon=True)
        child.start()
        child.join(60)
        assert child.exitcode == 0
        read_rest()


def test_a_forked_child_leaves_its_parents_connections_open(bucket):
    options = {**bucket.options, "default_block_size": 12345}  # a file system that no other test holds
    bucket.put({"a": DATA})
    (file,) = expand_paths([bucket.url], options)
    parents = weakref.ref(remote.filesystem(bucket.url, options)[0])

    def collect():
        gc.collect()
        assert parents() is not None

    child = multiprocessing.get_context("fork").Process(target=collect, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0 and file.read_range(0, 9) == DATA[:9]


def test_any_seeks_give_the_right_bytes_and_other_stores_notice_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(read_ahead, "FIRST_REQUEST_BYTES", 10_000)
    url = f"memory://{tmp_path}/a"
    fsspec.filesystem("memory").pipe(url, DATA)
    (file,) = expand_paths([url])
    rng, reference = random.Random(1), io.BytesIO(DATA)
    with file.open() as raw:
        for _ in range(400):
            if rng.random() < 0.3:
                position = rng.choice([rng.randrange(len(DATA) + 99), reference.tell() + 30_000])
                assert raw.seek(position) == reference.seek(position)
            count = rng.choice([0, 1, 5000, 70_000])
            assert raw.read(count) == reference.read(count)
    fsspec.filesystem("memory").pipe(url, DATA[::-1])
    with pytest.raises(DataError, match="has changed"):
        file.read_range(0, 10)


def test_a_store_that_is_listed_folder_by_folder_names_one_that_it_cannot_read(tmp_path, monkeypatch):
    fs = fsspec.filesystem("memory")
    fs.pipe({f"{tmp_path}/{name}/part.txt": b"x" for name in ("a", "b")})
    listing = type(fs).ls

    def ls(self, path, *arguments, **options):
        if path.endswith("/b"):
            raise PermissionError(path)
        return listing(self, path, *arguments, **options)

    monkeypatch.setattr(type(fs), "ls", ls)
    monkeypatch.setattr(type(fs), "find", fsspec.AbstractFileSystem.find)  # as SFTP and FTP have it
    for pattern in ("", "/*/*.txt", "/**/part.txt", "/*"):
        with pytest.raises(DataError, match="cannot be read"):
            expand_paths([f"memory://{tmp_path}{pattern}"])
    for pattern in ("/a", "/[a]/*.txt", "/[a]", "/[a]/**", "/a/**/*.txt"):
        assert len(expand_paths([f"memory://{tmp_path}{pattern}"])) == 1


def test_files_inside_a_zip_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("in/a.jsonl", JSONL)
    (file,) = expand_paths([f"zip://in/*.jsonl::{tmp_path}/a.zip"])
    assert rows_of(file) == ROWS


def test_a_web_server_without_ranges_that_is_briefly_down(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(JSONL)
    statuses = iter([503, 503])

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            status = next(statuses, None)
            return self.send_error(status) if status else super().send_head()

    with http.server.ThreadingHTTPServer((HOST, 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            assert rows_of(*expand_paths([f"http://{HOST}:{server.server_port}/a.jsonl?v=1"])) == ROWS
            with pytest.raises(DataError, match=r"b\.jsonl: no such file"):
                expand_paths([f"http://{HOST}:{server.server_port}/b.jsonl"])
        finally:
            server.shutdown()
