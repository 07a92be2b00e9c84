"""A stream's `bucket` by key or cost: its runs, and the rows that wait from one to the next."""

import json
import tracemalloc
from itertools import islice

import numpy as np
import pytest

import torch_loaders as tl
from tests.support import ids, items, write_files
from tests.transforms.references import check_resumes, loaded, state_after, streamed
from torch_loaders.transforms.buckets import stream


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(stream, "STREAM_RUN", 16)


def clips(count, shares=(0.6, 0.3, 0.08, 0.02)):
    rng = np.random.default_rng(0)
    keys = rng.choice(len(shares), count, p=shares)
    return tl.from_arrays({"id": np.arange(count), "key": keys, "seconds": rng.uniform(1, 9, count)})


@pytest.mark.parametrize("count", [1008, 1000])
def test_rows_wait_for_a_full_batch(count):
    batches = items(streamed(clips(count, (0.5, 0.3, 0.2))).bucket(size=4, by="key"))
    assert sorted(ids(batches)) == list(range(count))
    assert sum(len(batch["id"]) < 4 for batch in batches) <= 3
    assert {len(set(batch["key"])) for batch in batches} == {1}


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_rare_key_waits_for_eight_runs(drop_last):
    rows = streamed(tl.from_arrays({"id": np.arange(401), "key": np.arange(401) == 0}))
    batches = items(pipe := rows.bucket(size=4, by="key", drop_last=drop_last))
    assert pipe.counts.get("dropped_rows", 0) == drop_last and len(ids(batches)) == 401 - drop_last
    assert drop_last or [batch["id"] for batch in batches].index([0]) == 8 * 4 - 1


def test_few_rows_wait_however_many_keys_there_are():
    read = []
    rows = streamed(clips(400)).map(lambda row: read.append(row["id"]) or row)
    batches = items(rows.bucket(size=4, by="id"))
    assert ids(batches) == list(range(400))
    state = state_after(rows.bucket(size=4, by="id"), 300)
    read.clear()
    assert items(loaded(rows.bucket(size=4, by="id"), state)) == batches[300:]
    assert read[0] >= 300 - 2 * 16 and len(json.dumps(state["position"])) < 200


@pytest.mark.parametrize(
    "rule", [{"size": 4, "by": "key"}, {"max_tokens": 20, "cost": "seconds", "by": "key", "drop_last": True}], ids=str
)
@pytest.mark.parametrize("count", [176, 187])
def test_resumes_with_waiting_rows(rule, count, tmp_path):
    folder = write_files(tmp_path, items(clips(count)), [70, 0, count - 70])
    check_resumes(lambda: tl.read_jsonl(folder).shuffle(0, buffer=23).bucket(**rule).shard(1, 3))


def test_an_endless_stream_resumes():
    check_resumes(lambda: streamed(clips(30)).repeat().bucket(size=4, by="key"), 20)


def images(count, nbytes=lambda number: 1 << 16):
    return streamed(clips(count)).map(lambda row: row | {"jpg": bytes(nbytes(row["id"]))})


def test_large_rows_make_short_runs(monkeypatch):
    monkeypatch.setattr(stream, "STREAM_RUN", 10_000), monkeypatch.setattr(stream, "RUN_BYTES", 2 << 20)
    tracemalloc.start()
    try:
        count = sum(len(batch["jpg"]) for batch in images(1500).bucket(size=4, by="key"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 1500 and peak < 10 << 20  # of 94 MB


def test_a_resume_loses_no_row_although_rows_have_other_sizes_now(monkeypatch):
    monkeypatch.setattr(stream, "STREAM_RUN", 10_000), monkeypatch.setattr(stream, "RUN_BYTES", 1 << 18)
    before = images(200, lambda number: number % 3 << 13).bucket(size=4, by="key")
    seen = ids(islice(before, 17))
    after = loaded(images(200, lambda number: number % 5 << 13).bucket(size=4, by="key"), before.state_dict())
    assert sorted(seen + ids(after)) == list(range(200))


def test_runs_do_not_depend_on_how_the_rows_are_read(monkeypatch):
    monkeypatch.setattr(stream, "STREAM_RUN", 10_000), monkeypatch.setattr(stream, "RUN_BYTES", 1 << 17)
    rows = clips(150).map(lambda row: row | {"audio": np.ones(int(row["seconds"]) * 500, np.float32)})
    chunked, one_by_one = streamed(rows.cache()), tl.from_iterable(lambda: iter(rows)).flat_map(lambda row: [row])
    found = [[batch["id"].tolist() for batch in each.bucket(size=4, by="key")] for each in (chunked, one_by_one)]
    assert found[0] == found[1]
