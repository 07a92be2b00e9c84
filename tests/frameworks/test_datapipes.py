"""torch's `sharding_filter()` after a pipe, and foreign sources that shuffle themselves before one."""

import itertools
import random
import warnings
from itertools import islice

import numpy as np
import pytest
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper

import torch_loaders as tl
from tests.ranks import run_ranks
from tests.support import items, through_json

COUNT = 30
WRAPS = [tl.Pipe.as_datapipe, IterableWrapper]

pytestmark = pytest.mark.filterwarnings("error::UserWarning:torch_loaders")


def numbers(kind):
    return tl.from_iterable(range(COUNT) if kind == "indexed" else lambda: iter(range(COUNT)))


def read(datapipe, workers):
    return items(DataLoader(datapipe, batch_size=None, num_workers=workers, timeout=60 if workers else 0))


@pytest.mark.parametrize("kind", ["indexed", "stream"])
@pytest.mark.parametrize("wrap", WRAPS)
def test_a_sharding_filter_loses_no_row_under_workers(wrap, kind):
    assert read(wrap(numbers(kind)).map(int).sharding_filter(), 3) == list(range(COUNT))
    assert sorted(read(wrap(numbers(kind)).shuffle().sharding_filter(), 2)) == list(range(COUNT))
    joined = wrap(numbers(kind)).concat(IterableWrapper(range(COUNT, 41)))
    assert read(joined.sharding_filter(), 2) == list(range(41))
    left, right = wrap(numbers(kind)).fork(2)
    assert read(left.sharding_filter().zip(right.sharding_filter()), 2) == [[number] * 2 for number in range(COUNT)]


def test_under_a_filter_workers_still_read_only_their_own_rows_in_each_epoch(tmp_path):
    def note(number):
        with open(tmp_path / "read", "a") as file:
            print(number, file=file)
        return number

    pipe = numbers("indexed").shuffle(0).map(note)
    loader = DataLoader(pipe.as_datapipe().sharding_filter(), None, num_workers=2, persistent_workers=True, timeout=60)
    for epoch in range(2):
        pipe.set_epoch(epoch)
        (expected := numbers("indexed").shuffle(0)).set_epoch(epoch)
        assert items(loader) == items(expected)
    assert len((tmp_path / "read").read_text().split()) == 2 * COUNT


def test_a_sharding_filter_divides_ranks_once_whether_or_not_the_pipe_is_sharded():
    def job(rank):
        warnings.filterwarnings("error", "this pipe is not sharded")
        found = []
        for wrap, workers in itertools.product(WRAPS, (0, 2)):
            for pipe in (numbers("indexed"), numbers("stream"), numbers("indexed").shard()):
                found.append(read(wrap(pipe).sharding_filter(), workers))
        with pytest.raises(ValueError, match="would divide its rows among the ranks again"):
            read(numbers("indexed").shard().as_datapipe().concat(IterableWrapper([0])).sharding_filter(), 0)
        return found

    assert run_ranks(job, 2) == [[list(range(rank, COUNT, 2))] * 12 for rank in range(2)]


@pytest.mark.parametrize("in_function", [False, True])
def test_a_shuffling_datapipe_has_one_order_in_all_workers_ranks_and_resumes(in_function):
    def make():
        return IterableWrapper(range(200)).shuffle().sharding_filter()

    def build():
        return tl.from_iterable(make if in_function else make())

    order = items(build().loader(num_workers=2))
    assert order != sorted(order) == list(range(200))
    assert items(build().take(150).loader(num_workers=2)) == order[:150]
    for rank in range(2):
        pipe, resumed = build().shard(rank, 2), build().shard(rank, 2)
        head = list(islice(pipe, 40))
        resumed.load_state_dict(through_json(pipe.state_dict()))
        assert head + list(resumed) == order[rank::2]
    laps = list(build().repeat(2).shard(0, 2))
    assert laps[:100] == order[::2] != laps[100:]


def shuffled_whole():
    yield from random.Random().sample(range(50), 50)


def shuffled_without_end():
    buffer, rng = list(range(5000)), random.Random()
    for number in itertools.count(len(buffer)):
        place = rng.randrange(len(buffer))
        yield {"id": buffer[place], "image": object()}
        buffer[place] = number


def resume(source):
    pipe, resumed = tl.from_iterable(source), tl.from_iterable(source)
    list(islice(pipe, 3))
    resumed.load_state_dict(pipe.state_dict())
    return resumed


READERS = {
    "workers": lambda source: tl.from_iterable(source).loader(num_workers=2),
    "workers behind take": lambda source: DataLoader(tl.from_iterable(source).take(9), None, num_workers=2, timeout=60),
    "ranks": lambda source: tl.from_iterable(source).shuffle(0, buffer=4).shard(1, 2),
    "ranks by file": lambda source: tl.from_iterable(source).repeat().shard(1, 2, by="file"),
    "resume": resume,
}


@pytest.mark.parametrize("source", [shuffled_whole, shuffled_without_end])
@pytest.mark.parametrize("reader", READERS)
def test_a_source_that_shuffles_itself_is_refused_where_rows_are_skipped(source, reader):
    with pytest.raises(tl.DataError, match=rf"from_iterable\({source.__name__}\) shuffles itself"):
        next(iter(READERS[reader](source)))


def test_ranks_that_seed_a_shuffle_alike_are_warned_and_get_each_row_once():
    def drawn():
        yield from random.sample(range(50), 50)

    found = []
    for rank in range(2):
        random.seed(0)
        with pytest.warns(UserWarning, match="unless all ranks seed"):
            found += tl.from_iterable(drawn).shard(rank, 2)
    assert sorted(found) == list(range(50))
    for reader in ("workers", "resume"):
        with pytest.raises(tl.DataError, match="shuffles itself"):
            next(iter(READERS[reader](drawn)))


def test_a_datapipe_that_one_reader_shuffled_freely_cannot_be_resumed():
    with pytest.raises(tl.DataError, match="shuffles itself"):
        list(resume(IterableWrapper(range(50)).shuffle()))


def test_noise_in_a_fixed_order_only_warns():
    pipe = tl.from_iterable(lambda: ({"id": number, "x": np.random.rand()} for number in range(10))).shard(0, 2)
    with pytest.warns(UserWarning, match="other rows each time it starts") as caught:
        assert [row["id"] for row in [*pipe, *pipe]] == [0, 2, 4, 6, 8] * 2
    assert len(caught) == 1


def test_a_lone_reader_starts_a_source_once_and_no_look_uses_up_an_iterator(tmp_path):
    def logged():
        (tmp_path / str(len(list(tmp_path.iterdir())))).touch()
        return shuffled_whole()

    assert sorted(tl.from_iterable(logged).shard(0, 1).prefetch()) == list(range(50))
    assert len(list(tmp_path.iterdir())) == 1
    iterator = iter(range(20))
    assert list(tl.from_iterable(lambda: iterator).shard(0, 2)) == list(range(0, 20, 2))


def test_a_sources_fault_still_comes_after_its_rows():
    found = []
    with pytest.raises(ZeroDivisionError, match="at row 4"):
        found.extend(tl.from_iterable(lambda: (number + 0 // (number - 4) for number in range(9))).shard(0, 2))
    assert found == [0, 2]
