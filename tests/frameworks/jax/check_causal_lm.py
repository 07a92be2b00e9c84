"""Run by test_jax.py."""

import multiprocessing
import threading
import warnings

import datasets
import jax
import numpy as np
import pytest

import torch_loaders as tl
from tests.support import documents, through_json
from torch_loaders.core import columns
from torch_loaders.recipes.causal_lm import (
    PrefetchDataloader,
    PrefetchDataloaderThread,
    PrefetchDataloaderTread,
    make_batch,
)

ROWS = [{"input_ids": row["input_ids"], "other": [-token for token in row["input_ids"]]} for row in documents(30)]
TOKENS = [token for row in ROWS for token in row["input_ids"]]
SOURCES = {
    "dataset": lambda: datasets.Dataset.from_list(ROWS),
    "stream": lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(num_shards=3),
    "pipe": lambda: tl.from_iterable(ROWS),
    "mapped pipe": lambda: tl.from_iterable(ROWS).map(dict),
}


@pytest.fixture(params=SOURCES)
def source(request):
    return SOURCES[request.param]()


def tokens(batches):
    return [token for batch in batches for token in batch["input_ids"].ravel().tolist()]


def test_every_column_is_joined_across_rows_and_passes(source):
    loader = PrefetchDataloaderThread(source, 30, 2, 7, shuffle=False)
    batches = list(loader)
    assert iter(loader) is loader and len(loader) == len(batches) == 30
    assert tokens(batches) == (TOKENS * 3)[: 30 * 14]
    for batch in batches:
        assert all(isinstance(array, jax.Array) and array.shape == (2, 7) for array in batch.values())
        assert batch["labels"].tolist() == batch["input_ids"].tolist() == (-np.asarray(batch["other"])).tolist()
    for _ in range(2):
        with pytest.raises(StopIteration):
            next(loader)


def test_pass_k_is_shuffled_with_seed_plus_k(source):
    def passes(seed):
        found = tokens(PrefetchDataloaderThread(source, 3, 1, len(TOKENS), shuffle_buffer=8, seed=seed))
        return np.reshape(found, (3, -1)).tolist()

    first, second = passes(4), passes(5)
    assert first[1:] == second[:2] and first[0] != first[1]
    assert all(sorted(each) == TOKENS for each in first)


def test_ranks_divide_the_rows_and_resume(source):
    whole = np.reshape(tokens(PrefetchDataloaderThread(source, 20, 4, 5)), (-1, 5))
    for rank in range(2):
        with PrefetchDataloaderThread(source, 20, 2, 5, 3, rank=rank, world_size=2) as loader:
            before = [next(loader) for _ in range(11)]
            state = through_json(loader.state_dict())
        resumed = PrefetchDataloaderThread(source, 20, 2, 5, rank=rank, world_size=2)
        resumed.load_state_dict(state)
        assert tokens([*before, *resumed]) == whole[rank::2].ravel().tolist()


def test_the_process_version_is_not_forked_stops_at_max_steps_and_repeats_no_row():
    jax.numpy.zeros(1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = PrefetchDataloader(SOURCES["stream"](), 30, 2, 7, shuffle=False, processes=True)
    assert multiprocessing.active_children()
    assert tokens(loader) == (TOKENS * 3)[: 30 * 14]
    assert not multiprocessing.active_children()
    assert not [warning for warning in caught if "fork" in str(warning.message)]


def test_once_jax_runs_only_a_long_loader_waits_for_a_process():
    jax.numpy.zeros(1)
    short = PrefetchDataloader(SOURCES["pipe"](), 30, 2, 7, shuffle=False)
    assert not multiprocessing.active_children()
    assert tokens(short) == (TOKENS * 3)[: 30 * 14]
    with PrefetchDataloader(SOURCES["pipe"](), 10_000, 2, 7):
        assert multiprocessing.active_children()


def test_it_starts_when_built_and_ends_when_told():
    started, before = threading.Event(), threading.active_count()
    loader = PrefetchDataloaderTread(tl.from_iterable(ROWS).map(lambda row: started.set() or row), 9, 2, 7, 1, False)
    assert started.wait(20)
    first = next(loader)
    loader.join()
    assert threading.active_count() <= before
    assert tokens([first, next(loader)]) == TOKENS[:28]
    loader.terminate()
    loader.join()
    assert threading.active_count() <= before and not list(loader)


@pytest.mark.parametrize("rows", [[], [{"input_ids": []}]])
@pytest.mark.parametrize("stream", [False, True])
def test_data_without_tokens_is_an_error_and_no_hang(rows, stream):
    pipe = tl.from_iterable(rows)
    with pytest.raises(tl.DataError, match=r"no rows|no tokens"):
        next(PrefetchDataloaderThread(pipe.filter(bool) if stream else pipe, 5, 2, 7))


def test_a_fault_is_raised_each_time_and_never_taken_for_the_end():
    loader = PrefetchDataloaderThread(tl.from_iterable(ROWS).map(lambda row: 1 / 0), 5, 2, 7)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            next(loader)


def test_concatenation_is_linear(monkeypatch):
    copied, join = [], columns.join_columns

    def counted(parts):
        copied.append(sum(getattr(part, "values", part).size for part in parts))
        return join(parts)

    monkeypatch.setattr(columns, "join_columns", counted)
    source = tl.from_iterable(lambda: ({"input_ids": [1, 2]} for _ in range(20_000)))
    assert len(tokens(PrefetchDataloaderThread(source, 1, 2, 20_000, shuffle=False))) == 40_000
    assert 0 < sum(copied) < 4 * 40_000


def test_make_batch_takes_lists_and_checks_their_range():
    batch = make_batch({"input_ids": [[1, 2]], "attention_mask": [[1, 1]]})
    assert list(batch) == ["input_ids", "attention_mask", "labels"] and batch["labels"].tolist() == [[1, 2]]
    with pytest.raises(tl.DataError, match="'input_ids' holds 1099511627776"):
        make_batch({"input_ids": [[2**40]]})
