"""`pipe.loader()` as a DataLoader."""

import copy
import os
import pickle
import random
import threading
import time
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

import torch_loaders as tl
from tests.support import ids, items
from tests.workers.watching import KINDS, source, workers

pytestmark = pytest.mark.filterwarnings("ignore:this shuffled pipe ran")


@pytest.mark.parametrize("num_workers", [0, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_it_yields_what_a_plain_dataloader_yields(kind, num_workers, tmp_path):
    pipe = source(kind, tmp_path).shuffle().batch(8)
    loader = pipe.loader(num_workers=num_workers)
    assert isinstance(loader, DataLoader) and loader.dataset is pipe
    assert items(loader) == items(DataLoader(pipe, batch_size=None, num_workers=num_workers))
    assert next(iter(loader))["id"].dtype == torch.int64


@pytest.mark.parametrize("num_workers", [0, 2])
def test_batch_size_drop_last_collate_fn_and_len(num_workers):
    def load(**options):
        loader = tl.from_iterable(range(5)).loader(num_workers=num_workers, **options)
        found = items(loader)
        assert len(loader) == len(found)
        return found

    assert load(batch_size=2) == [[0, 1], [2, 3], [4]]
    assert load(batch_size=2, drop_last=True, collate_fn=sum) == [1, 5]
    assert load(collate_fn=str, shuffle=False, sampler=None, pin_memory=True) == list("01234")


@pytest.mark.parametrize(
    "options, remedy",
    [
        ({"shuffle": True}, "pipe.shuffle"),
        ({"sampler": np.arange(3)}, "pipe.shard"),
        ({"in_order": False}, "timing"),
        ({"batch_size": 2}, "leave batch_size= out"),
        ({"drop_last": True}, "goes with batch_size"),
        ({"persistent_workers": True}, "num_workers > 0"),
        ({"num_workers": 1, "prefetch_factor": 0}, "at least 1"),
    ],
)
def test_options_that_cannot_hold_are_refused(options, remedy):
    with pytest.raises(ValueError, match=remedy):
        tl.from_iterable(range(5)).batch(2).loader(**options)


def test_worker_init_fn_and_its_error():
    pipe = tl.from_iterable(range(4)).map(lambda _: f"{os.environ['WORKER']} of {get_worker_info().num_workers}")
    loader = pipe.loader(num_workers=2, worker_init_fn=lambda number: os.environ.update(WORKER=str(number)))
    assert list(loader) == ["0 of 2", "1 of 2"] * 2
    with pytest.raises(ZeroDivisionError):
        list(pipe.loader(num_workers=2, worker_init_fn=lambda number: 1 / number))


def test_pinning_runs_ahead_in_a_thread_with_the_callers_device(monkeypatch):
    devices = {}
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 5)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: devices.update({threading.get_ident(): device}))
    monkeypatch.setattr("torch_loaders.frameworks.loader._has_accelerator", lambda: True)
    monkeypatch.setattr(
        "torch_loaders.frameworks.loader.pin_memory", lambda item: (item, devices[threading.get_ident()])
    )
    assert list(tl.from_iterable(range(2)).loader(num_workers=1, pin_memory=True)) == [(0, 5), (1, 5)]


def test_timeout():
    with pytest.raises(tl.WorkerError, match="timed out"):
        list(tl.from_iterable([600]).map(time.sleep).loader(num_workers=1, timeout=0.2))


def test_global_generators_are_untouched_here_and_fresh_in_each_worker_and_pass():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    def draws(**options):
        return [draw for row in items(pipe.loader(num_workers=2, **options)) for draw in row.values()]

    pipe = tl.from_iterable(range(2)).map(
        lambda _: {"a": random.random(), "b": np.random.rand(), "c": torch.rand((), dtype=torch.float64)}
    )
    before = states()
    assert len({*draws(), *draws()}) == 12
    assert draws(generator=torch.Generator().manual_seed(1)) == draws(generator=torch.Generator().manual_seed(1))
    assert states() == before


@pytest.mark.parametrize("kind", KINDS)
def test_persistent_workers_follow_epochs_states_and_early_exits(kind, tmp_path):
    pipe = source(kind, tmp_path).shuffle().batch(4)
    expected = []
    for epoch in range(2):
        pipe.set_epoch(epoch)
        expected.append(items(pipe.loader(num_workers=2)))
    with pipe.loader(num_workers=2, persistent_workers=True) as loader:
        assert items(islice(loader, 5)) == expected[1][:5]
        state, started = loader.state_dict(), workers()
        loader.set_epoch(0)
        assert items(loader) == expected[0] != expected[1]
        loader.load_state_dict(state)
        assert items(islice(loader, 1)) == expected[1][5:6]
        assert (items(loader), loader.epoch) == (expected[1][5:], 1)
        assert items(loader) == expected[1]
        assert workers() == started
        assert items(zip(loader, loader, strict=True)) == [[batch, batch] for batch in expected[1]]
        assert len(workers()) == 2


def test_a_streams_state_by_steps_before_any_pass_loads_into_an_equal_loader(tmp_path):
    rows = source("stream", tmp_path)
    pipe, resumed = rows.batch(4), rows.batch(4).loader(num_workers=2)
    pipe.state_dict()  # that of one reader, which the loader must not take for its own
    resumed.load_state_dict(pipe.loader(num_workers=2).state_dict(steps=5))
    assert items(resumed) == items(pipe.loader(num_workers=2))[5:]


def test_a_generator_seeds_the_workers_as_it_does_a_dataloaders():
    pipe = tl.from_iterable(range(4)).map(
        lambda _: repr(
            (get_worker_info().seed, random.random(), np.random.rand(), torch.rand(()), torch.get_num_threads())
        )
    )
    plain = DataLoader(pipe, batch_size=None, num_workers=2, generator=torch.Generator().manual_seed(1))
    assert list(pipe.loader(num_workers=2, generator=torch.Generator().manual_seed(1))) == list(plain)


def test_a_loader_in_use_can_be_pickled_and_copied(tmp_path):
    options = {"batch_size": 10, "collate_fn": lambda rows: rows[0], "worker_init_fn": lambda _: None}
    with source("indexed", tmp_path).loader(num_workers=2, persistent_workers=True, **options) as loader:
        next(batches := iter(loader))
        for clone in (pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader)):
            clone.load_state_dict(loader.state_dict())
            assert (len(clone), clone.num_workers, ids(clone)) == (10, 2, list(range(10, 100, 10)))
            clone.close()
        assert ids(batches) == list(range(10, 100, 10))


@pytest.mark.parametrize("kind", KINDS)
def test_copies_to_a_device_and_what_follows_them_run_in_this_process(kind, tmp_path):
    rows = source(kind, tmp_path).map(lambda row: {"x": np.ones(2), "made": os.getpid()})
    for pipe in (rows.to_torch("meta").loader(num_workers=2), rows.to_torch("meta").prefetch(4, 2, True)):
        assert {(row["x"].device.type, row["made"] == os.getpid()) for row in pipe} == {("meta", False)}

    def look(row):
        return row["x"].device.type, row["made"] == os.getpid(), os.getpid()

    for pipe in (
        rows.prefetch(4, 2, True).to_torch("meta").map(look),
        rows.to_torch("meta").map(look).loader(num_workers=2),
    ):
        assert list(pipe) == [("meta", False, os.getpid())] * 100
    with pytest.raises(ValueError, match="move this map before"):
        rows.to_torch("meta").map(look, workers=2, processes=True)
