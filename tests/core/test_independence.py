"""Nothing acts at a distance: not between pipes, not between passes, and not between rows."""

import time
import tracemalloc
import warnings
from itertools import islice

import numpy as np
import pytest
from torch.utils.data import DataLoader

import torch_loaders as tl
from tests.support import ids, items, write_jsonl

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:This DataLoader will create")


def numbers(count=100):
    return tl.from_arrays({"id": np.arange(count)})


def rest_after(state, pipe):
    pipe.load_state_dict(state)
    return ids(pipe)


@pytest.mark.parametrize(
    "look", [lambda pipe: pipe.cache().head(1), lambda pipe: pipe.head(1), lambda pipe: next(iter(pipe))]
)
def test_a_pass_keeps_its_files_and_the_next_lists_anew(look, tmp_path):
    for number in (1, 2):
        write_jsonl(tmp_path / f"{number}.jsonl", [{"id": 10 * number}, {"id": 10 * number + 1}])
    pipe = tl.read_jsonl(tmp_path)
    running = iter(pipe)
    first = next(running)
    write_jsonl(tmp_path / "0.jsonl", [{"id": 0}])
    look(pipe)
    assert ids([first, *running]) == [10, 11, 20, 21]
    assert ids(pipe) == [0, 10, 11, 20, 21]


def test_a_loaded_state_keeps_the_files_that_it_was_checked_against(tmp_path):
    write_jsonl(tmp_path / "1.jsonl", [{"id": 1}, {"id": 2}])
    pipe = tl.read_jsonl(tmp_path)
    pipe.load_state_dict(pipe.state_dict(steps=1))
    write_jsonl(tmp_path / "0.jsonl", [{"id": 0}])
    assert ids(pipe.prefetch()) == [2]


def test_the_state_is_that_of_the_pass_that_last_delivered():
    loader = numbers().loader()
    running = iter(loader)
    list(islice(running, 10))
    next(iter(loader))
    with pytest.warns(UserWarning, match="older pass"):
        assert rest_after(loader.state_dict(), numbers())[0] == 1
    list(islice(running, 50))
    iter(loader)
    assert rest_after(loader.state_dict(), numbers())[0] == 60


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("batch_size", [None, 3])
def test_a_peek_under_a_plain_dataloader_keeps_a_loaded_state(persistent, batch_size):
    pipe = numbers()
    pipe.load_state_dict(pipe.state_dict(steps=86))
    loader = DataLoader(pipe, batch_size, num_workers=2, prefetch_factor=16, persistent_workers=persistent)
    peek = iter(loader)
    next(peek)
    time.sleep(0.5)  # for the workers to reach their end
    del peek
    assert sorted(ids(loader)) == list(range(86, 100))
    assert sorted(ids(loader)) == list(range(100))


def test_closing_a_pipe_ends_no_other_pipes_pass():
    pipe = numbers()
    one, other = pipe.prefetch(), pipe.prefetch()
    running = iter(other)
    first = next(running)
    one.close()
    pipe.close()
    assert ids([first, *running]) == list(range(100))


@pytest.mark.parametrize(
    "step", [lambda p: p.pack(4), lambda p: p.pack(4, method="fit"), lambda p: p.cache(), lambda p: p.split(a=1)["a"]]
)
def test_measuring_before_the_job_starts_fixes_no_rank(step):
    pipe = step(tl.from_iterable([{"input_ids": [number] * 4} for number in range(8)]).shard(tail="uneven"))
    assert len(pipe) == 8
    tl.Topology.register(tl.Topology(data_rank=1, data_size=4))
    assert (len(pipe), [int(row["input_ids"][0]) for row in pipe]) == (2, [1, 5])


@pytest.mark.parametrize("buffers", [1, 2, 3])
@pytest.mark.parametrize("way", ["rows", "batches", "collate"])
def test_a_function_may_fill_its_buffers_again(way, buffers):
    ring, calls = np.zeros((buffers, 1), np.int64), iter(range(1000))

    def refill(item):
        buffer = ring[next(calls) % buffers]
        buffer[:] = (item[0] if way == "collate" else item)["id"]
        return {"id": buffer}

    pipe = {"rows": numbers().map, "batches": numbers().batch(1).map, "collate": numbers().batch(1).collate}[way](
        refill
    )
    assert ids(list(pipe)) == list(range(100))


@pytest.mark.parametrize(
    "step",
    [
        lambda p, tags: p.map(lambda _: {"tags": tags}),
        lambda p, tags: p.map_batches(lambda c: {"tags": [tags] * len(c["id"])}),
    ],
)
def test_rows_share_no_object(step):
    rows = list(step(numbers(), ["a", {"b": 1}]))
    assert len({id(row["tags"]) for row in rows}) == len({id(row["tags"][1]) for row in rows}) == 100


def test_an_array_that_a_map_returns_under_two_names_becomes_two():
    batches = tl.from_arrays({"input_ids": np.ones((40, 3), np.int64)}).batch(2)
    for batch in batches.map(lambda batch: batch | {"labels": batch["input_ids"]}):
        batch["labels"][:] = -100
        assert (batch["input_ids"] == 1).all()


def test_map_batches_gives_a_row_no_key_of_its_neighbours():
    rows = [{"id": 0}, {"id": 1, "note": "x"}] * 20
    assert items(tl.from_iterable(rows).map_batches(dict)) == rows


def test_flat_map_makes_rows_as_they_are_needed_and_resumes_among_them():
    made = np.zeros(1)

    def build():
        def many(first):
            for number in range(first, first + 5000):
                made[0] += 1
                yield {"id": number}

        return tl.from_iterable([0, 5000]).flat_map(many)

    pipe = build()
    assert ids(islice(pipe, 700)) == list(range(700))
    assert made[0] < 1000
    assert rest_after(pipe.state_dict(), build()) == list(range(700, 10_000))


def test_long_rows_after_short_ones_are_read_a_few_at_a_time():
    rows = tl.concat(
        [tl.from_arrays({"x": np.ones((count, size), np.int64)}) for count, size in ((5000, 2), (100, 50_000))]
    )
    cached = tl.from_iterable(rows.__iter__).cache()
    len(cached)
    tracemalloc.start()
    try:
        assert sum(1 for _ in cached) == 5100
        assert tracemalloc.get_traced_memory()[1] < 20e6  # the long rows hold 40 MB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("stream", [False, True])
def test_what_a_tail_drops_is_counted_once_an_epoch(stream):
    def counts(step):
        rows = tl.from_iterable([{"input_ids": [1, 2]}] * 11)
        pipe = step(rows.filter(bool) if stream else rows)
        list(pipe), list(pipe)
        return pipe.counts

    assert counts(lambda rows: rows.shard(0, 4)) == counts(lambda rows: rows.batch(4, True)) == {"dropped_rows": 3}
    assert counts(lambda rows: rows.pack(5)) == {"dropped_tokens": 2}
    assert counts(lambda rows: rows.shard(0, 4, tail="wrap")) == {}


@pytest.fixture
def files(tmp_path):
    for number in range(4):
        write_jsonl(tmp_path / f"{number}.jsonl", [{"id": 25 * number + row} for row in range(25)])
    return tl.read_jsonl(tmp_path)


TRAPS = {
    "shard": (lambda s: s.shard(0, 2, tail="uneven").shuffle(), r"shuffle\(seed\).shard\(\)"),
    "shard by file": (lambda s: s.shard(0, 2, tail="uneven", by="file").shuffle(), "same seed"),
    "repeat": (lambda s: s.repeat().shuffle(buffer=10), r"shuffle\(\).repeat\(\)"),
    "indexed repeat": (lambda s: s.cache().repeat().shuffle(buffer=10), "first"),
    "indexed mix": (lambda s: tl.mix({"a": s.cache()}, {"a": 1}).shuffle(window=16), "first"),
    "skip": (lambda s: s.skip(1).shuffle(buffer=10), "cache"),
    "take": (lambda s: s.take(50).shuffle(buffer=10), "cache"),
}
SOUND = {
    "in the usual order": lambda s: s.shuffle(buffer=10).repeat().shard(0, 2),
    "one rank": lambda s: s.shard(0, 1, tail="uneven").shuffle(),
    "shuffled before": lambda s: s.shuffle(buffer=10).repeat().shard(0, 2).shuffle(buffer=10),
    "few rows": lambda s: s.repeat().shuffle(buffer=100),
    "few rows taken": lambda s: s.take(10).shuffle(buffer=10),
    "few indexed rows": lambda s: s.cache().repeat().shuffle(),
    "a whole permutation": lambda s: s.cache().repeat(3).skip(1).shuffle(),
    "indexed shards": lambda s: s.cache().shard(0, 2, tail="uneven").filter(bool).shuffle(buffer=10),
}


@pytest.mark.parametrize("name", TRAPS)
def test_a_trap_warns_and_names_the_better_order(name, files):
    build, remedy = TRAPS[name]
    with pytest.warns(UserWarning, match=remedy):
        list(islice(build(files), 150))


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_order_does_not_warn(name, files):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert list(islice(SOUND[name](files), 150))
    assert not caught
