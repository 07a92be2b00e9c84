"""What people type first works, or names the remedy."""

import pytest

import torch_loaders as tl

ROWS = list(range(10))


@pytest.mark.parametrize(
    "items",
    [
        slice(5),
        slice(2, 7),
        slice(7, 2),
        slice(-3, None),
        slice(None, -2),
        slice(None),
        slice(1, 99, 3),
        slice(None, None, -1),
    ],
)
def test_a_slice_is_a_pipe_of_those_items(items):
    assert list(tl.from_iterable(ROWS)[items]) == ROWS[items]


def test_a_stream_is_sliced_from_its_start_only():
    stream = tl.from_iterable(lambda: iter(ROWS))
    assert list(stream[2:5]) == [2, 3, 4]
    with pytest.raises(TypeError, match="cache"):
        stream[-2:]


def test_the_seed_may_come_by_position():
    pipe = tl.from_iterable(ROWS)
    assert list(pipe.shuffle(42)) == list(pipe.shuffle(seed=42)) != list(pipe.shuffle())


@pytest.mark.parametrize(
    ("typed", "remedy"),
    [
        (lambda pipe: pipe.map(dict, num_proc=4), "workers="),
        (lambda pipe: pipe.map(dict, batched=True), "map_batches"),
        (lambda pipe: pipe.shuffle(buffer_size=10), "buffer="),
        (lambda pipe: pipe.shard(num_shards=2, index=0), r"shard\(rank, world_size\)"),
        (lambda pipe: pipe.shard(8, 0), r"shard\(rank, world_size\)"),
        (lambda pipe: pipe.select(range(3)), "reorder"),
        (lambda pipe: pipe["text"], "select"),
        (lambda pipe: pipe.mux(pipe), r"tl\.mix"),
        (lambda pipe: pipe.sharding_filter(), r"shard\(\)"),
        (lambda pipe: pipe.train_test_split(0.1), "split"),
    ],
)
def test_another_librarys_spelling_names_ours(typed, remedy):
    with pytest.raises((TypeError, ValueError, AttributeError), match=remedy):
        typed(tl.from_iterable(ROWS))


def test_frameworks_that_probe_find_nothing():
    assert not hasattr(tl.from_iterable(ROWS), "column_names")
